//! How far a rollout is. It is kept in a ConfigMap so that any machine can carry on.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use serde::{Deserialize, Serialize};

use super::compare::Comparison;
use super::spec::Spec;
use engine::apiserver::{is_conflict, unless_gone};

const NAME: &str = "rollout";
const KEY: &str = "state.json";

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
    /// The last rollout before this one that was done.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous: Option<Spec>,
}

impl State {
    pub fn new(spec: Spec, last: Option<&Self>) -> Self {
        let previous = last.and_then(Self::settled).cloned();
        Self {
            format: 1,
            spec,
            phase: Phase::Running,
            stage: 0,
            driver: 0,
            reason: None,
            comparison: None,
            previous,
        }
    }

    /// What the pool has, and a node that joins it gets.
    pub fn settled(&self) -> Option<&Spec> {
        if self.phase == Phase::Done {
            Some(&self.spec)
        } else {
            self.previous.as_ref()
        }
    }

    pub fn summary(&self) -> String {
        let image = &self.spec.image;
        let steps = self.spec.stages().len();
        let step = (self.stage + 1).min(steps);
        let reason = self.reason.as_deref().unwrap_or_default();
        match self.phase {
            Phase::Running => format!(
                "The rollout of {image} is at step {step} of {steps}; `resume` takes it over"
            ),
            Phase::Paused => format!("The rollout of {image} is paused at step {step} of {steps}"),
            Phase::Confirming => {
                format!("The rollout of {image} has passed every step, and is being confirmed")
            }
            Phase::Done => format!("The rollout of {image} is done"),
            Phase::RollingBack => format!("The rollout of {image} is being rolled back: {reason}"),
            Phase::RolledBack => format!("The rollout of {image} was rolled back: {reason}"),
        }
    }
}

#[derive(Clone)]
pub struct Store(Api<ConfigMap>);

impl Store {
    pub fn new(client: Client, namespace: &str) -> Self {
        Self(Api::namespaced(client, namespace))
    }

    pub async fn load(&self) -> Result<Option<State>> {
        self.0
            .get_opt(NAME)
            .await
            .context("cannot read the rollout's state")?
            .as_ref()
            .map(parse)
            .transpose()
    }

    /// Stores what `change` makes of the state, unless someone else changed it meanwhile; then it asks again.
    pub async fn update(&self, change: impl Fn(Option<State>) -> Result<State>) -> Result<State> {
        loop {
            let stored = self
                .0
                .get_opt(NAME)
                .await
                .context("cannot read the rollout's state")?;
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
                written => {
                    return written
                        .map(|_| state)
                        .context("cannot store the rollout's state");
                }
            }
        }
    }

    pub async fn remove(&self) -> Result<()> {
        unless_gone(self.0.delete(NAME, &Default::default()).await)
    }
}

fn parse(map: &ConfigMap) -> Result<State> {
    let text = map
        .data
        .as_ref()
        .and_then(|data| data.get(KEY))
        .map_or("", String::as_str);
    let state: State =
        serde_json::from_str(text).with_context(|| format!("ConfigMap {NAME} is damaged"))?;
    ensure!(
        state.format == 1,
        "ConfigMap {NAME} is from a later version of cri-janitor"
    );
    Ok(state)
}
