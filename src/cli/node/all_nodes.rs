//! `status --all-nodes`: what the API server alone can tell, from pods, node conditions and the janitors' events.

use std::collections::HashMap;
use std::fmt::Debug;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::{Event, Node, Pod};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::apiserver::{brief, condition, is_ready};
use crate::cli::output::{BAD, BOLD, GOOD, Output, age, count, exit_code, one_line, styled, table};
use crate::model::{Cause, PodRef, STUCK_AFTER, printable};
use crate::report::condition::CONDITION;
use crate::report::{CAUSE_ANNOTATION, COMPONENT};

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

pub async fn run(client: Client, output: Output) -> Result<ExitCode> {
    let now = SystemTime::now();
    let nodes = each(&client, "nodes", "", |node: Node| Some(node_row(&node))).await?;
    let stuck = each(&client, "pods", "", |pod: Pod| {
        let overdue = now.duration_since(pod.metadata.deletion_timestamp.as_ref()?.0.into()).ok()?;
        (overdue >= STUCK_AFTER).then_some((pod, overdue))
    });
    let stuck = stuck.await?;
    let selector = format!("source={COMPONENT},type=Warning,involvedObject.kind=Pod");
    let mut events =
        if stuck.is_empty() { Vec::new() } else { each(&client, "events", &selector, Some::<Event>).await? };
    // The newest word on each pod wins, and of one pass's words the earliest cause.
    events.sort_by_key(|event| (event.last_timestamp.clone(), std::cmp::Reverse(cause_of(event))));
    let latest: HashMap<_, _> =
        events.iter().filter_map(|event| Some((event.involved_object.uid.clone()?, event))).collect();
    let mut pods: Vec<_> = stuck.iter().map(|(pod, overdue)| pod_row(pod, *overdue, &nodes, &latest)).collect();
    pods.sort_by_key(|pod| std::cmp::Reverse(pod.overdue_seconds));
    let report = Report { nodes, pods };
    output.show(&report, text)?;
    Ok(exit_code(!report.pods.is_empty()))
}

/// Page by page, keeping only what `keep` returns, since a cluster's pods may not fit in memory.
async fn each<K, T>(client: &Client, kind: &str, fields: &str, keep: impl Fn(K) -> Option<T>) -> Result<Vec<T>>
where
    K: kube::Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    let (api, mut kept) = (Api::<K>::all(client.clone()), Vec::new());
    let mut params = ListParams::default().limit(PAGE).fields(fields);
    loop {
        let page = api.list(&params).await.with_context(|| format!("list the cluster's {kind}"));
        let page = page.map_err(|error| anyhow!(brief(&error)))?;
        kept.extend(page.items.into_iter().filter_map(&keep));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(kept);
        }
    }
}

fn node_row(node: &Node) -> NodeRow {
    let condition = condition(node, CONDITION).map(|condition| condition.status.clone());
    NodeRow { name: node.name_any(), ready: is_ready(node), condition }
}

fn cause_of(event: &Event) -> Option<Cause> {
    event.annotations().get(CAUSE_ANNOTATION)?.parse().ok()
}

fn pod_row(pod: &Pod, overdue: Duration, nodes: &[NodeRow], latest: &HashMap<String, &Event>) -> PodRow {
    let (uid, namespace) = (pod.uid().unwrap_or_default(), pod.namespace().unwrap_or_default());
    let id = PodRef { uid, namespace, name: pod.name_any() };
    let name = pod.spec.as_ref().and_then(|spec| spec.node_name.clone());
    let node = nodes.iter().find(|node| Some(&node.name) == name.as_ref());
    let (cause, detail) = match (node, latest.get(&id.uid)) {
        (Some(NodeRow { ready: false, .. }), _) => {
            (None, "Its node is not ready, so nothing there can confirm its end".into())
        }
        (_, Some(event)) => (cause_of(event), event.message.clone().unwrap_or_default()),
        _ if !pod.finalizers().is_empty() => {
            (Some(Cause::Finalizer), format!("It has the finalizer {}", printable(pod.finalizers().join(", "))))
        }
        (None, _) => (None, "Its node does not exist".into()),
        (Some(NodeRow { condition: None, .. }), _) => {
            (None, "cri-janitor does not run on its node: run `cri-janitor explain` there".into())
        }
        _ => (None, "No event tells why: run `cri-janitor explain` on its node".into()),
    };
    PodRow { id, node: name, overdue_seconds: overdue.as_secs(), cause, detail }
}

fn text(Report { nodes, pods }: &Report) -> String {
    let watched = nodes.iter().filter(|node| node.condition.is_some()).count();
    let coverage = format!("cri-janitor reports from {watched} of {}.", count(nodes.len(), "node"));
    if pods.is_empty() {
        return format!("{} {coverage}", styled(GOOD, "No pod is stuck."));
    }
    let row = |pod: &PodRow| {
        let (node, cause) = (pod.node.as_deref().unwrap_or("-"), pod.cause.map_or("-", Into::into));
        vec![node.into(), pod.id.to_string(), age(Duration::from_secs(pod.overdue_seconds)), cause.into()]
    };
    let detail = |pod: &PodRow| format!("  {}\n    {}", styled(BOLD, &pod.id), one_line(&pod.detail));
    let details = Vec::from_iter(pods.iter().take(DETAILS_SHOWN).map(detail)).join("\n");
    let table = table("", &["NODE", "POD", "OVERDUE", "CAUSE"], &pods.iter().map(row).collect::<Vec<_>>());
    format!("{table}\n\n{details}\n\n{} {coverage}", styled(BAD, format!("{} stuck.", count(pods.len(), "pod"))))
}
