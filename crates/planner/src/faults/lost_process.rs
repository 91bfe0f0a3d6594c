//! A process in a pod's cgroup that the runtime does not know, such as the `runc init` of a start that was cancelled.
//!
//! The kubelet would kill it, but only once the volumes are unmounted; and while it runs, no volume may be repaired.

use super::{Fault, first_few, kill};
use crate::model::{Action, Cause, Finding, GraceExpired, Pod, Process, Snapshot, TaskState};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let Some(expired) = GraceExpired::check(snapshot, pod) else {
        return Vec::new();
    };
    let has_ended = pod
        .tasks
        .iter()
        .all(|task| matches!(task.state, TaskState::Ended | TaskState::Created));
    let needs_a_signal = |process: &&Process| !process.dying && process.state != 'Z';
    let lost: Vec<_> = pod.processes().iter().filter(needs_a_signal).collect();
    if !has_ended || pod.starting || lost.is_empty() {
        return Vec::new();
    }
    let detail = format!(
        "The runtime has ended every container, but the pod's cgroup still holds {}",
        first_few(&lost)
    );
    let not_before = expired.since() + snapshot.policy.patience;
    let fault = Fault::new(Some(pod), Cause::LostProcess, None, detail);
    let action = match lost.iter().all(|process| process.is_a_runc_init()) {
        true => Some(Action::KillUnstarted(
            expired,
            lost.into_iter().cloned().collect(),
        )),
        false => kill::action(snapshot, pod, expired, Vec::new()),
    };
    Vec::from_iter(action.map(|action| fault.act(action, not_before)))
}
