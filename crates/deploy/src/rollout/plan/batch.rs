//! The batch: the nodes whose kubelet may be restarting. Every change but the off switch needs a place in it.
//!
//! A node leaves it when its installer has answered and it is Ready. One that goes down during its change keeps its
//! place, so a change that breaks nodes breaks at most one batch. One that never began gives its place up, and is held
//! until it gets another.

use std::time::Duration;

use super::{Clock, Member};
use crate::rollout::marks::{Change, DesiredState, Goal, Progress, Test};
use planner::model::Mode;

/// An installer can run on a node that is not Ready. If it does, it answers within this time.
const ANSWER_WITHIN: Duration = Duration::from_secs(30);

/// What a node needs its place for, the most urgent first.
#[derive(Clone, Debug)]
pub enum Request {
    Revert,
    /// The host has reverted, and the node gets its desired state from before the trial.
    Restore,
    Uninstall,
    /// It was held, and its installer is back.
    Resume,
    /// It has joined the pool, and gets the version that has passed.
    Cover(DesiredState),
    Canary(DesiredState),
    Confirm(DesiredState),
    Retry,
}

impl Request {
    fn rank(&self) -> u8 {
        match self {
            Self::Revert | Self::Restore => 0,
            Self::Uninstall => 1,
            Self::Resume => 2,
            Self::Canary(_) => 3,
            Self::Confirm(_) => 4,
            Self::Cover(_) => 5,
            Self::Retry => 6,
        }
    }
}

/// Takes a node out of the batch when its change has ended or cannot begin.
pub fn track(member: &mut Member, clock: Clock) {
    let Member { view, marks, .. } = member;
    let Some(since) = marks.change.since else {
        if marks.change.held && marks.is_answered() {
            marks.to_mut().change.held = false;
        } else if marks.is_from_a_rollout() && !marks.change.held && !marks.is_answered() {
            // Its installer is at work unasked, as after a reboot.
            enter(member, clock);
        }
        return;
    };
    let has_begun = marks.is_answered() || marks.progress() == Some(Progress::Working);
    let is_testing = marks.progress() == Some(Progress::Done)
        && matches!(marks.change.test, Some(Test::Due | Test::Started));
    let leaves = match (view.ready, has_begun) {
        (true, _) if marks.is_answered() => !is_testing,
        (true, _) => clock.is_overdue(view, since),
        (false, false) => clock.has_passed(ANSWER_WITHIN.min(clock.node_timeout), since),
        (false, true) if view.leaving => true,
        (false, true) => !marks.change.was_ready && clock.has_passed(clock.node_timeout, since),
    };
    if leaves {
        let held = !marks.is_answered();
        let change = &mut marks.to_mut().change;
        change.since = None;
        change.was_ready = false;
        change.ends_a_trial = false;
        change.held = held;
    }
}

/// It went down during its change, and has stayed down. Nothing waits for it, though it keeps its place.
pub fn is_lost(member: &Member, clock: Clock) -> bool {
    let since = member.marks.change.since;
    !member.view.ready && since.is_some_and(|since| clock.is_overdue(member.view, since))
}

/// Grants as many requests as there is room for. Returns why not, if there will be no room.
pub fn admit(members: &mut [Member], batch: usize, clock: Clock) -> Option<String> {
    let taken = members.iter().filter(|it| it.marks.is_in_the_batch());
    let mut room = batch.saturating_sub(taken.count());
    let mut waiting: Vec<_> = (members.iter_mut())
        .filter(|member| member.request.is_some())
        .collect();
    waiting.sort_by_cached_key(|member| {
        let rank = member.request.as_ref().map(Request::rank);
        let is_rescue = rank <= Some(Request::Uninstall.rank());
        let view = member.view;
        (!view.ready, !is_rescue, !view.has_startup_taint(), rank)
    });
    let mut is_any_left = false;
    for member in waiting {
        if !member.marks.is_in_the_batch() {
            if room == 0 {
                is_any_left = true;
                continue;
            }
            room -= 1;
        }
        grant(member, clock);
    }
    let lost: Vec<_> = (members.iter())
        .filter(|member| is_lost(member, clock))
        .map(|member| member.view.name.as_str())
        .collect();
    (is_any_left && lost.len() >= batch).then(|| {
        format!(
            "a whole batch has not come back Ready; mend or delete {}",
            lost.join(", ")
        )
    })
}

fn grant(member: &mut Member, clock: Clock) {
    let Some(request) = member.request.take() else {
        return;
    };
    let marks = member.marks.to_mut();
    // A revert is part of the trial, and an uninstall ends it.
    let with_goal = |goal| {
        Some(DesiredState {
            installer: marks.desired.as_ref()?.installer.clone(),
            trial: goal == Goal::Revert,
            goal,
        })
    };
    match request {
        Request::Revert => marks.desire(with_goal(Goal::Revert)),
        Request::Restore => {
            marks.desire(marks.before.clone());
            if !marks.is_from_a_rollout() {
                marks.change = Change::default();
                return;
            }
        }
        Request::Uninstall => {
            marks.desire(with_goal(Goal::Uninstall));
            marks.change.removing = true;
            marks.change.max_mode = Some(Mode::Observe);
        }
        Request::Resume => {}
        Request::Cover(desired) | Request::Confirm(desired) => marks.desire(Some(desired)),
        Request::Canary(desired) => {
            marks.desire(Some(desired));
            marks.change.test = Some(Test::Due);
        }
        Request::Retry => {
            marks.change.attempt += 1;
            marks.change.retried_at = Some(clock.now);
        }
    }
    enter(member, clock);
}

fn enter(member: &mut Member, clock: Clock) {
    let change = &mut member.marks.to_mut().change;
    change.since = Some(clock.now);
    change.was_ready |= member.view.ready;
    change.held = false;
}
