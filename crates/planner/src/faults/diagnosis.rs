//! Sums one pod up for `status` and `explain`: the stage of its teardown, its first cause, and whether a force delete
//! would do harm.

use std::time::SystemTime;

use serde::Serialize;

use super::{first_few, force_deleted};
use crate::model::{
    Action, ApiPresence, Cause, Finding, Finished, GraceExpired, Inspected, Known, Mode, Mount,
    Origin, Pod, Snapshot, TaskState, Verdict, exposures,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Stage {
    NotTerminating,
    StillStarting,
    GracePeriod,
    StoppingContainers,
    StoppingSandbox,
    UnmountingVolumes,
    RemovingFromApi,
    CleaningUp,
    Gone,
}

impl Stage {
    pub fn of(snapshot: &Snapshot, pod: &Pod) -> Self {
        let containers_run = pod
            .tasks
            .iter()
            .any(|task| !task.is_sandbox() && task.state == TaskState::Running);
        let stop_fails = pod.sandboxes().any(|sandbox| {
            sandbox.stop.asked.is_some() || pod.awaits_cni(&snapshot.mounts, sandbox)
        });
        let has_mounts = snapshot.all_trees(pod).next().is_some() || !pod.propagated.is_empty();
        let has_no_trace =
            matches!(pod.folder, Known::Is(None)) && !has_mounts && pod.parked.is_empty();
        if matches!(pod.presence, ApiPresence::Absent { .. })
            && has_no_trace
            && !containers_run
            && !pod.has_ready_sandbox()
        {
            Self::Gone
        } else if !pod.is_terminating()
            && !pod.is_stop_asked()
            && !pod.teardown_begun
            && pod.deadline().is_none()
        {
            Self::NotTerminating
        } else if pod.starting && pod.tasks.is_empty() {
            Self::StillStarting
        } else if containers_run
            && pod.deadline().is_some()
            && GraceExpired::check(snapshot, pod).is_none()
        {
            Self::GracePeriod
        } else if containers_run {
            Self::StoppingContainers
        } else if pod.has_ready_sandbox() || stop_fails {
            Self::StoppingSandbox
        } else if pod.is_gone() {
            Self::CleaningUp
        } else if pod.awaits_dra() {
            Self::StoppingSandbox
        } else if !pod.volumes().is_empty() || !pod.block_devices.is_empty() {
            Self::UnmountingVolumes
        } else {
            Self::RemovingFromApi
        }
    }

    pub fn description(self) -> &'static str {
        match self {
            Self::NotTerminating => "not terminating",
            Self::StillStarting => "0 of 5, waiting for the start of its sandbox to end",
            Self::GracePeriod => "1 of 5, within its grace period",
            Self::StoppingContainers => "2 of 5, stopping its containers",
            Self::StoppingSandbox => "3 of 5, releasing its sandbox, network and devices",
            Self::UnmountingVolumes => "4 of 5, unmounting its volumes",
            Self::RemovingFromApi => "5 of 5, leaving the API",
            Self::CleaningUp => "gone from the API, with leftovers on the node",
            Self::Gone => "gone from the API and from the node",
        }
    }
}

#[derive(Debug, Serialize)]
pub struct ForceDelete {
    pub safe: bool,
    pub reason: String,
}

impl ForceDelete {
    /// A force delete lets a replacement start at once, and a restarted kubelet then empties the pod's volumes.
    pub fn of(snapshot: &Snapshot, pod: &Pod, findings: &[Finding]) -> Self {
        if let Some(reason) = harm(snapshot, pod) {
            return Self {
                safe: false,
                reason,
            };
        }
        let but = if pod.is_gone() {
            "but it is gone from the API already"
        } else if findings
            .iter()
            .any(|finding| finding.cause == Cause::Finalizer)
        {
            "but the finalizer would still hold it"
        } else if pod.origin != Origin::Api {
            "but only the mirror of a static pod would go"
        } else {
            "though what is left on the node would stay"
        };
        Self {
            safe: true,
            reason: format!("nothing of it runs and no disk of it is mounted, {but}"),
        }
    }
}

