//! What is wrong, and what is done about it or why not.

use std::fmt;
use std::io::{self, ErrorKind};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Action, Holder, NodePath, PodRef, is_plain_word};

macro_rules! causes {
    ($($cause:ident = $name:literal,)*) => {
        /// The names are part of the JSON output and of metric labels.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum Cause {
            $(#[serde(rename = $name)] $cause,)*
        }

        impl Cause {
            pub const ALL: &[Self] = &[$(Self::$cause,)*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$cause => $name,)*
                }
            }
        }
    };
}

// In the order of teardown, so that a pod's first cause is the one that blocks it now.
causes! {
    FrozenCgroup = "frozen-cgroup",
    HungShim = "hung-shim",
    HungMount = "hung-mount",
    BlockedTask = "blocked-task",
    BusyRootfs = "busy-rootfs",
    StackedNetns = "stacked-netns",
    StaleNetns = "stale-netns",
    CorruptCniCache = "corrupt-cni-cache",
    CniDelFails = "cni-del-fails",
    RuntimeError = "runtime-error",
    LostProcess = "lost-process",
    StillRunning = "still-running",
    ReadOnlyDisk = "read-only-disk",
    Unreadable = "unreadable",
    ExposedMount = "exposed-mount",
    ParkedVolume = "parked-volume",
    DeadMount = "dead-mount",
    BusyMount = "busy-mount",
    StackedMount = "stacked-mount",
    NestedMount = "nested-mount",
    HiddenMount = "hidden-mount",
    LostVolData = "lost-vol-data",
    AbsentCsiDriver = "absent-csi-driver",
    CsiMountLeft = "csi-mount-left",
    LeftoverMount = "leftover-mount",
    LeakedMount = "leaked-mount",
    FilesUnderMountPoint = "files-under-mount-point",
    ImmutableFile = "immutable-file",
    DeletingFolder = "deleting-folder",
    CsiUnpublishPending = "csi-unpublish-pending",
    Finalizer = "finalizer",
    KubeletPending = "kubelet-pending",
    OrphanedFolder = "orphaned-folder",
    LeftoverShm = "leftover-shm",
    LeftoverNetns = "leftover-netns",
    LeftoverLease = "leftover-lease",
    LeftoverShim = "leftover-shim",
    MountTableGrowing = "mount-table-growing",
    LargeListReply = "large-list-reply",
}

impl Cause {
    /// Nothing is in the way but the kubelet's next try.
    pub fn is_kubelets_turn(self) -> bool {
        matches!(self, Self::CsiUnpublishPending | Self::KubeletPending | Self::StillRunning)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[derive(Clone, Debug)]
pub struct Finding {
    /// None for a finding about the node.
    pub pod: Option<PodRef>,
    pub cause: Cause,
    pub path: Option<NodePath>,
    /// What is wrong, in a sentence without its full stop.
    pub detail: String,
    pub holders: Vec<Holder>,
    pub remedy: Remedy,
    pub verdict: Verdict,
}

#[derive(Clone, Debug)]
pub enum Remedy {
    Act {
        action: Action,
        not_before: SystemTime,
    },
    /// What the operator can do.
    Manual(String),
}

/// What the policy makes of a remedy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Due,
    Waiting,
    /// Due, but for `observe` mode.
    Observed,
    NeedsForce,
    SwitchedOff,
    OptedOut,
    Manual,
}

impl Finding {
    pub fn action(&self) -> Option<&Action> {
        match &self.remedy {
            Remedy::Act { action, .. } => Some(action),
            Remedy::Manual(_) => None,
        }
    }

    /// The same from one look to the next.
    pub fn key(&self) -> FindingKey {
        (self.pod.as_ref().map(|pod| pod.uid.clone()), self.cause, self.path.clone())
    }

    /// What happens next, or what the operator should do.
    pub fn next_step(&self) -> String {
        let action = match &self.remedy {
            Remedy::Manual(advice) => return advice.clone(),
            Remedy::Act { action, .. } => action,
        };
        let (summary, mode) = (action.summary(), action.least_mode());
        let pod = self.pod.as_ref().map(|pod| format!(" --pod {}", shell_word(pod))).unwrap_or_default();
        match self.verdict {
            Verdict::Due | Verdict::Manual => format!("cri-janitor will {summary}"),
            Verdict::Waiting => format!("If that lasts, cri-janitor will {summary}"),
            Verdict::Observed | Verdict::NeedsForce => {
                format!("To {summary}, run on the node: cri-janitor sweep{pod} --mode {mode} --apply")
            }
            Verdict::SwitchedOff => {
                format!("cri-janitor would {summary}, but repairs.{} is off in its config", action.repair().name())
            }
            Verdict::OptedOut => format!("cri-janitor would {summary}, but the pod has {}", super::OPT_OUT),
        }
    }
}

pub type FindingKey = (Option<String>, Cause, Option<NodePath>);

fn shell_word(pod: &PodRef) -> String {
    [pod.to_string(), pod.uid.clone()].into_iter().find(|word| is_plain_word(word)).unwrap_or_else(|| "POD".into())
}

/// How an action ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", tag = "outcome", content = "reason")]
pub enum Outcome {
    Done,
    /// The node had changed since the look.
    Unneeded,
    Failed(String),
    /// Its worker was killed at the deadline.
    TimedOut(String),
}

/// From an action's result, which says whether anything was changed.
impl From<io::Result<bool>> for Outcome {
    fn from(result: io::Result<bool>) -> Self {
        match result {
            Ok(true) => Self::Done,
            Ok(false) => Self::Unneeded,
            Err(error) if error.kind() == ErrorKind::NotFound => Self::Unneeded,
            Err(error) => Self::Failed(error.to_string()),
        }
    }
}
