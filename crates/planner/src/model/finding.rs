//! A finding: one thing that is wrong, with its repair or the reason why there is none.

use std::io::{self, ErrorKind};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Action, ClaimRef, Holder, NodePath, PodRef};

/// In the order of teardown, so that a pod's first cause is the one that blocks it now. The names are part of the JSON
/// output and of metric labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[derive(strum::Display, strum::EnumString, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Cause {
    KubeletDown,
    LargeListReply,
    FrozenCgroup,
    HungShim,
    HungMount,
    FrozenFilesystem,
    BlockedTask,
    BlockingProcess,
    StalledReader,
    FullDisk,
    ImagePull,
    SignalRefused,
    LostContainer,
    BusyRootfs,
    BusyImageVolume,
    StackedNetns,
    StaleNetns,
    CorruptCniCache,
    CniDelFails,
    RuntimeError,
    LostProcess,
    LifecycleHook,
    StillRunning,
    DeviceClaim,
    ReadOnlyDisk,
    Unreadable,
    ExposedMount,
    ParkedVolume,
    DeadMount,
    BusyMount,
    BusyBlockDevice,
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
    ApiRefusal,
    Finalizer,
    AwaitingRetry,
    KubeletPending,
    OrphanedFolder,
    PropagatedMount,
    LeftoverShm,
    LeftoverNetns,
    LeftoverLease,
    LeftoverShim,
    StrandedVolume,
    MountTableGrowing,
}

impl Cause {
    /// Nothing is in the way but the kubelet's next try.
    pub fn awaits_kubelet(self) -> bool {
        matches!(
            self,
            Self::CsiUnpublishPending
                | Self::KubeletPending
                | Self::StillRunning
                | Self::AwaitingRetry
        )
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    /// None for a finding about the node.
    pub pod: Option<PodRef>,
    /// Hears of it too.
    #[serde(default)]
    pub claim: Option<ClaimRef>,
    pub cause: Cause,
    pub path: Option<NodePath>,
    /// What is wrong, in a sentence without its full stop.
    pub detail: String,
    pub holders: Vec<Holder>,
    pub remedy: Remedy,
    pub verdict: Verdict,
    /// A proxy or an agent makes its repair once that is due, so nobody need run a command.
    pub is_automatic: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Remedy {
    Act {
        action: Action,
        not_before: SystemTime,
    },
    /// What the operator can do. `advice` leads up to `command`, and is whole without it.
    Manual {
        advice: String,
        command: Option<String>,
    },
}

/// What the policy makes of a remedy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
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
            Remedy::Manual { .. } => None,
        }
    }

    /// The same from one reconcile to the next.
    pub fn key(&self) -> FindingKey {
        (
            self.pod.as_ref().map(|pod| pod.uid.clone()),
            self.cause,
            self.path.clone(),
        )
    }

    /// The command with which the next step ends, if it has one.
    pub fn command(&self) -> Option<String> {
        let action = match &self.remedy {
            Remedy::Manual { command, .. } => return command.clone(),
            Remedy::Act { action, .. } => action,
        };
        let is_allowed = !matches!(self.verdict, Verdict::SwitchedOff | Verdict::OptedOut);
        let pod = self
            .pod
            .as_ref()
            .map(|pod| format!(" --pod {}", pod.shell_word()))
            .unwrap_or_default();
        (is_allowed && !self.is_automatic).then(|| {
            format!(
                "cri-janitor sweep{pod} --mode {} --apply",
                action.least_mode()
            )
        })
    }

    /// What happens next, or what the operator should do. No full stop follows a command, since it would be copied too.
    pub fn next_step(&self) -> String {
        let advice = self.advice();
        match (self.command(), self.action()) {
            (None, _) => format!("{advice}."),
            (Some(command), None) => format!("{advice}: {command}"),
            (Some(sweep), Some(_)) => format!("{advice}, run on the node: {sweep}"),
        }
    }

    /// The next step, up to its command.
    pub fn advice(&self) -> String {
        match &self.remedy {
            Remedy::Manual { advice, .. } => advice.clone(),
            Remedy::Act { action, .. } => self.step_towards(action),
        }
    }

    fn step_towards(&self, action: &Action) -> String {
        let what = format!(
            "{}{}",
            action.summary(),
            action
                .cost()
                .map(|cost| format!(" ({cost})"))
                .unwrap_or_default()
        );
        match (self.verdict, self.is_automatic) {
            (Verdict::SwitchedOff, _) => {
                format!(
                    "cri-janitor would {what}, but repairs.{} is off in its config",
                    action.repair()
                )
            }
            (Verdict::OptedOut, _) => {
                format!(
                    "cri-janitor would {what}, but the pod has {}, or a skip rule may mean it",
                    super::OPT_OUT
                )
            }
            (Verdict::Waiting, true) => format!("If that lasts, cri-janitor will {what}"),
            (_, true) => format!("cri-janitor will {what}"),
            (Verdict::Waiting, false) => {
                format!("That may still end by itself. If not, to {what}")
            }
            (_, false) => format!("To {what}"),
        }
    }
}

pub type FindingKey = (Option<String>, Cause, Option<NodePath>);

/// How an action ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", tag = "outcome", content = "reason")]
pub enum Outcome {
    Done,
    /// The node had changed since the reconcile.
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
