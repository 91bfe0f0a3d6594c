//! The mounts that keep a disk on the node, and the pods that use each. It reads the mount table and a few small files.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use crate::kernel::{Dir, if_present};
use crate::observe::kubelet::origin::is_uuid;
use crate::store::vol_data;
use planner::model::{CSI, Device, Layout, Mount, MountTable, Snapshot};

pub struct Staging<'a> {
    pub mount: &'a Mount,
    pub is_raw: bool,
    pub is_used: bool,
    /// The PersistentVolume, if a path names it.
    pub name: Option<&'a str>,
}

pub fn all(snapshot: &Snapshot) -> Vec<Staging<'_>> {
    let Snapshot { layout, mounts, .. } = snapshot;
    let top = layout.staging();
    let is_lowest = |mount: &&Mount| mounts.parent(mount).is_none_or(|it| !is_staging(&top, it));
    let candidates: Vec<_> = (mounts.within(&top))
        .filter(|mount| is_staging(&top, mount))
        .filter(is_lowest)
        .collect();
    if candidates.is_empty() {
        return Vec::new();
    }
    let mut of_pods = HashMap::<Device, Vec<&Mount>>::new();
    for mount in mounts
        .within(&layout.pods)
        .chain(mounts.within(&layout.store))
    {
        of_pods.entry(mount.device).or_default().push(mount);
    }
    let describe = |mount| match raw_volume(mount) {
        Some((name, uid)) => Staging {
            mount,
            is_raw: true,
            is_used: snapshot
                .pod(uid)
                .is_some_and(|pod| !pod.is_gone() || pod.finished_since.is_none()),
            name: Some(name),
        },
        None => {
            let same_disk = of_pods.get(&mount.device).into_iter().flatten();
            let uses: Vec<_> = same_disk.filter(|it| it.shows_part_of(mount)).collect();
            Staging {
                mount,
                is_raw: false,
                is_used: !uses.is_empty(),
                name: uses.iter().find_map(|it| volume_name(layout, it)),
            }
        }
    };
    candidates.into_iter().map(describe).collect()
}

/// Drivers mount things of their own below `plugins` too.
fn is_staging(top: &Path, mount: &Mount) -> bool {
    let Ok(below) = mount.point.strip_prefix(top) else {
        return false;
    };
    match mount.point.has_component("volumeDevices") {
        true => raw_volume(mount).is_some(),
        false if below.starts_with("kubernetes.io/csi") => mount.point.has_component("globalmount"),
        false => below.starts_with("kubernetes.io") && !mount.is_virtual(),
    }
}

/// The volume and the pod in `…/volumeDevices/[publish/]VOLUME/[dev/]UID`.
fn raw_volume(mount: &Mount) -> Option<(&str, &str)> {
    let parts = mount.point.iter().filter_map(|part| part.to_str());
    let mut below = parts.skip_while(|part| *part != "volumeDevices").skip(1);
    let name = below.find(|part| *part != "publish")?;
    Some((name, below.last().filter(|uid| is_uuid(uid))?))
}

/// From `UID/volumes/PLUGIN/VOLUME`.
fn volume_name<'a>(layout: &Layout, of_a_pod: &'a Mount) -> Option<&'a str> {
    let mut parts = of_a_pod.point.strip_prefix(&layout.pods).ok()?.iter();
    parts.nth(1).filter(|part| *part == "volumes")?;
    parts.nth(1)?.to_str()
}

/// A driver need not publish a volume as a bind of its staging mount, so the pods' own records are searched too.
pub fn is_recorded_for_a_pod(layout: &Layout, staging: &Mount) -> io::Result<bool> {
    let mut folders = staging.point.ancestors();
    let beside = folders
        .find(|it| it.ends_with("globalmount"))
        .and_then(Path::parent);
    let Some(beside) = beside.and_then(|it| it.strip_prefix(layout.staging()).ok()) else {
        return Ok(false);
    };
    let Some(wanted) = vol_data::read(&Dir::trusted(layout.staging())?, beside)? else {
        return Ok(false);
    };
    let pods = Dir::trusted(&layout.pods)?;
    for uid in pods.folders()? {
        let Some(csi) = if_present(pods.open(Path::new(&uid).join("volumes").join(CSI)))? else {
            continue;
        };
        for volume in csi.folders()? {
            if vol_data::read(&csi, volume.as_ref())?.as_ref() == Some(&wanted) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// ext4 and XFS have a folder in sysfs for as long as they are in use. Its inode tells one use of a device from the next.
pub fn superblock(mount: &Mount) -> Option<u64> {
    let Device(major, minor) = mount.device;
    let device = fs::read_link(format!("/sys/dev/block/{major}:{minor}")).ok()?;
    let folder = Path::new("/sys/fs")
        .join(&mount.fs_type)
        .join(device.file_name()?);
    Some(folder.metadata().ok()?.ino())
}

/// Otherwise it is a bind of a disk that the host has mounted for good.
pub fn is_the_first_mount(mounts: &MountTable, staging: &Mount) -> bool {
    let first = mounts.all().iter().find(|it| it.device == staging.device);
    staging.root.parent().is_none() && first == Some(staging)
}
