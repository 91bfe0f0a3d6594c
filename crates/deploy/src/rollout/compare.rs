//! Judges canaries against their own past and against the pool's other nodes. No I/O.
//!
//! A real fleet always has some trouble. So a count is a regression only if that usual trouble would hardly ever
//! reach it by chance.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::reading::{Calls, Readings, Troubles};

/// Deleting one pod can cost the kubelet a few NotFound errors.
const NOISE_ERRORS: u64 = 10;
const CHANCE: f64 = 1e-4;
/// The least that is taken for usual: the share of nodes that are down, and the workloads in trouble on a node.
const USUALLY_DOWN: f64 = 0.01;
const USUALLY_TROUBLED: f64 = 0.02;

/// One side of the comparison, since the step began.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Side {
    pub nodes: u64,
    pub not_ready: u64,
    /// How many of the nodes the figures below are from.
    pub sampled: u64,
    pub calls: u64,
    pub errors: u64,
    /// Workloads that have begun to restart.
    pub restarts: u64,
    /// Workloads that have a newly stuck pod.
    pub stuck: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Comparison {
    pub canaries: Side,
    pub others: Side,
    /// The share of the canaries' calls that failed before the step.
    pub usual_error_share: f64,
}

/// A sampled node before the step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Past {
    pub error_share: f64,
    /// From the start of the soak, which leaves out the calls of the kubelet's restart and of the test pod.
    pub calls: Option<Calls>,
}

/// What the current step is judged against. It is stored, since the past cannot be measured again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Baseline {
    pub canaries: BTreeMap<String, Past>,
    pub others: BTreeMap<String, Past>,
    /// Of all those nodes.
    pub troubles: Troubles,
    pub not_ready_share: f64,
    pub measured_at: Timestamp,
    pub soak_began: Option<Timestamp>,
    /// Why the last round could not judge the canaries.
    pub blind: Option<String>,
}

pub fn share(part: u64, whole: u64) -> f64 {
    if whole == 0 {
        0.0
    } else {
        part as f64 / whole as f64
    }
}

/// Whether independent events would hardly ever number `observed`, if twice the `usual` number were expected.
fn is_beyond_chance(observed: u64, usual: f64) -> bool {
    let expected = 2.0 * usual;
    // Poisson's terms, as logarithms because the first one underflows in a large pool.
    let mut term = -expected;
    let mut fewer = 0.0;
    for count in 1..=observed {
        fewer += term.exp();
        term += (expected / count as f64).ln();
    }
    1.0 - fewer < CHANCE
}

