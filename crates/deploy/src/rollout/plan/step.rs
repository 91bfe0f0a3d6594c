//! The current step of a running rollout: it takes a baseline, adds canaries up to the step's size, and soaks them.
//!
//! A canary that is lost with no evidence against the version is replaced, and the step goes on.

use std::time::Duration;

use super::batch::Request;
use super::{Clock, Member, Plan, World, test_pod};
use crate::rollout::compare::{Baseline, Comparison, Side, share};
use crate::rollout::marks::{Blame, DesiredState, Goal, Progress, Test};
use crate::rollout::reading::{RECENT, Readings};
use crate::rollout::state::{Phase, State};
use planner::model::Mode;

/// Bounds the load on the API server in a large pool. Readiness is still that of every node.
const SAMPLE_SIZE: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepStatus {
    pub number: usize,
    pub of: usize,
    pub mode: Mode,
    pub nodes: usize,
    pub pool: usize,
}

/// What a node of the pool is to this step.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// A canary that is installed, tested and Ready.
    Healthy,
    /// A canary that is being installed or tested.
    Arriving,
    /// A canary that has just gone down. It is not replaced before its host has had time to say why.
    Doubtful,
    /// A canary that says nothing about the version: down for long, unfit, silent or about to go.
    Dropped,
    Candidate,
    /// It has had the version since an earlier rollout.
    Finished,
    /// It is on its way back from another trial.
    Returning,
    Unavailable,
}

/// The pool's nodes with their roles, in the sequence in which they become canaries.
struct Cast<'a, 'b>(Vec<(Role, &'b mut Member<'a>)>);

impl<'a> Cast<'a, '_> {
    fn count(&self, roles: &[Role]) -> usize {
        self.with(roles).count()
    }

    fn with(&self, roles: &[Role]) -> impl Iterator<Item = &Member<'a>> {
        let chosen = self.0.iter().filter(|(role, _)| roles.contains(role));
        chosen.map(|(_, member)| &**member)
    }

    fn names(&self, roles: &[Role]) -> impl Iterator<Item = &'a str> {
        self.with(roles).map(|member| member.view.name.as_str())
    }
}

