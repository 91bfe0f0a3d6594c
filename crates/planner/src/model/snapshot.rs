//! The node as one reconcile has read it. It is all that the planner sees.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{
    Device, HOUSEKEEPING, Inspected, Inspection, Known, KubeletExits, Layout, Mount, MountId,
    MountTable, Namespace, NodePath, Pod, PodRef, Policy, Process, Runtime, StrandedVolume, Task,
    Trace,
};

#[derive(Clone, Debug)]
pub struct Snapshot {
    /// Taken before anything was read.
    pub now: SystemTime,
    pub node_name: String,
    pub policy: Policy,
    pub layout: Layout,
    pub runtime: Runtime,
    pub mounts: MountTable,
    /// The pods' folder and the parking lot, each with another path at which it shows.
    pub aliases: Vec<(NodePath, NodePath)>,
    pub pods: Vec<Pod>,
    /// Why the API server's answer is missing.
    pub api_error: Option<String>,
    /// The agent's. A stop or a start may be under way, or have failed, with no record of it.
    pub sees_no_calls: bool,
    /// A proxy runs, so each pod's `calls` are known.
    pub knows_pending_calls: bool,
    /// Since when a gate has held each of the kubelet's deletes. None if none does.
    pub guarded_since: Option<SystemTime>,
    pub kubelet_running: bool,
    /// Looked for only while a pod is overdue. None if systemd does not run the kubelet.
    pub kubelet_unit: Option<String>,
    /// Read at the same time.
    pub kubelet_exits: KubeletExits,
    /// When the runtime's lists were last seen to be slow or to fail.
    pub runtime_unhealthy_at: Option<SystemTime>,
    /// The drivers that are registered with the kubelet, asked for only when it matters.
    pub csi_drivers: Option<BTreeSet<String>>,
    pub inspection: Known<Inspection>,
    /// Read only for pods that are stuck with no known cause, or whose processes are to be killed.
    pub trace: Known<Trace>,
    pub health: HashMap<HealthKey, Health>,
    /// The pods on their way out that share a network filesystem with an inspected one. Each has the time when its grace
    /// period expires, unless it has opted out. A reconcile of one pod has them too.
    pub terminating_users: HashMap<String, Option<SystemTime>>,
    /// The pods on their way out that are skipped, which can hold back another's repair. A reconcile of one pod has them too.
    pub skipped_pods: Vec<PodRef>,
    /// Why the disk of the pods' folder takes no writes. It is tried only while a pod is stuck.
    pub disk_error: Option<String>,
    /// Looked for now and then.
    pub orphans: Known<Vec<Orphan>>,
    /// Looked for when the whole node is read.
    pub stranded: Vec<StrandedVolume>,
    /// The larger of the runtime's two list replies, in bytes.
    pub largest_list: usize,
    /// The error that the kubelet gets for a list that is too large.
    pub list_overflow: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Health {
    Answers,
    /// A stat fails with this errno, for which Kubernetes calls a mount corrupt. Unlike a dead one it may recover.
    Failing(i32),
    /// Its FUSE daemon is gone, or its NFS handle is stale.
    Dead,
    Hung,
}

/// The mounts that one probe speaks for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum HealthKey {
    /// All copies of one folder of a FUSE connection.
    Fuse(Device, NodePath),
    /// NFS prints the root of every mount as `/`, so nothing tells which mounts show the same folder.
    Mount(MountId),
}

impl From<&Mount> for HealthKey {
    fn from(mount: &Mount) -> Self {
        if mount.is_fuse() {
            Self::Fuse(mount.device, mount.root.clone())
        } else {
            Self::Mount(mount.id)
        }
    }
}

/// Something of a sandbox that the runtime does not list.
#[derive(Clone, Debug)]
pub struct Orphan {
    pub kind: OrphanKind,
    pub since: SystemTime,
    /// It is proven that the runtime made it.
    pub made_by_runtime: bool,
    /// Why it may still be in use.
    pub in_use: Option<String>,
}

