//! Proof that something may be touched. Only the checks here make these types, and every action takes one.
//! Each names its pod, and allows nothing on another.
//! They are deserialized only by the worker, from the job that the planner sent it.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::{ApiPresence, InitProcess, Origin, Orphan, Pod, Snapshot, Task, TaskState};

/// The kubelet's deadline for RunPodSandbox, and a margin.
pub const LONGEST_START: Duration = Duration::from_secs(5 * 60);

/// The pod that a proof is about.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct PodUid(String);

impl From<&Pod> for PodUid {
    fn from(pod: &Pod) -> Self {
        Self(pod.id.uid.clone())
    }
}

macro_rules! name_their_pod {
    ($($proof:ident.$field:tt),*) => {
        $(impl $proof {
            pub fn uid(&self) -> &str {
                &self.$field.0
            }
        })*
    };
}

name_their_pod!(
    Dead.0,
    Stopping.0,
    Released.0,
    GraceExpired.pod,
    Gone.0,
    Finished.pod,
    Stopped.0,
    Deleting.0,
    Garbage.pod
);

/// A container or sandbox whose process is gone and whose cgroup is empty.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dead(PodUid);

impl Dead {
    pub fn check(pod: &Pod, task: &Task) -> Option<Self> {
        let cgroups = pod.cgroups.get()?;
        let populated = cgroups
            .all
            .iter()
            .any(|cgroup| cgroup.populated && task.is_in(cgroup));
        let gone = match (task.state, task.init.get()?) {
            // Its rootfs is mounted before its process starts.
            (TaskState::Created, _) | (_, InitProcess::Present(_)) => false,
            (_, InitProcess::Gone) | (TaskState::Ended, InitProcess::Invisible) => true,
            (_, InitProcess::Invisible) => false,
        };
        (gone && !populated).then(|| Self(pod.into()))
    }
}

/// A sandbox that is to be stopped, or whose network files the runtime has failed on. It allows only what leaves
/// the network namespace itself in place.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stopping(PodUid);

impl Stopping {
    pub fn check(snapshot: &Snapshot, pod: &Pod, sandbox: &Task) -> Option<Self> {
        let stop = &sandbox.stop;
        let asked = stop.asked.is_some() || stop.succeeded || stop.error.is_some();
        // The agent hears of no stop, but every deleted pod gets one.
        let asked = asked || snapshot.sees_no_calls && pod.deadline().is_some();
        (sandbox.is_sandbox() && (asked || GraceExpired::check(snapshot, pod).is_some()))
            .then(|| Self(pod.into()))
    }
}

/// A dead sandbox whose stop succeeded, so that CNI DEL is behind it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Released(PodUid);

impl Released {
    pub fn check(pod: &Pod, sandbox: &Task) -> Option<Self> {
        let stopped =
            sandbox.is_sandbox() && sandbox.stop.succeeded && sandbox.state == TaskState::Ended;
        Dead::check(pod, sandbox)
            .filter(|_| stopped)
            .map(|_| Self(pod.into()))
    }
}

/// A deleted pod, or a static one that the kubelet has dropped, whose grace period is over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GraceExpired {
    pod: PodUid,
    since: SystemTime,
}

impl GraceExpired {
    pub fn check(snapshot: &Snapshot, pod: &Pod) -> Option<Self> {
        Self::time(pod)
            .filter(|since| *since <= snapshot.now)
            .map(|since| Self {
                pod: pod.into(),
                since,
            })
    }

    /// When its grace period expired, or will.
    pub fn time(pod: &Pod) -> Option<SystemTime> {
        match pod.presence {
            ApiPresence::Absent { since, grace, .. } if pod.is_gone() => since.checked_add(grace),
            _ => pod.deadline(),
        }
    }

    pub fn since(&self) -> SystemTime {
        self.since
    }
}

/// A pod that the API server no longer has, or a static one without its manifest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gone(PodUid);

impl Gone {
    pub fn check(pod: &Pod) -> Option<Self> {
        let dropped = pod.origin
            == Origin::Static {
                manifest_gone: true,
            }
            && pod.presence != ApiPresence::Unknown;
        (pod.is_gone() || dropped).then(|| Self(pod.into()))
    }
}

/// A pod that will never run again, and of which nothing runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finished {
    pod: PodUid,
    since: SystemTime,
}

