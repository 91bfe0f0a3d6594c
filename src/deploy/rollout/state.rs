//! What a rollout is to do and how far it is, kept in a ConfigMap so that any machine can carry on.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use serde::{Deserialize, Serialize};

use super::compare::Comparison;
use super::errors::{is_conflict, unless_gone};
use super::manifests::NAMESPACE;
use crate::deploy::files;
use crate::model::Mode;

const NAME: &str = "rollout";
const KEY: &str = "state.json";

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
        match text
            .trim()
            .strip_suffix('%')
            .map_or_else(|| text.trim().parse().map(Self::Nodes), |it| it.parse().map(Self::Percent))
        {
            Ok(step @ (Self::Nodes(1..) | Self::Percent(1..=100))) => Ok(step),
            _ => Err("a step is a number of nodes from 1, or a share from 1% to 100%".into()),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nodes(nodes) => write!(f, "{nodes}"),
            Self::Percent(percent) => write!(f, "{percent}%"),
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
        format!("installer-{}", &files::fingerprint(template.as_bytes())[6..])
    }

    /// Every step in the first mode, then every step in the next.
    pub fn stages(&self) -> Vec<(Mode, Step)> {
        self.modes.iter().flat_map(|mode| self.steps.iter().map(|step| (*mode, *step))).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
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
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct State {
    pub format: u32,
    pub spec: Spec,
    pub phase: Phase,
    /// How many stages have passed.
    pub stage: usize,
    /// The process that drives the rollout. One that finds another's number here stops.
    pub driver: u32,
    /// Why it was rolled back.
    pub reason: Option<String>,
    pub comparison: Option<Comparison>,
}

pub struct Store(Api<ConfigMap>);

impl Store {
    pub fn new(client: Client) -> Self {
        Self(Api::namespaced(client, NAMESPACE))
    }

    pub async fn load(&self) -> Result<Option<State>> {
        self.0.get_opt(NAME).await.context("cannot read the rollout's state")?.as_ref().map(parse).transpose()
    }

    /// Stores what `change` makes of the state, unless someone else changed it meanwhile; then it asks again.
    pub async fn update(&self, change: impl Fn(Option<State>) -> Result<State>) -> Result<State> {
        loop {
            let stored = self.0.get_opt(NAME).await.context("cannot read the rollout's state")?;
            let state = change(stored.as_ref().map(parse).transpose()?)?;
            let mut map = stored.clone().unwrap_or_default();
            map.metadata.name = Some(NAME.into());
            map.data = Some([(KEY.into(), serde_json::to_string_pretty(&state)?)].into());
            let written = match stored {
                Some(_) => self.0.replace(NAME, &Default::default(), &map).await,
                None => self.0.create(&Default::default(), &map).await,
            };
            match written {
                Err(error) if is_conflict(&error) => {}
                written => return written.map(|_| state).context("cannot store the rollout's state"),
            }
        }
    }

    pub async fn remove(&self) -> Result<()> {
        unless_gone(self.0.delete(NAME, &Default::default()).await)
    }
}

fn parse(map: &ConfigMap) -> Result<State> {
    let text = map.data.as_ref().and_then(|data| data.get(KEY)).map_or("", String::as_str);
    let state: State =
        serde_json::from_str(text).with_context(|| format!("ConfigMap {NAMESPACE}/{NAME} is damaged"))?;
    ensure!(state.format == 1, "ConfigMap {NAMESPACE}/{NAME} is from a later version of cri-janitor");
    Ok(state)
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
