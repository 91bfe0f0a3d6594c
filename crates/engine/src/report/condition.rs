//! The node condition `TeardownStuck`, and the annotation with the node's report. Both are derived from each reconcile,
//! so they are true again after any restart.

use std::time::Duration;

use cluster::published::{NODE_ANNOTATION, NODE_CONDITION, NodeReport};
use k8s_openapi::api::core::v1::{Node, NodeCondition};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::Patch;
use serde_json::json;
use tokio::sync::watch;

use super::Link;
use planner::model::{Cause, PodRef};

const HEARTBEAT: Duration = Duration::from_secs(5 * 60);
/// Between two writes.
const PAUSE: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq)]
pub enum State {
    Stuck(Vec<(PodRef, Cause)>),
    /// Why the janitor cannot tell.
    Unknown(String),
}

/// Writes each new state. Until the first reconcile there is none, and the condition stays as it was.
pub async fn keep(
    node_name: String,
    mut link: Link,
    mut state: watch::Receiver<Option<State>>,
    mut report: watch::Receiver<NodeReport>,
) {
    loop {
        let Some(client) = super::client(&mut link).await else {
            return;
        };
        let current = state.borrow_and_update().clone();
        let current_report = report.borrow_and_update().clone();
        let written = match &current {
            Some(current) => {
                tokio::time::timeout(
                    super::API_TIME,
                    write(client, &node_name, current, &current_report),
                )
                .await
            }
            None => Ok(Ok(())),
        };
        let wait = if matches!(written, Ok(Ok(()))) {
            HEARTBEAT.mul_f32(0.8 + fastrand::f32() / 5.0)
        } else {
            RETRY
        };
        if current.is_some() {
            tokio::time::sleep(PAUSE).await;
        }
        let changed = async {
            tokio::select! {
                changed = state.changed() => changed,
                changed = report.changed() => changed,
            }
        };
        if let Ok(Err(_)) = tokio::time::timeout(wait, changed).await {
            return;
        }
    }
}

async fn write(
    client: kube::Client,
    node_name: &str,
    state: &State,
    report: &NodeReport,
) -> kube::Result<()> {
    let nodes = kube::Api::<Node>::all(client);
    let condition = build(
        state,
        crate::apiserver::condition(&nodes.get(node_name).await?, NODE_CONDITION),
    );
    let patch = async |annotation: Option<String>| {
        // A strategic merge touches only this entry of the list.
        let patch = json!({"metadata": {"annotations": {NODE_ANNOTATION: annotation}}, "status": {"conditions": [condition]}});
        nodes
            .patch_status(node_name, &Default::default(), &Patch::Strategic(patch))
            .await
            .map(drop)
    };
    let annotation = (*report != NodeReport::default()).then(|| json!(report).to_string());
    match patch(annotation.clone()).await {
        // A policy on annotations must not cost the node its condition.
        Err(error) if annotation.is_some() && crate::apiserver::is_refusal(&error) => {
            patch(None).await
        }
        written => written,
    }
}

/// For a node that nothing looks after any more.
pub async fn remove(kubeconfig: &std::path::Path, node_name: &str) -> anyhow::Result<()> {
    let nodes = kube::Api::<Node>::all(crate::apiserver::kube_client(kubeconfig).await?);
    let patch = json!({
        "metadata": {"annotations": {NODE_ANNOTATION: null}},
        "status": {"conditions": [{"type": NODE_CONDITION, "$patch": "delete"}]},
    });
    nodes
        .patch_status(node_name, &Default::default(), &Patch::Strategic(patch))
        .await?;
    Ok(())
}

fn build(state: &State, before: Option<&NodeCondition>) -> NodeCondition {
    let (status, reason, message) = match state {
        State::Stuck(pods) if pods.is_empty() => {
            ("False", "NoStuckPods", "0 pods are stuck".into())
        }
        State::Stuck(pods) => {
            let named: Vec<_> = pods
                .iter()
                .take(5)
                .map(|(pod, cause)| format!("{pod} ({cause})"))
                .collect();
            let verb = if pods.len() == 1 {
                "pod is"
            } else {
                "pods are"
            };
            (
                "True",
                "PodsStuck",
                format!("{} {verb} stuck: {}", pods.len(), named.join(", ")),
            )
        }
        State::Unknown(why) => ("Unknown", "CannotTell", why.clone()),
    };
    let now = Time(jiff::Timestamp::now());
    let unchanged_since = before
        .filter(|before| before.status == status)
        .and_then(|before| before.last_transition_time.clone());
    NodeCondition {
        type_: NODE_CONDITION.into(),
        status: status.into(),
        reason: Some(reason.into()),
        message: Some(message),
        last_transition_time: unchanged_since.or(Some(now.clone())),
        last_heartbeat_time: Some(now),
    }
}
