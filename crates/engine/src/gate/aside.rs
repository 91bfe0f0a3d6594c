//! Takes a volume's path away while the kubelet deletes it, so that nothing can be mounted in it any more.
//!
//! The kubelet has the volume open by then, and its delete follows the folder through a rename. It goes on in the
//! kubelet's own goroutine, at the usual speed, and ends well when it finds the name gone.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};

use crate::kernel::Dir;
use crate::kernel::fanotify::{Listener, Mark};
use crate::store::{dirs, moves};
use planner::model::{INTERRUPTED_DELETE, Layout};

const DELETING: &str = ".deleting-";
/// Go's RemoveAll opens a folder by its name again after this many entries.
const BATCH: usize = 1024;

/// Renames the volume within its plugin's folder, and calls `is_safe` with the new name. Returns that answer.
pub fn move_aside(
    listener: &Listener,
    layout: &Layout,
    plugin: &Dir,
    volume: &OsStr,
    is_safe: impl FnOnce(&OsStr) -> io::Result<bool>,
) -> io::Result<bool> {
    if [DELETING, INTERRUPTED_DELETE]
        .iter()
        .any(|suffix| volume.to_string_lossy().contains(suffix))
    {
        return Ok(true);
    }
    let mut aside = OsString::from(volume);
    aside.push(format!("{DELETING}{:08x}", fastrand::u32(..)));
    let is_crowded = plugin.open(volume)?.has_more_than(BATCH - 1)?;
    let moved = if is_crowded {
        wrap(listener, layout, plugin, volume, &aside)
    } else {
        moves::rename(plugin, volume, plugin, &aside)
    };
    // A full disk can refuse even that, and only this delete may make room on it.
    if moved.is_err() {
        return Ok(true);
    }
    let is_safe = is_safe(&aside)?;
    if is_safe && is_crowded {
        // The kubelet comes back by the old name, and finds the wrapper. With its one entry, that can be moved aside.
        plugin.rename(&aside, plugin, volume)?;
    }
    Ok(is_safe)
}

/// Moves the volume into a new folder.
fn wrap(
    listener: &Listener,
    layout: &Layout,
    plugin: &Dir,
    volume: &OsStr,
    wrapper: &OsStr,
) -> io::Result<()> {
    let wrap = || {
        let folder = dirs::new_folder(layout, plugin, wrapper)?;
        listener.mark(&plugin.path().join(wrapper), Mark::OpensAndCloses)?;
        moves::rename(plugin, volume, &folder, wrapper)
    };
    wrap().inspect_err(|_| _ = plugin.remove_empty(wrapper))
}

/// For a volume that the kubelet has closed. What it could not delete gets the name by which a sweep knows it.
pub fn clear_up(plugin: &Dir, volume: &OsStr) -> io::Result<()> {
    let Some((name, suffix)) = volume
        .to_str()
        .and_then(|volume| volume.rsplit_once(DELETING))
    else {
        return Ok(());
    };
    match plugin.remove_empty(volume) {
        // An immutable folder refuses before it tells whether it is empty.
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::DirectoryNotEmpty | ErrorKind::PermissionDenied
            ) =>
        {
            moves::rename(
                plugin,
                volume,
                plugin,
                format!("{name}{INTERRUPTED_DELETE}{suffix}").as_ref(),
            )
        }
        removed => removed,
    }
}
