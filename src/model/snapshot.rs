//! One look at the node.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Device, Layout, Mount, MountId, MountTable, NodePath, Pod, PodRef, Policy, Process};

#[derive(Clone, Debug)]
pub struct Snapshot {
    /// Taken before anything was read.
    pub now: SystemTime,
    pub policy: Policy,
    pub layout: Layout,
    pub runtime: Runtime,
    pub mounts: MountTable,
    /// Other paths at which the kubelet's root shows.
    pub aliases: Vec<NodePath>,
    pub pods: Vec<Pod>,
    /// Why the API server's word is missing.
    pub api_error: Option<String>,
    pub kubelet_running: bool,
    /// The drivers that are registered with the kubelet, asked for only when it matters.
    pub csi_drivers: Option<BTreeSet<String>>,
    pub inspection: Inspection,
    /// By filesystem and folder, which all copies of a mount share.
    pub health: HashMap<(Device, NodePath), Health>,
    /// Looked for now and then.
    pub strays: Option<Vec<Stray>>,
    /// The larger of the runtime's two list replies, in bytes.
    pub largest_list: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Runtime {
    #[default]
    Containerd,
    CriO,
    Docker,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Answers,
    /// Its FUSE daemon is gone, or its NFS handle is stale.
    Dead,
    Hung,
}

/// The costly part of a look, made only for pods in trouble.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Inspection {
    /// The pods that it covers.
    pub pods: BTreeSet<String>,
    pub holders: Vec<Holder>,
    pub namespaces: Vec<Namespace>,
    /// For each pod, its mounts in those namespaces, by the namespace's index.
    pub copies: HashMap<String, Vec<(usize, MountId)>>,
    /// If the kubelet has a mount namespace of its own, those of the copies that a path there leads to.
    pub kubelet_sees: Option<BTreeSet<MountId>>,
    /// Immutable or append-only files, a few for each pod.
    pub flagged: HashMap<String, Vec<NodePath>>,
}

/// Another mount namespace.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Namespace {
    pub inode: u64,
    /// One of its processes.
    pub process: Process,
    /// The UID of the pod that this process belongs to.
    pub pod: Option<String>,
    /// Only those that concern the inspected pods, and their parents.
    pub mounts: MountTable,
}

/// A process that keeps a mount busy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub pid: i32,
    pub command: String,
    pub pod: Option<PodRef>,
    /// What it has open, mapped, or as its working folder.
    pub path: NodePath,
    pub mount: MountId,
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.pid, &self.pod) {
            (0, _) => write!(f, "{}", self.command),
            (pid, Some(pod)) => write!(f, "PID {pid} ({}) of pod {pod}", self.command),
            (pid, None) => write!(f, "PID {pid} ({}) on the host", self.command),
        }
    }
}

/// Something of a sandbox that the runtime does not list.
#[derive(Clone, Debug)]
pub struct Stray {
    pub kind: StrayKind,
    pub since: SystemTime,
    /// It is proven that the runtime made it.
    pub runtimes_own: bool,
    /// Why it may still be in use.
    pub in_use: Option<String>,
}

