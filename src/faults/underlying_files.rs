//! Files under a mount point: writes that missed the volume and landed on the node's disk.

use super::Fault;
use crate::model::evidence::Finished;
use crate::model::timing::FIRST_TURN;
use crate::model::{Action, Cause, Finding, Inspected, PathKind, Pod, Snapshot};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let (Some(folder), Some(finished), Some(seen)) =
        (pod.seen_folder(), Finished::check(snapshot, pod), Inspected::check(snapshot, pod))
    else {
        return Vec::new();
    };
    (folder.underlying_files.iter())
        .map(|relative| (relative, snapshot.layout.pod(&pod.id.uid).join(relative)))
        .filter(|(_, path)| !seen.is_mounted_anywhere(path))
        .map(|(relative, path)| {
            let detail = match PathKind::of(relative).is_mount_point() {
                true => {
                    format!("Files lie under the mount point {path}, on the node's own disk, and may be the only copy")
                }
                false => format!("{path} lies beside a volume's mount point, and keeps its folder from being removed"),
            };
            Fault::at(pod, Cause::FilesUnderMountPoint, &path, detail)
                .act(Action::Quarantine(finished.clone(), relative.clone()), finished.since() + FIRST_TURN)
        })
        .collect()
}
