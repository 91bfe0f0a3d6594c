//! A container that the runtime cannot signal, as when a security profile forbids that to runc.

use super::{Fault, kill};
use crate::model::{Cause, Finding, GraceExpired, Pod, Snapshot, StopErrorKind};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let (Some(expired), Some(cgroups)) = (GraceExpired::check(snapshot, pod), pod.cgroups.get())
    else {
        return Vec::new();
    };
    // A sandbox comes first, and only repeats the error of its container.
    let refused = pod.tasks.iter().rev().find_map(|task| {
        let process = cgroups
            .processes
            .iter()
            .find(|process| Some(process.pid) == task.pid());
        Some((
            task,
            process.filter(|process| !process.dying)?,
            task.failed_on(StopErrorKind::Signal)?,
        ))
    });
    let Some((task, process, error)) = refused else {
        return Vec::new();
    };
    let detail = format!("The runtime cannot signal {process} of {task}: {error}");
    let not_before = expired.since() + snapshot.policy.patience;
    let fault = Fault::new(Some(pod), Cause::SignalRefused, None, detail);
    let action = kill::action(snapshot, pod, expired, Vec::new());
    Vec::from_iter(action.map(|action| fault.act(action, not_before)))
}
