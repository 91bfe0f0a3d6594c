//! One pod, as the API server, the runtime and the kernel each see it.

use std::ffi::OsStr;
use std::fmt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::evidence::Doomed;
use super::timing::STUCK_AFTER;
use super::{Folder, Known, MountTable, NodePath, Parked, Volume, printable};

pub const OPT_OUT: &str = "cri-janitor/skip";

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PodRef {
    pub uid: String,
    /// Both are empty for a folder that nothing else remembers.
    pub namespace: String,
    pub name: String,
}

impl PodRef {
    pub fn unnamed(uid: impl Into<String>) -> Self {
        Self { uid: uid.into(), ..Self::default() }
    }
}

impl fmt::Display for PodRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = if self.name.is_empty() { self.uid.clone() } else { format!("{}/{}", self.namespace, self.name) };
        f.pad(&printable(text))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Pod {
    pub id: PodRef,
    pub presence: ApiPresence,
    pub origin: Origin,
    /// By its annotation, or by a `skip` rule.
    pub opted_out: bool,
    /// A `force` rule picks it.
    pub may_force: bool,
    /// A RunPodSandbox is in flight, or for the agent may be.
    pub starting: bool,
    pub tasks: Vec<Task>,
    pub parked: Vec<Parked>,
    /// Read only for a pod that is on its way out or has no ready sandbox. None if it has no folder.
    pub folder: Known<Option<Folder>>,
    /// Read for the same pods.
    pub cgroups: Known<Cgroups>,
    /// The kubelet took a scratch volume's `ready` marker away, which is its first step of teardown.
    pub teardown_begun: bool,
    /// When the janitor first found it finished.
    pub finished_since: Option<SystemTime>,
}

impl Pod {
    pub fn sandboxes(&self) -> impl Iterator<Item = &Task> {
        self.tasks.iter().filter(|task| task.is_sandbox())
    }

    pub fn has_ready_sandbox(&self) -> bool {
        self.sandboxes().any(|sandbox| sandbox.state == TaskState::Running)
    }

    pub fn is_stop_asked(&self) -> bool {
        self.tasks.iter().any(|task| task.stop.asked.is_some())
    }

    /// The API server has it, or once had it, on its way out.
    pub fn is_terminating(&self) -> bool {
        match &self.presence {
            ApiPresence::Listed(pod) => pod.deadline.is_some() || pod.terminal,
            ApiPresence::Absent { .. } => matches!(self.origin, Origin::Api | Origin::Static { manifest_gone: true }),
            ApiPresence::Unknown | ApiPresence::Mirrored => false,
        }
    }

    /// No longer in the API, and not because it is static.
    pub fn is_gone(&self) -> bool {
        self.origin == Origin::Api && matches!(self.presence, ApiPresence::Absent { .. })
    }

    /// From when the kubelet may remove the folder of a pod that finished at that time. A Job's pod is deleted long after.
    pub fn orphaned_since(&self, finished: SystemTime) -> SystemTime {
        match self.presence {
            ApiPresence::Absent { left, .. } => finished.max(left),
            _ => finished,
        }
    }

    /// Those that were seen. That there are no others takes `cgroups`.
    pub fn processes(&self) -> &[Process] {
        self.cgroups.get().map_or(&[], |cgroups| &cgroups.processes)
    }

    /// Those that were seen. That there are no others takes [`Self::seen_folder`].
    pub fn volumes(&self) -> &[Volume] {
        self.seen_folder().map_or(&[], |folder| &folder.volumes)
    }

    /// The folder, if it exists and was read whole.
    pub fn seen_folder(&self) -> Option<&Folder> {
        self.folder.get()?.as_ref()
    }

    /// Whether a stop has yet to get this sandbox through CNI DEL. The kubelet has had no turn at the volumes until
    /// then, and no unmount makes the stop succeed.
    pub fn awaits_cni(&self, mounts: &MountTable, sandbox: &Task) -> bool {
        let netns = sandbox.netns.as_ref();
        let has_network = match sandbox.stop.asked {
            Some(_) => netns.is_some_and(|netns| netns.exists),
            // No proxy saw the stop. The kubelet shows that it succeeded by going on.
            None if self.teardown_begun || matches!(&self.presence, ApiPresence::Listed(api) if api.terminal) => false,
            None => sandbox.has_cni_cache || netns.is_some_and(|netns| mounts.is_mount_point(&netns.path)),
        };
        has_network && !sandbox.stop.succeeded && !self.is_gone()
    }

    /// From when it counts as stuck, if it still has work pending by then.
    pub fn stuck_from(&self) -> Option<SystemTime> {
        let stops = self.tasks.iter().filter_map(|task| task.stop.asked?.checked_add(task.stop.grace));
        let due = self.deadline().or_else(|| stops.chain(self.finished_since).chain(Doomed::time(self)).min());
        due?.checked_add(STUCK_AFTER)
    }

    /// Deleted, and still in the API well past its grace period.
    pub fn is_stuck(&self, now: SystemTime) -> bool {
        self.overdue(now).is_some_and(|overdue| overdue >= STUCK_AFTER)
    }

    pub fn overdue(&self, now: SystemTime) -> Option<Duration> {
        now.duration_since(self.deadline()?).ok()
    }

    /// The end of its grace period, while it is still in the API.
    pub fn deadline(&self) -> Option<SystemTime> {
        match &self.presence {
            ApiPresence::Listed(pod) => pod.deadline,
            _ => None,
        }
    }
}

