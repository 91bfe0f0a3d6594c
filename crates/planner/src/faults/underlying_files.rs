//! Files under a mount point: writes that missed the volume and landed on the node's disk.

use super::Fault;
use crate::model::{
    Action, Cause, Finding, Finished, Inspected, ItemId, NodePath, PathKind, Pod, Snapshot,
    UNMOUNT_TRIES,
};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let (Some(folder), Some(finished)) = (pod.seen_folder(), Finished::check(snapshot, pod)) else {
        return Vec::new();
    };
    let Some(seen) = Inspected::check(snapshot, pod) else {
        return Vec::new();
    };
    let judge = |relative: &NodePath| {
        let path = Some(snapshot.layout.pod(&pod.id.uid).join(relative))
            .filter(|path| !seen.is_mounted_anywhere(path))?;
        let detail = match PathKind::of(relative).is_mount_point() {
            true => format!(
                "Files lie under the mount point {path}, on the node's own disk, and may be the only copy"
            ),
            false => format!(
                "{path} lies beside a volume's mount point, and keeps its folder from being removed"
            ),
        };
        let action = Action::Quarantine(
            finished.clone(),
            relative.clone(),
            ItemId::new(snapshot.now, &path),
        );
        Some(
            Fault::at(pod, Cause::FilesUnderMountPoint, &path, detail)
                .act(action, finished.since() + UNMOUNT_TRIES),
        )
    };
    folder.underlying_files.iter().filter_map(judge).collect()
}
