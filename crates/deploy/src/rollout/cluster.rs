//! A rollout's requests to the API server, other than its watches and its measurements.

use std::time::Duration;

use anyhow::{Context, Result};
use http::StatusCode;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Event, Namespace, Node, Pod};
use kube::api::{ListParams, Patch};
use kube::{Api, Client};
use serde_json::json;
use tokio::time::timeout;

use super::manifests;
use super::node::{NodeView, STARTUP_TAINT};
use super::plan::NodeWrite;
use super::store::{self, Store};
use engine::apiserver::is_conflict;

/// What a reconcile has not written by then, the next one does. So a slow request cannot hold up the off switch.
const TIME_LIMIT: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct Cluster {
    pub client: Client,
    /// Where the installers and the state are.
    pub namespace: String,
}

impl Cluster {
    pub fn store(&self) -> Store {
        Store::new(self.client.clone(), &self.namespace)
    }

    pub fn nodes(&self) -> Api<Node> {
        Api::all(self.client.clone())
    }

    pub fn installers(&self) -> Api<DaemonSet> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    pub fn own_pods(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// Sorted by name.
    pub async fn list_nodes(&self) -> Result<Vec<NodeView>> {
        let mut nodes = Vec::new();
        let mut page = ListParams::default().limit(250);
        loop {
            let list = self.nodes().list(&page).await;
            let list = list.context("cannot list the nodes")?;
            nodes.extend(list.items.into_iter().map(NodeView::from));
            page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
            if page.continue_token.is_none() {
                return Ok(nodes);
            }
        }
    }

    /// Returns None if the node is no longer at `version`. The watch then brings what it has become.
    pub async fn write_node(
        &self,
        node: &NodeView,
        version: u64,
        write: &NodeWrite,
    ) -> Result<Option<Node>> {
        let mut patch = json!({"metadata": write.marks.as_patch()});
        patch["metadata"]["resourceVersion"] = json!(version.to_string());
        if write.remove_taint {
            let others = node.taints.iter().filter(|it| it.key != STARTUP_TAINT);
            patch["spec"] = json!({"taints": others.collect::<Vec<_>>()});
        }
        let patch = Patch::Merge(patch);
        unless_overtaken(
            self.nodes()
                .patch(&node.name, &Default::default(), &patch)
                .await,
        )
        .with_context(|| format!("cannot label node {}", node.name))
    }

    pub async fn ensure_namespace(&self) -> Result<()> {
        let namespaces = Api::<Namespace>::all(self.client.clone());
        match namespaces.get_opt(&self.namespace).await {
            Ok(None) => {}
            Ok(Some(_)) => return Ok(()),
            // The shipped account may not ask, and lives in that namespace.
            Err(kube::Error::Api(status)) if status.code == StatusCode::FORBIDDEN => return Ok(()),
            Err(error) => return Err(error).context("cannot read the namespace"),
        }
        let namespace = manifests::namespace(&self.namespace)?;
        let created = namespaces.create(&Default::default(), &namespace).await;
        created.map(drop).context(
            "cannot create the namespace; apply `cri-janitor rollout manifests` as an admin",
        )
    }

    /// An event on the rollout's ConfigMap.
    pub async fn publish(&self, notice: &Notice) -> Result<()> {
        let now = Timestamp::now().strftime("%FT%TZ").to_string();
        let event: Event = serde_json::from_value(json!({
            "metadata": {"generateName": "rollout."},
            "involvedObject": {"apiVersion": "v1", "kind": "ConfigMap", "namespace": self.namespace, "name": store::NAME},
            "source": {"component": "cri-janitor"},
            "type": if notice.reason.is_warning() { "Warning" } else { "Normal" },
            "reason": <&str>::from(notice.reason),
            "message": notice.message.chars().take(1000).collect::<String>(),
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }))?;
        let events = Api::<Event>::namespaced(self.client.clone(), &self.namespace);
        let created = events.create(&Default::default(), &event).await;
        created.map(drop).context("cannot write an event")
    }
}

pub struct Notice {
    pub reason: Reason,
    pub message: String,
}

/// Each variant's name is the event's reason.
#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
pub enum Reason {
    RolloutProgressing,
    ModeLowered,
    RolloutFailed,
    RolloutStalled,
    NodesNotConverged,
}

impl Reason {
    fn is_warning(self) -> bool {
        !matches!(self, Self::RolloutProgressing | Self::ModeLowered)
    }
}

/// None if the object has changed, appeared or gone since it was last seen.
pub fn unless_overtaken<T>(outcome: kube::Result<T>) -> kube::Result<Option<T>> {
    match outcome {
        Err(error) if is_conflict(&error) => Ok(None),
        Err(kube::Error::Api(status)) if status.code == StatusCode::NOT_FOUND => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let outcome = timeout(TIME_LIMIT, work).await;
    outcome.ok().context("no answer came in time")?
}
