//! What the operator asked a rollout to do: the pool, the image and the steps. No I/O.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::model::Mode;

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
        match text.strip_suffix('%').map_or_else(|| text.parse().map(Self::Nodes), |it| it.parse().map(Self::Percent)) {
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
}

impl Spec {
    /// The name of the DaemonSet. A second rollout of the same version finds the first one's.
    pub fn installer(&self) -> String {
        let template = format!("{} {}", self.image, self.revert_after_seconds);
        format!("installer-{}", &crate::model::fingerprint(template.as_bytes())[6..])
    }

    /// Every step in the first mode, then every step in the next.
    pub fn stages(&self) -> Vec<(Mode, Step)> {
        self.modes.iter().flat_map(|mode| self.steps.iter().map(|step| (*mode, *step))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_round_up_and_stay_within_the_pool() {
        let sizes = |pool| ["1", "10%", "50%", "40", "100%"].map(|step| step.parse::<Step>().unwrap().of(pool));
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
