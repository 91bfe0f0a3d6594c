//! Keeps the rollout's state in a ConfigMap, so that any machine can carry on.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};

use super::state::State;
use engine::apiserver::{is_conflict, unless_gone};

pub const NAME: &str = "rollout";
const KEY: &str = "state.json";

#[derive(Clone)]
pub struct Store(pub Api<ConfigMap>);

impl Store {
    pub fn new(client: Client, namespace: &str) -> Self {
        Self(Api::namespaced(client, namespace))
    }

    async fn read(&self) -> Result<Option<ConfigMap>> {
        let map = self.0.get_opt(NAME).await;
        map.context("cannot read the rollout's state")
    }

    pub async fn load(&self) -> Result<Option<State>> {
        self.read().await?.as_ref().map(parse).transpose()
    }

    /// Returns None if someone else has changed the state since `old` was read.
    pub async fn write(&self, old: Option<&ConfigMap>, state: &State) -> Result<Option<ConfigMap>> {
        let mut map = old.cloned().unwrap_or_default();
        map.metadata.name = Some(NAME.into());
        map.data = Some([(KEY.into(), serde_json::to_string_pretty(state)?)].into());
        let written = match old {
            Some(_) => self.0.replace(NAME, &Default::default(), &map).await,
            None => self.0.create(&Default::default(), &map).await,
        };
        match written {
            Err(error) if is_conflict(&error) => Ok(None),
            written => written
                .map(Some)
                .context("cannot store the rollout's state"),
        }
    }

    /// Stores what `change` makes of the state. If someone else changed it meanwhile, it asks again.
    pub async fn update(&self, change: impl Fn(Option<State>) -> Result<State>) -> Result<State> {
        loop {
            let stored = self.read().await?;
            let state = change(stored.as_ref().map(parse).transpose()?)?;
            if self.write(stored.as_ref(), &state).await?.is_some() {
                return Ok(state);
            }
        }
    }

    pub async fn remove(&self) -> Result<()> {
        unless_gone(self.0.delete(NAME, &Default::default()).await)
    }
}

pub fn parse(map: &ConfigMap) -> Result<State> {
    let text = map.data.as_ref().and_then(|data| data.get(KEY));
    let state: State = serde_json::from_str(text.map_or("", String::as_str))
        .with_context(|| format!("ConfigMap {NAME} is damaged"))?;
    ensure!(
        state.format == 1,
        "ConfigMap {NAME} is from a later version of cri-janitor"
    );
    Ok(state)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn the_state_of_release_0e5bbf3_opens_whole() {
        let spec = |image: &str| {
            json!({
                "selector": "pool=a", "image": image, "steps": [{"nodes": 1}, {"percent": 100}], "modes": ["observe", "repair"],
                "soakSeconds": 600, "revertAfterSeconds": 90, "nodeTimeoutSeconds": 300, "batch": 10, "tolerance": 1,
                "config": "mode = \"repair\"\n", "podSpec": {"priorityClassName": "high"},
            })
        };
        let side = json!({"nodes": 3, "notReady": 1, "sampled": 2, "calls": 9, "errors": 1, "restarts": 2, "stuck": 0});
        let old = json!({
            "format": 1, "spec": spec("a:2"), "phase": "RollingBack", "stage": 3, "driver": 7, "reason": "why",
            "comparison": {"canaries": side, "others": side, "usualErrorShare": 0.5}, "previous": spec("a:1"),
        });
        let map = json!({"data": {KEY: old.to_string()}});
        let opened = json!(parse(&serde_json::from_value(map).unwrap()).unwrap());
        let Value::Object(fields) = old else {
            unreachable!()
        };
        for (field, value) in fields {
            assert_eq!(opened[&field], value, "{field}");
        }
    }
}
