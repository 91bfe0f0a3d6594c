//! Closes the gap between the kubelet's last call and its delete, in which a host agent could still mount something
//! in an emptyDir. The folder is parked though it holds no mount, and handed back once the kubelet has deleted the
//! stand-in.

use std::io;
use std::path::Path;

use super::{parking, stand_in};
use crate::kernel::walk::{Next, walk};
use crate::kernel::{Dir, Kind, flags, if_present};
use crate::model::layout::EMPTY_DIR;
use crate::model::{Layout, NodePath, Parked, ParkedAs};
use crate::store::markers;

/// The kubelet deletes what is handed back in its main loop, and up to two seconds late. More than this would hold up
/// other pods, or have another one evicted for the room.
const MOST_ENTRIES: usize = 256;
const MOST_BYTES: u64 = 16 << 20;

/// Seals the pod's small emptyDirs on disk, and says whether there were any.
pub fn seal(layout: &Layout, uid: &str) -> io::Result<bool> {
    let Some(pod) = Dir::trusted(&layout.pods)?.try_open(uid)? else { return Ok(false) };
    let Some(plugin) = pod.try_open(Path::new("volumes").join(EMPTY_DIR))? else { return Ok(false) };
    let mut has_sealed = false;
    for name in plugin.folders()? {
        let Some(volume) = plugin.try_open(&name)? else { continue };
        if markers::is_set(&pod, EMPTY_DIR.as_ref(), &name)? && if_present(is_quick_to_delete(volume))? == Some(true) {
            let sealed = parking::set_aside(layout, uid, &NodePath::from(EMPTY_DIR).join(&name), ParkedAs::Sealed);
            if let Some(sealed) = if_present(sealed)? {
                has_sealed = true;
                stand_in::leave(layout, &sealed, false)?;
            }
        }
    }
    Ok(has_sealed)
}

/// One that a flag pins is left to the kubelet's failure, and so to the repair that reports it.
fn is_quick_to_delete(volume: Dir) -> io::Result<bool> {
    let (mut entries, mut bytes) = (0, 0);
    if flags::is_pinned(&volume.open_plain("")?) || volume.has_more_than(MOST_ENTRIES)? {
        return Ok(false);
    }
    walk(volume, |dir, entry| {
        entries += 1;
        if entry.kind != Kind::Other {
            let Ok(file) = dir.open_plain(&entry.name) else { return Ok(Next::Stop) };
            bytes += file.metadata()?.len();
            let is_crowded = entry.kind == Kind::Dir && dir.open(&entry.name)?.has_more_than(MOST_ENTRIES)?;
            if flags::is_pinned(&file) || is_crowded {
                return Ok(Next::Stop);
            }
        }
        Ok(if entries > MOST_ENTRIES || bytes > MOST_BYTES { Next::Stop } else { Next::Enter })
    })
}

/// Hands a sealed volume to the kubelet, if that has just deleted what stood in for it. One that has got a mount
/// after all stays, like any parked volume.
pub fn release(layout: &Layout, sealed: &Parked) -> io::Result<bool> {
    let has_stand_in = Dir::trusted(&layout.pods)?.has(Path::new(&sealed.uid).join(sealed.relative()))?;
    Ok(!has_stand_in && markers::is_torn_down(layout, sealed)? && parking::release(layout, sealed)?)
}
