//! What the operator asked a rollout to do: the pool, the image and the steps. No I/O.

use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::marks::{DesiredState, Goal, INSTALLER_PREFIX};
use super::pool::Pool;
use engine::config::Config;
use planner::model::Mode;

/// How much of the pool has the new version after a step.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Step {
    Nodes(usize),
    Percent(usize),
}

impl Step {
    pub fn of(self, pool: usize) -> usize {
        match self {
            Self::Nodes(nodes) => nodes.min(pool),
            Self::Percent(percent) => (pool * percent).div_ceil(100),
        }
    }
}

impl FromStr for Step {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        match text.strip_suffix('%').map_or_else(
            || text.parse().map(Self::Nodes),
            |it| it.parse().map(Self::Percent),
        ) {
            Ok(step @ (Self::Nodes(1..) | Self::Percent(1..=100))) => Ok(step),
            _ => Err("a step is a number of nodes from 1, or a share from 1% to 100%".into()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    pub selector: Pool,
    pub image: String,
    pub steps: Vec<Step>,
    pub modes: Vec<Mode>,
    pub soak_seconds: u64,
    pub revert_after_seconds: u64,
    pub node_timeout_seconds: u64,
    pub batch: usize,
    pub tolerance: u64,
    /// The text of the proxy's config file. Without it each node keeps its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config: Option<String>,
    /// Fields for the spec of the installers' pods and the test pods.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub pod_spec: Map<String, Value>,
}

/// How fast nodes are changed.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    pub batch: usize,
    pub node_timeout: Duration,
}

/// A duration that can be stored as whole seconds, and added to any time.
pub fn seconds(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text)
        .map_err(|error| format!("{error}; write it like 90s or 10m"))?;
    let allowed = Duration::from_secs(1)..=Duration::from_secs(365 * 24 * 3600);
    if allowed.contains(&duration) {
        Ok(duration)
    } else {
        Err("it must be between a second and a year".into())
    }
}

impl Spec {
    /// The name of the DaemonSet. A second rollout of the same version finds the first one's.
    pub fn installer(&self) -> String {
        let pod: String = self
            .pod_spec
            .iter()
            .map(|(field, value)| format!(" {field}={value}"))
            .collect();
        let template = format!(
            "{} {}{pod}{}",
            self.image,
            self.revert_after_seconds,
            self.config.as_deref().unwrap_or_default()
        );
        format!(
            "{INSTALLER_PREFIX}{}",
            &planner::model::fingerprint(template.as_bytes())[6..]
        )
    }

    pub fn validate(&self) -> anyhow::Result<()> {
        ensure!(
            !self.modes.is_empty() && self.modes.is_sorted_by(|one, next| one < next),
            "--modes must rise: observe, repair, force"
        );
        let rises = |one: &Step, next: &Step| match (one, next) {
            (Step::Nodes(one), Step::Nodes(next)) | (Step::Percent(one), Step::Percent(next)) => {
                one < next
            }
            _ => true,
        };
        ensure!(
            !self.steps.is_empty() && self.steps.is_sorted_by(rises),
            "--steps must rise: each counts the nodes of the steps before it"
        );
        ensure!(self.batch > 0, "--batch must be at least 1");
        if let Some(text) = &self.config {
            let config = Config::parse(text.as_bytes()).context("the proxy's config file")?;
            ensure!(
                config != Config::default(),
                "the proxy's config file holds no settings"
            );
        }
        Ok(())
    }

    /// The mode in which the rollout ends. No node of its pool may be in a higher one.
    pub fn last_mode(&self) -> Mode {
        self.modes.last().copied().unwrap_or(Mode::Observe)
    }

    pub fn lower_to(&mut self, max: Mode) {
        self.modes
            .iter_mut()
            .for_each(|mode| *mode = max.min(*mode));
        self.modes.dedup();
    }

    /// What a node has when the rollout is done.
    pub fn end_state(&self) -> DesiredState {
        DesiredState {
            installer: self.installer(),
            goal: Goal::Install(self.last_mode()),
            trial: false,
        }
    }

    /// Whether a pool that has passed this rollout would learn nothing from the steps of `other`.
    pub fn covers(&self, other: &Self) -> bool {
        self.installer() == other.installer()
            && self.selector == other.selector
            && self.steps.last() == other.steps.last()
            && self.last_mode() >= other.last_mode()
    }

    pub fn pace(&self) -> Pace {
        Pace {
            batch: self.batch,
            node_timeout: Duration::from_secs(self.node_timeout_seconds),
        }
    }

    /// Every step in the first mode, then every step in the next.
    pub fn stages(&self) -> Vec<(Mode, Step)> {
        self.modes
            .iter()
            .flat_map(|mode| self.steps.iter().map(|step| (*mode, *step)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_round_up_and_stay_within_the_pool() {
        let sizes = |pool| {
            ["1", "10%", "50%", "40", "100%"].map(|step| step.parse::<Step>().unwrap().of(pool))
        };
        assert_eq!(sizes(3), [1, 1, 2, 3, 3]);
        assert_eq!(sizes(200), [1, 20, 100, 40, 200]);
    }

    #[test]
    fn odd_steps_are_refused() {
        for step in ["0", "0%", "101%", "-1", "", "half", "1.5%"] {
            assert!(step.parse::<Step>().is_err(), "{step}");
        }
    }
}
