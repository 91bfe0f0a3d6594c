//! One pod, as the API server, the runtime and the kernel each see it.

use std::fmt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::evidence::GraceExpired;
use super::timing::STUCK_AFTER;
use super::{
    BlockDevice, Cgroups, ContainerImage, DeviceClaim, Folder, Hook, Known, MountId, MountTable,
    NodePath, Parked, PendingCall, Process, Repair, Task, TaskState, Volume, is_plain_word,
    printable,
};

pub const OPT_OUT: &str = "cri-janitor/skip";
/// 136 years. Any longer wait is as good as endless, and this one can be added to a time without an overflow.
pub const LONGEST_WAIT: Duration = Duration::from_secs(u32::MAX as u64);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PodRef {
    pub uid: String,
    /// Both are empty for a folder that nothing else remembers.
    pub namespace: String,
    pub name: String,
}

impl PodRef {
    pub fn unnamed(uid: impl Into<String>) -> Self {
        Self {
            uid: uid.into(),
            ..Self::default()
        }
    }

    /// `wanted` is NAME, NAMESPACE/NAME or UID.
    pub fn is_called(&self, wanted: &str) -> bool {
        self.uid == wanted
            || self.to_string() == wanted
            || (!self.name.is_empty() && self.name == wanted.trim_start_matches("pod/"))
    }

    /// What names it in a command of cri-janitor's.
    pub fn shell_word(&self) -> String {
        [self.to_string(), self.uid.clone()]
            .into_iter()
            .find(|word| is_plain_word(word))
            .unwrap_or_else(|| "POD".into())
    }
}

impl fmt::Display for PodRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = if self.name.is_empty() {
            self.uid.clone()
        } else {
            format!("{}/{}", self.namespace, self.name)
        };
        f.pad(&printable(text))
    }
}

#[derive(Clone, Debug, Default, Serialize)]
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
    /// When a static pod's manifest was written or removed, if that was after the kubelet had read this version.
    pub manifest_changed: Option<SystemTime>,
    pub block_devices: Vec<BlockDevice>,
    /// The binds of its scratch volumes onto the host's own folders.
    pub propagated: Vec<MountId>,
    /// The places at which such a bind is known to be the runtime's doing.
    pub by_products: Vec<NodePath>,
    /// Read once it is finished.
    pub claims: Vec<DeviceClaim>,
    /// Those that have lasted, if a proxy sees them.
    pub calls: Vec<PendingCall>,
    /// The kubelet's latest errors about its teardown, oldest first. Read once it is overdue.
    pub kubelet_errors: Known<Vec<String>>,
    /// How the kubelet's latest write of it to the API server failed. Read at the same time.
    pub api_refusal: Option<String>,
    /// Its last repair but parking, if that was lately.
    pub repaired: Option<(SystemTime, Repair)>,
}

impl Pod {
    pub fn sandboxes(&self) -> impl Iterator<Item = &Task> {
        self.tasks.iter().filter(|task| task.is_sandbox())
    }

    pub fn has_ready_sandbox(&self) -> bool {
        self.sandboxes()
            .any(|sandbox| sandbox.state == TaskState::Running)
    }

    pub fn is_stop_asked(&self) -> bool {
        self.tasks.iter().any(|task| task.stop.asked.is_some())
    }

