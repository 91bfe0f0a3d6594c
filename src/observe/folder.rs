//! Reads a pod's folder on the node's own disk. No mount is entered, so nothing here can hang on one.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;
use std::time::SystemTime;

use crate::kernel::Dir;
use crate::model::layout::{CSI, EMPTY_DIR, VOL_DATA, is_scratch_plugin};
use crate::model::{CsiVolume, Folder, Layout, MountTable, NodePath, Parked, Pod, VolData, Volume, VolumeKind};
use crate::store::vol_data;

pub struct Reader<'a> {
    layout: &'a Layout,
    state_dir: &'a Path,
    staged: HashSet<VolData>,
}

impl<'a> Reader<'a> {
    pub fn new(layout: &'a Layout, state_dir: &'a Path, mounts: &MountTable) -> Self {
        let describe = |point: &NodePath| {
            let beside = point.strip_prefix(layout.staging()).ok()?.parent()?.join(VOL_DATA);
            vol_data::parse(&Dir::trusted(layout.staging()).ok()?.read(beside).ok()?)
        };
        let staging = mounts.within(&layout.staging()).filter(|mount| mount.point.ends_with("globalmount"));
        Self { layout, state_dir, staged: staging.filter_map(|mount| describe(&mount.point)).collect() }
    }

    /// A folder that cannot be read is left alone.
    pub fn read(&self, pod: &mut Pod) {
        pod.teardown_begun = pod.parked.iter().any(|parked| is_torn_down(self.layout, parked));
        let Ok(top) = Dir::trusted(self.layout.pods()).and_then(|pods| pods.open(&pod.id.uid)) else { return };
        let mut folder = Folder::default();
        let has_run = top.has("containers") || top.has("etc-hosts");
        for (plugin, dir) in subfolders(top.open("volumes")) {
            for name in dir.folders().unwrap_or_default() {
                let relative = NodePath::from("volumes").join(&plugin).join(&name);
                let (kind, mount_point) = if is_scratch_plugin(&plugin) {
                    let marker_gone = marker_gone(&top, &plugin, &name);
                    // During its first set-up a volume has no marker either, and nothing in it.
                    let was_used = !dir.open(&name).and_then(|volume| volume.is_empty()).unwrap_or(false);
                    let is_leftover = name.to_string_lossy().contains(".deleting~");
                    pod.teardown_begun |= has_run && was_used && !is_leftover && marker_gone.is_some();
                    (VolumeKind::Scratch { marker_gone }, None)
                } else if plugin == CSI {
                    let csi = self.csi(&pod.id.uid, &dir, &name);
                    // A driver may need its own files there until it has removed the mount point.
                    if !csi.has_mount_point {
                        folder.littered.extend(beside_vol_data(&dir, &name).map(|stray| relative.join(stray)));
                    }
                    (VolumeKind::Csi(csi), Some(relative.join("mount")))
                } else {
                    (VolumeKind::Other, Some(relative.clone()))
                };
                folder.littered.extend(mount_point.filter(|mount_point| holds_files(&top, mount_point)));
                folder.volumes.push(Volume { relative, kind });
            }
        }
        for (_, container) in subfolders(top.open("volume-subpaths")).flat_map(|(_, volume)| subfolders(Ok(volume))) {
            for (_, bare) in subfolders(Ok(container)).filter(|(_, bare)| bare.is_empty().is_ok_and(|empty| !empty)) {
                folder.littered.extend(bare.path().strip_prefix(top.path()).map(NodePath::from));
            }
        }
        pod.folder = Some(folder);
    }

    fn csi(&self, uid: &str, plugin: &Dir, name: &OsStr) -> CsiVolume {
        let data = plugin.read(Path::new(name).join(VOL_DATA)).ok().and_then(|bytes| vol_data::parse(&bytes));
        CsiVolume {
            saved: data.is_none().then(|| vol_data::load(self.state_dir, uid).remove(name.to_str()?)).flatten(),
            has_mount_point: plugin.has(Path::new(name).join("mount")),
            staged: data.as_ref().is_some_and(|data| self.staged.contains(data)),
            data,
        }
    }
}

/// Whether the kubelet has been through the teardown of what is parked, and so would not expect it back.
pub fn is_torn_down(layout: &Layout, parked: &Parked) -> bool {
    let top = match Dir::trusted(layout.pods()).and_then(|pods| pods.open(&parked.uid)) {
        Ok(top) => top,
        Err(error) => return error.kind() == io::ErrorKind::NotFound,
    };
    let mut origin = parked.origin.iter();
    let Some(plugin) = origin.next() else { return false };
    let names = match origin.next() {
        Some(volume) => vec![volume.to_owned()],
        None => Dir::trusted(parked.path(layout)).and_then(|plugin| plugin.folders()).unwrap_or_default(),
    };
    !names.is_empty() && names.iter().all(|name| marker_gone(&top, plugin, name).is_some())
}

/// When the last marker went, if this volume's is among them.
fn marker_gone(top: &Dir, plugin: &OsStr, name: &OsStr) -> Option<SystemTime> {
    let markers = Path::new("plugins").join(EMPTY_DIR);
    let mut marker = OsString::from(if plugin == EMPTY_DIR { "" } else { "wrapped_" });
    marker.push(name);
    let changed = || top.open_plain(&markers).and_then(|dir| dir.metadata()?.modified());
    (!top.has(markers.join(marker))).then(|| changed().unwrap_or(SystemTime::UNIX_EPOCH))
}

/// What keeps the kubelet from removing a CSI volume's folder.
fn beside_vol_data(plugin: &Dir, volume: &OsStr) -> impl Iterator<Item = OsString> {
    let entries = plugin.open(volume).and_then(|volume| volume.entries()).unwrap_or_default();
    entries.into_iter().map(|entry| entry.name).filter(|name| name != VOL_DATA && name != "mount")
}

fn holds_files(top: &Dir, mount_point: &Path) -> bool {
    top.open(mount_point).and_then(|bare| bare.is_empty()).is_ok_and(|empty| !empty)
}

/// Those that are no mount points.
fn subfolders(dir: io::Result<Dir>) -> impl Iterator<Item = (OsString, Dir)> {
    let names = dir.as_ref().ok().and_then(|dir| dir.folders().ok()).unwrap_or_default();
    names.into_iter().filter_map(move |name| Some((name.clone(), dir.as_ref().ok()?.open(&name).ok()?)))
}