#[derive(Clone, Debug)]
pub enum OrphanKind {
    Netns { path: NodePath },
    Lease { path: NodePath, sandbox: String },
    Shim { process: Process, sandbox: String },
}

impl Snapshot {
    /// Of an empty node.
    pub fn new(now: SystemTime, policy: Policy, layout: Layout) -> Self {
        Self {
            now,
            policy,
            layout,
            runtime: Runtime::default(),
            mounts: MountTable::default(),
            aliases: Vec::new(),
            pods: Vec::new(),
            api_error: None,
            sees_no_calls: false,
            node_name: String::new(),
            knows_pending_calls: false,
            guarded_since: None,
            kubelet_running: true,
            kubelet_unit: None,
            kubelet_exits: KubeletExits::default(),
            runtime_unhealthy_at: None,
            csi_drivers: None,
            inspection: Known::NotRead,
            trace: Known::NotRead,
            health: HashMap::new(),
            terminating_users: HashMap::new(),
            skipped_pods: Vec::new(),
            disk_error: None,
            orphans: Known::NotRead,
            stranded: Vec::new(),
            largest_list: 0,
            list_overflow: None,
        }
    }

    pub fn pod(&self, uid: &str) -> Option<&Pod> {
        self.pods.iter().find(|pod| pod.id.uid == uid)
    }

    /// From when the kubelet could have done what has been its work `since` then. It waits for the runtime first.
    pub fn kubelet_could_act_from(&self, since: SystemTime) -> SystemTime {
        self.runtime_unhealthy_at
            .map_or(since, |troubled| since.max(troubled))
    }

    /// From when the runtime should have unmounted a dead sandbox's shm. The agent sees no stop, but the pod's end
    /// shows that one has run.
    pub fn shm_is_left_from(&self, pod: &Pod, sandbox: &Task) -> Option<SystemTime> {
        let dead_since = sandbox.dead_since?;
        if sandbox.stop.succeeded {
            return Some(dead_since);
        }
        let is_inferred = self.sees_no_calls && !self.runtime.keeps_mounts_until_removal();
        let finished_since = pod.finished_since.filter(|_| is_inferred)?;
        Some(finished_since.max(dead_since) + HOUSEKEEPING)
    }

    /// The pod's folder and its parked volumes, each with where it belongs within the folder.
    pub fn pod_dirs(&self, pod: &Pod) -> Vec<(NodePath, NodePath)> {
        let parked = pod
            .parked
            .iter()
            .map(|parked| (parked.path(&self.layout), parked.relative()));
        [(self.layout.pod(&pod.id.uid), NodePath::default())]
            .into_iter()
            .chain(parked)
            .collect()
    }

    /// The lowest mount of each tree in the pod's folder or its parked volumes.
    pub fn volume_trees(&self, pod: &Pod) -> Vec<&Mount> {
        self.pod_dirs(pod)
            .iter()
            .flat_map(|(pod_dir, _)| self.mounts.trees_within(pod_dir))
            .collect()
    }

    /// The trees that the runtime mounted for the pod's tasks.
    pub fn runtime_trees(&self, pod: &Pod) -> Vec<&Mount> {
        let own = pod
            .tasks
            .iter()
            .flat_map(|task| [&task.rootfs, &task.shm, &task.image_volumes])
            .flatten();
        let paths = own.chain(pod.tasks.iter().filter_map(|task| task.netns_path()));
        paths
            .flat_map(|path| self.mounts.trees_within(path))
            .collect()
    }

    pub fn block_device_trees(&self, pod: &Pod) -> Vec<&Mount> {
        pod.block_devices
            .iter()
            .flat_map(|device| self.mounts.trees_within(&device.path))
            .collect()
    }

