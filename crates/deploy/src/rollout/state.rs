//! How far a rollout is, and what new values make of it. No I/O.

use serde::{Deserialize, Serialize};

use super::compare::{Baseline, Comparison};
use super::spec::Spec;

#[derive(
    Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantArray,
)]
pub enum Phase {
    Running,
    Paused,
    /// Every stage has passed, and the nodes are giving up their way back.
    Confirming,
    Done,
    RollingBack,
    RolledBack,
}

impl Phase {
    pub fn is_over(self) -> bool {
        matches!(self, Self::Done | Self::RolledBack)
    }

    pub fn is_in_its_steps(self) -> bool {
        matches!(self, Self::Running | Self::Paused)
    }

    pub fn has_passed(self) -> bool {
        matches!(self, Self::Confirming | Self::Done)
    }

    pub fn has_failed(self) -> bool {
        matches!(self, Self::RollingBack | Self::RolledBack)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct State {
    pub format: u32,
    pub spec: Spec,
    pub phase: Phase,
    /// How many stages have passed.
    pub stage: usize,
    /// The process that drives the rollout, or 0. One that finds another's number here stops.
    pub driver: u32,
    /// Why it was rolled back.
    pub reason: Option<String>,
    pub comparison: Option<Comparison>,
    /// The last rollout before this one that was done.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous: Option<Spec>,
    /// How many canaries have passed a soak in the current mode.
    #[serde(default)]
    pub passed: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub baseline: Option<Baseline>,
    /// Why it cannot go on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stalled: Option<String>,
}

impl State {
    pub fn new(spec: Spec, last: Option<&Self>) -> Self {
        let mut previous = last.and_then(Self::settled).cloned();
        if let Some(previous) = &mut previous {
            previous.lower_to(spec.last_mode());
        }
        Self {
            format: 1,
            spec,
            phase: Phase::Running,
            stage: 0,
            driver: last.map_or(0, |last| last.driver),
            reason: None,
            comparison: None,
            previous,
            passed: 0,
            baseline: None,
            stalled: None,
        }
    }

    /// What the pool has, and a node that joins it gets.
    pub fn settled(&self) -> Option<&Spec> {
        if self.phase.has_passed() {
            Some(&self.spec)
        } else {
            self.previous.as_ref()
        }
    }

    /// The state once `wanted` is asked for. A lower mode counts at once, and is no reason to try a version again.
    pub fn aimed_at(mut self, wanted: &Spec) -> Self {
        let old_stages = self.spec.stages();
        let stage_mode = old_stages.get(self.stage).map(|(mode, _)| *mode);
        for spec in [&mut self.spec].into_iter().chain(&mut self.previous) {
            spec.lower_to(wanted.last_mode());
        }
        let is_same_version = self.spec.installer() == wanted.installer();
        let is_settled = self.settled().is_some_and(|settled| settled.covers(wanted));
        match self.phase {
            Phase::Confirming | Phase::Done if is_settled => self.spec = wanted.clone(),
            Phase::RollingBack | Phase::RolledBack if self.spec == *wanted => {}
            // The nodes that are still on trial must not be taken for the canaries of the next rollout.
            Phase::Confirming => self.spec.batch = wanted.batch,
            Phase::RollingBack if is_same_version => {}
            _ if is_settled => {
                return Self {
                    phase: Phase::Confirming,
                    stage: wanted.stages().len(),
                    ..Self::new(wanted.clone(), Some(&self))
                };
            }
            Phase::Running | Phase::Paused if is_same_version => {
                let stages = wanted.stages();
                if stages != old_stages || wanted.selector != self.spec.selector {
                    // The steps that have passed are skipped by their size.
                    let mode = stage_mode.unwrap_or(self.spec.last_mode());
                    let mode = mode.min(wanted.last_mode());
                    self.stage = stages.iter().take_while(|(each, _)| *each < mode).count();
                    if stages.get(self.stage).is_some_and(|(next, _)| *next > mode) {
                        self.passed = 0;
                    }
                    self.baseline = None;
                }
                self.spec = wanted.clone();
            }
            _ => return Self::new(wanted.clone(), Some(&self)),
        }
        self
    }

    /// Nothing compared the nodes while no process drove the rollout, so the soak begins again.
    pub fn driven_by(mut self, driver: u32) -> Self {
        self.driver = driver;
        if let Some(baseline) = &mut self.baseline {
            baseline.soak_began = None;
        }
        self
    }

    pub fn roll_back(&mut self, reason: String) {
        self.phase = Phase::RollingBack;
        self.reason = Some(reason);
        self.baseline = None;
    }

    pub fn summary(&self) -> String {
        let image = &self.spec.image;
        let steps = self.spec.stages().len();
        let step = (self.stage + 1).min(steps);
        let reason = self.reason.as_deref().unwrap_or_default();
        let summary = match self.phase {
            Phase::Running => format!("The rollout of {image} is at step {step} of {steps}"),
            Phase::Paused => format!("The rollout of {image} is paused at step {step} of {steps}"),
            Phase::Confirming => {
                format!("The rollout of {image} has passed every step, and is being confirmed")
            }
            Phase::Done => format!("The rollout of {image} is done"),
            Phase::RollingBack => format!("The rollout of {image} is being rolled back: {reason}"),
            Phase::RolledBack => format!("The rollout of {image} was rolled back: {reason}"),
        };
        match &self.stalled {
            Some(why) => format!("{summary}. It stands still: {why}"),
            None => summary,
        }
    }
}
