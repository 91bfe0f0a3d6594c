//! Finds the mounts of a pod that lie outside its folder: the binds of its block devices, and those of its scratch
//! volumes on the host's own folders.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use crate::kernel::Dir;
use crate::store::vol_data;
use planner::model::{
    BlockDevice, Device, HANDED_BACK, Layout, Mount, MountTable, NodePath, PathKind, Pod,
};

pub fn add(layout: &Layout, mounts: &MountTable, pods: &mut BTreeMap<&str, Pod>) {
    for mount in mounts
        .within(&layout.staging())
        .filter(|mount| mount.point.has_component("volumeDevices"))
    {
        let Some(pod) = mount
            .point
            .file_name()
            .and_then(|uid| pods.get_mut(uid.to_str()?))
        else {
            continue;
        };
        if !pod
            .block_devices
            .iter()
            .any(|device| device.path == mount.point)
        {
            let csi_driver = pod
                .is_terminating()
                .then(|| csi_driver(layout, &mount.point))
                .flatten();
            pod.block_devices.push(BlockDevice {
                path: mount.point.clone(),
                csi_driver,
            });
        }
    }
    let sources = ScratchRoots::new(layout, mounts);
    for mount in mounts.all() {
        let pod = sources
            .owner(mount)
            .filter(|_| is_the_hosts(layout, mount))
            .and_then(|uid| pods.get_mut(uid));
        pod.into_iter()
            .for_each(|pod| pod.propagated.push(mount.id));
    }
}

/// Once the kubelet has unmounted a tmpfs volume, only an earlier reconcile can tell whose its copies are.
pub fn recall(earlier: &mut Vec<Mount>, mounts: &MountTable, pod: &mut Pod) {
    let is_still_there = |old: &&Mount| {
        mounts
            .get(old.id)
            .is_some_and(|new| new.device == old.device && new.point == old.point)
    };
    pod.propagated
        .extend(earlier.iter().filter(is_still_there).map(|mount| mount.id));
    pod.propagated.sort_unstable();
    pod.propagated.dedup();
    let binds = pod.propagated.iter().filter_map(|id| mounts.get(*id));
    *earlier = binds
        .filter(|mount| mount.is_memory_volume())
        .cloned()
        .collect();
}

/// The path is `…/volumeDevices/VOLUME/dev/UID` or `…/volumeDevices/publish/VOLUME/UID`.
/// The name only goes into a message.
fn csi_driver(layout: &Layout, path: &Path) -> Option<String> {
    let all = layout.staging().join("kubernetes.io/csi/volumeDevices");
    let volume = path
        .strip_prefix(&all)
        .ok()?
        .iter()
        .find(|name| *name != "publish")?;
    Some(
        vol_data::read(&Dir::trusted(all).ok()?, &Path::new(volume).join("data"))
            .ok()??
            .driver_name,
    )
}

/// Not the kubelet's, a pod's or a container's, under whatever name their folders have.
fn is_the_hosts(layout: &Layout, mount: &Mount) -> bool {
    let is_an_id = |name: &std::ffi::OsStr| name.len() == 64;
    ![&layout.root, &layout.pods]
        .iter()
        .any(|folder| mount.point.starts_with(folder))
        && mount.pod_uids().next().is_none()
        && !mount.point.iter().any(is_an_id)
        && !mount
            .point
            .ancestors()
            .any(|folder| folder.ends_with("parked/v1"))
}

/// Where scratch volumes lie within their filesystems.
struct ScratchRoots<'a> {
    /// The parking lot and the pods' folder, each as its disk and its path on that.
    folders: Vec<(Device, NodePath)>,
    /// Each tmpfs that was first mounted as a volume, with the UID of its pod.
    in_memory: HashMap<Device, Option<&'a str>>,
}

impl<'a> ScratchRoots<'a> {
    fn new(layout: &Layout, mounts: &'a MountTable) -> Self {
        let on_disk = |folder: &NodePath| {
            mounts
                .resolve(folder)
                .and_then(|disk| Some((disk.device, disk.inner_path(folder)?)))
        };
        let folders = [layout.parked(), layout.pods.clone()];
        let mut in_memory = HashMap::new();
        for mount in mounts.all().iter().filter(|mount| mount.is_memory_volume()) {
            let below = || {
                folders
                    .iter()
                    .find_map(|folder| mount.point.strip_prefix(folder).ok())
            };
            in_memory
                .entry(mount.device)
                .or_insert_with(|| below().and_then(scratch_owner));
        }
        Self {
            folders: folders.iter().filter_map(on_disk).collect(),
            in_memory,
        }
    }

