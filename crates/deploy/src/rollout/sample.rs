//! Measures some nodes of each side, before a step and during it.

use anyhow::Result;
use futures_util::future::try_join_all;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::cluster::Cluster;
use super::compare::{Calls, Pods, Side, share};
use engine::apiserver::is_ready;

/// Bounds the load on the API server in a large pool. Readiness is still that of every node.
const SAMPLE_SIZE: usize = 20;

struct Baseline {
    node: String,
    pods: Pods,
    calls: Option<Calls>,
}

/// The nodes of one side, and what some of them looked like before the step.
pub struct Sample {
    nodes: Vec<String>,
    baselines: Vec<Baseline>,
}

impl Sample {
    /// The first nodes are the ones that are measured.
    pub async fn take(cluster: &Cluster, nodes: &[&Node]) -> Result<Self> {
        let nodes: Vec<_> = nodes.iter().map(|node| node.name_any()).collect();
        let baselines = try_join_all(nodes.iter().take(SAMPLE_SIZE).map(|node| async move {
            let pods = cluster.pods_on(node).await?;
            let calls = cluster.calls_of(node).await.ok();
            anyhow::Ok(Baseline {
                node: node.clone(),
                pods,
                calls,
            })
        }));
        Ok(Self {
            baselines: baselines.await?,
            nodes,
        })
    }

    pub fn error_share(&self) -> f64 {
        let calls = || self.baselines.iter().filter_map(|baseline| baseline.calls);
        share(
            calls().map(|calls| calls.failed).sum(),
            calls().map(|calls| calls.total).sum(),
        )
    }

    /// Counts calls from now, which leaves out those of the kubelet's restart and of the test pod.
    pub async fn restart_call_count(&mut self, cluster: &Cluster) {
        let counts = self.baselines.iter_mut().map(|baseline| async {
            baseline.calls = cluster
                .calls_of(&baseline.node)
                .await
                .ok()
                .or(baseline.calls);
        });
        futures_util::future::join_all(counts).await;
    }

    /// A node that has left the pool is left out. A kubelet that does not answer shows in its node's readiness.
    pub async fn measure(&self, cluster: &Cluster, pool: &[Node]) -> Result<Side> {
        let members: std::collections::BTreeSet<_> = self.nodes.iter().collect();
        let mut side = Side::default();
        for node in pool
            .iter()
            .filter(|node| members.contains(&node.name_any()))
        {
            side.nodes += 1;
            side.not_ready += u64::from(!is_ready(node));
        }
        let readings = self.baselines.iter().map(|before| async move {
            anyhow::Ok((
                before,
                cluster.pods_on(&before.node).await?,
                cluster.calls_of(&before.node).await.ok(),
            ))
        });
        for (before, pods, calls) in try_join_all(readings).await? {
            let calls = calls
                .zip(before.calls)
                .map(|(now, before)| now.since(before))
                .unwrap_or_default();
            side.sampled += 1;
            side.calls += calls.total;
            side.errors += calls.failed;
            side.restarts += pods.restarts_since(&before.pods);
            side.stuck += pods.stuck_since(&before.pods);
        }
        Ok(side)
    }
}
