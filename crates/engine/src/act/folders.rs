//! Repairs files in a finished pod's folder: quarantines those under a mount point, clears immutable flags, and
//! restores `vol_data.json`. It deletes no data.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::kernel::Durability;
use crate::kernel::{Dir, IoContext, flags, pod_files};
use crate::store::{self, moves::move_to_quarantine};
use planner::model::{ItemId, Layout, NodePath, PathKind, PodRef, VOL_DATA};

pub fn quarantine(layout: &Layout, pod: &PodRef, relative: &Path, id: &ItemId) -> io::Result<bool> {
    let (parent, name) = Dir::trusted(&layout.pods)?
        .open(&pod.uid)?
        .parent_of(relative)?;
    if !PathKind::of(relative).is_mount_point() {
        return move_to_quarantine(layout, pod, &parent, name, id).map(|()| true);
    }
    match parent
        .open(name)
        .and_then(|mount_point| mount_point.is_empty())
    {
        Err(error) if error.kind() == ErrorKind::CrossesDevices => Ok(false),
        Ok(true) => Ok(false),
        is_empty => {
            is_empty?;
            move_to_quarantine(layout, pod, &parent, name, id)?;
            // Whether the kubelet removes this one shows whether it still tracks the volume.
            let _ = parent.make(name, 0o750);
            Ok(true)
        }
    }
}

pub fn clear_flags(layout: &Layout, uid: &str) -> io::Result<bool> {
    let parked = store::parked::list(layout)?
        .into_iter()
        .filter(|parked| parked.uid == uid);
    let pod_dirs = parked.map(|parked| (parked.path(layout), parked.relative()));
    let mut changed = false;
    for (pod_dir, relative) in pod_dirs.chain([(layout.pod(uid), NodePath::default())]) {
        pod_files::each(&pod_dir, &relative, |dir, name, file| {
            let has_other_names = file
                .metadata()
                .map(|file| file.is_file() && file.nlink() > 1)?;
            if let Some(unpinned) =
                flags::unpin(file).doing("clear the flags of", dir.path().join(name))?
            {
                changed = true;
                // Its other name may lie outside the pod and must keep the flag. Dropping this one loses nothing.
                if has_other_names {
                    let removed = dir.remove_file(name);
                    unpinned.pin_again().and(removed)?;
                }
            }
            Ok(true)
        })?;
    }
    Ok(changed)
}

pub fn restore_vol_data(
    layout: &Layout,
    uid: &str,
    volume: &Path,
    content: &str,
) -> io::Result<bool> {
    let folder = Dir::trusted(&layout.pods)?.open(uid)?.open(volume)?;
    if store::vol_data::read(&folder, "".as_ref())?.is_some() {
        return Ok(false);
    }
    folder
        .write(VOL_DATA, content.as_bytes(), Durability::Synced)
        .map(|()| true)
}
