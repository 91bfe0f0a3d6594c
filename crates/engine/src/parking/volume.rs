//! The renames that park one volume, put it back and release it.
//!
//! Each step is one rename on the node's own filesystem, so it is whole after any crash, and no
//! mount of the pod can block it.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::placeholder;
use crate::kernel::{Dir, if_present, mountinfo};
use crate::kubelet::Kubelet;
use crate::store;
use crate::store::moves::{hand_back, move_to_quarantine, rename};
use planner::model::{
    EMPTY_DIR, ItemId, Layout, Mount, MountTable, NodePath, ParkProof, Parked, ParkedAs, PodRef,
};

/// `folder` is below the pod's `volumes`.
pub fn park(layout: &Layout, folder: &NodePath, proof: &ParkProof) -> io::Result<bool> {
    let kind = if matches!(proof, ParkProof::Deleting(_)) {
        ParkedAs::Displaced
    } else {
        ParkedAs::Parked
    };
    let parked = move_out_of_pod(layout, proof.uid(), folder, kind)?;
    if let Err(error) = placeholder::leave(layout, &parked) {
        tracing::warn!(%error, "a volume is parked without a placeholder");
    }
    Ok(true)
}

fn move_out_of_pod(
    layout: &Layout,
    uid: &str,
    folder: &NodePath,
    kind: ParkedAs,
) -> io::Result<Parked> {
    // Only a missing volume may read as nothing to do.
    let parking_dir = store::dirs::create(layout, &layout.parked()).map_err(io::Error::other)?;
    let origin = NodePath::from(uid).join("volumes").join(folder);
    let time = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_nanos();
    let parked = Parked {
        uid: uid.into(),
        time,
        kind,
        origin: folder.clone(),
    };
    let (plugin_dir, volume) = Dir::trusted(&layout.pods)?.parent_of(&origin)?;
    rename(
        &plugin_dir,
        volume,
        &parking_dir,
        OsStr::new(&parked.name()),
    )
    .map(|()| parked)
}

pub fn put_back(layout: &Layout, pod: &PodRef, parked: &Parked) -> io::Result<bool> {
    let parking_dir = Dir::trusted(layout.parked())?;
    let name = OsString::from(parked.name());
    if !parking_dir.has(&name)? {
        return Ok(false);
    }
    let back = PutBack {
        layout,
        pod,
        mounts: mountinfo::of_volumes(layout)?,
    };
    let is_pinned = back
        .mounts
        .within(&parked.path(layout))
        .any(|mount| mount.point.parent() == Some(&parked.path(layout)));
    let is_replaced = is_replaced(layout, parked)?;
    if is_replaced {
        tracing::info!(%pod, "the kubelet has made a new emptyDir for the pod, so its old one stays parked");
    } else if parked.volume().is_some() || is_pinned {
        back.move_back(&parking_dir, &name, &parked.origin)?;
    } else {
        // The mount that made the whole folder move is gone, as after a reboot. So each volume is judged by itself.
        let plugin = parking_dir.open(&name)?;
        plugin
            .folders()?
            .iter()
            .try_for_each(|volume| back.move_back(&plugin, volume, &parked.origin.join(volume)))?;
        let _ = parking_dir.remove_empty(&name);
    }
    if parking_dir.has(&name)? {
        let rest = Parked {
            kind: ParkedAs::Displaced,
            ..parked.clone()
        };
        rename(&parking_dir, &name, &parking_dir, rest.name().as_ref())?;
    }
    Ok(!is_replaced)
}

/// Whether the kubelet has torn the emptyDir down and set it up anew, as for a static pod that was removed and added
/// again. A kubelet also makes a new marker when it starts and misses the volume, so only one that has run throughout
/// counts.
fn is_replaced(layout: &Layout, parked: &Parked) -> io::Result<bool> {
    let parked_at = UNIX_EPOCH + Duration::from_nanos(parked.time.try_into().unwrap_or(u64::MAX));
    if parked.plugin() != EMPTY_DIR || !store::markers::are_newer(layout, parked, parked_at)? {
        return Ok(false);
    }
    let age = Kubelet::find()?.and_then(|kubelet| kubelet.age());
    Ok(age.is_some_and(|age| SystemTime::now() - age < parked_at))
}

