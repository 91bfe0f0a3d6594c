//! emptyDirs and other scratch volumes that the kubelet meant to delete and will not come back to. They are moved to
//! where it will.

use super::Fault;
use crate::model::evidence::Finished;
use crate::model::timing::{FIRST_TURN, STUCK_AFTER};
use crate::model::{Action, Cause, Finding, Inspected, NodePath, ParkedAs, Pod, Snapshot, VolumeKind};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let (Some(finished), Some(seen)) = (Finished::check(snapshot, pod), Inspected::check(snapshot, pod)) else {
        return Vec::new();
    };
    // Whatever is handed back is deleted recursively.
    let is_free =
        |path: &NodePath| !seen.is_mounted_anywhere(path) && !seen.flagged().iter().any(|file| file.starts_with(path));
    let orphaned = snapshot.kubelets_turn_from(pod.orphaned_since(finished.since()));
    let is_overdue = pod.is_gone() && orphaned + STUCK_AFTER <= snapshot.now;
    let mut findings = Vec::new();
    for parked in &pod.parked {
        let path = parked.path(&snapshot.layout);
        // The guard hands a sealed volume back by itself, when the kubelet would have deleted it.
        if is_free(&path) && (parked.kind != ParkedAs::Sealed || is_overdue) {
            let fault = Fault::at(
                pod,
                Cause::ParkedVolume,
                &path,
                format!("The parked {} holds no mount any more", parked.relative()),
            );
            findings.push(fault.act(Action::Release(finished.clone(), parked.clone()), finished.since()));
        }
    }
    for volume in pod.volumes().iter().filter(|volume| matches!(volume.kind, VolumeKind::Scratch { .. })) {
        let path = snapshot.layout.pod(&pod.id.uid).join(&volume.relative);
        let half_deleted = volume.relative.to_string().contains(".deleting~");
        let (cause, detail, not_before) = match (half_deleted, pod.is_gone()) {
            (true, _) => (
                Cause::DeletingFolder,
                format!("{path} is left from an interrupted delete"),
                finished.since() + FIRST_TURN,
            ),
            (_, true) => {
                let from = orphaned + snapshot.policy.patience.max(STUCK_AFTER);
                (Cause::OrphanedFolder, format!("The scratch volume {path} has outlived its pod"), from)
            }
            _ => continue,
        };
        if is_free(&path) {
            let action = Action::HandBack(finished.clone(), volume.relative.clone());
            findings.push(Fault::at(pod, cause, &path, detail).act(action, not_before));
        }
    }
    findings
}