    /// Those of its volumes, under every name, and those of its tasks.
    pub fn all_trees(&self, pod: &Pod) -> impl Iterator<Item = &Mount> + use<'_> {
        let copies = self.aliased_trees(pod).into_iter().map(|(copy, _)| copy);
        self.volume_trees(pod)
            .into_iter()
            .chain(copies)
            .chain(self.runtime_trees(pod))
            .chain(self.block_device_trees(pod))
    }

    /// The trees in those folders under their other names, each with the path of its original.
    pub fn aliased_trees(&self, pod: &Pod) -> Vec<(&Mount, NodePath)> {
        let mut trees = Vec::new();
        for (pod_dir, _) in self.pod_dirs(pod) {
            for (folder, alias) in &self.aliases {
                let Ok(below) = pod_dir.strip_prefix(folder) else {
                    continue;
                };
                let original =
                    |copy: &Mount| folder.join(copy.point.strip_prefix(alias).unwrap_or(alias));
                let copies = self.mounts.trees_within(&alias.join(below));
                trees.extend(copies.into_iter().map(|copy| (copy, original(copy))));
            }
        }
        trees
    }

    /// The pod's mounts that can die or hang, as far as they are known: those in its folder, their copies elsewhere,
    /// and its containers' own.
    pub fn remote_mounts<'a>(&'a self, pod: &'a Pod) -> Vec<(Option<&'a Namespace>, &'a Mount)> {
        let on_host = self
            .all_trees(pod)
            .flat_map(|base| self.mounts.unmount_order(base).into_iter().rev());
        let others = Inspected::check(self, pod)
            .into_iter()
            .flat_map(|seen| seen.inside().chain(seen.copies()));
        let others = others.map(|(namespace, mount)| (Some(namespace), mount));
        on_host
            .map(|mount| (None, mount))
            .chain(others)
            .filter(|(_, mount)| mount.is_remote())
            .collect()
    }

    pub fn health(&self, mount: &Mount) -> Option<Health> {
        mount
            .is_remote()
            .then(|| self.health.get(&mount.into()).copied())?
    }

    /// Another mount of the same network filesystem that is here to stay. Unwritten pages belong to the filesystem,
    /// so they outlive the pod's own mount.
    pub fn lasting_mount(&self, pod: &Pod, mount: &Mount) -> Option<&Mount> {
        let is_terminating = |other: &Mount| {
            pod.relative(&other.point).is_some()
                || pod.tasks.iter().any(|task| task.owns(&other.point))
                || other.point.starts_with(&self.layout.store)
                || other
                    .pod_uids()
                    .any(|uid| self.terminating_users.contains_key(uid))
        };
        let lasts = |other: &&Mount| other.device == mount.device && !is_terminating(other);
        mount
            .is_network()
            .then(|| self.mounts.all().iter().find(lasts))?
    }

    /// Whether the mount shows the filesystem of `/`, of the kubelet's root or of its pods, which nobody will detach.
    pub fn is_host_filesystem(&self, mount: &Mount) -> bool {
        let own = |dir| {
            self.mounts
                .resolve(dir)
                .is_some_and(|own| own.device == mount.device)
        };
        !mount.is_remote()
            && self
                .layout
                .root
                .ancestors()
                .chain([&*self.layout.pods])
                .any(own)
    }
}

impl Pod {
    /// Where within the pod's folder `path` belongs, under whatever name the kubelet's root has there.
    pub fn relative(&self, path: &Path) -> Option<NodePath> {
        let mut parts = path.iter();
        while let Some(part) = parts.next() {
            let rest = parts.as_path();
            if part == self.id.uid.as_str()
                && (rest.starts_with("volumes") || rest.starts_with("volume-subpaths"))
            {
                return Some(rest.into());
            }
            if part.as_encoded_bytes().starts_with(self.id.uid.as_bytes())
                && let Some(parked) = self
                    .parked
                    .iter()
                    .find(|parked| part == parked.name().as_str())
            {
                return Some(parked.relative().join(rest));
            }
        }
        None
    }
}
