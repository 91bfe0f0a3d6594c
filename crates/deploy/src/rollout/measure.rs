//! Reads the pods and the kubelet's metrics of some nodes.

use anyhow::{Context, Result};
use futures_util::future::{OptionFuture, join_all};
use jiff::Timestamp;
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use kube::api::ListParams;
use kube::core::Request;
use kube::{Api, Client};
use serde_json::json;

use super::cluster::in_time;
use super::reading::{Calls, Reading, Readings, Troubles};
use engine::apiserver::brief;
use engine::apiserver::lenient::LenientJson;

pub async fn measure(client: Client, nodes: Vec<String>) -> Readings {
    let began = Timestamp::now();
    let with_calls = may_read_metrics(&client)
        .await
        .map_err(|error| brief(&error));
    let read = async |node: &str| {
        let calls = OptionFuture::from(with_calls.clone()?.then(|| calls(&client, node)));
        let both = tokio::try_join!(troubles(&client, node), async { calls.await.transpose() });
        let (troubles, calls) = both.map_err(|error| brief(&error))?;
        Ok(Reading { troubles, calls })
    };
    let readings = join_all(nodes.iter().map(|node| read(node))).await;
    Readings {
        began,
        nodes: nodes.into_iter().zip(readings).collect(),
    }
}

async fn troubles(client: &Client, node: &str) -> Result<Troubles> {
    // From the server's cache, which has an index by node. Before 1.31 any other list reads every pod from etcd.
    let on_node = ListParams::default()
        .fields(&format!("spec.nodeName={node}"))
        .match_any();
    let list = client.request(Request::new("/api/v1/pods").list(&on_node)?);
    let list = in_time(async { Ok(list.await?) }).await;
    let LenientJson(list) = list.with_context(|| format!("cannot list the pods of {node}"))?;
    let now = Timestamp::now();
    let mut troubles = Troubles::default();
    for pod in list["items"].as_array().into_iter().flatten() {
        troubles.add(pod, now);
    }
    Ok(troubles)
}

/// The shipped role leaves `nodes/proxy` out, because it also runs commands in any pod. Asking first keeps refusals out
/// of the cluster's audit log.
async fn may_read_metrics(client: &Client) -> Result<bool> {
    let right = json!({"verb": "get", "resource": "nodes", "subresource": "proxy"});
    let review = serde_json::from_value(json!({"spec": {"resourceAttributes": right}}))?;
    let reviews = Api::<SelfSubjectAccessReview>::all(client.clone());
    let review = in_time(async { Ok(reviews.create(&Default::default(), &review).await?) }).await;
    let review = review.context("cannot ask for the right to read kubelets' metrics")?;
    Ok(review.status.is_some_and(|status| status.allowed))
}

async fn calls(client: &Client, node: &str) -> Result<Calls> {
    let request = http::Request::get(format!("/api/v1/nodes/{node}/proxy/metrics"));
    let metrics =
        in_time(async { Ok(client.request_text(request.body(Vec::new())?).await?) }).await;
    let metrics =
        metrics.with_context(|| format!("cannot read the metrics of the kubelet on {node}"))?;
    Ok(Calls::from_metrics(&metrics))
}
