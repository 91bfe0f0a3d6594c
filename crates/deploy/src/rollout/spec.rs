//! What the operator asked a rollout to do: the pool, the image and the steps. No I/O.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::order::Order;
use planner::model::Mode;

pub const INSTALLER_PREFIX: &str = "installer-";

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
    pub selector: String,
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

    /// What a node has when the rollout is done.
    pub fn last_order(&self) -> Order {
        let mode = self
            .modes
            .last()
            .map(ToString::to_string)
            .unwrap_or_default();
        Order {
            installer: self.installer(),
            mode,
            trial: false,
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
