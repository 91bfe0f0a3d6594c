//! A finding: one thing that is wrong, with its repair or the reason why there is none.

use std::io::{self, ErrorKind};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Action, Holder, NodePath, PodRef, is_plain_word};

/// In the order of teardown, so that a pod's first cause is the one that blocks it now. The names are part of the JSON
/// output and of metric labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[derive(strum::Display, strum::EnumString, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Cause {
    FrozenCgroup,
    HungShim,
    HungMount,
    BlockedTask,
    BusyRootfs,
    StackedNetns,
    StaleNetns,
    CorruptCniCache,
    CniDelFails,
    RuntimeError,
    LostProcess,
    StillRunning,
    ReadOnlyDisk,
    Unreadable,
    ExposedMount,
    ParkedVolume,
    DeadMount,
    BusyMount,
    StackedMount,
    NestedMount,
    HiddenMount,
    LostVolData,
    AbsentCsiDriver,
    CsiMountLeft,
    LeftoverMount,
    LeakedMount,
    FilesUnderMountPoint,
    ImmutableFile,
    DeletingFolder,
    CsiUnpublishPending,
    Finalizer,
    KubeletPending,
    OrphanedFolder,
    LeftoverShm,
    LeftoverNetns,
    LeftoverLease,
    LeftoverShim,
    MountTableGrowing,
    LargeListReply,
}

impl Cause {
    /// Nothing is in the way but the kubelet's next try.
    pub fn is_kubelets_turn(self) -> bool {
        matches!(self, Self::CsiUnpublishPending | Self::KubeletPending | Self::StillRunning)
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

    /// The same from one pass to the next.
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
                format!("cri-janitor would {summary}, but repairs.{} is off in its config", action.repair())
            }
            Verdict::OptedOut => {
                format!("cri-janitor would {summary}, but the pod has {}, or a skip rule may mean it", super::OPT_OUT)
            }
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
    /// The node had changed since the pass.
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
