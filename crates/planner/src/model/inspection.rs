//! Which processes hold a pod's mounts, and which other mount namespaces have copies of them.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{
    Device, Mount, MountId, MountTable, NodePath, Pod, PodRef, Process, Snapshot, is_an_unmount,
};

/// The costly part of a reconcile, made only for pods in trouble.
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
    pub blocked: Vec<Blocked>,
}

/// A thread in uninterruptible sleep that belongs to a pod, or works for it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Blocked {
    pub uid: String,
    /// With that thread's state and wait channel.
    pub process: Process,
    /// It waits to write to a filesystem that `fsfreeze` has frozen.
    pub is_frozen_out: bool,
    /// What its system call is about. Only a descriptor tells the device, since a path may lead through a symlink.
    pub file: Option<(NodePath, Option<Device>)>,
}

/// Another mount namespace.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Namespace {
    pub inode: u64,
    /// One of its processes.
    pub process: Process,
    /// The pod that this process belongs to.
    pub pod: Option<PodRef>,
    /// Only those that concern the inspected pods, and their parents.
    pub mounts: MountTable,
}

impl Namespace {
    pub fn pod_uid(&self) -> Option<&str> {
        self.pod.as_ref().map(|pod| pod.uid.as_str())
    }
}

/// A process that keeps a mount busy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub pid: i32,
    pub command: String,
    pub pod: Option<PodRef>,
    /// What it has open, mapped, or as its working folder. For a loop device, which has PID 0, the device.
    pub path: NodePath,
    pub mount: MountId,
}

impl Holder {
    /// On a network filesystem it only waits for the server, as the pod does, and has no write to lose.
    fn is_tearing_down(&self) -> bool {
        is_an_unmount(&self.command) || (self.command == "kubelet" && self.pod.is_none())
    }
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

/// The only way to a pod's holders, copies and flags. It exists only if the search for them succeeded, so "none" is
/// always a finding and never a gap.
#[derive(Clone, Copy)]
pub struct Inspected<'a> {
    pub snapshot: &'a Snapshot,
    pub pod: &'a Pod,
    inspection: &'a Inspection,
}

impl<'a> Inspected<'a> {
    pub fn check(snapshot: &'a Snapshot, pod: &'a Pod) -> Option<Self> {
        let inspection = snapshot
            .inspection
            .get()
            .filter(|inspection| inspection.pods.contains(&pod.id.uid))?;
        Some(Self {
            snapshot,
            pod,
            inspection,
        })
    }

    /// This namespace's table, then those of the others.
    pub fn tables(self) -> impl Iterator<Item = (Option<&'a Namespace>, &'a MountTable)> {
        let others = self
            .inspection
            .namespaces
            .iter()
            .map(|namespace| (Some(namespace), &namespace.mounts));
        [(None, &self.snapshot.mounts)].into_iter().chain(others)
    }

    /// The mounts in its containers' own namespaces.
    pub fn inside(self) -> impl Iterator<Item = (&'a Namespace, &'a Mount)> {
        (self.inspection.namespaces.iter())
            .filter(move |namespace| namespace.pod_uid() == Some(&self.pod.id.uid))
            .flat_map(|namespace| {
                namespace
                    .mounts
                    .all()
                    .iter()
                    .map(move |mount| (namespace, mount))
            })
    }

    /// The other namespaces' mounts that lie in the pod's folder or belong to one of its tasks.
    pub fn copies(self) -> impl Iterator<Item = (&'a Namespace, &'a Mount)> {
        self.inspection
            .copies
            .get(&self.pod.id.uid)
            .into_iter()
            .flatten()
            .filter_map(move |(index, id)| {
                let namespace = self.inspection.namespaces.get(*index)?;
                Some((namespace, namespace.mounts.get(*id)?))
            })
    }

    /// Whether any namespace has a mount at or below this place in the pod's folder.
    pub fn is_mounted_anywhere(self, path: &Path) -> bool {
        let place = self.pod.relative(path);
        let is_inside = |mount: &Mount| {
            self.pod
                .relative(&mount.point)
                .zip(place.as_ref())
                .is_some_and(|(mount, place)| mount.starts_with(place))
        };
        self.snapshot.mounts.has_any_within(path)
            || self.copies().any(|(_, mount)| is_inside(mount))
    }

    /// A kubelet in a container, whose root was bound without its submounts, has no copy of it.
    pub fn is_hidden_from_kubelet(self, mount: &Mount) -> bool {
        let Some(visible) = &self.inspection.kubelet_sees else {
            return false;
        };
        let place = self.pod.relative(&mount.point);
        !self
            .copies()
            .any(|(_, copy)| visible.contains(&copy.id) && self.pod.relative(&copy.point) == place)
    }

    pub fn blocked(self) -> impl Iterator<Item = &'a Blocked> {
        self.inspection
            .blocked
            .iter()
            .filter(move |blocked| blocked.uid == self.pod.id.uid)
    }

    pub fn flagged(self) -> &'a [NodePath] {
        self.inspection
            .flagged
            .get(&self.pod.id.uid)
            .map_or(&[], Vec::as_slice)
    }

    /// Who has anything open on this network filesystem, through any of its mounts.
    pub fn users(self, device: Device) -> impl Iterator<Item = &'a Holder> {
        let is_on_it = move |id| {
            self.tables()
                .any(|(_, table)| table.get(id).is_some_and(|it| it.device == device))
        };
        self.inspection
            .holders
            .iter()
            .filter(move |holder| is_on_it(holder.mount) && !holder.is_tearing_down())
    }

    /// Who keeps this mount busy, or one of the copies that would be unmounted with it.
    pub fn holders(self, mount: &Mount) -> Vec<&'a Holder> {
        if self.inspection.holders.is_empty() {
            return Vec::new();
        }
        let place = self.pod.relative(&mount.point);
        let is_copy = |id| {
            let copy = self.tables().find_map(|(_, table)| table.get(id));
            copy.is_some_and(|copy| {
                let same_place = copy.point == mount.point
                    || (place.is_some() && self.pod.relative(&copy.point) == place);
                same_place && (copy.device, &copy.root) == (mount.device, &mount.root)
            })
        };
        self.inspection
            .holders
            .iter()
            .filter(|holder| holder.mount == mount.id || is_copy(holder.mount))
            .filter(|holder| !(mount.is_network() && holder.is_tearing_down()))
            .collect()
    }
}
