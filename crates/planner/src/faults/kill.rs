//! Which processes a kill of the pod must reach, for safety rule 9.

use crate::model::{
    Action, Descendant, GraceExpired, KillPlan, Pod, Process, Snapshot, Task, Traced,
};

/// None if the pod's cgroups could not be read.
pub fn action(
    snapshot: &Snapshot,
    pod: &Pod,
    expired: GraceExpired,
    shims: Vec<Process>,
) -> Option<Action> {
    let cgroups = pod.cgroups.get()?.all.iter();
    let descendants = Traced::check(snapshot, pod)
        .into_iter()
        .flat_map(|it| &it.own.descendants);
    let plan = KillPlan {
        cgroups: cgroups.map(|cgroup| cgroup.path.clone()).collect(),
        descendants: descendants.map(|it| it.process.clone()).collect(),
        shims,
    };
    Some(Action::Kill(expired, plan))
}

/// The same for some of its containers, and for what is left of those that have ended.
pub fn containers(traced: Traced, expired: GraceExpired, tasks: &[&Task]) -> Option<Action> {
    let cgroups = traced.pod.cgroups.get()?.all.iter();
    let cgroups = cgroups.filter(|cgroup| tasks.iter().any(|task| task.is_in(cgroup)));
    let is_theirs = |it: &&Descendant| {
        (it.task.as_ref()).is_none_or(|id| tasks.iter().any(|task| task.id == *id))
    };
    let descendants = traced.own.descendants.iter().filter(is_theirs);
    let plan = KillPlan {
        cgroups: cgroups.map(|cgroup| cgroup.path.clone()).collect(),
        descendants: descendants.map(|it| it.process.clone()).collect(),
        shims: Vec::new(),
    };
    Some(Action::Kill(expired, plan))
}
