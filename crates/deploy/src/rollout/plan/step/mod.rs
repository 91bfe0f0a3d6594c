//! The current step of a running rollout: it takes a baseline, adds canaries up to the step's size, and soaks them.
//!
//! A canary that is lost with no evidence against the version is replaced, and the step goes on.

mod evidence;
mod roles;
mod sample;

use std::time::Duration;

use super::batch::Request;
use super::{Clock, Member, Plan, World, test_pod};
use crate::rollout::marks::{DesiredState, Goal, Test};
use crate::rollout::state::{Phase, State};
use evidence::{check_reports, readiness};
use planner::model::Mode;
use roles::{ACTIVE, Role, Roster, is_on, role};
use sample::{
    baseline_nodes, is_usable, of_the_sample, sampled_canaries, sampled_others, take_baseline,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepStatus {
    pub number: usize,
    pub of: usize,
    pub mode: Mode,
    pub nodes: usize,
    pub pool: usize,
}

pub(super) fn advance(
    state: &mut State,
    members: &mut [Member],
    world: &World,
    clock: Clock,
    plan: &mut Plan,
) {
    if let Err(reason) = try_advance(state, members, world, clock, plan) {
        state.roll_back(reason);
        plan.test_pods.clear();
        plan.stalled = None;
    }
}

/// An error is the reason for a rollback.
fn try_advance(
    state: &mut State,
    members: &mut [Member],
    world: &World,
    clock: Clock,
    plan: &mut Plan,
) -> Result<(), String> {
    let stages = state.spec.stages();
    let Some(&(mode, step)) = stages.get(state.stage) else {
        state.phase = Phase::Confirming;
        return Ok(());
    };
    let end = state.spec.end_state();
    let trial = DesiredState {
        goal: Goal::Install(mode),
        trial: true,
        ..end.clone()
    };
    let mut roster = Roster(Vec::new());
    for member in members.iter_mut().filter(|member| member.in_pool) {
        if is_on(member, &trial) {
            // The state of an earlier release has canaries with no note of a test.
            if member.marks.change.test.is_none() {
                member.marks.to_mut().change.test = Some(Test::Due);
            }
            test_pod::run(member, world, clock, plan)?;
        }
        roster.0.push((role(member, &trial, &end, clock), member));
    }
    check_reports(&roster, &trial, state)?;
    if roster.count(&[Role::Returning]) > 0 {
        return Ok(());
    }

    let active = roster.count(&ACTIVE);
    let pool = active + roster.count(&[Role::Candidate]);
    let size = step.of(pool);
    if size == 0 && roster.count(&[Role::Finished]) == 0 {
        let selector = state.spec.selector.as_str();
        plan.stalled = Some(format!(
            "no Ready Linux node that can take the proxy matches the selector {selector:?}"
        ));
        return Ok(());
    }
    if size <= state.passed && state.baseline.is_none() {
        next_stage(state);
        return Ok(());
    }
    plan.step = Some(StepStatus {
        number: state.stage + 1,
        of: stages.len(),
        mode,
        nodes: size.max(active),
        pool,
    });

    fill_and_soak(state, roster, Target { trial, size }, world, clock, plan)
}

/// What the step gives its canaries, and to how many.
struct Target {
    trial: DesiredState,
    size: usize,
}

fn fill_and_soak(
    state: &mut State,
    mut roster: Roster,
    Target { trial, size }: Target,
    world: &World,
    clock: Clock,
    plan: &mut Plan,
) -> Result<(), String> {
    let missing = size.saturating_sub(roster.count(&ACTIVE));
    let soak = Duration::from_secs(state.spec.soak_seconds);
    let interval = (soak / 20).clamp(Duration::from_secs(1), Duration::from_secs(30));
    let baseline = state.baseline.get_or_insert_default();
    roster.0.sort_by_cached_key(|(_, member)| {
        let view = member.view;
        let is_sampled = baseline.canaries.contains_key(&view.name);
        let is_on_trial = member.marks.is_on_trial();
        (!is_sampled, !is_on_trial, view.is_control_plane())
    });
    let is_due = clock.has_passed(interval, baseline.measured_at);
    if !is_usable(baseline, &roster, missing) {
        match world.readings {
            Some(readings) => *baseline = take_baseline(&roster, missing, readings),
            None if is_due => plan.measure = baseline_nodes(&roster, missing),
            None => {}
        }
        plan.stalled.clone_from(&baseline.blind);
        return Ok(());
    }

    let mut comparison = readiness(&roster, clock);
    let mut regression = baseline.too_many_are_down(&comparison.canaries, &comparison.others);
    // In a large pool some canary is always down or being replaced.
    let is_healthy = 10 * roster.count(&[Role::Healthy]) >= 9 * size;
    let is_full = missing == 0 && roster.count(&[Role::Arriving]) == 0;
    if !is_healthy {
        baseline.soak_began = None;
    }
    let can_begin = is_healthy && is_full && baseline.soak_began.is_none();
    let mut has_passed = false;
    if let Some(readings) = world.readings {
        let readings = of_the_sample(readings, baseline, &roster);
        baseline.measured_at = readings.began;
        regression =
            regression.or(baseline.compare(&mut comparison, &readings, state.spec.tolerance));
        // What could not be read is never taken for healthy.
        let is_seen = 2 * comparison.canaries.sampled as usize
            >= sampled_canaries(baseline, &roster).count().max(1);
        baseline.blind = readings.first_error().filter(|_| !is_seen).cloned();
        match baseline.soak_began {
            _ if !is_seen => baseline.soak_began = None,
            None if can_begin => baseline.begin_soak(&readings),
            None => {}
            Some(began) => has_passed = readings.began >= began + soak,
        }
        state.comparison = Some(comparison.clone());
    } else if is_due || (baseline.soak_began).is_some_and(|began| clock.has_passed(soak, began)) {
        let sample = sampled_canaries(baseline, &roster).chain(sampled_others(baseline, &roster));
        if sampled_canaries(baseline, &roster).next().is_some() {
            plan.measure = sample.map(Into::into).collect();
        }
    }
    plan.stalled.clone_from(&baseline.blind);
    if let Some(reason) = regression {
        state.comparison = Some(comparison);
        return Err(reason);
    }
    if has_passed {
        state.passed = size.max(state.passed);
        next_stage(state);
        return Ok(());
    }
    let candidates = roster
        .0
        .into_iter()
        .filter(|(role, _)| *role == Role::Candidate);
    // No more are asked than one batch, so that they are taken in this sequence.
    for (_, member) in candidates.take(missing.min(state.spec.batch)) {
        member.request = Some(Request::Canary(trial.clone()));
    }
    Ok(())
}

fn next_stage(state: &mut State) {
    state.stage += 1;
    state.baseline = None;
    if state.stage.is_multiple_of(state.spec.steps.len()) {
        state.passed = 0;
    }
}
