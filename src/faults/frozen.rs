//! A frozen cgroup, whose processes take no signal.

use super::Fault;
use crate::model::{Action, Cause, Doomed, Finding, Pod, Snapshot};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let cgroups = pod.cgroups.get().into_iter().flat_map(|cgroups| &cgroups.all);
    let frozen: Vec<_> = cgroups.filter(|cgroup| cgroup.frozen).map(|cgroup| cgroup.path.clone()).collect();
    let Some(first) = frozen.first() else { return Vec::new() };
    let fault = Fault::at(pod, Cause::FrozenCgroup, first, format!("The cgroup {first} is frozen"));
    vec![match Doomed::check(snapshot, pod) {
        Some(doomed) => fault.act(Action::Thaw(doomed, frozen), snapshot.now),
        None => fault.manual(
            "Someone may have paused it on purpose. It is thawed once the pod is deleted and its grace period is over",
        ),
    }]
}
