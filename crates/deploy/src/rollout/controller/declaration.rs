//! The chart's values for the proxy, as its ConfigMap holds them. The controller watches it, so a new value needs no
//! new pod.

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::ConfigMap;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::rollout::pool::Pool;
use crate::rollout::spec::{Spec, seconds};
use planner::model::Mode;

pub const NAME: &str = "cri-janitor-proxy";

#[derive(Clone, Debug, PartialEq)]
pub struct Declaration {
    /// The most that any proxy may do. It is read by itself, so that a bad value elsewhere cannot block the off switch.
    pub mode: Option<Mode>,
    pub spec: Result<Spec, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Values {
    selector: Pool,
    image: String,
    steps: Vec<String>,
    modes: Vec<Mode>,
    soak: String,
    revert_after: String,
    node_timeout: String,
    batch: usize,
    tolerance: u64,
    pod_spec: Map<String, Value>,
}

impl From<Spec> for Declaration {
    fn from(spec: Spec) -> Self {
        Self {
            mode: Some(spec.last_mode()),
            spec: Ok(spec),
        }
    }
}

impl From<ConfigMap> for Declaration {
    fn from(map: ConfigMap) -> Self {
        let mut data = map.data.unwrap_or_default();
        let mode = data.remove("mode").and_then(|mode| mode.try_into().ok());
        let values = data.remove("rollout.json").unwrap_or_default();
        let spec = mode
            .context("it names no mode")
            .and_then(|_| parse(&values, data.remove("config.toml")));
        Self {
            mode,
            spec: spec.map_err(|error| format!("ConfigMap {NAME} cannot be used: {error:#}")),
        }
    }
}

fn parse(values: &str, config: Option<String>) -> Result<Spec> {
    let values: Values = serde_json::from_str(values)?;
    let duration = |name: &str, text: &str| match seconds(text) {
        Ok(duration) => Ok(duration.as_secs()),
        Err(error) => Err(anyhow!("{name}: {error}")),
    };
    let steps = values.steps.iter().map(|step| step.parse());
    let spec = Spec {
        steps: steps
            .collect::<Result<_, String>>()
            .map_err(|error| anyhow!(error))?,
        soak_seconds: duration("soak", &values.soak)?,
        revert_after_seconds: duration("revertAfter", &values.revert_after)?,
        node_timeout_seconds: duration("nodeTimeout", &values.node_timeout)?,
        selector: values.selector,
        image: values.image,
        modes: values.modes,
        batch: values.batch,
        tolerance: values.tolerance,
        pod_spec: values.pod_spec,
        config,
    };
    spec.validate()?;
    Ok(spec)
}
