//! A rollout's requests to the API server.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use kube::api::{ListParams, Patch};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use super::compare::{Calls, Pods};
use super::manifests::{self, MANAGED_BY};
use super::order::{BEFORE, INSTALLER, MODE, Order, REPORT, TRIAL};
use super::spec::Spec;
use engine::apiserver::{is_conflict, unless_gone};

#[derive(Clone)]
pub struct Cluster {
    pub client: Client,
    /// Where the installers and the state are.
    pub namespace: String,
}

impl Cluster {
    /// Sorted by name.
    pub async fn nodes(&self, selector: &str) -> Result<Vec<Node>> {
        let chosen = ListParams::default().labels(selector);
        let mut nodes = Api::<Node>::all(self.client.clone())
            .list(&chosen)
            .await
            .context("cannot list the nodes")?
            .items;
        nodes.sort_by_key(ResourceExt::name_any);
        Ok(nodes)
    }

    pub async fn pool(&self, spec: &Spec) -> Result<Vec<Node>> {
        self.nodes(&both("kubernetes.io/os=linux", &spec.selector))
            .await
    }

    /// Gives the node an order, or none. When a trial begins, the order before it is kept on the node.
    pub async fn order(&self, node: &Node, order: Option<&Order>) -> Result<()> {
        let old = Order::of(node);
        if old.as_ref() == order {
            return Ok(());
        }
        let was_on_trial = old.as_ref().is_some_and(|old| old.trial);
        let on_trial = order.is_some_and(|new| new.trial);
        let mut annotations = json!({});
        if was_on_trial != on_trial {
            let before = old
                .as_ref()
                .filter(|_| on_trial)
                .map(serde_json::to_string)
                .transpose()?;
            annotations[BEFORE] = json!(before);
        }
        // An old failure must not be taken for the answer to this order.
        let changes_hands =
            old.map(|old| old.installer).as_ref() != order.map(|new| &new.installer);
        if changes_hands || on_trial && !was_on_trial {
            annotations[REPORT] = Value::Null;
        }
        let labels = json!({
            INSTALLER: order.map(|order| &order.installer),
            MODE: order.map(|order| &order.mode),
            TRIAL: on_trial.then_some("true"),
        });
        let name = node.name_any();
        let patch = json!({"metadata": {"labels": labels, "annotations": annotations}});
        let nodes = Api::<Node>::all(self.client.clone());
        unless_gone(
            nodes
                .patch(&name, &Default::default(), &Patch::Merge(patch))
                .await,
        )
        .with_context(|| format!("cannot label node {name}"))
    }

    pub async fn order_all(
        &self,
        nodes: &[Node],
        order: &impl Fn(&Node) -> Option<Order>,
    ) -> Result<()> {
        try_join_all(
            nodes
                .iter()
                .map(|node| async { self.order(node, order(node).as_ref()).await }),
        )
        .await
        .map(drop)
    }

    pub async fn ensure_namespace(&self) -> Result<()> {
        let namespaces = Api::<Namespace>::all(self.client.clone());
        if namespaces
            .get_opt(&self.namespace)
            .await
            .context("cannot read the namespace")?
            .is_none()
        {
            let created = namespaces
                .create(&Default::default(), &manifests::namespace(&self.namespace)?)
                .await;
            created.context(
                "cannot create the namespace; apply `cri-janitor rollout manifests` as an admin",
            )?;
        }
        Ok(())
    }

    pub async fn ensure_installer(&self, spec: &Spec) -> Result<()> {
        match self
            .installers()
            .create(&Default::default(), &manifests::daemon_set(spec)?)
            .await
        {
            Err(error) if is_conflict(&error) => Ok(()),
            created => created
                .map(drop)
                .context("cannot create the installer's DaemonSet"),
        }
    }

    pub async fn remove_unused_installers(&self) -> Result<()> {
        let nodes = self.nodes(INSTALLER).await?;
        let used: BTreeSet<_> = nodes
            .iter()
            .filter_map(|node| Some(Order::of(node)?.installer))
            .collect();
        for name in self
            .installers()
            .list(&ours())
            .await?
            .iter()
            .map(ResourceExt::name_any)
        {
            if !used.contains(&name) {
                unless_gone(self.installers().delete(&name, &Default::default()).await)?;
            }
        }
        Ok(())
    }

    /// Test pods that an interrupted rollout left.
    pub async fn remove_test_pods(&self) -> Result<()> {
        for pod in self.own_pods().list(&ours()).await? {
            unless_gone(
                self.own_pods()
                    .delete(&pod.name_any(), &Default::default())
                    .await,
            )?;
        }
        Ok(())
    }

    fn installers(&self) -> Api<DaemonSet> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    pub fn own_pods(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// The installer's pod on each node where it runs.
    pub async fn installer_pods(&self, installer: &str) -> Result<Vec<Pod>> {
        Ok(self
            .own_pods()
            .list(&ListParams::default().labels(&format!("{INSTALLER}={installer}")))
            .await?
            .items)
    }

    pub async fn pods_on(&self, node: &str) -> Result<Pods> {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
        let pods = Api::<Pod>::all(self.client.clone())
            .list(&on_node)
            .await
            .context("cannot list pods")?;
        Ok(Pods::new(&pods.items, Timestamp::now()))
    }

    pub async fn calls_of(&self, node: &str) -> Result<Calls> {
        let request =
            http::Request::get(format!("/api/v1/nodes/{node}/proxy/metrics")).body(Vec::new())?;
        let metrics = async {
            anyhow::Ok(
                tokio::time::timeout(Duration::from_secs(15), self.client.request_text(request))
                    .await??,
            )
        };
        let metrics = metrics
            .await
            .with_context(|| format!("cannot read the metrics of the kubelet on {node}"))?;
        Ok(Calls::from_metrics(&metrics))
    }
}

/// What a rollout has made, and may delete.
fn ours() -> ListParams {
    ListParams::default().labels(&format!("{}={}", MANAGED_BY.0, MANAGED_BY.1))
}

/// A label selector that asks for both. The second may be empty.
pub fn both(first: &str, second: &str) -> String {
    if second.trim().is_empty() {
        first.into()
    } else {
        format!("{first},{second}")
    }
}

/// Why a pod is not running, in the kubelet's or the scheduler's words.
pub fn pending_reason(pod: &Pod) -> String {
    let status = pod.status.clone().unwrap_or_default();
    let waiting = status
        .container_statuses
        .iter()
        .flatten()
        .find_map(|each| each.state.clone()?.waiting);
    let condition = status
        .conditions
        .iter()
        .flatten()
        .find_map(|condition| condition.message.clone());
    let waiting = waiting.map(|waiting| {
        [waiting.reason, waiting.message]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
    });
    (waiting
        .map(|words| words.join(": "))
        .or(status.message)
        .or(condition)
        .or(status.phase))
    .unwrap_or_default()
}

pub fn is_pod_ready(pod: &Pod) -> bool {
    let mut conditions = pod
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}
