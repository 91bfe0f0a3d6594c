//! emptyDirs and other scratch volumes that the kubelet meant to delete and will not come back to. They are moved to
//! where it will.

use super::Fault;
use crate::model::{
    Action, Cause, Finding, Finished, INTERRUPTED_DELETE, Inspected, NodePath, Pod, STUCK_AFTER,
    Snapshot, UNMOUNT_TRIES, VolumeKind,
};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let (Some(finished), Some(seen)) = (
        Finished::check(snapshot, pod),
        Inspected::check(snapshot, pod),
    ) else {
        return Vec::new();
    };
    // Whatever is handed back is deleted recursively.
    let is_free = |path: &NodePath| {
        !seen.is_mounted_anywhere(path) && !seen.flagged().iter().any(|file| file.starts_with(path))
    };
    let orphaned = snapshot.kubelet_could_act_from(pod.orphaned_since(finished.since()));
    let is_overdue = pod.is_gone() && super::orphaned_folder::is_overdue(snapshot, pod, &finished);
    let mut findings = Vec::new();
    for parked in &pod.parked {
        let path = parked.path(&snapshot.layout);
        if is_free(&path) {
            let detail = format!("The parked {} holds no mount any more", parked.relative());
            let fault = Fault::at(pod, Cause::ParkedVolume, &path, detail);
            findings.push(fault.act(
                Action::Release(finished.clone(), parked.clone()),
                finished.since(),
            ));
        }
    }
    for volume in pod
        .volumes()
        .iter()
        .filter(|volume| matches!(volume.kind, VolumeKind::Scratch { .. }))
    {
        let path = snapshot.layout.pod(&pod.id.uid).join(&volume.relative);
        let half_deleted = volume.relative.to_string().contains(INTERRUPTED_DELETE);
        let (cause, detail) = match (half_deleted, is_overdue) {
            (true, _) => (
                Cause::DeletingFolder,
                format!("{path} is left from an interrupted delete"),
            ),
            (_, true) => (
                Cause::OrphanedFolder,
                format!("The scratch volume {path} has outlived its pod"),
            ),
            _ => continue,
        };
        let as_an_orphan = orphaned + snapshot.policy.patience.max(STUCK_AFTER);
        let not_before = if half_deleted {
            finished.since() + UNMOUNT_TRIES
        } else {
            as_an_orphan
        };
        if is_free(&path) {
            let action = Action::HandBack(finished.clone(), volume.relative.clone());
            findings.push(Fault::at(pod, cause, &path, detail).act(action, not_before));
        }
    }
    findings
}
