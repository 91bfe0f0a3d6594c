//! What each node that is not a canary of the current step needs. It holds in every phase, so a node that was down is
//! finished whenever it returns.

use std::time::Duration;

use super::batch::Request;
use super::{Clock, Member};
use crate::rollout::marks::{Blame, DesiredState, Goal, Progress};
use crate::rollout::spec::Spec;
use crate::rollout::state::State;

/// Whatever undid the installation may do so again, and each round restarts the kubelet.
const RETRY_AFTER: Duration = Duration::from_secs(24 * 3600);

pub fn request_changes(state: Option<&State>, members: &mut [Member], clock: Clock) {
    let end = state.map(|state| state.spec.end_state());
    for member in members.iter_mut().filter(|it| it.request.is_none()) {
        let marks = &member.marks;
        let Some(desired) = &marks.desired else {
            continue;
        };
        let is_current = end
            .as_ref()
            .is_some_and(|end| end.installer == desired.installer)
            && desired.mode().is_some()
            && member.in_pool;
        member.request = match state.map(|state| state.phase) {
            _ if member.is_unwanted || marks.change.removing => remove(member),
            None => continue,
            _ if !desired.is_from_a_rollout() => continue,
            _ if !desired.trial => retry(member, clock),
            Some(phase) if is_current && phase.is_in_its_steps() => None,
            Some(phase) if is_current && phase.has_passed() && !marks.has_failed() => {
                end.clone().map(Request::Confirm)
            }
            _ => roll_back(member),
        };
        if member.request.is_none() && can_resume(member) {
            member.request = Some(Request::Resume);
        }
    }
    if let Some(settled) = state.and_then(State::settled) {
        cover(settled, members);
    }
}

fn can_resume(member: &Member) -> bool {
    member.marks.change.held
        && member.view.ready
        && member.marks.progress() == Some(Progress::Waiting)
}

/// An installer reports before it begins, so with no report the host is as it was.
fn is_untouched(member: &Member) -> bool {
    member.marks.is_on_trial() && member.marks.report.is_none()
}

fn remove(member: &mut Member) -> Option<Request> {
    if is_untouched(member) {
        return restore(member);
    }
    if member.marks.goal() != Some(&Goal::Uninstall) {
        return Some(Request::Uninstall);
    }
    if member.marks.progress() == Some(Progress::Done) && member.view.ready {
        member.marks.to_mut().desire(None);
    }
    None
}

/// The installer that already runs on the node reverts it, or the host's timer does. Neither needs a new pod.
fn roll_back(member: &mut Member) -> Option<Request> {
    let is_asked = member.marks.goal() == Some(&Goal::Revert);
    let is_back = match member.marks.progress() {
        Some(Progress::Failed) => true,
        Some(Progress::Done) => is_asked,
        _ => false,
    };
    if is_back && member.view.ready || is_untouched(member) {
        return restore(member);
    }
    (!is_asked).then_some(Request::Revert)
}

/// The old installer starts again and may find work to do, so that needs a place in the batch.
fn restore(member: &mut Member) -> Option<Request> {
    if member.marks.before.is_some() {
        return Some(Request::Restore);
    }
    member.marks.to_mut().desire(None);
    None
}

fn retry(member: &Member, clock: Clock) -> Option<Request> {
    let report = member.marks.answer()?;
    let may_pass = report.progress == Progress::Drifted
        || report.progress == Progress::Failed && report.blame != Blame::Version;
    let retried_at = member.marks.change.retried_at;
    let is_due = retried_at.is_none_or(|at| clock.has_passed(RETRY_AFTER, at));
    (may_pass && is_due && member.marks.mode().is_some() && member.is_available())
        .then_some(Request::Retry)
}

/// Gives the version that has passed every step to as much of the pool as its last step names.
fn cover(settled: &Spec, members: &mut [Member]) {
    let end = settled.end_state();
    let mut pool: Vec<_> = (members.iter_mut())
        .filter(|member| member.in_pool && settled.selector.contains(member.view))
        .collect();
    let size = settled.steps.last().map_or(0, |step| step.of(pool.len()));
    let is_covered =
        |member: &Member| member.marks.is_on_trial() || member.marks.desired.as_ref() == Some(&end);
    let missing = size.saturating_sub(pool.iter().filter(|it| is_covered(it)).count());
    // A label that says revert or uninstall is an operator's.
    let is_free = |desired: &DesiredState| desired.mode().is_some();
    pool.retain(|member| {
        !is_covered(member)
            && member.request.is_none()
            && member.is_available()
            && !member.marks.is_in_the_batch()
            && member.marks.desired.as_ref().is_none_or(is_free)
    });
    pool.sort_by_key(|member| member.view.is_control_plane());
    for member in pool.into_iter().take(missing) {
        member.request = Some(Request::Cover(end.clone()));
    }
}
