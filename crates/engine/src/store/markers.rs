//! The kubelet's `ready` markers. It makes one when it has set a scratch volume up, and removing it is the first step
//! of the teardown.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::kernel::{Dir, if_present};
use planner::model::{EMPTY_DIR, Layout, Parked};

fn marker(plugin: &OsStr, volume: &OsStr) -> PathBuf {
    let mut name = OsString::from(if plugin == EMPTY_DIR { "" } else { "wrapped_" });
    name.push(volume);
    Path::new("plugins").join(EMPTY_DIR).join(name)
}

/// `pod` is the pod's folder.
pub fn is_set(pod: &Dir, plugin: &OsStr, volume: &OsStr) -> io::Result<bool> {
    pod.has(marker(plugin, volume))
}

/// When the last marker went, if this volume's is among them.
pub fn gone_since(pod: &Dir, plugin: &OsStr, volume: &OsStr) -> io::Result<Option<SystemTime>> {
    if is_set(pod, plugin, volume)? {
        return Ok(None);
    }
    let markers = if_present(pod.open_plain(Path::new("plugins").join(EMPTY_DIR)))?;
    markers
        .map_or(Ok(SystemTime::UNIX_EPOCH), |markers| {
            markers.metadata()?.modified()
        })
        .map(Some)
}

/// The same for `PLUGIN/NAME`.
pub fn gone_since_of(pod: &Dir, volume: &Path) -> io::Result<Option<SystemTime>> {
    let (plugin, name) = volume
        .parent()
        .zip(volume.file_name())
        .ok_or(io::ErrorKind::InvalidInput)?;
    gone_since(pod, plugin.as_os_str(), name)
}

/// Whether each of the parked volumes has a marker that was made after `time`.
pub fn are_newer(layout: &Layout, parked: &Parked, time: SystemTime) -> io::Result<bool> {
    let Some(pod) = if_present(Dir::trusted(layout.pod(&parked.uid)))? else {
        return Ok(false);
    };
    let volumes = super::parked::volumes(layout, parked)?;
    for volume in &volumes {
        let Some(marker) = if_present(pod.open_plain(marker(parked.plugin(), volume)))? else {
            return Ok(false);
        };
        if marker.metadata()?.modified()? <= time {
            return Ok(false);
        }
    }
    Ok(!volumes.is_empty())
}

/// Whether the kubelet has been through the teardown of what is parked, and so would not expect it back.
pub fn is_torn_down(layout: &Layout, parked: &Parked) -> io::Result<bool> {
    let Some(pod) = if_present(Dir::trusted(&layout.pods)?.open(&parked.uid))? else {
        return Ok(true);
    };
    let volumes = super::parked::volumes(layout, parked)?;
    for volume in &volumes {
        if is_set(&pod, parked.plugin(), volume)? {
            return Ok(false);
        }
    }
    Ok(!volumes.is_empty())
}