    /// The API server has it, or once had it, on its way out.
    pub fn is_terminating(&self) -> bool {
        match &self.presence {
            ApiPresence::Listed(pod) => pod.deadline.is_some() || pod.terminal,
            ApiPresence::Absent { .. } => matches!(
                self.origin,
                Origin::Api
                    | Origin::Static {
                        manifest_gone: true
                    }
            ),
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

    /// Whether a stop has yet to get this sandbox through CNI DEL. The kubelet does not touch the volumes until
    /// then, and no unmount makes the stop succeed.
    pub fn awaits_cni(&self, mounts: &MountTable, sandbox: &Task) -> bool {
        let netns = sandbox.netns.as_ref();
        let has_network = match sandbox.stop.asked {
            Some(_) => netns.is_some_and(|netns| netns.exists),
            // No proxy saw the stop. The kubelet shows that it succeeded by going on.
            None if self.teardown_begun
                || matches!(&self.presence, ApiPresence::Listed(api) if api.terminal) =>
            {
                false
            }
            None => {
                sandbox.has_cni_cache
                    || netns.is_some_and(|netns| mounts.is_mount_point(&netns.path))
            }
        };
        has_network && !sandbox.stop.succeeded && !self.is_gone()
    }

    /// Whether a finished pod waits for its devices to be unprepared. The kubelet reports its end only afterwards.
    pub fn awaits_dra(&self) -> bool {
        let ApiPresence::Listed(api) = &self.presence else {
            return false;
        };
        !api.terminal
            && (!self.claims.is_empty() || (!api.claims.is_empty() && !self.teardown_begun))
    }

    /// When the kubelet was seen to report its end to the API server.
    pub fn reported_ended(&self) -> Option<SystemTime> {
        if let ApiPresence::Listed(api) = &self.presence {
            api.terminal_since
        } else {
            None
        }
    }

    /// From when it counts as stuck, if it still has work pending by then.
    pub fn stuck_from(&self) -> Option<SystemTime> {
        let stops = self
            .tasks
            .iter()
            .filter_map(|task| task.stop.asked?.checked_add(task.stop.grace));
        let due = self.deadline().or_else(|| {
            stops
                .chain(self.finished_since)
                .chain(GraceExpired::time(self))
                .min()
        });
        due?.checked_add(STUCK_AFTER)
    }

    /// Deleted, and still in the API well past its grace period.
    pub fn is_stuck(&self, now: SystemTime) -> bool {
        self.overdue(now)
            .is_some_and(|overdue| overdue >= STUCK_AFTER)
    }

    pub fn overdue(&self, now: SystemTime) -> Option<Duration> {
        now.duration_since(self.deadline()?).ok()
    }

    /// The end of its grace period, while it is still in the API or, if it is static, holds up its successor.
    pub fn deadline(&self) -> Option<SystemTime> {
        match &self.presence {
            ApiPresence::Listed(pod) => pod.deadline,
            _ => self.static_deadline(),
        }
    }
}

/// What the API server says.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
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

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct ApiPod {
    /// The end of the grace period of a deleted pod.
    pub deadline: Option<SystemTime>,
    pub terminal: bool,
    /// When it was seen to become so.
    pub terminal_since: Option<SystemTime>,
    pub finalizers: Vec<String>,
    pub hooks: Vec<Hook>,
    /// The names that its spec gives to its resource claims.
    pub claims: Vec<String>,
    /// In the order in which they start. Kept only once the pod is deleted.
    pub not_running: Vec<ContainerImage>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Origin {
    Api,
    /// It is, or may be, a static pod, whose UID the API server never lists.
    Static {
        manifest_gone: bool,
    },
}

impl Default for Origin {
    fn default() -> Self {
        Self::Static {
            manifest_gone: false,
        }
    }
}

/// The API's grace periods are signed, and 64 bits wide.
pub fn grace_period(seconds: f64) -> Duration {
    Duration::from_secs(seconds as u64).min(LONGEST_WAIT)
}

/// The end of a grace period by the pod's `deletionTimestamp`. None if that is no time, or cannot be believed: for an
/// endless grace period the API server's own sum overflows, and may lie in the past.
pub fn stated_deadline(timestamp: &str, grace: Duration) -> Option<SystemTime> {
    let stated = SystemTime::from(timestamp.parse::<jiff::Timestamp>().ok()?);
    (grace < LONGEST_WAIT && stated >= SystemTime::UNIX_EPOCH).then_some(stated)
}

/// Whether a value of [`OPT_OUT`] asks to be left alone. Any value does, but for a plain no.
pub fn opts_out(value: &str) -> bool {
    !["false", "no", "0", "off"]
        .iter()
        .any(|no| value.trim().eq_ignore_ascii_case(no))
}
