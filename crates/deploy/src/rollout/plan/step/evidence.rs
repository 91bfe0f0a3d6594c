//! What the Nodes themselves say against a version: their reports and their readiness.

use super::roles::{CANARIES, OTHERS, Roster, has_version};
use crate::rollout::compare::{Comparison, Side};
use crate::rollout::marks::{Blame, DesiredState};
use crate::rollout::plan::{Clock, Member};
use crate::rollout::reading::RECENT;
use crate::rollout::state::State;

/// An error is the reason for a rollback.
pub fn check_reports(roster: &Roster, trial: &DesiredState, state: &State) -> Result<(), String> {
    let tried = || (roster.0.iter().map(|(_, it)| it)).filter(|it| has_version(it, trial));
    let mut unclear = Vec::new();
    for member in tried().filter(|member| !member.view.leaving) {
        let Some(report) = member.marks.answer().filter(|report| report.failed()) else {
            continue;
        };
        let failure = format!("{}: {}", member.view.name, report.message);
        match report.blame {
            Blame::Version => return Err(failure),
            Blame::Unclear => unclear.push(failure),
            Blame::Node => {}
        }
    }
    if unclear.len() >= 2 && 2 * unclear.len() > tried().count() {
        let count = unclear.len();
        return Err(format!(
            "{count} canary nodes were unhealthy, such as {}",
            unclear[0]
        ));
    }
    // Once the version runs somewhere, an installer that does not start is its node's trouble.
    let has_run = state.stage > 0 || tried().any(|member| member.marks.is_answered());
    let is_silent = |member: &&&mut Member| {
        let has_just_timed_out = member.marks.change.held && !member.view.marks.change.held;
        has_just_timed_out && member.is_available()
    };
    match tried().find(is_silent) {
        Some(member) if !has_run => Err(format!(
            "{} was not installed in time: its installer has not answered. Can the node pull {}?",
            member.view.name, state.spec.image
        )),
        _ => Ok(()),
    }
}

pub fn readiness(roster: &Roster, clock: Clock) -> Comparison {
    // A host that has reverted is Ready again, and still counts for a while.
    let was_down = |member: &Member| {
        let blame = member
            .marks
            .answer()
            .filter(|it| it.failed())
            .map(|it| it.blame);
        blame == Some(Blame::Unclear)
            && !clock.has_passed(RECENT.unsigned_abs(), member.view.ready_changed)
    };
    let side = |roles| {
        let mut side = Side::default();
        for member in roster.with(roles).filter(|member| !member.view.leaving) {
            side.nodes += 1;
            side.not_ready += u64::from(!member.view.ready || was_down(member));
        }
        side
    };
    Comparison {
        canaries: side(&CANARIES),
        others: side(&OTHERS),
        usual_error_share: 0.0,
    }
}