#[derive(Clone, Debug)]
pub enum StrayKind {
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
            kubelet_running: true,
            csi_drivers: None,
            inspection: Inspection::default(),
            health: HashMap::new(),
            strays: None,
            largest_list: 0,
        }
    }

    pub fn pod(&self, uid: &str) -> Option<&Pod> {
        self.pods.iter().find(|pod| pod.id.uid == uid)
    }

    /// The pod's folder and its parked volumes, each with where it belongs within the folder.
    pub fn homes(&self, pod: &Pod) -> Vec<(NodePath, NodePath)> {
        let parked = pod.parked.iter().map(|parked| (parked.path(&self.layout), parked.relative()));
        [(self.layout.pod(&pod.id.uid), NodePath::default())].into_iter().chain(parked).collect()
    }

    /// The lowest mount of each tree in the pod's folder or its parked volumes.
    pub fn volume_trees(&self, pod: &Pod) -> Vec<&Mount> {
        self.homes(pod).iter().flat_map(|(home, _)| self.mounts.trees_within(home)).collect()
    }

    /// The trees that the runtime mounted for the pod's tasks.
    pub fn runtime_trees(&self, pod: &Pod) -> Vec<&Mount> {
        (pod.tasks.iter())
            .flat_map(|task| [task.rootfs.as_ref(), task.shm.as_ref(), task.netns.as_ref().map(|netns| &netns.path)])
            .flatten()
            .flat_map(|path| self.mounts.trees_within(path))
            .collect()
    }

    /// The pod's mounts that can die or hang: those in its folder, their copies elsewhere, and its containers' own.
    pub fn remote_mounts(&self, pod: &Pod) -> Vec<(Option<&Namespace>, &Mount)> {
        let trees = self.volume_trees(pod).into_iter().chain(self.runtime_trees(pod));
        let on_host =
            trees.flat_map(|base| self.mounts.unmount_order(base).into_iter().rev()).map(|mount| (None, mount));
        let inside = (self.inspection.namespaces.iter())
            .filter(|namespace| namespace.pod.as_ref() == Some(&pod.id.uid))
            .flat_map(|namespace| namespace.mounts.all().iter().map(move |mount| (namespace, mount)));
        let others = inside.chain(self.copies(pod)).map(|(namespace, mount)| (Some(namespace), mount));
        on_host.chain(others).filter(|(_, mount)| mount.is_remote()).collect()
    }

    /// This namespace's table, then those of the others.
    pub fn tables(&self) -> impl Iterator<Item = (Option<&Namespace>, &MountTable)> {
        let others = self.inspection.namespaces.iter().map(|namespace| (Some(namespace), &namespace.mounts));
        [(None, &self.mounts)].into_iter().chain(others)
    }

    /// Whether any namespace has a mount at or below this place in the pod's folder.
    pub fn is_mounted_anywhere(&self, pod: &Pod, path: &Path) -> bool {
        let place = pod.relative(path);
        let is_inside = |mount: &Mount| {
            pod.relative(&mount.point).zip(place.as_ref()).is_some_and(|(mount, place)| mount.starts_with(place))
        };
        self.mounts.within(path).next().is_some() || self.copies(pod).any(|(_, mount)| is_inside(mount))
    }

    /// The other namespaces' mounts that lie in the pod's folder or belong to one of its tasks.
    pub fn copies(&self, pod: &Pod) -> impl Iterator<Item = (&Namespace, &Mount)> {
        self.inspection.copies.get(&pod.id.uid).into_iter().flatten().filter_map(|(index, id)| {
            let namespace = self.inspection.namespaces.get(*index)?;
            Some((namespace, namespace.mounts.get(*id)?))
        })
    }

    pub fn flagged(&self, pod: &Pod) -> &[NodePath] {
        self.inspection.flagged.get(&pod.id.uid).map_or(&[], Vec::as_slice)
    }

    pub fn is_inspected(&self, pod: &Pod) -> bool {
        self.inspection.pods.contains(&pod.id.uid)
    }

    pub fn health(&self, mount: &Mount) -> Option<Health> {
        mount.is_remote().then(|| self.health.get(&(mount.device, mount.root.clone())).copied())?
    }

    /// Whether the mount shows the filesystem of `/` or of the kubelet's root, which nobody will detach.
    pub fn is_nodes_own(&self, mount: &Mount) -> bool {
        let own = |dir| self.mounts.resolve(dir).is_some_and(|own| own.device == mount.device);
        !mount.is_remote() && self.layout.root.ancestors().any(own)
    }

    /// Who keeps this mount busy, or one of the copies that would be unmounted with it.
    pub fn holders(&self, pod: &Pod, mount: &Mount) -> Vec<&Holder> {
        if self.inspection.holders.is_empty() {
            return Vec::new();
        }
        let place = pod.relative(&mount.point);
        let is_copy = |id| {
            let copy = self.tables().find_map(|(_, table)| table.get(id));
            copy.is_some_and(|copy| {
                let same_place = copy.point == mount.point || (place.is_some() && pod.relative(&copy.point) == place);
                same_place && (copy.device, &copy.root) == (mount.device, &mount.root)
            })
        };
        self.inspection.holders.iter().filter(|holder| holder.mount == mount.id || is_copy(holder.mount)).collect()
    }
}

impl Pod {
    /// Where within the pod's folder `path` belongs, under whatever name the kubelet's root has there.
    pub fn relative(&self, path: &Path) -> Option<NodePath> {
        let mut parts = path.iter();
        while let Some(part) = parts.next() {
            let rest = parts.as_path();
            if part == self.id.uid.as_str() && (rest.starts_with("volumes") || rest.starts_with("volume-subpaths")) {
                return Some(rest.into());
            }
            if part.as_encoded_bytes().starts_with(self.id.uid.as_bytes())
                && let Some(parked) = self.parked.iter().find(|parked| part == parked.name().as_str())
            {
                return Some(parked.relative().join(rest));
            }
        }
        None
    }
}
