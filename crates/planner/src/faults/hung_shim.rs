//! A shim that keeps its pod from stopping: it does not answer, or it can no longer end a dead container.

use super::{Fault, first_few};
use crate::model::{
    Action, Cause, Dead, Finding, GraceExpired, HOUSEKEEPING, InitProcess, Known, Pod, Process,
    Snapshot, StopErrorKind, Task,
};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let (Some((shims, detail)), Some(cgroups)) =
        (hung(pod).or_else(|| wedged(pod)), pod.cgroups.get())
    else {
        return Vec::new();
    };
    let fault = Fault::new(Some(pod), Cause::HungShim, None, detail);
    // Only the runtime knows what runs in a VM, so empty cgroups would prove nothing.
    let in_a_vm = pod
        .tasks
        .iter()
        .any(|task| task.shim.is_some() && task.init == Known::Is(InitProcess::Invisible));
    let is_unread = pod.tasks.iter().any(|task| task.init.get().is_none());
    vec![match GraceExpired::check(snapshot, pod) {
        _ if in_a_vm => fault.manual("The pod's processes are not visible on the host. End its VM, then the shim"),
        _ if is_unread => fault.manual("It stays until all of the pod's processes can be accounted for"),
        None => fault.manual("Do not kill only the shim: a second copy of each container could start. Delete the pod"),
        Some(expired) => {
            // A shim whose container has only just died may yet end it.
            let refused = pod.tasks.iter().filter(|task| task.failed_on(StopErrorKind::Signal).is_some());
            let retries = refused.filter_map(|task| Some(task.dead_since? + HOUSEKEEPING));
            let not_before = retries.fold(expired.since() + snapshot.policy.patience, Ord::max);
            let cgroups = cgroups.all.iter().map(|cgroup| cgroup.path.clone()).collect();
            fault.act(Action::Kill(expired, cgroups, shims), not_before)
        }
    }]
}

fn hung(pod: &Pod) -> Option<(Vec<Process>, String)> {
    let hung = pod
        .tasks
        .iter()
        .filter_map(|task| task.shim.as_ref())
        .filter(|shim| shim.hung);
    let shims: Vec<_> = hung.map(|shim| shim.process.clone()).collect();
    let named = shims.iter().map(|shim| {
        format!(
            "{shim} in state {}, wait channel {}",
            shim.state, shim.wait_channel
        )
    });
    let detail = format!("The shim does not answer: {}", first_few(named));
    (!shims.is_empty()).then_some((shims, detail))
}

/// The shim signals a container before it deletes it, dead or not. If that fails, so does every retry while it lives.
fn wedged(pod: &Pod) -> Option<(Vec<Process>, String)> {
    let why = |task: &Task| match task.stop.error.as_ref()?.kind {
        StopErrorKind::LostState => Some("whose state crun has already deleted"),
        StopErrorKind::Signal if task.is_unended() => {
            Some("which is dead, since its signals are refused")
        }
        _ => None,
    };
    let (task, why) = pod
        .tasks
        .iter()
        .rev()
        .find_map(|task| Some((task, Dead::check(pod, task).and(why(task))?)))?;
    let shim = &pod
        .sandboxes()
        .find(|sandbox| sandbox.id == task.sandbox)?
        .shim
        .as_ref()?
        .process;
    Some((
        vec![shim.clone()],
        format!("The shim {shim} cannot end {task}, {why}"),
    ))
}
