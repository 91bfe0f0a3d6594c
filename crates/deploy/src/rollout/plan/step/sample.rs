//! Which nodes are measured, before a step and during it.

use super::roles::{ACTIVE, Role, Roster};
use crate::rollout::compare::{Baseline, share};
use crate::rollout::reading::Readings;

/// Bounds the load on the API server in a large pool. Readiness is still that of every node.
const SAMPLE_SIZE: usize = 20;

/// Whether one of its canaries is still a canary, or will be one.
pub fn is_usable(baseline: &Baseline, roster: &Roster, missing: usize) -> bool {
    let next = roster.names(&[Role::Candidate]).take(missing);
    (roster.names(&ACTIVE).chain(next)).any(|name| baseline.canaries.contains_key(name))
}

/// The next candidates, the present canaries, and nodes that this step leaves alone.
pub fn baseline_nodes(roster: &Roster, missing: usize) -> Vec<String> {
    let next = roster.names(&[Role::Candidate]).take(SAMPLE_SIZE);
    let present = roster.names(&[Role::Healthy, Role::Arriving]);
    let mut nodes: Vec<_> = next
        .chain(present.take(SAMPLE_SIZE.saturating_sub(missing)))
        .chain(controls(roster, missing).take(SAMPLE_SIZE))
        .map(String::from)
        .collect();
    nodes.sort();
    nodes.dedup();
    nodes
}

fn controls<'a>(roster: &Roster<'a, '_>, missing: usize) -> impl Iterator<Item = &'a str> {
    (roster.names(&[Role::Candidate]).skip(missing)).chain(roster.names(&[Role::Finished]))
}

pub fn take_baseline(roster: &Roster, missing: usize, readings: &Readings) -> Baseline {
    let staying = || roster.0.iter().filter(|(_, member)| !member.view.leaving);
    let down = staying().filter(|(role, it)| *role == Role::Unavailable && !it.view.ready);
    let mut baseline = Baseline {
        not_ready_share: share(down.count() as u64, staying().count() as u64),
        measured_at: readings.began,
        ..Baseline::default()
    };
    let next = roster.names(&[Role::Candidate]);
    let mut canaries = baseline.sample(next, missing.min(SAMPLE_SIZE), readings);
    let present = roster.names(&[Role::Healthy, Role::Arriving]);
    let room = SAMPLE_SIZE - canaries.len();
    canaries.extend(baseline.sample(present, room, readings));
    let others = controls(roster, missing).filter(|name| !canaries.contains_key(*name));
    baseline.others = baseline.sample(others, SAMPLE_SIZE, readings);
    baseline.blind = readings
        .first_error()
        .filter(|_| canaries.is_empty())
        .cloned();
    baseline.canaries = canaries;
    baseline
}

pub fn sampled_canaries<'a>(
    baseline: &Baseline,
    roster: &Roster<'a, '_>,
) -> impl Iterator<Item = &'a str> {
    (roster.names(&[Role::Healthy])).filter(|name| baseline.canaries.contains_key(*name))
}

pub fn sampled_others<'a>(
    baseline: &Baseline,
    roster: &Roster<'a, '_>,
) -> impl Iterator<Item = &'a str> {
    (roster.names(&[Role::Candidate, Role::Finished]))
        .filter(|name| baseline.others.contains_key(*name))
}

/// Leaves out a node that has changed sides or gone down since it was read.
pub fn of_the_sample(readings: &Readings, baseline: &Baseline, roster: &Roster) -> Readings {
    let sample = sampled_canaries(baseline, roster).chain(sampled_others(baseline, roster));
    let read = sample.filter_map(|name| Some((name.into(), readings.nodes.get(name)?.clone())));
    Readings {
        began: readings.began,
        nodes: read.collect(),
    }
}
