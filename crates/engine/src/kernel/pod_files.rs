//! The files that the kubelet will delete when a pod ends.

use std::ffi::OsStr;
use std::fs::File;
use std::io;

use super::walk::{Next, walk};
use super::{Dir, Kind, if_present};
use planner::model::{NodePath, PathKind};

/// Calls `visit` with each such file or folder in `pod_dir`, and `pod_dir` itself, until it returns false. `relative` is
/// where `pod_dir` belongs in the pod's folder. What lies under a persistent volume's mount point is not scratch.
pub fn each(
    pod_dir: &NodePath,
    relative: &NodePath,
    mut visit: impl FnMut(&Dir, &OsStr, File) -> io::Result<bool>,
) -> io::Result<()> {
    let (Some(parent), Some(name)) = (pod_dir.parent(), pod_dir.file_name()) else {
        return Ok(());
    };
    let Some(parent) = if_present(Dir::trusted(parent))? else {
        return Ok(());
    };
    let (Ok(top), Ok(file)) = (parent.open(name), parent.open_plain(name)) else {
        return Ok(());
    };
    visit(&parent, name, file)?;
    let walked = walk(top, |dir, entry| {
        let Some(Ok(file)) = (entry.kind != Kind::Other).then(|| dir.open_plain(&entry.name))
        else {
            return Ok(Next::Skip);
        };
        let place = || {
            PathKind::of(
                &relative
                    .join(dir.path().strip_prefix(pod_dir).unwrap_or(pod_dir))
                    .join(&entry.name),
            )
        };
        Ok(match visit(dir, &entry.name, file)? {
            false => Next::Stop,
            true if entry.kind == Kind::Dir && !place().is_mount_point() => Next::Enter,
            true => Next::Skip,
        })
    });
    if_present(walked).map(drop)
}
