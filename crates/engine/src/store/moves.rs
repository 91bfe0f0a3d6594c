//! The moves into and out of the janitor's own folder. None overwrites or deletes anything.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::process::Command;

use super::{dirs, quarantine};
use crate::kernel::{Dir, IoContext, flags, mountinfo, project};
use planner::model::{HANDED_BACK, ItemId, Layout, NodePath, PodRef, printable};

/// Renames even if a flag pins the entry or its folder, or the new folder is another quota's. The flags stay as they
/// were.
pub fn rename(from: &Dir, name: &OsStr, to: &Dir, new_name: &OsStr) -> io::Result<()> {
    let despite_flags = || match from.rename(name, to, new_name) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            let files = [
                from.open_plain(name),
                from.open_plain(""),
                to.open_plain(""),
            ]
            .into_iter()
            .flatten();
            let unpinned: Vec<_> = files.filter_map(|file| flags::unpin(file).ok()?).collect();
            let renamed = from.rename(name, to, new_name);
            unpinned
                .into_iter()
                .try_for_each(flags::Unpinned::pin_again)
                .and(renamed)
        }
        renamed => renamed,
    };
    match despite_flags() {
        Err(error)
            if error.kind() == ErrorKind::CrossesDevices && from.shares_a_mount_with(to)? =>
        {
            project::admitting_all(&to.open_plain("")?, despite_flags)
        }
        renamed => renamed,
    }
}

pub fn move_to_quarantine(
    layout: &Layout,
    pod: &PodRef,
    from: &Dir,
    name: &OsStr,
    id: &ItemId,
) -> io::Result<()> {
    let item = quarantine::prepare(layout, pod, from.path().join(name), id)?;
    rename(from, name, &item, quarantine::DATA.as_ref())
        .inspect_err(|_| _ = quarantine::discard(&item))
}

/// The kubelet deletes any folder in `pods` that is no pod's.
pub fn hand_back(layout: &Layout, uid: &str, scratch: &NodePath) -> io::Result<bool> {
    let pods = Dir::trusted(&layout.pods)?;
    let ((from, name), around) = match scratch.strip_prefix(&layout.pods) {
        Ok(relative) if !scratch.starts_with(&layout.store) => (
            pods.parent_of(relative)?,
            layout.pods.join(relative.iter().next().unwrap_or_default()),
        ),
        _ => (
            Dir::trusted_parent_of(scratch)?,
            scratch.parent().unwrap_or(scratch).into(),
        ),
    };
    if !from.has(name)? || mountinfo::of_folders(layout, &[&around])?.has_any_within(scratch) {
        return Ok(false);
    }
    // A level down, so that no name which the pod chose is taken for part of a pod's folder.
    let bin = dirs::new_folder(
        layout,
        &pods,
        format!("{uid}{HANDED_BACK}{:08x}", fastrand::u32(..)).as_ref(),
    )?;
    rename(&from, name, &bin, "scratch".as_ref()).map(|()| true)
}

/// Hands an item that an operator no longer wants to the kubelet, which deletes it.
pub fn discard(layout: &Layout, item: &NodePath) -> io::Result<()> {
    match hand_back(layout, "dropped", item)? {
        true => Ok(()),
        false => Err(io::Error::other(
            "something is mounted in it, and would be deleted through; unmount that first",
        )),
    }
}

/// Only an empty folder at `to` is replaced.
pub fn move_out(layout: &Layout, from: &Dir, name: &OsStr, to: &NodePath) -> io::Result<()> {
    let (parent, new_name) = to
        .parent()
        .zip(to.file_name())
        .ok_or(ErrorKind::InvalidInput)?;
    let parent = match parent.strip_prefix(&layout.pods) {
        Ok(relative) => Dir::trusted(&layout.pods)?.create(relative)?,
        Err(_) => Dir::trusted(parent)?,
    };
    let _ = parent.remove_empty(new_name);
    match rename(from, name, &parent, new_name) {
        Err(error) if error.kind() == ErrorKind::CrossesDevices => {
            copy_out(layout, &from.path().join(name), &parent, new_name)
        }
        renamed => renamed,
    }
}

/// The original goes only once the whole copy is on its disk, under its name.
fn copy_out(layout: &Layout, item: &NodePath, parent: &Dir, name: &OsStr) -> io::Result<()> {
    if mountinfo::of_volumes(layout)?.has_any_within(item) {
        return Err(io::Error::other(
            "something is mounted in it, so it can only be moved within its filesystem",
        ));
    }
    if parent.has(name)? {
        return Err(ErrorKind::AlreadyExists).doing("create", parent.path().join(name));
    }
    let draft = format!(".cri-janitor-{:08x}", fastrand::u32(..));
    let copy = parent.path().join(&draft);
    // It keeps owners, modes, times, links and attributes, and follows no symlink.
    let copied = Command::new("cp")
        .args(["-a", "--"])
        .args([&**item, &*copy])
        .output()
        .doing("run", "cp")?;
    if !copied.status.success() {
        let why = printable(
            copied
                .stderr
                .split(|byte| *byte == b'\n')
                .next()
                .unwrap_or_default(),
        );
        return Err(io::Error::other(format!(
            "{why}; the item stays, and what was copied of it is at {copy}"
        )));
    }
    parent.rename(draft.as_ref(), parent, name)?;
    nix::unistd::syncfs(parent.open_plain("")?).doing("sync", parent.path())?;
    discard(layout, item)
}
