//! Reports each read that failed. The repairs that depend on it are held back, so the operator must be told why.

use super::{Fault, first_few};
use crate::model::{Cause, Finding, Pod, Snapshot, Task};

const ADVICE: &str =
    "What is not known is never taken for safe, so repairs wait. They go on once it can be read";

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let of_tasks = pod.tasks.iter().filter_map(|task| task.init.failure());
    let is_troubled = pod.is_terminating() || pod.is_stop_asked();
    let has_a_hung_shim = |task: &Task| task.shim.as_ref().is_some_and(|shim| shim.hung);
    let others = [
        pod.cgroups.failure(),
        pod.folder.failure(),
        snapshot.inspection.failure().filter(|_| is_troubled),
        (snapshot.trace.failure()).filter(|_| pod.tasks.iter().any(has_a_hung_shim)),
    ];
    let errors: Vec<_> = of_tasks.chain(others.into_iter().flatten()).collect();
    let detail = format!(
        "cri-janitor cannot tell what is left of the pod: {}",
        first_few(&errors)
    );
    Vec::from_iter(
        (!errors.is_empty())
            .then(|| Fault::new(Some(pod), Cause::Unreadable, None, detail).manual(ADVICE)),
    )
}

pub fn find_on_node(snapshot: &Snapshot) -> Vec<Finding> {
    let detail =
        |error| format!("cri-janitor cannot search for the leftovers of lost sandboxes: {error}");
    let fault = snapshot
        .orphans
        .failure()
        .map(|error| Fault::new(None, Cause::Unreadable, None, detail(error)));
    Vec::from_iter(fault.map(|fault| fault.manual(ADVICE)))
}
