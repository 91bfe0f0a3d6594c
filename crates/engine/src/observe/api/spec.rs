//! The parts of a pod's spec and status that bear on its end, such as its lifecycle hooks and resource claims.
//! No command or URL is kept.

use serde::Deserialize;
use serde::de::IgnoredAny;

use planner::model::{ContainerImage, Hook, HookEvent, HookHandler};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub termination_grace_period_seconds: Option<f64>,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    resource_claims: Vec<Claim>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Claim {
    name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    image: String,
    image_pull_policy: String,
    lifecycle: Lifecycle,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Lifecycle {
    post_start: Option<Handler>,
    pre_stop: Option<Handler>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Handler {
    exec: Option<IgnoredAny>,
    http_get: Option<HttpGet>,
    sleep: Option<IgnoredAny>,
}

#[derive(Clone, Debug, Deserialize)]
struct HttpGet {
    host: Option<IgnoredAny>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub phase: String,
    container_statuses: Vec<ContainerStatus>,
    init_container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    name: String,
    #[serde(rename = "containerID")]
    id: String,
    state: State,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct State {
    running: Option<IgnoredAny>,
}

impl Spec {
    pub fn claims(&self) -> Vec<String> {
        self.resource_claims
            .iter()
            .map(|claim| claim.name.clone())
            .collect()
    }

    pub fn not_running(&self, statuses: &Status) -> Vec<ContainerImage> {
        let all = self.init_containers.iter().chain(&self.containers);
        all.filter(|container| statuses.running(&container.name).is_none())
            .map(|container| ContainerImage {
                container: container.name.clone(),
                image: container.image.clone(),
                is_always_pulled: container.image_pull_policy == "Always",
            })
            .collect()
    }

    pub fn hooks(&self, statuses: &Status) -> Vec<Hook> {
        let mut hooks = Vec::new();
        for Container {
            name, lifecycle, ..
        } in self.containers.iter().chain(&self.init_containers)
        {
            for (event, handler) in [
                (HookEvent::PostStart, &lifecycle.post_start),
                (HookEvent::PreStop, &lifecycle.pre_stop),
            ] {
                let Some(handler) = handler.as_ref().and_then(Handler::kind) else {
                    continue;
                };
                hooks.push(Hook {
                    container: name.clone(),
                    event,
                    handler,
                    reported_running: statuses.running(name),
                });
            }
        }
        hooks
    }
}

impl Handler {
    fn kind(&self) -> Option<HookHandler> {
        let http = self.http_get.as_ref().map(|get| HookHandler::HttpGet {
            is_to_the_pod: get.host.is_none(),
        });
        self.exec
            .map(|_| HookHandler::Exec)
            .or(http)
            .or(self.sleep.map(|_| HookHandler::Sleep))
    }
}

impl Status {
    pub fn running_ids(&self) -> Vec<String> {
        self.container_statuses
            .iter()
            .chain(&self.init_container_statuses)
            .filter(|status| status.state.running.is_some())
            .map(|status| status.id.clone())
            .collect()
    }

    fn running(&self, name: &str) -> Option<String> {
        let mut all = self
            .container_statuses
            .iter()
            .chain(&self.init_container_statuses);
        let status = all.find(|status| status.name == name && status.state.running.is_some())?;
        Some(status.id.split_once("://")?.1.into())
    }
}