const ACTIVE: [Role; 3] = [Role::Healthy, Role::Arriving, Role::Doubtful];
const CANARIES: [Role; 4] = [Role::Healthy, Role::Arriving, Role::Doubtful, Role::Dropped];
const OTHERS: [Role; 3] = [Role::Candidate, Role::Finished, Role::Unavailable];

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
    let mut cast = Cast(Vec::new());
    for member in members.iter_mut().filter(|member| member.in_pool) {
        if is_on(member, &trial) {
            // The state of an earlier release has canaries with no note of a test.
            if member.marks.change.test.is_none() {
                member.marks.to_mut().change.test = Some(Test::Due);
            }
            test_pod::run(member, world, clock, plan)?;
        }
        cast.0.push((role(member, &trial, &end, clock), member));
    }
    check_reports(&cast, &trial, state)?;
    if cast.count(&[Role::Returning]) > 0 {
        return Ok(());
    }

    let active = cast.count(&ACTIVE);
    let pool = active + cast.count(&[Role::Candidate]);
    let size = step.of(pool);
    if size == 0 && cast.count(&[Role::Finished]) == 0 {
        let selector = state.spec.selector.as_str();
        plan.stalled = Some(format!(
            "no Ready Linux node that can take the proxy matches the selector {selector:?}"
        ));
        return Ok(());
    }
    let missing = size.saturating_sub(active);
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

    let soak = Duration::from_secs(state.spec.soak_seconds);
    let interval = (soak / 20).clamp(Duration::from_secs(1), Duration::from_secs(30));
    let baseline = state.baseline.get_or_insert_default();
    cast.0.sort_by_cached_key(|(_, member)| {
        let view = member.view;
        let is_sampled = baseline.canaries.contains_key(&view.name);
        let is_on_trial = member.marks.is_on_trial();
        (!is_sampled, !is_on_trial, view.is_control_plane())
    });
    let is_due = clock.has_passed(interval, baseline.measured_at);
    if !is_usable(baseline, &cast, missing) {
        match world.readings {
            Some(readings) => *baseline = take_baseline(&cast, missing, readings),
            None if is_due => plan.measure = baseline_nodes(&cast, missing),
            None => {}
        }
        plan.stalled.clone_from(&baseline.blind);
        return Ok(());
    }

    let mut comparison = readiness(&cast, clock);
    let mut regression = baseline.too_many_are_down(&comparison.canaries, &comparison.others);
    // In a large pool some canary is always down or being replaced.
    let is_healthy = 10 * cast.count(&[Role::Healthy]) >= 9 * size;
    let is_full = missing == 0 && cast.count(&[Role::Arriving]) == 0;
    if !is_healthy {
        baseline.soak_began = None;
    }
    let can_begin = is_healthy && is_full && baseline.soak_began.is_none();
    let mut has_passed = false;
    if let Some(readings) = world.readings {
        let readings = of_the_sample(readings, baseline, &cast);
        baseline.measured_at = readings.began;
        regression =
            regression.or(baseline.compare(&mut comparison, &readings, state.spec.tolerance));
        // What could not be read is never taken for healthy.
        let is_seen = 2 * comparison.canaries.sampled as usize
            >= sampled_canaries(baseline, &cast).count().max(1);
        baseline.blind = readings.first_error().filter(|_| !is_seen).cloned();
        match baseline.soak_began {
            _ if !is_seen => baseline.soak_began = None,
            None if can_begin => baseline.begin_soak(&readings),
            None => {}
            Some(began) => has_passed = readings.began >= began + soak,
        }
        state.comparison = Some(comparison.clone());
    } else if is_due || (baseline.soak_began).is_some_and(|began| clock.has_passed(soak, began)) {
        let sample = sampled_canaries(baseline, &cast).chain(sampled_others(baseline, &cast));
        if sampled_canaries(baseline, &cast).next().is_some() {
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
    let candidates = cast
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

/// Whether the node is on trial with this version, in this mode or a higher one.
fn is_on(member: &Member, trial: &DesiredState) -> bool {
    has_version(member, trial) && member.marks.mode() >= trial.mode()
}

fn has_version(member: &Member, trial: &DesiredState) -> bool {
    (member.marks.desired.as_ref()).is_some_and(|desired| {
        desired.trial && desired.mode().is_some() && desired.installer == trial.installer
    })
}

fn role(member: &Member, trial: &DesiredState, end: &DesiredState, clock: Clock) -> Role {
    let Member { view, marks, .. } = member;
    let is_stuck = marks.change.held || marks.progress() == Some(Progress::Stranded);
    if is_on(member, trial) {
        match (marks.progress(), marks.change.test) {
            _ if view.leaving || marks.has_failed() => Role::Dropped,
            _ if !view.ready && clock.is_overdue(view, view.ready_changed) => Role::Dropped,
            _ if !view.ready => Role::Doubtful,
            (Some(Progress::Waiting), _) => Role::Arriving,
            _ if is_stuck => Role::Dropped,
            (Some(Progress::Drifted), _) | (_, Some(Test::Rejected)) => Role::Dropped,
            (Some(Progress::Done), Some(Test::Passed)) => Role::Healthy,
            _ => Role::Arriving,
        }
    } else if !member.is_available() || is_stuck && marks.is_on_trial() {
        Role::Unavailable
    } else if has_version(member, trial) {
        if marks.has_failed() {
            Role::Unavailable
        } else {
            Role::Candidate
        }
    } else if marks.is_on_trial() {
        Role::Returning
    } else if marks.desired.as_ref() == Some(end) && !marks.has_failed() {
        Role::Finished
    } else if marks.is_in_the_batch() || marks.change.removing {
        Role::Unavailable
    } else {
        Role::Candidate
    }
}

/// The evidence that hosts and installers give.
fn check_reports(cast: &Cast, trial: &DesiredState, state: &State) -> Result<(), String> {
    let tried = || (cast.0.iter().map(|(_, it)| it)).filter(|it| has_version(it, trial));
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

fn readiness(cast: &Cast, clock: Clock) -> Comparison {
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
        for member in cast.with(roles).filter(|member| !member.view.leaving) {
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

/// Whether one of its canaries is still a canary, or will be one.
fn is_usable(baseline: &Baseline, cast: &Cast, missing: usize) -> bool {
    let next = cast.names(&[Role::Candidate]).take(missing);
    (cast.names(&ACTIVE).chain(next)).any(|name| baseline.canaries.contains_key(name))
}

/// The next candidates, the present canaries, and nodes that this step leaves alone.
fn baseline_nodes(cast: &Cast, missing: usize) -> Vec<String> {
    let next = cast.names(&[Role::Candidate]).take(SAMPLE_SIZE);
    let present = cast.names(&[Role::Healthy, Role::Arriving]);
    let mut nodes: Vec<_> = next
        .chain(present.take(SAMPLE_SIZE.saturating_sub(missing)))
        .chain(controls(cast, missing).take(SAMPLE_SIZE))
        .map(String::from)
        .collect();
    nodes.sort();
    nodes.dedup();
    nodes
}

fn controls<'a>(cast: &Cast<'a, '_>, missing: usize) -> impl Iterator<Item = &'a str> {
    (cast.names(&[Role::Candidate]).skip(missing)).chain(cast.names(&[Role::Finished]))
}

fn take_baseline(cast: &Cast, missing: usize, readings: &Readings) -> Baseline {
    let staying = || cast.0.iter().filter(|(_, member)| !member.view.leaving);
    let down = staying().filter(|(role, it)| *role == Role::Unavailable && !it.view.ready);
    let mut baseline = Baseline {
        not_ready_share: share(down.count() as u64, staying().count() as u64),
        measured_at: readings.began,
        ..Baseline::default()
    };
    let next = cast.names(&[Role::Candidate]);
    let mut canaries = baseline.sample(next, missing.min(SAMPLE_SIZE), readings);
    let present = cast.names(&[Role::Healthy, Role::Arriving]);
    let room = SAMPLE_SIZE - canaries.len();
    canaries.extend(baseline.sample(present, room, readings));
    let others = controls(cast, missing).filter(|name| !canaries.contains_key(*name));
    baseline.others = baseline.sample(others, SAMPLE_SIZE, readings);
    baseline.blind = readings
        .first_error()
        .filter(|_| canaries.is_empty())
        .cloned();
    baseline.canaries = canaries;
    baseline
}

fn sampled_canaries<'a>(baseline: &Baseline, cast: &Cast<'a, '_>) -> impl Iterator<Item = &'a str> {
    (cast.names(&[Role::Healthy])).filter(|name| baseline.canaries.contains_key(*name))
}

fn sampled_others<'a>(baseline: &Baseline, cast: &Cast<'a, '_>) -> impl Iterator<Item = &'a str> {
    (cast.names(&[Role::Candidate, Role::Finished]))
        .filter(|name| baseline.others.contains_key(*name))
}

/// Leaves out a node that has changed sides or gone down since it was read.
fn of_the_sample(readings: &Readings, baseline: &Baseline, cast: &Cast) -> Readings {
    let sample = sampled_canaries(baseline, cast).chain(sampled_others(baseline, cast));
    let read = sample.filter_map(|name| Some((name.into(), readings.nodes.get(name)?.clone())));
    Readings {
        began: readings.began,
        nodes: read.collect(),
    }
}
