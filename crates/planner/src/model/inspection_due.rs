//! From when a pod has something left that a healthy pod would not have, and so is worth an inspection.

use std::time::SystemTime;

use super::evidence::GraceExpired;
use super::layout::HANDED_BACK;
use super::timing::{HOUSEKEEPING, ROOTFS_UNMOUNT, UNMOUNT_TRIES};
use super::{ApiPresence, Pod, Snapshot};

/// None if it has nothing left.
pub fn needs_inspection_from(snapshot: &Snapshot, pod: &Pod) -> Option<SystemTime> {
    let finished = pod.finished_since.and_then(|since| {
        let trees = snapshot.volume_trees(pod);
        if trees.iter().any(|base| snapshot.mounts.has_children(base)) {
            return Some(since);
        }
        let has_binds = !pod.block_devices.is_empty() || !pod.propagated.is_empty();
        let has_volumes =
            !pod.volumes().is_empty() || !pod.parked.is_empty() || !trees.is_empty() || has_binds;
        let is_unreported = matches!(&pod.presence, ApiPresence::Listed(api) if !api.terminal);
        let lingers = pod.is_gone() && pod.seen_folder().is_some();
        let wait = if pod.id.uid.contains(HANDED_BACK) {
            HOUSEKEEPING * 2
        } else {
            HOUSEKEEPING
        };
        (has_volumes.then_some(since + UNMOUNT_TRIES))
            .or(lingers.then_some(pod.orphaned_since(since) + wait))
            .or(is_unreported.then_some(since + HOUSEKEEPING))
    });
    let expired = GraceExpired::time(pod)
        .filter(|_| pod.finished_since.is_none())
        .map(|since| since + UNMOUNT_TRIES);
    let tasks = pod.tasks.iter().flat_map(|task| {
        let is_mounted = task
            .rootfs
            .as_ref()
            .is_some_and(|rootfs| snapshot.mounts.is_mount_point(rootfs));
        let is_usual = snapshot.runtime.keeps_mounts_until_removal()
            && task.stop.asked.is_none()
            && !pod.is_terminating();
        let has_shm = task
            .shm
            .as_ref()
            .is_some_and(|shm| snapshot.mounts.is_mount_point(shm));
        [
            snapshot.shm_is_left_from(pod, task).filter(|_| has_shm),
            task.dead_since
                .filter(|_| {
                    (is_mounted && !is_usual)
                        || (task.image_volumes.is_some() && pod.is_terminating())
                })
                .map(|since| since + ROOTFS_UNMOUNT),
            task.stop.error.as_ref().map(|_| SystemTime::UNIX_EPOCH),
            task.stop
                .asked
                .and_then(|asked| asked.checked_add(task.stop.grace + HOUSEKEEPING)),
        ]
    });
    tasks.chain([finished, expired]).flatten().min()
}