    fn owner(&self, mount: &'a Mount) -> Option<&'a str> {
        let mut folders = self
            .folders
            .iter()
            .filter(|(disk, _)| *disk == mount.device);
        let on_disk = folders.find_map(|(_, folder)| mount.root.strip_prefix(folder).ok());
        on_disk.map_or_else(|| *self.in_memory.get(&mount.device)?, scratch_owner)
    }
}

/// For a path below the pods' folder or the parking lot.
fn scratch_owner(path: &Path) -> Option<&str> {
    let mut parts = path.iter();
    let name = parts.next()?.to_str()?;
    let moved = name
        .split_once(HANDED_BACK)
        .or_else(|| name.split_once(','))
        .map(|(uid, _)| uid);
    moved.or_else(|| {
        matches!(
            PathKind::of(parts.as_path()),
            PathKind::Scratch | PathKind::InScratch
        )
        .then_some(name)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The IDs, from 2 on, of those mounts that count as propagated from pod `u`. Device 1 is the node's disk.
    fn propagated(mounts: &[(u32, &str, &str)]) -> Vec<u32> {
        propagated_after(&mut Vec::new(), mounts)
    }

    fn propagated_after(earlier: &mut Vec<Mount>, mounts: &[(u32, &str, &str)]) -> Vec<u32> {
        let mount = |((device, root, point), id): (&(u32, &str, &str), u32)| Mount {
            id,
            parent: id.min(2) - 1,
            device: Device(0, *device),
            root: root.into(),
            point: point.into(),
            fs_type: if *device == 1 { "ext4" } else { "tmpfs" }.into(),
            ..Mount::default()
        };
        let table = Vec::from_iter([(1, "/", "/")].iter().chain(mounts).zip(1..).map(mount)).into();
        let mut pods = BTreeMap::from([("u", Pod::default())]);
        add(&Layout::at("/k"), &table, &mut pods);
        let mut pod = pods.remove("u").unwrap();
        recall(earlier, &table, &mut pod);
        pod.propagated
    }

    const VOLUME: &str = "/k/pods/u/volumes/kubernetes.io~empty-dir/v";

    #[test]
    fn only_a_bind_of_scratch_onto_the_hosts_own_folder_counts() {
        let rootfs = format!("/run/tasks/{}/rootfs/v", "a".repeat(64));
        let mounts = [
            (1, VOLUME, "/data/a"),
            (1, "/k/cri-janitor/parked/v1/u,1,parked,p/v", "/data/b"),
            (1, VOLUME, "/k/pods/other/volume-subpaths/v/c/0"),
            (1, VOLUME, &rootfs),
            (1, "/k/pods/u/volumes/kubernetes.io~csi/pv/mount", "/data/c"),
            (1, "/k/pods/u", "/data/d"),
        ];
        assert_eq!(propagated(&mounts), [2, 3]);
    }

    #[test]
    fn a_copy_stays_the_pods_after_its_volume_is_unmounted_but_no_other_mount_in_its_place_does() {
        let earlier = &mut Vec::new();
        let other = (3, "/", "/other");
        assert_eq!(
            propagated_after(earlier, &[(2, "/", VOLUME), (2, "/", "/data")]),
            [3]
        );
        assert_eq!(propagated_after(earlier, &[other, (2, "/", "/data")]), [3]);
        assert_eq!(
            propagated_after(earlier, &[other, (4, "/", "/data")]),
            [0; 0]
        );
    }

    #[test]
    fn a_tmpfs_that_the_host_had_first_is_the_hosts() {
        assert_eq!(propagated(&[(2, "/", VOLUME), (2, "/", "/data")]), [3]);
        assert_eq!(
            propagated(&[(2, "/", "/data"), (2, "/", VOLUME), (2, "/", "/data")]),
            [0; 0]
        );
    }
}
