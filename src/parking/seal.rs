//! Closes the gap between the kubelet's last call and its delete, in which a host agent could still mount something
//! in an emptyDir. The folder is parked though it holds no mount, and handed back once the kubelet has deleted the
//! placeholder. Every healthy pod passes through this, so it leaves no event and no line in the action log.

use std::io;
use std::path::Path;

use super::{placeholder, volume};
use crate::kernel::walk::{Next, walk};
use crate::kernel::{Dir, Kind, flags, if_present};
use crate::model::{EMPTY_DIR, Layout, NodePath, Parked, ParkedAs, Stopped};
use crate::store::{markers, parked};

/// The kubelet deletes what is handed back in its main loop, and up to two seconds late. More than this would hold up
/// other pods, or have another one evicted for the room.
const MOST_ENTRIES: usize = 256;
const MOST_BYTES: u64 = 16 << 20;

/// Seals the pod's small emptyDirs on disk, and says whether there were any.
pub fn seal(layout: &Layout, stopped: &Stopped) -> io::Result<bool> {
    let uid = stopped.uid();
    let Some(pod) = Dir::trusted(&layout.pods)?.try_open(uid)? else { return Ok(false) };
    let Some(plugin) = pod.try_open(Path::new("volumes").join(EMPTY_DIR))? else { return Ok(false) };
    let mut has_sealed = false;
    for name in plugin.folders()? {
        let Some(volume) = plugin.try_open(&name)? else { continue };
        if markers::is_set(&pod, EMPTY_DIR.as_ref(), &name)? && if_present(is_quick_to_delete(volume))? == Some(true) {
            let sealed = volume::move_out_of_pod(layout, uid, &NodePath::from(EMPTY_DIR).join(&name), ParkedAs::Sealed);
            if let Some(sealed) = if_present(sealed)? {
                has_sealed = true;
                placeholder::leave(layout, &sealed, false)?;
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

/// Releases what can be, and says whether any is left.
pub fn release_all(layout: &Layout) -> io::Result<bool> {
    let mut any_left = false;
    for sealed in parked::list(layout)?.iter().filter(|parked| parked.kind == ParkedAs::Sealed) {
        any_left |= !release(layout, sealed).unwrap_or(false);
    }
    Ok(any_left)
}

/// Hands a sealed volume to the kubelet, if that has just deleted what stood in for it. One that has got a mount
/// after all stays, like any parked volume.
pub fn release(layout: &Layout, sealed: &Parked) -> io::Result<bool> {
    let has_placeholder = Dir::trusted(&layout.pods)?.has(Path::new(&sealed.uid).join(sealed.relative()))?;
    Ok(!has_placeholder && markers::is_torn_down(layout, sealed)? && volume::release(layout, sealed)?)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::model::{Pod, PodRef};

    struct Node {
        layout: Layout,
        volume: NodePath,
        marker: NodePath,
        _root: tempfile::TempDir,
    }

    fn stopped() -> Stopped {
        Stopped::check(&Pod { id: PodRef::unnamed("u"), ..Pod::default() }).unwrap()
    }

    fn with_files(count: usize, bytes: u64) -> Node {
        let root = tempfile::tempdir().unwrap();
        let layout = Layout::at(root.path());
        let [volume, marker] = ["volumes", "plugins"].map(|top| layout.pod("u").join(top).join(EMPTY_DIR).join("v"));
        [&volume, &marker].into_iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
        (0..count).for_each(|name| fs::File::create(volume.join(name.to_string())).unwrap().set_len(bytes).unwrap());
        Node { layout, volume, marker, _root: root }
    }

    #[test]
    fn only_what_the_kubelet_deletes_at_once_is_sealed() {
        for (count, bytes, is_sealed) in [(MOST_ENTRIES, 1, true), (MOST_ENTRIES + 1, 0, false), (2, MOST_BYTES, false)]
        {
            let node = with_files(count, bytes);
            assert_eq!(seal(&node.layout, &stopped()).unwrap(), is_sealed, "{count} of {bytes}");
            assert_eq!(node.volume.is_symlink(), is_sealed);
            assert!(node.volume.join("0").exists());
        }
    }

    #[test]
    fn it_is_released_only_when_both_its_marker_and_its_stand_in_are_gone() {
        let steps: [fn(&Node) -> io::Result<()>; 2] =
            [|node| fs::remove_dir(&node.marker), |node| fs::remove_file(&node.volume)];
        for [first, second] in [steps, [steps[1], steps[0]]] {
            let node = with_files(1, 0);
            seal(&node.layout, &stopped()).unwrap();
            let sealed = parked::list(&node.layout).unwrap().remove(0);
            first(&node).unwrap();
            assert!(!release(&node.layout, &sealed).unwrap());
            second(&node).unwrap();
            assert!(release(&node.layout, &sealed).unwrap());
        }
    }
}
