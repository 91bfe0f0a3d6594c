//! Finds the binds of pods' scratch volumes on the host's own folders.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::LazyLock;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::report::Throttle;
use crate::store::host_binds::HostBind;
use planner::model::{Device, HANDED_BACK, Layout, Mount, MountTable, NodePath, PathKind, Pod};

/// Gives each pod its binds, and returns what is to be recorded of them.
pub fn add(
    layout: &Layout,
    mounts: &MountTable,
    recorded: &[HostBind],
    pods: &mut BTreeMap<&str, Pod>,
) -> Vec<HostBind> {
    let binds = find(layout, mounts, recorded);
    for (uid, mount) in &binds {
        if let Some(pod) = pods.get_mut(*uid) {
            pod.propagated.push(mount.id);
        }
    }
    for bind in recorded
        .iter()
        .filter(|bind| bind.is_by_product && bind.is_in(mounts))
    {
        if let Some(pod) = pods.get_mut(bind.uid.as_str()) {
            pod.by_products.push(bind.mount.point.clone());
        }
    }
    let with_the_spec = |mut bind: HostBind| {
        let pod = pods.get(bind.uid.as_str());
        bind.is_by_product |= pod.is_some_and(|pod| pod.by_products.contains(&bind.mount.point));
        bind
    };
    lowest(mounts, &binds).map(with_the_spec).collect()
}

/// For records that cannot be read or written. It may be called for as long as that lasts.
pub fn warn(error: impl ToString) {
    static SAID: LazyLock<Mutex<Throttle>> = LazyLock::new(Mutex::default);
    let error = error.to_string();
    if SAID.lock().is_news(&error, &error, Instant::now()) {
        tracing::warn!(
            error,
            "cannot record the host's binds of tmpfs volumes, so one may stay mounted after its pod"
        );
    }
}

/// Each bind, with the UID of its pod. `recorded` must have been read before `mounts`.
pub fn find<'a>(
    layout: &Layout,
    mounts: &'a MountTable,
    recorded: &'a [HostBind],
) -> Vec<(&'a str, &'a Mount)> {
    let sources = ScratchRoots::new(layout, mounts, recorded);
    let owned = mounts.all().iter();
    owned
        .filter_map(|mount| Some((sources.owner(mount)?, mount)))
        .filter(|(_, mount)| is_the_hosts(layout, mount))
        .collect()
}

/// The records of these binds, as far as the table tells.
pub fn lowest(mounts: &MountTable, binds: &[(&str, &Mount)]) -> impl Iterator<Item = HostBind> {
    let lies_on_a_copy = move |mount: &Mount| {
        let parent = mounts.parent(mount);
        parent.is_some_and(|parent| (parent.device, &parent.point) == (mount.device, &mount.point))
    };
    let lowest = binds.iter().filter(move |(_, it)| !lies_on_a_copy(it));
    lowest.map(move |&(uid, mount)| HostBind {
        uid: uid.into(),
        mount: mount.clone(),
        is_by_product: mounts.children(mount.id).any(lies_on_a_copy),
    })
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
    fn new(layout: &Layout, mounts: &'a MountTable, recorded: &'a [HostBind]) -> Self {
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
            let as_recorded = || {
                let is_its =
                    |bind: &&HostBind| bind.mount.device == mount.device && bind.is_in(mounts);
                recorded.iter().find(is_its).map(|bind| bind.uid.as_str())
            };
            in_memory
                .entry(mount.device)
                .or_insert_with(|| below().and_then(scratch_owner).or_else(as_recorded));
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

    fn propagated_after(recorded: &mut Vec<HostBind>, mounts: &[(u32, &str, &str)]) -> Vec<u32> {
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
        let earlier = recorded.clone();
        let binds = find(&Layout::at("/k"), &table, &earlier);
        recorded.extend(lowest(&table, &binds));
        let own = binds.iter().filter(|(uid, _)| *uid == "u");
        own.map(|(_, mount)| mount.id).collect()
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
    fn a_later_pods_tmpfs_is_its_own_though_it_has_the_same_numbers() {
        let earlier = &mut Vec::new();
        propagated_after(earlier, &[(2, "/", VOLUME), (2, "/", "/data")]);
        let successors = VOLUME.replace("/u/", "/later/");
        assert_eq!(
            propagated_after(earlier, &[(2, "/", &successors), (2, "/", "/data")]),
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
