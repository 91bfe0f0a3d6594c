//! The folder of a pod that the API server no longer has, once it holds nothing but metadata.

use super::Fault;
use crate::model::{
    Action, Cause, Finding, Finished, Gone, HANDED_BACK, Inspected, Pod, STUCK_AFTER, Snapshot,
    Volume, VolumeKind,
};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let (Some(folder), Some(gone)) = (pod.seen_folder(), Gone::check(pod)) else {
        return Vec::new();
    };
    let Some(finished) = Finished::check(snapshot, pod) else {
        return Vec::new();
    };
    let Some(seen) = Inspected::check(snapshot, pod) else {
        return Vec::new();
    };
    let path = snapshot.layout.pod(&pod.id.uid);
    let is_bare = folder.underlying_files.is_empty()
        && !snapshot.mounts.has_any_within(&path)
        && !seen.copies().any(|(_, copy)| {
            copy.point.has_component(&pod.id.uid) || pod.relative(&copy.point).is_some()
        })
        && seen.flagged().is_empty()
        && folder
            .volumes
            .iter()
            .all(|volume| is_given_up(snapshot, volume));
    if !is_bare || pod.id.uid.contains(HANDED_BACK) || !is_overdue(snapshot, pod, &finished) {
        return Vec::new();
    }
    let not_before = snapshot.kubelet_could_act_from(pod.orphaned_since(finished.since()))
        + snapshot.policy.patience.max(STUCK_AFTER);
    let fault = Fault::at(
        pod,
        Cause::OrphanedFolder,
        &path,
        format!("The folder {path} has outlived its pod"),
    );
    vec![fault.act(Action::Prune(finished, gone), not_before)]
}

/// Until then it is what every deleted pod leaves for a moment.
pub fn is_overdue(snapshot: &Snapshot, pod: &Pod, finished: &Finished) -> bool {
    snapshot.kubelet_could_act_from(pod.orphaned_since(finished.since())) + STUCK_AFTER
        <= snapshot.now
}

/// A kubelet that still tracks a CSI volume fails for ever without its `vol_data.json`, and never unstages the disk.
/// One that does not track it removes the empty mount point within seconds, which is how the two are told apart.
fn is_given_up(snapshot: &Snapshot, volume: &Volume) -> bool {
    match &volume.kind {
        VolumeKind::Scratch { .. } => false,
        VolumeKind::Csi(csi) if csi.data.is_some() => {
            !(csi.staged || (csi.has_mount_point && snapshot.kubelet_running))
        }
        VolumeKind::Csi(csi) => csi.saved.is_none(),
        VolumeKind::Other => true,
    }
}
