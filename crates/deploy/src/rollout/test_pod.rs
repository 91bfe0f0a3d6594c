//! Starts and deletes a pod on a node, which shows that its proxy carries a pod's whole life.

use std::time::Duration;

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tokio::time::{Instant, sleep};

use super::cluster::{is_pod_ready, pending_reason};
use super::manifests;
use super::run::{Halt, Run, Update};
use engine::apiserver::unless_gone;

pub(super) async fn run_test_pod(run: &Run<'_>, node: &str) -> Result<()> {
    let pods = run.cluster.own_pods();
    let pod = manifests::test_pod(&run.spec, node)?;
    let name = pod.name_any();
    let delete = || async {
        unless_gone(pods.delete(&name, &Default::default()).await)?;
        await_pod(run, &name, node, "go away", |pod| pod.is_none()).await
    };
    // An interrupted rollout may have left one.
    delete().await?;
    pods.create(&Default::default(), &pod).await?;
    await_pod(run, &name, node, "start", |pod| {
        pod.is_some_and(is_pod_ready)
    })
    .await?;
    delete().await?;
    run.tell(Update::Node(node, "a test pod started and went away"));
    Ok(())
}

async fn await_pod(
    run: &Run<'_>,
    name: &str,
    node: &str,
    goal: &str,
    reached: fn(Option<&Pod>) -> bool,
) -> Result<()> {
    let deadline = Instant::now() + run.node_timeout();
    loop {
        let pod = run.cluster.own_pods().get_opt(name).await?;
        if reached(pod.as_ref()) {
            return Ok(());
        }
        if Instant::now() >= deadline {
            // The pods of a node that was scaled away are collected, which says nothing against the proxy.
            if run
                .cluster
                .pool(&run.spec)
                .await?
                .iter()
                .all(|each| each.name_any() != node)
            {
                return Ok(());
            }
            let why = pod.as_ref().map(pending_reason).unwrap_or_default();
            bail!(Halt::regression(format!(
                "the test pod on {node} did not {goal} in time: {why}"
            )));
        }
        sleep(Duration::from_millis(500)).await;
    }
}
