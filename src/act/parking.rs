//! Safety rule 3. Each step is one rename on the node's own filesystem, so it is whole after any crash, and no
//! mount of the pod can block it.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::time::{SystemTime, UNIX_EPOCH};

use super::folders::{move_to_quarantine, rename};
use crate::kernel::{Dir, if_present, mountinfo};
use crate::model::layout::EMPTY_DIR;
use crate::model::{Layout, NodePath, Parked, PodRef};
use crate::store;

/// `folder` is below the pod's `volumes`.
pub fn park(layout: &Layout, uid: &str, folder: &NodePath) -> io::Result<bool> {
    set_aside(layout, uid, folder, true)
}

pub fn put_back(layout: &Layout, pod: &PodRef, parked: &Parked) -> io::Result<bool> {
    let (lot, name) = (Dir::trusted(layout.parked())?, parked.name());
    if !lot.has(&name) {
        return Ok(false);
    }
    let origin = NodePath::from(&pod.uid).join(parked.relative());
    let (parent, volume) = origin.parent().zip(origin.file_name()).ok_or(ErrorKind::InvalidInput)?;
    let home = Dir::trusted(layout.pods())?.create(parent)?;
    // The kubelet or a host agent may make the folder anew at any moment.
    let mut tries = 0;
    loop {
        match rename(&lot, OsStr::new(&name), &home, volume) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists && tries < 100 => {
                if_present(make_way(layout, pod, parked, &home, volume))?;
                tries += 1;
            }
            renamed => return renamed.map(|()| true),
        }
    }
}

fn make_way(layout: &Layout, pod: &PodRef, parked: &Parked, home: &Dir, volume: &OsStr) -> io::Result<()> {
    if home.remove_empty(volume).is_ok() {
        return Ok(());
    }
    // Files in a new emptyDir were meant for the parked one. Anything else is the kubelet's, and holds secrets.
    let has_mounts = mountinfo::own()?.within(&home.path().join(volume)).next().is_some();
    match parked.origin.starts_with(EMPTY_DIR) && !has_mounts {
        true => move_to_quarantine(layout, pod, home, volume),
        false => set_aside(layout, &pod.uid, &parked.origin, false).map(drop),
    }
}

fn set_aside(layout: &Layout, uid: &str, folder: &NodePath, put_back: bool) -> io::Result<bool> {
    let lot = store::parked::create(layout).map_err(io::Error::other)?;
    let origin = NodePath::from(uid).join("volumes").join(folder);
    let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
    let parked = Parked { uid: uid.into(), time, put_back, origin: folder.clone() };
    let (home, volume) = Dir::trusted(layout.pods())?.parent_of(&origin)?;
    rename(&home, volume, &lot, OsStr::new(&parked.name())).map(|()| true)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn what_is_written_in_a_parked_volumes_place_is_kept() {
        let root = tempfile::tempdir().unwrap();
        let (layout, pod) = (Layout { root: root.path().into() }, PodRef { uid: "u".into(), ..PodRef::default() });
        let folder = NodePath::from(EMPTY_DIR).join("v");
        let volume = layout.pod("u").join("volumes").join(&folder);
        let write = |text| fs::create_dir_all(&volume).and_then(|()| fs::write(volume.join("file"), text)).unwrap();
        write("original");
        assert!(park(&layout, "u", &folder).unwrap() && !volume.exists());
        write("meanwhile");

        let [parked] = &store::parked::list(&layout).unwrap()[..] else { panic!("one is parked") };
        assert!(put_back(&layout, &pod, parked).unwrap());
        assert!(!put_back(&layout, &pod, parked).unwrap());
        assert_eq!(fs::read_to_string(volume.join("file")).unwrap(), "original");
        let kept = &store::quarantine::list(&layout).unwrap()[0];
        assert_eq!(fs::read_to_string(kept.path.join("file")).unwrap(), "meanwhile");
    }
}
