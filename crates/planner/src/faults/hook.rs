//! A lifecycle hook that the kubelet still waits in. postStart has no time limit, and preStop keeps the grace period
//! that it began with, whatever a later delete says.

use super::{Fault, advice};
use crate::model::{
    Action, ApiPresence, Cause, Finding, GraceExpired, Hook, HookEvent, HookHandler, Pod, Snapshot,
    Task, TaskState,
};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Option<Finding> {
    let (ApiPresence::Listed(api), Some(expired)) =
        (&pod.presence, GraceExpired::check(snapshot, pod))
    else {
        return None;
    };
    let hooks = api
        .hooks
        .iter()
        .flat_map(|hook| pod.tasks.iter().map(move |task| (hook, task)));
    let suspects = hooks
        .filter(|(hook, task)| snapshot.kubelet_running && may_be_in(snapshot, pod, hook, task));
    // The kubelet begins no stop before every postStart has ended.
    let (hook, task) = suspects.min_by_key(|(hook, _)| hook.event != HookEvent::PostStart)?;
    let is_seen = snapshot.knows_pending_calls && hook.handler == HookHandler::Exec;
    let waits = if is_seen { "waits" } else { "seems to wait" };
    let detail = format!(
        "The kubelet {waits} in the {} hook ({}) of {task}, past the pod's grace period",
        hook.event, hook.handler
    );
    let fault = Fault::new(Some(pod), Cause::LifecycleHook, None, detail);

    let cgroups = pod
        .cgroups
        .get()
        .into_iter()
        .flat_map(|cgroups| &cgroups.all);
    let cgroups: Vec<_> = cgroups
        .filter(|cgroup| task.is_in(cgroup))
        .map(|cgroup| cgroup.path.clone())
        .collect();
    let ends_with_the_container = matches!(
        hook.handler,
        HookHandler::Exec
            | HookHandler::HttpGet {
                is_to_the_pod: true
            }
    );
    Some(
        if ends_with_the_container && task.pid().is_some() && !cgroups.is_empty() {
            let not_before = expired.since() + snapshot.policy.patience;
            fault.act(Action::EndHook(expired, cgroups), not_before)
        } else {
            fault.by_hand(advice::restart_kubelet(
                snapshot,
                "To cut the hook short, restart the kubelet",
            ))
        },
    )
}

fn may_be_in(snapshot: &Snapshot, pod: &Pod, hook: &Hook, task: &Task) -> bool {
    let is_killed = pod
        .processes()
        .iter()
        .any(|process| process.dying && Some(process.pid) == task.pid());
    let is_unstopped =
        task.state == TaskState::Running && task.stop == Default::default() && !is_killed;
    let has_started = hook.reported_running.as_ref() == Some(&task.id);
    let is_executing = pod
        .calls
        .iter()
        .any(|call| call.subject == task.id && call.method == "ExecSync");
    hook.container == task.name
        && is_unstopped
        && (hook.event == HookEvent::PreStop || !has_started)
        && (hook.handler != HookHandler::Exec || is_executing || !snapshot.knows_pending_calls)
}
