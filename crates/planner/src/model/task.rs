//! One sandbox or container: what the runtime says of it, what the proxy saw of its stop, and its processes.

use std::ffi::OsStr;
use std::fmt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::{Known, NodePath, printable};

/// A sandbox or a container.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Task {
    pub id: String,
    /// Its own ID, for a sandbox.
    pub sandbox: String,
    pub name: String,
    pub state: TaskState,
    /// In nanoseconds since 1970.
    pub created: i64,
    /// Unknown if any of the task's files could not be read.
    pub init: Known<InitProcess>,
    /// When its process was first found gone.
    pub dead_since: Option<SystemTime>,
    pub rootfs: Option<NodePath>,
    pub shm: Option<NodePath>,
    /// The folder in which a sandbox's image volumes are mounted, while any is.
    pub image_volumes: Option<NodePath>,
    pub netns: Option<Netns>,
    /// libcni removes it when DEL succeeds. Read only for a sandbox that is ending.
    pub has_cni_cache: bool,
    pub corrupt_cni_cache: Vec<NodePath>,
    /// A CNI plugin's own files for it that are empty or cut short. Read only once DEL is overdue.
    pub damaged_plugin_files: Vec<NodePath>,
    pub stop: StopRecord,
    pub shim: Option<Shim>,
}

impl Task {
    pub fn is_sandbox(&self) -> bool {
        self.id == self.sandbox
    }

    /// Whether `path` is at or below its rootfs, shm or netns, under whatever name their folders have there.
    pub fn owns(&self, path: &Path) -> bool {
        path.iter()
            .any(|part| self.names().any(|name| name == part))
    }

    /// The parts of those paths that only this task has. Docker and CRI-O name a rootfs by its layer.
    pub fn names(&self) -> impl Iterator<Item = &OsStr> {
        let layer = self
            .rootfs
            .as_ref()
            .and_then(|rootfs| rootfs.parent()?.file_name())
            .filter(|name| name.len() >= 32);
        let netns = self.netns.as_ref().and_then(|netns| netns.path.file_name());
        [Some(self.id.as_ref()), layer, netns].into_iter().flatten()
    }

    pub fn netns_path(&self) -> Option<&NodePath> {
        self.netns.as_ref().map(|netns| &netns.path)
    }

    /// The PID of its first process, if that was seen.
    pub fn pid(&self) -> Option<i32> {
        if let Known::Is(InitProcess::Present(pid)) = self.init {
            Some(pid)
        } else {
            None
        }
    }

    /// Its cgroups are named by its ID.
    pub fn is_in(&self, cgroup: &Cgroup) -> bool {
        cgroup
            .path
            .iter()
            .any(|name| name.to_str().is_some_and(|name| name.contains(&self.id)))
    }

    /// A sandbox that containerd could not load at its restart is listed as ended. Only its error tells otherwise.
    pub fn is_unended(&self) -> bool {
        let is_unknown = self
            .stop
            .error
            .as_ref()
            .is_some_and(|error| error.text.contains("SANDBOX_UNKNOWN"));
        self.state != TaskState::Ended || is_unknown
    }

    pub fn failed_on(&self, kind: StopErrorKind) -> Option<&str> {
        self.stop
            .error
            .as_ref()
            .filter(|error| error.kind == kind)
            .map(|error| error.text.as_str())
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub enum TaskState {
    Created,
    /// Or a ready sandbox.
    #[default]
    Running,
    Ended,
    Unknown,
}

/// What the host shows of a task's first process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum InitProcess {
    /// It runs in a VM, or the runtime keeps no PID file that the janitor knows.
    Invisible,
    /// It may be a zombie that its shim has not reaped.
    Present(i32),
    Gone,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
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
        let message = message.trim_end();
        Self {
            kind,
            text: printable(&message.as_bytes()[message.len().saturating_sub(LONGEST)..]),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StopErrorKind {
    NetnsFile,
    CniCache,
    /// A plugin could not parse something.
    CniParse,
    Cni,
    BusyMount,
    LostState,
    Signal,
    Other,
}

impl StopErrorKind {
    pub fn is_a_plugins(self) -> bool {
        matches!(self, Self::Cni | Self::CniParse)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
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

impl Process {
    /// A further SIGKILL would not end it. A tracer can stop a process on its way out, when no signal is pending any more.
    pub fn is_past_a_kill(&self) -> bool {
        self.dying || matches!(self.state, 'Z' | 't')
    }

    /// runc's own code, which has yet to run a container's program.
    pub fn is_a_runc_init(&self) -> bool {
        ["runc:[0:PARENT]", "runc:[1:CHILD]", "runc:[2:INIT]"].contains(&self.command.as_str())
    }

    /// It has exited but for that: the first process of a PID namespace goes last.
    pub fn waits_for_its_namespace(&self) -> bool {
        self.wait_channel == "zap_pid_ns_processes"
    }
}

/// Whether a program of this name does nothing but unmount.
pub fn is_an_unmount(command: &str) -> bool {
    let program = command.split_once('.').map_or(command, |(name, _)| name);
    matches!(program, "umount" | "fusermount" | "fusermount3")
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Cgroups {
    pub all: Vec<Cgroup>,
    pub processes: Vec<Process>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Cgroup {
    pub path: NodePath,
    pub populated: bool,
    /// By its own setting, not by an ancestor's.
    pub frozen: bool,
}
