//! The parts of a pod's spec and status that bear on its end, such as its lifecycle hooks and resource claims.
//! No command or URL is kept.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::IgnoredAny;

use planner::model::{ContainerImage, Hook, HookEvent, HookHandler, NodePath};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub termination_grace_period_seconds: Option<f64>,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    resource_claims: Vec<Claim>,
    volumes: Vec<Volume>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Volume {
    name: String,
    host_path: Option<HostPath>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct HostPath {
    path: PathBuf,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeMount {
    name: String,
    mount_path: PathBuf,
    sub_path: PathBuf,
    mount_propagation: String,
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
    volume_mounts: Vec<VolumeMount>,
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

    /// Where on the host the runtime's binds land, of volumes that are mounted inside a Bidirectional hostPath.
    pub fn nested_on_host(&self) -> Vec<NodePath> {
        let mut places = Vec::new();
        for container in self.init_containers.iter().chain(&self.containers) {
            let mounts = || container.volume_mounts.iter();
            for outer in mounts().filter(|mount| mount.mount_propagation == "Bidirectional") {
                let volume = self.volumes.iter().find(|it| it.name == outer.name);
                let Some(host) = volume.and_then(|volume| volume.host_path.as_ref()) else {
                    continue;
                };
                let top = without_var_run(&outer.mount_path);
                places.extend(mounts().filter_map(|inner| {
                    let inner = without_var_run(&inner.mount_path);
                    let below = inner.strip_prefix(&top).ok().filter(|_| inner != top)?;
                    Some(without_var_run(&host.path.join(&outer.sub_path).join(below)).into())
                }));
            }
        }
        places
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

/// That is a link to `/run` on hosts and in images, and the service account's token is mounted below it.
fn without_var_run(path: &Path) -> PathBuf {
    let below = path.strip_prefix("/var/run");
    below.map_or_else(|_| path.into(), |below| Path::new("/run").join(below))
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_is_mounted_inside_a_bidirectional_host_path_lands_on_the_host() {
        let mount =
            |name, path, how| json!({"name": name, "mountPath": path, "mountPropagation": how});
        let spec = json!({
            "volumes": [{"name": "run", "hostPath": {"path": "/var/run"}}, {"name": "scratch", "emptyDir": {}}],
            "containers": [
                {"volumeMounts": [mount("run", "/run/", "Bidirectional"), mount("token", "/var/run/secrets/t", "None")]},
                {"volumeMounts": [mount("run", "/a", "HostToContainer"), mount("token", "/a/b", "None")]},
                {"volumeMounts": [mount("scratch", "/c", "Bidirectional"), mount("token", "/c/d", "None")]},
                {"volumeMounts": [mount("token", "/run/e", "None")]},
            ],
        });
        let places = Spec::deserialize(spec).unwrap().nested_on_host();
        assert_eq!(places, [NodePath::from("/run/secrets/t")]);
    }
}
