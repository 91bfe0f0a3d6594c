//! A container that still runs although the runtime was asked to kill it: runc has no record of it, or fails on it.
//!
//! It is asked only once the chain has found nothing that the runtime waits for.

use std::time::Duration;

use super::{Fault, chain, kill};
use crate::model::{
    Cause, Dead, Descendant, Finding, GraceExpired, Pod, Process, Snapshot, StopErrorKind, Task,
    TaskState, Traced,
};

/// A runtime that answers its lists promptly has long sent its SIGKILL by then.
const KILL_TIME: Duration = Duration::from_secs(30);

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Option<Finding> {
    let expired = GraceExpired::check(snapshot, pod)?;
    let traced = Traced::check(snapshot, pod)?;
    let running = || (pod.tasks.iter()).filter(|task| task.state == TaskState::Running);
    // containerd leaves a shim behind if the sandbox ends before its containers.
    let has_containers = running().any(|task| !task.is_sandbox());
    let with_its_reason = |task| Some((task, unsignalled(pod, task)?, why(traced, task)?));
    let lost: Vec<_> = running()
        .filter(|task| task.is_sandbox() != has_containers)
        .filter_map(with_its_reason)
        .collect();
    let detail = match lost.first() {
        Some((task, process, why)) => format!("The runtime cannot kill {process} of {task}: {why}"),
        None => outlived(traced).filter(|_| has_containers)?,
    };
    let action = match has_containers {
        true => kill::containers(
            traced,
            expired.clone(),
            &Vec::from_iter(lost.iter().map(|it| it.0)),
        ),
        false => kill::action(snapshot, pod, expired.clone(), Vec::new()),
    };
    let not_before = expired.since() + snapshot.policy.patience;
    Some(Fault::new(Some(pod), Cause::LostContainer, None, detail).act(action?, not_before))
}

/// Such a process keeps the container's output open, and runc looks for it only in the container's cgroup.
fn outlived(traced: Traced) -> Option<String> {
    let task =
        chain::unrecorded(traced.pod).filter(|task| Dead::check(traced.pod, task).is_some())?;
    let is_left = |it: &&Descendant| it.task.is_none() && !it.process.is_past_a_kill();
    let left = traced.own.descendants.iter().find(is_left)?;
    Some(format!(
        "The runtime cannot end {task}, since {} has outlived it outside its cgroup",
        left.process
    ))
}

fn unsignalled<'a>(pod: &'a Pod, task: &Task) -> Option<&'a Process> {
    let init = pod.processes().iter().find(|it| Some(it.pid) == task.pid());
    init.filter(|init| !init.is_past_a_kill())
}

fn why(traced: Traced, task: &Task) -> Option<String> {
    let snapshot = traced.snapshot;
    if traced.own.stateless.contains(&task.id) {
        return Some("the OCI runtime has lost its record of it".into());
    }
    let is_over = |since| snapshot.kubelet_could_act_from(since) + KILL_TIME <= snapshot.now;
    let due = match task.stop.asked {
        Some(asked) => asked.checked_add(task.stop.grace)?,
        None => task
            .stop
            .error
            .as_ref()
            .and(GraceExpired::time(traced.pod))?,
    };
    match &task.stop.error {
        _ if !is_over(due) => None,
        None => Some("its stop is overdue, and no SIGKILL has reached it".into()),
        Some(_) => task.failed_on(StopErrorKind::Other).map(Into::into),
    }
}
