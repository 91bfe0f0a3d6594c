//! A pod that has left the API while it still runs or has a disk mounted. Its replacement may be running beside it.

use std::time::SystemTime;

use super::diagnosis::is_a_disk;
use crate::model::{ApiPresence, Finished, Pod, STUCK_AFTER, Snapshot};

/// Since when it should have been gone, if it counts as stuck.
pub fn stuck_since(snapshot: &Snapshot, pod: &Pod) -> Option<SystemTime> {
    let ApiPresence::Absent { since, grace, .. } = pod.presence else {
        return None;
    };
    // Only one whose deletion nobody saw has a grace period here. It may have been stuck for long before a restart.
    let is_late = !grace.is_zero() || since + STUCK_AFTER <= snapshot.now;
    (pod.is_gone() && is_late && (may_run(snapshot, pod) || has_a_disk(snapshot, pod)))
        .then_some(since)
}

fn may_run(snapshot: &Snapshot, pod: &Pod) -> bool {
    !pod.processes().is_empty()
        || (!pod.tasks.is_empty() && Finished::check(snapshot, pod).is_none())
}

/// A parked volume does not count: it was moved so that its pod could go, and has an alert of its own.
fn has_a_disk(snapshot: &Snapshot, pod: &Pod) -> bool {
    let mut mounts = snapshot
        .mounts
        .in_trees(snapshot.volume_trees(pod))
        .into_iter();
    !pod.block_devices.is_empty()
        || mounts.any(|mount| {
            is_a_disk(snapshot, pod, mount) && !mount.point.starts_with(&snapshot.layout.store)
        })
}