/// What the API server says.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum ApiPresence {
    /// It cannot be reached, or has not been asked since the pod was seen here.
    #[default]
    Unknown,
    Listed(ApiPod),
    /// A mirror pod names this UID.
    Mirrored,
    /// Seen deleted, or missing from a consistent list made after the pod was seen here.
    Absent {
        since: SystemTime,
        grace: Duration,
        /// When it left the API, at the latest.
        left: SystemTime,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ApiPod {
    /// The end of the grace period of a deleted pod.
    pub deadline: Option<SystemTime>,
    pub terminal: bool,
    pub finalizers: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Api,
    /// It is, or may be, a static pod, whose UID the API server never lists.
    Static {
        manifest_gone: bool,
    },
}

impl Default for Origin {
    fn default() -> Self {
        Self::Static { manifest_gone: false }
    }
}

/// A sandbox or a container.
#[derive(Clone, Debug, Default)]
pub struct Task {
    pub id: String,
    /// Its own ID, for a sandbox.
    pub sandbox: String,
    pub name: String,
    pub state: TaskState,
    /// Unknown if any of the task's files could not be read.
    pub init: Known<InitProcess>,
    /// When its process was first found gone.
    pub dead_since: Option<SystemTime>,
    pub rootfs: Option<NodePath>,
    pub shm: Option<NodePath>,
    pub netns: Option<Netns>,
    /// libcni removes it when DEL succeeds. Read only for a sandbox that is ending.
    pub has_cni_cache: bool,
    pub corrupt_cni_cache: Vec<NodePath>,
    pub stop: StopRecord,
    pub shim: Option<Shim>,
}

impl Task {
    pub fn is_sandbox(&self) -> bool {
        self.id == self.sandbox
    }

    /// Whether `path` is at or below its rootfs, shm or netns, under whatever name their folders have there.
    pub fn owns(&self, path: &Path) -> bool {
        path.iter().any(|part| self.names().any(|name| name == part))
    }

    /// The parts of those paths that only this task has. Docker and CRI-O name a rootfs by its layer.
    pub fn names(&self) -> impl Iterator<Item = &OsStr> {
        let layer =
            self.rootfs.as_ref().and_then(|rootfs| rootfs.parent()?.file_name()).filter(|name| name.len() >= 32);
        let netns = self.netns.as_ref().and_then(|netns| netns.path.file_name());
        [Some(self.id.as_ref()), layer, netns].into_iter().flatten()
    }

    pub fn netns_path(&self) -> Option<&NodePath> {
        self.netns.as_ref().map(|netns| &netns.path)
    }

    /// The PID of its first process, if that was seen.
    pub fn pid(&self) -> Option<i32> {
        if let Known::Is(InitProcess::Present(pid)) = self.init { Some(pid) } else { None }
    }

    pub fn failed_on(&self, kind: StopErrorKind) -> Option<&str> {
        self.stop.error.as_ref().filter(|error| error.kind == kind).map(|error| error.text.as_str())
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let id = printable(self.id.get(..13).unwrap_or(&self.id));
        match self.is_sandbox() {
            true => write!(f, "sandbox {id}"),
            false => write!(f, "container {} ({id})", printable(&self.name)),
        }
    }
}

/// What the runtime says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TaskState {
    Created,
    /// Or a ready sandbox.
    #[default]
    Running,
    Ended,
    Unknown,
}

/// What the host shows of a task's first process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InitProcess {
    /// It runs in a VM, or the runtime keeps no PID file that the janitor knows.
    Invisible,
    /// It may be a zombie that its shim has not reaped.
    Present(i32),
    Gone,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Netns {
    pub path: NodePath,
    pub exists: bool,
}

/// What the proxy saw of the calls that stop or remove a task.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StopRecord {
    /// The first call that has not succeeded since.
    pub asked: Option<SystemTime>,
    /// The grace period that the call gave.
    pub grace: Duration,
    /// A StopPodSandbox succeeded, so CNI DEL has run.
    pub succeeded: bool,
    pub error: Option<RuntimeError>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RuntimeError {
    #[serde(rename = "about")]
    pub kind: StopErrorKind,
    pub text: String,
}

impl RuntimeError {
    /// Of a long message the end is kept, since the root cause comes last.
    pub fn new(kind: StopErrorKind, message: &str) -> Self {
        const LONGEST: usize = 600;
        Self { kind, text: printable(&message.as_bytes()[message.len().saturating_sub(LONGEST)..]) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StopErrorKind {
    NetnsFile,
    CniCache,
    Cni,
    BusyMount,
    LostState,
    Other,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Shim {
    pub process: Process,
    pub hung: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[display("PID {pid} ({command})")]
pub struct Process {
    pub pid: i32,
    /// In clock ticks since boot: with the PID, it names one process for good.
    pub started: u64,
    pub command: String,
    pub state: char,
    /// Where in the kernel it sleeps.
    pub wait_channel: String,
    /// It was killed or is exiting, and yet is still there.
    pub dying: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Cgroups {
    pub all: Vec<Cgroup>,
    pub processes: Vec<Process>,
}

#[derive(Clone, Debug, Default)]
pub struct Cgroup {
    pub path: NodePath,
    pub populated: bool,
    /// By its own setting, not by an ancestor's.
    pub frozen: bool,
}

/// Whether a value of [`OPT_OUT`] asks to be left alone. Any value does, but for a plain no.
pub fn opts_out(value: &str) -> bool {
    !["false", "no", "0", "off"].iter().any(|no| value.trim().eq_ignore_ascii_case(no))
}
