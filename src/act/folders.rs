//! Repairs within a finished pod's folder. They rename; none deletes data.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::kernel::{Dir, IoContext, flags, mountinfo, pod_files, project};
use crate::model::layout::{HANDED_BACK, VOL_DATA};
use crate::model::{Layout, NodePath, PathKind, PodRef};
use crate::store;

/// Renames even if a flag pins the entry or its folder, or the new folder is another quota's. The flags stay as they
/// were.
pub fn rename(from: &Dir, name: &OsStr, to: &Dir, new_name: &OsStr) -> io::Result<()> {
    let despite_flags = || match from.rename(name, to, new_name) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            let files = [from.open_plain(name), from.open_plain(""), to.open_plain("")].into_iter().flatten();
            let unpinned: Vec<_> = files.filter_map(|file| flags::unpin(file).ok()?).collect();
            let renamed = from.rename(name, to, new_name);
            unpinned.into_iter().try_for_each(flags::Unpinned::pin_again).and(renamed)
        }
        renamed => renamed,
    };
    match despite_flags() {
        Err(error) if error.kind() == ErrorKind::CrossesDevices && from.shares_a_mount_with(to)? => {
            project::admitting_all(&to.open_plain("")?, despite_flags)
        }
        renamed => renamed,
    }
}

pub fn move_to_quarantine(layout: &Layout, pod: &PodRef, from: &Dir, name: &OsStr) -> io::Result<()> {
    let item = store::quarantine::prepare(layout, pod, from.path().join(name))?;
    rename(from, name, &item, store::quarantine::DATA.as_ref()).inspect_err(|_| drop(store::quarantine::discard(&item)))
}

pub fn quarantine(layout: &Layout, pod: &PodRef, relative: &Path) -> io::Result<bool> {
    let (parent, name) = Dir::trusted(&layout.pods)?.open(&pod.uid)?.parent_of(relative)?;
    if !PathKind::of(relative).is_mount_point() {
        return move_to_quarantine(layout, pod, &parent, name).map(|()| true);
    }
    match parent.open(name).and_then(|mount_point| mount_point.is_empty()) {
        Err(error) if error.kind() == ErrorKind::CrossesDevices => Ok(false),
        Ok(true) => Ok(false),
        is_empty => {
            is_empty?;
            move_to_quarantine(layout, pod, &parent, name)?;
            // Whether the kubelet removes this one shows whether it still tracks the volume.
            let _ = parent.make(name, 0o750);
            Ok(true)
        }
    }
}

pub fn clear_flags(layout: &Layout, uid: &str) -> io::Result<bool> {
    let parked = store::parked::list(layout)?.into_iter().filter(|parked| parked.uid == uid);
    let pod_dirs = parked.map(|parked| (parked.path(layout), parked.relative()));
    let mut changed = false;
    for (home, relative) in pod_dirs.chain([(layout.pod(uid), NodePath::default())]) {
        pod_files::each(&home, &relative, |dir, name, file| {
            let has_other_names = file.metadata().map(|file| file.is_file() && file.nlink() > 1)?;
            if let Some(unpinned) = flags::unpin(file).doing("clear the flags of", dir.path().join(name))? {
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

/// The kubelet deletes any folder in `pods` that is no pod's.
pub fn hand_back(layout: &Layout, uid: &str, scratch: &NodePath) -> io::Result<bool> {
    let pods = Dir::trusted(&layout.pods)?;
    let (from, name) = match scratch.strip_prefix(&layout.pods) {
        Ok(relative) if !scratch.starts_with(&layout.store) => pods.parent_of(relative)?,
        _ => Dir::trusted_parent_of(scratch)?,
    };
    if !from.has(name)? || mountinfo::of_volumes(layout)?.within(scratch).next().is_some() {
        return Ok(false);
    }
    // A level down, so that no name which the pod chose is taken for part of a pod's folder.
    let bin = store::home::new_folder(layout, &pods, format!("{uid}{HANDED_BACK}{:08x}", fastrand::u32(..)).as_ref())?;
    rename(&from, name, &bin, "scratch".as_ref()).map(|()| true)
}

pub fn restore_vol_data(layout: &Layout, uid: &str, volume: &Path, content: &str) -> io::Result<bool> {
    let folder = Dir::trusted(&layout.pods)?.open(uid)?.open(volume)?;
    if store::vol_data::read(&folder, "".as_ref())?.is_some() {
        return Ok(false);
    }
    folder.write(VOL_DATA, content.as_bytes(), true).map(|()| true)
}