/// One of the pod's that another node could mount too.
pub(super) fn is_a_disk(snapshot: &Snapshot, pod: &Pod, mount: &Mount) -> bool {
    pod.relative(&mount.point).is_some()
        && !mount.is_virtual()
        && !snapshot.is_host_filesystem(mount)
}

pub(super) fn harm(snapshot: &Snapshot, pod: &Pod) -> Option<String> {
    let exposed = exposures(&snapshot.mounts, &snapshot.layout, Some(&pod.id.uid));
    let on_host = snapshot
        .mounts
        .in_trees(snapshot.volume_trees(pod))
        .into_iter();
    let seen = Inspected::check(snapshot, pod);
    let disk = (on_host.chain(
        seen.into_iter()
            .flat_map(Inspected::copies)
            .map(|(_, copy)| copy),
    ))
    .find(|mount| is_a_disk(snapshot, pod, mount));
    let is_over = Finished::check(snapshot, pod).is_some();
    Some(if !pod.processes().is_empty() {
        format!(
            "a replacement could start while this pod still has {}",
            first_few(pod.processes())
        )
    } else if let Some(mount) = exposed.first().and_then(|exposure| exposure.mounts.last()) {
        format!(
            "the kubelet could delete the files in the mount at {}",
            mount.point
        )
    } else if let Some(Mount { fs_type, point, .. }) = disk {
        format!(
            "the {fs_type} volume at {point} is still mounted, and another node could write to it too"
        )
    } else if let Some(device) = pod.block_devices.first() {
        format!(
            "the block device at {} is still mapped, and another node could write to it too",
            device.path
        )
    } else if pod.presence == ApiPresence::Unknown {
        "the API server has not said what became of the pod".into()
    } else if pod
        .sandboxes()
        .any(|sandbox| pod.awaits_cni(&snapshot.mounts, sandbox))
    {
        "its network has not been torn down, and its address is still in use".into()
    } else if !is_over {
        "the runtime has not shown that the pod has ended".into()
    } else if seen.is_none() {
        "the other mount namespaces could not be searched for its disks".into()
    } else {
        return None;
    })
}

/// The least that would free a stuck pod.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr, strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
pub enum Need {
    Repair,
    Force,
    Person,
}

impl Need {
    pub fn of(pod: &Pod, findings: &[Finding]) -> Self {
        // These follow from another fault, if there is one.
        let is_a_symptom = |finding: &&Finding| {
            let follows = matches!(
                finding.cause,
                Cause::BlockedTask | Cause::RuntimeError | Cause::ParkedVolume
            );
            finding.cause.awaits_kubelet() || follows && finding.verdict == Verdict::Manual
        };
        let need =
            |finding: &Finding| match (finding.verdict, finding.action().map(Action::least_mode)) {
                (Verdict::Manual | Verdict::SwitchedOff | Verdict::OptedOut, _) => Self::Person,
                _ if finding.action().is_some_and(Action::needs_an_operator) => Self::Person,
                (_, Some(Mode::Force)) => Self::Force,
                _ => Self::Repair,
            };
        let own = findings
            .iter()
            .filter(|finding| finding.pod.as_ref() == Some(&pod.id));
        let is_repaired = own
            .clone()
            .any(|finding| finding.cause == Cause::AwaitingRetry);
        let otherwise = if is_repaired {
            Self::Repair
        } else {
            Self::Person
        };
        own.filter(|finding| !is_a_symptom(finding))
            .map(need)
            .max()
            .unwrap_or(otherwise)
    }
}

/// What blocks the pod first.
pub fn first_cause<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> Option<Cause> {
    findings.into_iter().map(|finding| finding.cause).min()
}

/// The end of its grace period, if it is still there well past that: in the API, or after a force delete on the node.
pub fn stuck_since(snapshot: &Snapshot, pod: &Pod) -> Option<SystemTime> {
    let listed = pod.deadline().filter(|_| pod.is_stuck(snapshot.now));
    listed.or_else(|| force_deleted::stuck_since(snapshot, pod))
}
