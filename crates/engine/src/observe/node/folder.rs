//! Reads a pod's folder on the node's own disk. No mount is entered, so nothing here can hang on one.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;

use crate::kernel::{Dir, if_present};
use crate::store::{markers, vol_data};
use planner::model::{
    CSI, CsiVolume, Folder, INTERRUPTED_DELETE, Layout, MountTable, NodePath, Pod, VOL_DATA,
    VolData, Volume, VolumeKind, is_scratch_plugin,
};

pub struct Reader<'a> {
    layout: &'a Layout,
    state_dir: &'a Path,
    /// It matters only to a pod with a CSI volume.
    staged: io::Result<HashSet<VolData>>,
}

impl<'a> Reader<'a> {
    pub fn new(layout: &'a Layout, state_dir: &'a Path, mounts: &MountTable) -> Self {
        let describe = |point: &NodePath| {
            let Some(beside) = point
                .strip_prefix(layout.staging())
                .ok()
                .and_then(Path::parent)
            else {
                return Ok(None);
            };
            match vol_data::read(&Dir::trusted(layout.staging())?, beside) {
                // It lies in another mount, so it is a copy that a volume holds.
                Err(error) if error.kind() == io::ErrorKind::CrossesDevices => Ok(None),
                read => read,
            }
        };
        let staging = mounts
            .within(&layout.staging())
            .filter(|mount| mount.point.ends_with("globalmount"));
        Self {
            layout,
            state_dir,
            staged: staging
                .filter_map(|mount| describe(&mount.point).transpose())
                .collect(),
        }
    }

    pub fn read(&self, pod: &mut Pod) {
        let read = self.folder(pod);
        pod.teardown_begun = read
            .as_ref()
            .is_ok_and(|(_, teardown_begun)| *teardown_begun);
        pod.folder = read.map(|(folder, _)| folder).into();
    }

    /// Also says whether the kubelet has begun to tear it down.
    fn folder(&self, pod: &Pod) -> io::Result<(Option<Folder>, bool)> {
        let mut teardown_begun = false;
        for parked in &pod.parked {
            teardown_begun |= markers::is_torn_down(self.layout, parked)?;
        }
        let Some(top) =
            if_present(Dir::trusted(&self.layout.pods).and_then(|pods| pods.open(&pod.id.uid)))?
        else {
            return Ok((None, teardown_begun));
        };
        let mut folder = Folder::default();
        let has_run = top.has("containers")? || top.has("etc-hosts")?;
        for (plugin, dir) in subfolders(top.try_open("volumes")?)? {
            for name in if_present(dir.folders())?.unwrap_or_default() {
                let relative = NodePath::from("volumes").join(&plugin).join(&name);
                let (kind, mount_point) = if is_scratch_plugin(&plugin) {
                    let marker_gone = markers::gone_since(&top, &plugin, &name)?;
                    // During its first set-up a volume has no marker either, and nothing in it.
                    let was_used = is_empty(&dir, &name)? != Some(true);
                    let is_leftover = name.to_string_lossy().contains(INTERRUPTED_DELETE);
                    teardown_begun |= has_run && was_used && !is_leftover && marker_gone.is_some();
                    (VolumeKind::Scratch { marker_gone }, None)
                } else if plugin == CSI {
                    let csi = self.csi(&pod.id.uid, &dir, &name)?;
                    // A driver may need its own files there until it has removed the mount point.
                    if !csi.has_mount_point {
                        folder.underlying_files.extend(
                            beside_vol_data(&dir, &name)?.map(|orphan| relative.join(orphan)),
                        );
                    }
                    (VolumeKind::Csi(csi), Some(relative.join("mount")))
                } else {
                    (VolumeKind::Other, Some(relative.clone()))
                };
                if let Some(mount_point) = mount_point
                    && is_empty(&top, &mount_point)? == Some(false)
                {
                    folder.underlying_files.push(mount_point);
                }
                folder.volumes.push(Volume { relative, kind });
            }
        }
        for (_, volume) in subfolders(top.try_open("volume-subpaths")?)? {
            for (_, container) in subfolders(Some(volume))? {
                for (_, bare) in subfolders(Some(container))? {
                    if is_empty(&bare, "")? == Some(false) {
                        folder
                            .underlying_files
                            .extend(bare.path().strip_prefix(top.path()).map(NodePath::from));
                    }
                }
            }
        }
        Ok((Some(folder), teardown_begun))
    }

    fn csi(&self, uid: &str, plugin: &Dir, name: &OsStr) -> io::Result<CsiVolume> {
        let data = vol_data::read(plugin, name.as_ref())?;
        let staged = self
            .staged
            .as_ref()
            .map_err(|error| io::Error::other(error.to_string()))?;
        let saved = match name.to_str().filter(|_| data.is_none()) {
            Some(name) => vol_data::load(self.state_dir, uid)?.remove(name),
            None => None,
        };
        Ok(CsiVolume {
            saved,
            has_mount_point: plugin.has(Path::new(name).join("mount"))?,
            staged: data.as_ref().is_some_and(|data| staged.contains(data)),
            data,
            answer: None,
        })
    }
}

/// What keeps the kubelet from removing a CSI volume's folder.
fn beside_vol_data(plugin: &Dir, volume: &OsStr) -> io::Result<impl Iterator<Item = OsString>> {
    let entries = plugin
        .try_open(volume)?
        .map_or(Ok(None), |volume| if_present(volume.entries()))?;
    Ok(entries
        .into_iter()
        .flatten()
        .map(|entry| entry.name)
        .filter(|name| name != VOL_DATA && name != "mount"))
}

/// None for a mount point, and for what is no folder.
fn is_empty(dir: &Dir, relative: impl AsRef<Path>) -> io::Result<Option<bool>> {
    dir.try_open(relative)?
        .map_or(Ok(None), |folder| if_present(folder.is_empty()))
}

/// Those that are no mount points.
fn subfolders(dir: Option<Dir>) -> io::Result<Vec<(OsString, Dir)>> {
    let Some(dir) = dir else {
        return Ok(Vec::new());
    };
    let names = if_present(dir.folders())?.unwrap_or_default();
    names
        .into_iter()
        .filter_map(|name| {
            dir.try_open(&name)
                .map(|folder| Some((name, folder?)))
                .transpose()
        })
        .collect()
}