impl Baseline {
    /// Adds the nodes that could be read, up to `limit`.
    pub fn sample<'a>(
        &mut self,
        nodes: impl Iterator<Item = &'a str>,
        limit: usize,
        readings: &Readings,
    ) -> BTreeMap<String, Past> {
        let read = nodes.filter_map(|node| Some((node, readings.of(node)?)));
        let mut sample = BTreeMap::new();
        for (node, reading) in read.take(limit) {
            let Troubles { restarting, stuck } = reading.troubles.clone();
            self.troubles.restarting.extend(restarting);
            self.troubles.stuck.extend(stuck);
            let calls = reading.calls.unwrap_or_default();
            let past = Past {
                error_share: share(calls.failed, calls.total),
                calls: reading.calls,
            };
            sample.insert(node.into(), past);
        }
        sample
    }

    pub fn begin_soak(&mut self, readings: &Readings) {
        self.soak_began = Some(readings.began);
        for (node, past) in self.canaries.iter_mut().chain(&mut self.others) {
            past.calls = readings.of(node).map_or(past.calls, |now| now.calls);
        }
    }

    pub fn too_many_are_down(&self, canaries: &Side, others: &Side) -> Option<String> {
        // A few other nodes say little about a share.
        let theirs = share(others.not_ready, others.nodes.max(canaries.nodes.min(20)));
        let usual = theirs.max(self.not_ready_share).max(USUALLY_DOWN);
        is_beyond_chance(canaries.not_ready, usual * canaries.nodes as f64).then(|| {
            format!(
                "{} of {} canary nodes are not Ready",
                canaries.not_ready, canaries.nodes
            )
        })
    }

    /// Fills in the sampled figures, and says in what the canaries are worse. `readings` has a canary only once it
    /// has the version, and another node only while it has not.
    pub fn compare(
        &self,
        comparison: &mut Comparison,
        readings: &Readings,
        tolerance: u64,
    ) -> Option<String> {
        let Comparison {
            canaries,
            others,
            usual_error_share,
        } = comparison;
        let (theirs, _) = self.measure(&self.others, readings, others);
        let (ours, calls) = self.measure(&self.canaries, readings, canaries);
        // What is in trouble on other nodes too is the application's doing.
        canaries.restarts = ours.restarting.difference(&theirs.restarting).count() as u64;
        canaries.stuck = ours.stuck.difference(&theirs.stuck).count() as u64;
        let past_shares = self.canaries.values().map(|past| past.error_share);
        *usual_error_share = past_shares.sum::<f64>() / self.canaries.len().max(1) as f64;

        let fails_more = |(calls, past): &&(Calls, &Past)| {
            let usual = past.error_share.max(share(others.errors, others.calls));
            calls.failed >= NOISE_ERRORS && share(calls.failed, calls.total) > 2.0 * usual + 0.01
        };
        let failing = calls.iter().filter(fails_more).count() as u64;
        let sampled = canaries.sampled as f64;
        let is_unusual = |ours: u64, theirs: u64, before: &BTreeSet<String>| {
            let nodes = (self.canaries.len() + self.others.len()) as u64;
            let usual = share(before.len() as u64, nodes)
                .max(share(theirs, others.sampled))
                .max(USUALLY_TROUBLED);
            is_beyond_chance(ours.saturating_sub(tolerance), usual * sampled)
        };
        // One sick node among many is that node's trouble.
        if 2 * failing > canaries.sampled || is_beyond_chance(failing, USUALLY_DOWN * sampled) {
            Some(format!(
                "{} of {} CRI calls failed on the canary nodes",
                canaries.errors, canaries.calls
            ))
        } else if is_unusual(
            canaries.restarts,
            others.restarts,
            &self.troubles.restarting,
        ) {
            Some(format!(
                "{} workloads began to restart on the canary nodes",
                canaries.restarts
            ))
        } else if is_unusual(canaries.stuck, others.stuck, &self.troubles.stuck) {
            Some(format!(
                "{} workloads have newly stuck pods on the canary nodes",
                canaries.stuck
            ))
        } else {
            None
        }
    }

    /// Returns the troubles that are new, and each node's calls during the soak.
    fn measure<'a>(
        &self,
        sample: &'a BTreeMap<String, Past>,
        readings: &Readings,
        side: &mut Side,
    ) -> (Troubles, Vec<(Calls, &'a Past)>) {
        let mut new = Troubles::default();
        let mut calls = Vec::new();
        for (node, past) in sample {
            let Some(reading) = readings.of(node) else {
                continue;
            };
            side.sampled += 1;
            let Troubles { restarting, stuck } = &reading.troubles;
            new.restarting
                .extend(restarting.difference(&self.troubles.restarting).cloned());
            new.stuck
                .extend(stuck.difference(&self.troubles.stuck).cloned());
            if let (Some(now), Some(before), Some(_)) = (reading.calls, past.calls, self.soak_began)
            {
                calls.push((now.since(before), past));
            }
        }
        side.calls = calls.iter().map(|(calls, _)| calls.total).sum();
        side.errors = calls.iter().map(|(calls, _)| calls.failed).sum();
        side.restarts = new.restarting.len() as u64;
        side.stuck = new.stuck.len() as u64;
        (new, calls)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_thresholds_are_those_of_the_manual() {
        let least = |usual: f64| (0..).find(|count| is_beyond_chance(*count, usual)).unwrap();
        let down = [10.0, 100.0, 1000.0].map(|nodes| least(USUALLY_DOWN * nodes));
        assert_eq!(down, [4, 10, 40]);
        let troubled = [1.0, 20.0].map(|nodes| least(USUALLY_TROUBLED * nodes));
        assert_eq!(troubled, [3, 7]);
        assert!(!is_beyond_chance(1000, 500.0) && is_beyond_chance(1200, 500.0));
    }
}