/// Hands it to the kubelet to delete, unless it holds a mount.
pub fn release(layout: &Layout, parked: &Parked) -> io::Result<bool> {
    let is_released = hand_back(layout, &parked.uid, &parked.path(layout))?;
    if is_released {
        placeholder::remove_links_to(layout, parked)?;
    }
    Ok(is_released)
}

struct PutBack<'a> {
    layout: &'a Layout,
    pod: &'a PodRef,
    mounts: MountTable,
}

impl PutBack<'_> {
    /// `origin` is below the pod's `volumes`.
    fn move_back(&self, from: &Dir, name: &OsStr, origin: &NodePath) -> io::Result<()> {
        let place = NodePath::from(&self.pod.uid).join("volumes").join(origin);
        // The kubelet has mounted this volume anew, and what is parked is only its old mount point.
        if self
            .mounts
            .at(&self.layout.pods.join(&place))
            .any(Mount::is_memory_volume)
            && !self.mounts.has_any_within(&from.path().join(name))
        {
            return Ok(());
        }
        let (parent, volume) = place
            .parent()
            .zip(place.file_name())
            .ok_or(ErrorKind::InvalidInput)?;
        let plugin_dir = Dir::trusted(&self.layout.pods)?.create(parent)?;
        // The kubelet or a host agent may make the folder anew at any moment.
        let mut tries = 0;
        loop {
            match rename(from, name, &plugin_dir, volume) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists && tries < 100 => {
                    if_present(self.make_way(&plugin_dir, volume, origin))?;
                    tries += 1;
                }
                renamed => return renamed,
            }
        }
    }

    fn make_way(&self, plugin_dir: &Dir, name: &OsStr, origin: &NodePath) -> io::Result<()> {
        match plugin_dir.try_open(name)? {
            Some(plugin) if origin.as_os_str() == EMPTY_DIR => {
                placeholder::remove_old(&plugin, |_| true)?
            }
            Some(_) => {}
            None => placeholder::remove_old(plugin_dir, |entry| entry == name)?,
        }
        if plugin_dir.remove_empty(name).is_ok() || !plugin_dir.has(name)? {
            return Ok(());
        }
        // Files in a new emptyDir were meant for the parked one. Anything else is the kubelet's, and holds secrets.
        let has_mounts =
            mountinfo::of_volumes(self.layout)?.has_any_within(&plugin_dir.path().join(name));
        match origin.starts_with(EMPTY_DIR) && !has_mounts {
            true => {
                let id = ItemId::new(SystemTime::now(), &plugin_dir.path().join(name));
                move_to_quarantine(self.layout, self.pod, plugin_dir, name, &id)?;
                tracing::warn!(pod = %self.pod, "files that took the place of a parked volume are in quarantine, as item {id}");
                Ok(())
            }
            false => {
                move_out_of_pod(self.layout, &self.pod.uid, origin, ParkedAs::Displaced).map(drop)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use planner::model::Pod;
    use planner::model::Stopped;

    #[test]
    fn what_is_written_in_a_parked_volumes_place_is_kept() {
        let root = tempfile::tempdir().unwrap();
        let layout = Layout::at(root.path());
        let pod = PodRef::unnamed("u");
        let folder = NodePath::from(EMPTY_DIR).join("v");
        let volume = layout.pod("u").join("volumes").join(&folder);
        let write = |text| {
            fs::create_dir_all(&volume)
                .and_then(|()| fs::write(volume.join("file"), text))
                .unwrap()
        };
        write("original");
        let stopped = Stopped::check(&Pod {
            id: pod.clone(),
            ..Pod::default()
        })
        .unwrap();
        assert!(park(&layout, &folder, &ParkProof::Stopped(stopped)).unwrap() && !volume.exists());
        write("meanwhile");

        let [parked] = &store::parked::list(&layout).unwrap()[..] else {
            panic!("one is parked")
        };
        assert!(put_back(&layout, &pod, parked).unwrap());
        assert!(!put_back(&layout, &pod, parked).unwrap());
        assert_eq!(fs::read_to_string(volume.join("file")).unwrap(), "original");
        let kept = &store::quarantine::list(&layout).unwrap()[0];
        assert_eq!(
            fs::read_to_string(kept.path.join("file")).unwrap(),
            "meanwhile"
        );
    }
}
