//! The closed list of changes that the janitor can make to a node. Each takes the proof that allows it.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::evidence::{
    Abandoned, Dead, Deleting, Finished, Garbage, Gone, GraceExpired, Released, Stopped, Stopping,
};
use super::{
    Device, Mode, Mount, MountId, Namespace, NodePath, Parked, Process, Repair, VolData,
    fingerprint,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Action {
    /// Renames a folder below the pod's `volumes` out of the kubelet's reach.
    Park(ParkProof, NodePath, ParkTime),
    /// Needs no proof: it only undoes `Park`.
    PutBack(Parked),
    UnmountVolume(Finished, UnmountPlan),
    /// Calls NodeUnpublishVolume for the volume at this path in the pod's folder, to learn whether its driver is done.
    AskDriver(Finished, NodePath, VolData),
    /// Or an image volume, which is as much a view of an image.
    UnmountRootfs(Dead, UnmountPlan),
    UnmountShm(Dead, UnmountPlan),
    UnmountLeaked(LeakProof, UnmountPlan),
    /// Takes the binds of a pod's scratch volume off the host's own folders.
    UnmountPropagated(Finished, UnmountPlan),
    /// Takes off what is stacked on a netns mount, and removes the file if it pins no namespace.
    CollapseNetns(Stopping, NodePath),
    RemoveNetns(NetnsProof, NodePath),
    MoveCniCache(Stopping, NodePath, ItemId),
    /// Moves a mount point's own files aside.
    Quarantine(Finished, NodePath, ItemId),
    ClearFlags(Finished),
    /// Moves scratch without mounts to where the kubelet deletes it.
    HandBack(Finished, NodePath),
    Release(Finished, Parked),
    RestoreVolData(Finished, NodePath, String),
    /// Removes empty folders and known metadata files.
    Prune(Finished, Gone),
    Thaw(GraceExpired, Vec<NodePath>),
    Kill(GraceExpired, KillPlan),
    /// Kills the processes in one container's cgroups, so that its lifecycle hook ends.
    EndHook(GraceExpired, Vec<NodePath>),
    /// Kills each `runc init` that the runtime has forgotten. None has run any of the pod's code.
    KillUnstarted(GraceExpired, Vec<Process>),
    Abort(GraceExpired, AbortPlan),
    /// Has the runtime remove them, as the kubelet's garbage collection would.
    Collect(Garbage),
    ReleaseLease(Abandoned, NodePath, String),
    KillOrphanedShim(Abandoned, Process),
}

/// The name of an item in the quarantine. It is chosen with the plan, so that the log and the event can give it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, derive_more::Display)]
pub struct ItemId(String);

impl ItemId {
    pub fn new(now: SystemTime, origin: &NodePath) -> Self {
        let time = jiff::Timestamp::try_from(now).unwrap_or_default();
        let unique = fingerprint(format!("{time}{origin}").as_bytes());
        Self(format!(
            "{}-{}",
            time.strftime("%Y%m%d-%H%M%S"),
            &unique[8..]
        ))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ParkProof {
    Stopped(Stopped),
    Finished(Finished),
    Deleting(Deleting),
}

impl ParkProof {
    pub fn uid(&self) -> &str {
        match self {
            Self::Stopped(proof) => proof.uid(),
            Self::Finished(proof) => proof.uid(),
            Self::Deleting(proof) => proof.uid(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ParkTime {
    InTime,
    /// The kubelet began its delete while no gate held it.
    Late,
}

impl ParkTime {
    /// From when the markers of the exposed volumes went, and since when a gate has held every delete.
    pub fn of(
        markers_gone: impl IntoIterator<Item = SystemTime>,
        guarded_since: Option<SystemTime>,
    ) -> Self {
        let was_unguarded = |gone| guarded_since.is_none_or(|since| gone < since);
        if markers_gone.into_iter().any(was_unguarded) {
            Self::Late
        } else {
            Self::InTime
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum LeakProof {
    Finished(Finished),
    Dead(Dead),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NetnsProof {
    Released(Released),
    Abandoned(Abandoned),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UnmountPlan {
    pub namespace: Option<NamespaceRef>,
    pub steps: Vec<UnmountStep>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AbortPlan {
    pub namespace: Option<NamespaceRef>,
    pub target: MountRef,
    /// A network filesystem hangs anew on each request. So its requests are failed until these have exited.
    pub waiting: Vec<Process>,
    /// Then the pod's mounts of it go, before the kubelet can hang on them.
    pub mounts: Vec<MountRef>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KillPlan {
    /// Every process in them is killed.
    pub cgroups: Vec<NodePath>,
    /// So are these, which may have been moved to another cgroup.
    pub descendants: Vec<Process>,
    /// They are killed once all the others have ended.
    pub shims: Vec<Process>,
}

/// The way into another mount namespace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NamespaceRef {
    pub pid: i32,
    pub inode: u64,
}

impl From<&Namespace> for NamespaceRef {
    fn from(namespace: &Namespace) -> Self {
        Self {
            pid: namespace.process.pid,
            inode: namespace.inode,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UnmountStep {
    pub target: MountRef,
    /// The mount to make private first, so that the unmount reaches nobody else.
    pub cut: Option<MountRef>,
    pub mode: UnmountMode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum UnmountMode {
    Plain,
    /// Plain, and detached if it is busy.
    Lazy,
    /// Detached with all below it, which no path reaches through a dead filesystem.
    WholeTree,
}

/// A mount as it was seen. The worker acts only on the same one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MountRef {
    pub id: MountId,
    pub device: Device,
    pub point: NodePath,
}

impl From<&Mount> for MountRef {
    fn from(mount: &Mount) -> Self {
        Self {
            id: mount.id,
            device: mount.device,
            point: mount.point.clone(),
        }
    }
}

impl Action {
    /// The pod that its proof is about. None for what belongs to no pod.
    pub fn uid(&self) -> Option<&str> {
        Some(match self {
            Self::Park(proof, ..) => proof.uid(),
            Self::PutBack(parked) => &parked.uid,
            Self::UnmountVolume(finished, _)
            | Self::AskDriver(finished, ..)
            | Self::UnmountLeaked(LeakProof::Finished(finished), _)
            | Self::UnmountPropagated(finished, _)
            | Self::Quarantine(finished, ..)
            | Self::ClearFlags(finished)
            | Self::HandBack(finished, _)
            | Self::Release(finished, _)
            | Self::RestoreVolData(finished, ..)
            | Self::Prune(finished, _) => finished.uid(),
            Self::UnmountRootfs(dead, _)
            | Self::UnmountShm(dead, _)
            | Self::UnmountLeaked(LeakProof::Dead(dead), _) => dead.uid(),
            Self::CollapseNetns(stopping, _) | Self::MoveCniCache(stopping, ..) => stopping.uid(),
            Self::RemoveNetns(NetnsProof::Released(released), _) => released.uid(),
            Self::Thaw(expired, _)
            | Self::Kill(expired, ..)
            | Self::EndHook(expired, _)
            | Self::KillUnstarted(expired, _)
            | Self::Abort(expired, _) => expired.uid(),
            Self::Collect(garbage) => garbage.uid(),
            Self::RemoveNetns(NetnsProof::Abandoned(_), _)
            | Self::ReleaseLease(..)
            | Self::KillOrphanedShim(..) => {
                return None;
            }
        })
    }

    pub fn repair(&self) -> Repair {
        match self {
            Self::Park(..) | Self::PutBack(_) => Repair::Park,
            Self::UnmountVolume(..) | Self::AskDriver(..) => Repair::Unmount,
            Self::UnmountRootfs(..) => Repair::Rootfs,
            Self::UnmountShm(..) => Repair::Shm,
            Self::UnmountLeaked(..) | Self::UnmountPropagated(..) => Repair::LeakedMounts,
            Self::CollapseNetns(..) | Self::RemoveNetns(..) => Repair::Netns,
            Self::MoveCniCache(..) => Repair::CniCache,
            Self::Quarantine(..) => Repair::Quarantine,
            Self::ClearFlags(..) => Repair::Flags,
            Self::HandBack(..) | Self::Release(..) | Self::Prune(..) => Repair::Folders,
            Self::RestoreVolData(..) => Repair::Metadata,
            Self::Thaw(..) => Repair::Thaw,
            Self::Kill(..) | Self::EndHook(..) => Repair::Kill,
            Self::Collect(_) => Repair::Containers,
            Self::Abort(..) => Repair::Abort,
            Self::ReleaseLease(..) => Repair::Leases,
            Self::KillOrphanedShim(..) | Self::KillUnstarted(..) => Repair::Shims,
        }
    }

    pub fn least_mode(&self) -> Mode {
        match self {
            Self::Kill(..) | Self::EndHook(..) | Self::Abort(..) => Mode::Force,
            _ => Mode::Repair,
        }
    }

    /// A hook may be saving the pod's state, and only a person can tell that it never will.
    pub fn needs_an_operator(&self) -> bool {
        matches!(self, Self::EndHook(..))
    }

    /// What is lost by it.
    pub fn cost(&self) -> Option<&'static str> {
        match self {
            Self::Kill(..) | Self::EndHook(..) => Some("what they have not written is lost"),
            Self::Abort(..) => Some("its pending writes will fail"),
            _ => None,
        }
    }

    /// What it puts into the quarantine.
    pub fn item(&self) -> Option<&ItemId> {
        if let Self::Quarantine(.., item) | Self::MoveCniCache(.., item) = self {
            Some(item)
        } else {
            None
        }
    }

    /// It keeps data safe, so no opt-out, rate limit or full disk holds it back.
    pub fn is_guard(&self) -> bool {
        self.repair() == Repair::Park
    }

    pub fn comes_too_late(&self) -> bool {
        matches!(self, Self::Park(.., ParkTime::Late))
    }

    /// It stays on the node's own filesystem, so many can share a worker.
    pub fn cannot_block(&self) -> bool {
        matches!(
            self.repair(),
            Repair::Quarantine | Repair::Folders | Repair::Metadata | Repair::Flags
        )
    }

    /// The pod's last worker may be blocked, lock and all, on the very mount that this aborts.
    pub fn frees_a_worker(&self) -> bool {
        self.repair() == Repair::Abort
    }

    /// The inode of the mount namespace whose copies it unmounts.
    pub fn namespace(&self) -> Option<u64> {
        match self {
            Self::UnmountLeaked(_, plan) => Some(plan.namespace.as_ref()?.inode),
            _ => None,
        }
    }

    /// What it does, as an order.
    pub fn summary(&self) -> String {
        match self {
            Self::Park(..) => "park the volume out of the kubelet's reach".into(),
            Self::PutBack(_) => "put the parked volume back".into(),
            Self::UnmountVolume(_, plan)
            | Self::UnmountRootfs(_, plan)
            | Self::UnmountShm(_, plan)
            | Self::UnmountPropagated(_, plan)
            | Self::UnmountLeaked(_, plan) => plan.summary(),
            Self::AskDriver(..) => {
                "ask the driver to unpublish it, and unmount it only if the driver is done".into()
            }
            Self::CollapseNetns(..) => {
                "clear the netns file of all but the namespace itself".into()
            }
            Self::RemoveNetns(..) => "unmount and remove the netns file".into(),
            Self::MoveCniCache(..) => "move the cache file into quarantine".into(),
            Self::Quarantine(..) => "move the files into quarantine".into(),
            Self::ClearFlags(..) => "clear the flags".into(),
            Self::HandBack(..) | Self::Release(..) => {
                "hand the scratch folder to the kubelet to delete".into()
            }
            Self::RestoreVolData(..) => "put the saved copy back".into(),
            Self::Prune(..) => "remove its empty folders and metadata files".into(),
            Self::Thaw(..) => "thaw it".into(),
            Self::Kill(_, plan) if plan.shims.is_empty() => "kill the pod's processes".into(),
            Self::Kill(..) => "kill the pod's processes, then the shim".into(),
            Self::EndHook(..) => "end the hook by killing the container's processes".into(),
            Self::Collect(garbage) => {
                format!(
                    "remove {} of the pod's dead containers and sandboxes",
                    garbage.containers().len() + garbage.sandboxes().len()
                )
            }
            Self::KillUnstarted(..) => {
                "kill the runc init, which never started its container".into()
            }
            Self::Abort(..) => "abort the connection".into(),
            Self::ReleaseLease(..) => "release the address".into(),
            Self::KillOrphanedShim(..) => "kill the shim".into(),
        }
    }
}

impl UnmountPlan {
    fn summary(&self) -> String {
        let what = match &self.steps[..] {
            [only] => only.target.point.to_string(),
            all => format!("{} mounts", all.len()),
        };
        let lazily = if self
            .steps
            .iter()
            .all(|step| step.mode == UnmountMode::Plain)
        {
            ""
        } else {
            ", lazily if busy"
        };
        let cut = if self.steps.iter().any(|step| step.cut.is_some()) {
            ", after cutting propagation"
        } else {
            ""
        };
        let place = self
            .namespace
            .as_ref()
            .map(|namespace| format!(" in the namespace of PID {}", namespace.pid));
        format!("unmount {what}{}{lazily}{cut}", place.unwrap_or_default())
    }
}
