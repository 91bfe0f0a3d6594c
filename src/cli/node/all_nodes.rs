//! `status --all-nodes`: what the API server alone can tell, from pods, node conditions and the janitors' events.

use std::collections::HashMap;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::{Event, Node, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use kube::api::ListParams;
use kube::{Client, Resource, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::cli::output::{BAD, BOLD, GOOD, Output, age, count, exit_code, one_line, styled, table};
use engine::apiserver::lenient::LenientJson;
use engine::apiserver::{brief, condition, is_ready};
use engine::report::condition::CONDITION;
use engine::report::{CAUSE_ANNOTATION, COMPONENT};
use planner::model::{Cause, PodRef, STUCK_AFTER, grace_period, printable, stated_deadline};

const PAGE: u32 = 500;
/// For the pods that have waited longest. The JSON has them all.
const DETAILS_SHOWN: usize = 20;

#[derive(Serialize)]
struct Report {
    nodes: Vec<NodeRow>,
    pods: Vec<PodRow>,
}

#[derive(Serialize)]
struct NodeRow {
    name: String,
    ready: bool,
    /// The status of its `TeardownStuck` condition; None where no janitor has run.
    condition: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PodRow {
    #[serde(flatten)]
    id: PodRef,
    node: Option<String>,
    overdue_seconds: u64,
    cause: Option<Cause>,
    detail: String,
}

struct StuckPod {
    id: PodRef,
    node: Option<String>,
    finalizers: Vec<String>,
    overdue: Duration,
}

#[derive(Deserialize)]
struct Page {
    metadata: ListMeta,
    items: Option<Vec<LenientJson>>,
}

pub async fn run(client: Client, output: Output) -> Result<ExitCode> {
    let now = SystemTime::now();
    let node = |node| Some(Node::deserialize(node).map(|node| node_row(&node)));
    let nodes = each::<Node, _>(&client, "", node).await?;
    let nodes = nodes
        .into_iter()
        .collect::<Result<Vec<_>, _>>()
        .context("read the cluster's nodes")?;
    let stuck = each::<Pod, _>(&client, "", |pod| stuck_pod(&pod, now)).await?;
    let mut events = Vec::new();
    if !stuck.is_empty() {
        let selector = format!("source={COMPONENT},type=Warning,involvedObject.kind=Pod");
        // An event that cannot be read is a tenant's, and not a janitor's.
        events =
            each::<Event, _>(&client, &selector, |event| Event::deserialize(event).ok()).await?;
    }
    // The newest word on each pod wins, and of one pass's words the earliest cause.
    events.sort_by_key(|event| {
        (
            event.last_timestamp.clone(),
            std::cmp::Reverse(cause_of(event)),
        )
    });
    let latest: HashMap<_, _> = events
        .iter()
        .filter_map(|event| Some((event.involved_object.uid.clone()?, event)))
        .collect();
    let mut pods: Vec<_> = stuck
        .into_iter()
        .map(|pod| pod_row(pod, &nodes, &latest))
        .collect();
    pods.sort_by_key(|pod| std::cmp::Reverse(pod.overdue_seconds));
    let report = Report { nodes, pods };
    output.show(&report, text)?;
    Ok(exit_code(!report.pods.is_empty()))
}

/// Page by page, keeping only what `keep` returns, since a cluster's pods may not fit in memory.
async fn each<K, T>(
    client: &Client,
    fields: &str,
    keep: impl Fn(Value) -> Option<T>,
) -> Result<Vec<T>>
where
    K: Resource<DynamicType = ()>,
{
    let collection = kube::core::Request::new(K::url_path(&(), None));
    let mut params = ListParams::default().limit(PAGE).fields(fields);
    let mut kept = Vec::new();
    loop {
        let page = client.request::<Page>(collection.list(&params)?).await;
        let page = page.with_context(|| format!("list the cluster's {}", K::plural(&())));
        let page = page.map_err(|error| anyhow!(brief(&error)))?;
        kept.extend(
            page.items
                .into_iter()
                .flatten()
                .filter_map(|item| keep(item.0)),
        );
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(kept);
        }
    }
}

/// Reads only the fields that it needs, so that no other field can hide a stuck pod.
fn stuck_pod(pod: &Value, now: SystemTime) -> Option<StuckPod> {
    let text = |value: &Value| value.as_str().map(str::to_owned);
    let metadata = &pod["metadata"];
    let timestamp = metadata.get("deletionTimestamp")?;
    let id = PodRef::deserialize(metadata).unwrap_or_default();
    let grace = metadata["deletionGracePeriodSeconds"]
        .as_f64()
        .map(grace_period)
        .unwrap_or_default();
    let Some(deadline) = timestamp
        .as_str()
        .and_then(|timestamp| stated_deadline(timestamp, grace))
    else {
        eprintln!("cri-janitor: pod {id} is deleted, but the end of its grace period is not known");
        return None;
    };
    let overdue = now
        .duration_since(deadline)
        .ok()
        .filter(|overdue| *overdue >= STUCK_AFTER)?;
    let finalizers = metadata["finalizers"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(text)
        .collect();
    Some(StuckPod {
        id,
        node: text(&pod["spec"]["nodeName"]),
        finalizers,
        overdue,
    })
}

fn node_row(node: &Node) -> NodeRow {
    let condition = condition(node, CONDITION).map(|condition| condition.status.clone());
    NodeRow {
        name: node.name_any(),
        ready: is_ready(node),
        condition,
    }
}

fn cause_of(event: &Event) -> Option<Cause> {
    event.annotations().get(CAUSE_ANNOTATION)?.parse().ok()
}

fn pod_row(pod: StuckPod, nodes: &[NodeRow], latest: &HashMap<String, &Event>) -> PodRow {
    let StuckPod {
        id,
        node: name,
        finalizers,
        overdue,
    } = pod;
    let node = nodes.iter().find(|node| Some(&node.name) == name.as_ref());
    let (cause, detail) = match (node, latest.get(&id.uid)) {
        (Some(NodeRow { ready: false, .. }), _) => (
            None,
            "Its node is not ready, so nothing there can confirm its end".into(),
        ),
        (_, Some(event)) => (cause_of(event), event.message.clone().unwrap_or_default()),
        _ if !finalizers.is_empty() => (
            Some(Cause::Finalizer),
            format!("It has the finalizer {}", printable(finalizers.join(", "))),
        ),
        (None, _) => (None, "Its node does not exist".into()),
        (
            Some(NodeRow {
                condition: None, ..
            }),
            _,
        ) => (
            None,
            "cri-janitor does not run on its node: run `cri-janitor explain` there".into(),
        ),
        _ => (
            None,
            "No event tells why: run `cri-janitor explain` on its node".into(),
        ),
    };
    PodRow {
        id,
        node: name,
        overdue_seconds: overdue.as_secs(),
        cause,
        detail,
    }
}

fn text(Report { nodes, pods }: &Report) -> String {
    let watched = nodes.iter().filter(|node| node.condition.is_some()).count();
    let coverage = format!(
        "cri-janitor reports from {watched} of {}.",
        count(nodes.len(), "node")
    );
    if pods.is_empty() {
        return format!("{} {coverage}", styled(GOOD, "No pod is stuck."));
    }
    let row = |pod: &PodRow| {
        let node = pod.node.as_deref().unwrap_or("-");
        let cause = pod.cause.map_or("-", Into::into);
        vec![
            node.into(),
            pod.id.to_string(),
            age(Duration::from_secs(pod.overdue_seconds)),
            cause.into(),
        ]
    };
    let detail =
        |pod: &PodRow| format!("  {}\n    {}", styled(BOLD, &pod.id), one_line(&pod.detail));
    let details = Vec::from_iter(pods.iter().take(DETAILS_SHOWN).map(detail)).join("\n");
    let table = table(
        "",
        &["NODE", "POD", "OVERDUE", "CAUSE"],
        &pods.iter().map(row).collect::<Vec<_>>(),
    );
    format!(
        "{table}\n\n{details}\n\n{} {coverage}",
        styled(BAD, format!("{} stuck.", count(pods.len(), "pod")))
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[tokio::test]
    async fn odd_pods_and_events_hide_no_stuck_pod() {
        let deleted = |name, at| json!({"uid": name, "namespace": "a", "name": name, "deletionTimestamp": at});
        let pods = json!([
            {"metadata": deleted("endless", "33715-01-01T00:00:00Z")},
            {"metadata": deleted("stuck", "2001-01-01T00:00:00Z"), "spec": {"priority": "odd"}},
        ]);
        let server = tower::service_fn(move |request: http::Request<kube::client::Body>| {
            let items = match request.uri().path() {
                "/api/v1/pods" => pods.clone(),
                "/api/v1/events" => json!([{"lastTimestamp": "9999-12-31T23:59:59Z"}]),
                _ => json!([]),
            };
            let body = kube::client::Body::from(
                json!({"metadata": {}, "items": items})
                    .to_string()
                    .into_bytes(),
            );
            std::future::ready(Ok::<_, std::convert::Infallible>(http::Response::new(body)))
        });
        assert_eq!(
            run(Client::new(server, "default"), Output::Json)
                .await
                .unwrap(),
            exit_code(true)
        );
    }
}
