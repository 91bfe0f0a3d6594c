//! What the processes around a stuck pod wait for, as the kernel shows it. `faults/chain` follows these waits.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{NodePath, Pod, PodRef, Process, Snapshot};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Trace {
    /// By UID, the pods that it covers.
    pub pods: BTreeMap<String, PodTrace>,
    /// By PID: the kubelet, the runtime, those pods' processes, and all that any of them waits for.
    pub processes: BTreeMap<i32, Waiter>,
    pub unwritable: Vec<UnwritableDisk>,
}

impl Trace {
    pub fn services(&self, service: Service) -> impl Iterator<Item = &Waiter> {
        let all = self.processes.values();
        all.filter(move |waiter| waiter.service == Some(service))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PodTrace {
    pub shims: Vec<i32>,
    /// Oldest first.
    pub helpers: Vec<Helper>,
    /// Its containers' processes, found by their ancestry and so in whatever cgroup they now are.
    pub descendants: Vec<Descendant>,
    /// The IDs of dead containers whose output the runtime has not read to its end.
    pub undrained: Vec<String>,
    /// The IDs of live tasks of which the OCI runtime has no record.
    pub stateless: Vec<String>,
    /// The images of containers that do not run, if the runtime lacks them.
    pub absent_images: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Descendant {
    pub process: Process,
    /// The ID of its container or sandbox. None if it has outlived the first process of that.
    pub task: Option<String>,
}

/// A program that was run for a pod and has not ended: a CNI plugin, runc, or `umount`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Helper {
    pub pid: i32,
    /// The kubelet or a driver ran it, and not the runtime or a shim.
    pub is_for_a_volume: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Waiter {
    pub process: Process,
    pub pod: Option<PodRef>,
    pub service: Option<Service>,
    /// The surest first.
    pub waits: Vec<Wait>,
}

impl fmt::Display for Waiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.pod {
            Some(pod) => write!(f, "{} of pod {pod}", self.process),
            None => self.process.fmt(f),
        }
    }
}

/// A process that the node needs, and that does many things at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Service {
    Init,
    Kubelet,
    Runtime,
    Shim,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Wait {
    pub kind: WaitKind,
    /// The file, the address or the cgroup that it is about.
    pub object: Option<NodePath>,
    /// The processes that could end it, as far as they are on this node.
    pub on: Vec<i32>,
}

/// From the surest sign of a wait to the weakest.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum WaitKind {
    /// A zombie.
    Unreaped,
    Stopped,
    Traced,
    Frozen,
    /// The first process of a PID namespace exits last.
    PidNamespace,
    Fanotify,
    Fuse,
    /// Uninterruptible sleep, at this wait channel.
    Kernel(String),
    Lock,
    FullPipe,
    /// The peer of a TCP connection takes no more.
    FullSocket,
    /// The server of a Unix socket has not accepted the connection, or not read from it.
    UnreadRequest,
    Child,
    EmptyPipe,
    FifoOpen,
    /// It has a file open that another process has locked, so it may be polling for that lock.
    LockedFile,
    /// It has a connection open, so it may be waiting for an answer.
    Connection,
}

impl WaitKind {
    /// No thread of the process runs.
    pub fn is_a_halt(&self) -> bool {
        matches!(self, Self::Stopped | Self::Traced | Self::Frozen)
    }

    /// One thread cannot go on. A process that is only idle has no such wait.
    pub fn is_a_block(&self) -> bool {
        *self <= Self::Lock
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UnwritableDisk {
    /// One that the runtime or the kubelet writes to.
    pub folder: NodePath,
    pub mount_point: NodePath,
    pub why: Unwritable,
    pub is_the_runtimes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
pub enum Unwritable {
    #[strum(to_string = "has no space left")]
    NoSpace,
    #[strum(to_string = "has no inodes left")]
    NoInodes,
    #[strum(to_string = "is read-only")]
    ReadOnly,
}

/// How the kubelet's last runs ended, from its log. Read only if it does not run, or has just started.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KubeletExits {
    /// How often it has failed in the last minutes.
    pub recent: usize,
    pub last_error: Option<String>,
}

/// The only way to a pod's part of the trace. It exists only if the read succeeded.
#[derive(Clone, Copy)]
pub struct Traced<'a> {
    pub snapshot: &'a Snapshot,
    pub pod: &'a Pod,
    pub trace: &'a Trace,
    pub own: &'a PodTrace,
}

impl<'a> Traced<'a> {
    pub fn check(snapshot: &'a Snapshot, pod: &'a Pod) -> Option<Self> {
        let trace = snapshot.trace.get()?;
        Some(Self {
            snapshot,
            pod,
            trace,
            own: trace.pods.get(&pod.id.uid)?,
        })
    }

    pub fn waiter(self, pid: i32) -> Option<&'a Waiter> {
        self.trace.processes.get(&pid)
    }
}
