//! A shim that keeps its pod from stopping: it does not answer, or it can no longer end a dead container.

use super::{Fault, chain, first_few, kill};
use crate::model::{
    Cause, Dead, Finding, GraceExpired, HOUSEKEEPING, InitProcess, Known, Pod, Process, Snapshot,
    StopErrorKind, Task, Traced,
};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    Vec::from_iter(judge(snapshot, pod))
}

fn judge(snapshot: &Snapshot, pod: &Pod) -> Option<Finding> {
    pod.cgroups.get()?;
    let traced = Traced::check(snapshot, pod);
    let silent = hung(pod).filter(|_| !traced.is_some_and(chain::leads_past_the_shim));
    let (shims, detail) = silent.or_else(|| wedged(pod))?;
    let fault = Fault::new(Some(pod), Cause::HungShim, None, detail);
    // Only the runtime knows what runs in a VM, so empty cgroups would prove nothing.
    let in_a_vm = pod
        .tasks
        .iter()
        .any(|task| task.shim.is_some() && task.init == Known::Is(InitProcess::Invisible));
    let is_unread = pod.tasks.iter().any(|task| task.init.get().is_none());
    Some(match GraceExpired::check(snapshot, pod) {
        _ if in_a_vm => fault.manual("The pod's processes are not visible on the host. End its VM, then the shim"),
        None if !is_unread => {
            fault.manual("Do not kill only the shim: a second copy of each container could start. Delete the pod")
        }
        // Without the trace, the shim may only be waiting, or have a child outside the pod's cgroups.
        Some(expired) if !is_unread && traced.is_some() => {
            // A shim whose container has only just died may yet end it.
            let refused = pod.tasks.iter().filter(|task| task.failed_on(StopErrorKind::Signal).is_some());
            let retries = refused.filter_map(|task| Some(task.dead_since? + HOUSEKEEPING));
            let not_before = retries.fold(expired.since() + snapshot.policy.patience, Ord::max);
            fault.act(kill::action(snapshot, pod, expired, shims)?, not_before)
        }
        _ => fault.manual("It stays until all of the pod's processes can be accounted for"),
    })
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