impl Finished {
    pub fn check(snapshot: &Snapshot, pod: &Pod) -> Option<Self> {
        let over = match (&pod.presence, pod.origin) {
            (ApiPresence::Unknown, _) => false,
            (_, Origin::Api) => pod.is_terminating(),
            (_, Origin::Static { .. }) => pod.teardown_begun || pod.is_terminating(),
        };
        let ended = |task: &Task| match (task.state, task.init.get()) {
            (_, None | Some(InitProcess::Present(_))) => false,
            (TaskState::Ended | TaskState::Created, _) => true,
            _ => Dead::check(pod, task).is_some(),
        };
        let empty = pod
            .cgroups
            .get()
            .is_some_and(|cgroups| cgroups.all.iter().all(|cgroup| !cgroup.populated));
        let stopped = !pod.has_ready_sandbox()
            && !pod
                .sandboxes()
                .any(|sandbox| pod.awaits_cni(&snapshot.mounts, sandbox));
        (over && empty && !pod.starting && stopped && pod.tasks.iter().all(ended)).then(|| Self {
            pod: pod.into(),
            since: pod.finished_since.unwrap_or(snapshot.now),
        })
    }

    pub fn since(&self) -> SystemTime {
        self.since
    }
}

/// A pod of which no sandbox is ready or being made, so that the kubelet may go on to delete its volumes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stopped(PodUid);

impl Stopped {
    pub fn check(pod: &Pod) -> Option<Self> {
        (!pod.has_ready_sandbox() && !pod.starting).then(|| Self(pod.into()))
    }
}

/// A pod with a volume that the kubelet has begun to tear down.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deleting(PodUid);

impl Deleting {
    pub fn check(pod: &Pod, marker_gone: Option<SystemTime>) -> Option<Self> {
        marker_gone.map(|_| Self(pod.into()))
    }
}

/// Containers and sandboxes that do not run, and that the kubelet's garbage collection would remove.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Garbage {
    pod: PodUid,
    containers: Vec<String>,
    sandboxes: Vec<String>,
}

impl Garbage {
    pub fn check(snapshot: &Snapshot, pod: &Pod) -> Option<Self> {
        let is_over = pod.is_gone() && Finished::check(snapshot, pod).is_some();
        let is_grace_expired = GraceExpired::check(snapshot, pod).is_some();
        // The last one to end holds the logs and the exit code that the pod's status shows.
        let mut last_ended = HashMap::new();
        for task in pod
            .tasks
            .iter()
            .filter(|task| task.state == TaskState::Ended)
        {
            let created = last_ended.entry(&task.name).or_insert(task.created);
            *created = task.created.max(*created);
        }
        let is_garbage = |task: &&Task| {
            let is_superseded = last_ended
                .get(&task.name)
                .is_some_and(|last| task.created < *last);
            matches!(
                task.init.get(),
                Some(InitProcess::Gone | InitProcess::Invisible)
            ) && match task.state {
                TaskState::Ended => is_over || is_superseded,
                TaskState::Created => is_grace_expired || is_superseded,
                TaskState::Running | TaskState::Unknown => false,
            }
        };
        let (containers, kept): (Vec<_>, Vec<_>) = pod
            .tasks
            .iter()
            .filter(|task| !task.is_sandbox())
            .partition(is_garbage);
        // A sandbox takes its containers along.
        let is_empty = |sandbox: &&Task| {
            sandbox.state == TaskState::Ended
                && !kept.iter().any(|container| container.sandbox == sandbox.id)
        };
        let sandboxes: Vec<_> = pod
            .sandboxes()
            .filter(is_garbage)
            .filter(is_empty)
            .collect();
        let [containers, sandboxes] =
            [containers, sandboxes].map(|all| Vec::from_iter(all.iter().map(|it| it.id.clone())));
        (!containers.is_empty() || !sandboxes.is_empty()).then(|| Self {
            pod: pod.into(),
            containers,
            sandboxes,
        })
    }

    pub fn containers(&self) -> &[String] {
        &self.containers
    }

    pub fn sandboxes(&self) -> &[String] {
        &self.sandboxes
    }
}

/// Something that the runtime made, no longer lists, and cannot be in the middle of creating.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Abandoned(());

impl Abandoned {
    pub fn check(snapshot: &Snapshot, orphan: &Orphan) -> Option<Self> {
        (orphan.made_by_runtime && orphan.in_use.is_none() && Self::is_settled(snapshot, orphan))
            .then_some(Self(()))
    }

    /// A sandbox is listed only once it is complete, and the kubelet makes a pod's folder before it asks for one.
    pub fn is_settled(snapshot: &Snapshot, orphan: &Orphan) -> bool {
        let may_be_starting =
            |pod: &Pod| pod.starting || !(pod.has_ready_sandbox() || pod.is_terminating());
        let wait = if snapshot.pods.iter().any(may_be_starting) {
            LONGEST_START
        } else {
            Duration::ZERO
        };
        snapshot.api_error.is_none()
            && orphan.since + wait.max(snapshot.policy.patience) <= snapshot.now
    }
}
