//! A frozen cgroup, whose processes take no signal.

use super::Fault;
use crate::model::{Action, Cause, Finding, GraceExpired, Origin, Pod, Snapshot};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let cgroups = pod
        .cgroups
        .get()
        .into_iter()
        .flat_map(|cgroups| &cgroups.all);
    let frozen: Vec<_> = cgroups
        .filter(|cgroup| cgroup.frozen)
        .map(|cgroup| cgroup.path.clone())
        .collect();
    let Some(first) = frozen.first() else {
        return Vec::new();
    };
    let fault = Fault::at(
        pod,
        Cause::FrozenCgroup,
        first,
        format!("The cgroup {first} is frozen"),
    );
    vec![match GraceExpired::check(snapshot, pod) {
        Some(expired) => fault.act(Action::Thaw(expired, frozen), snapshot.now),
        None if pod.origin == Origin::Api => fault.manual(
            "Someone may have paused it on purpose. It may be thawed once the pod is deleted and its grace \
             period is over",
        ),
        None => fault.manual(
            "Someone may have paused it on purpose. It may be thawed once the static pod's manifest is changed or \
             removed, and the kubelet's stop is overdue",
        ),
    }]
}
