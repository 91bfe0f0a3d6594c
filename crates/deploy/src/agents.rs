//! What `helm test` checks. An agent is ready only while its guard and its sweeps work, so the count tells enough.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use backon::{ConstantBuilder, Retryable};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{Api, Client};

use crate::rollout::in_time;

const POLL: Duration = Duration::from_secs(2);
/// Two minutes, for a test that follows the install at once.
const POLLS: usize = 60;

/// Returns the number of nodes.
pub async fn await_ready(client: Client, name: &str) -> Result<i32> {
    let sets = Api::<DaemonSet>::default_namespaced(client);
    let check = || in_time(async { ready_nodes(sets.get(name).await?) });
    let polls = ConstantBuilder::new()
        .with_delay(POLL)
        .with_max_times(POLLS);
    let ready = check.retry(polls).await;
    ready.with_context(|| format!("DaemonSet {name}"))
}

fn ready_nodes(set: DaemonSet) -> Result<i32> {
    let status = set.status.unwrap_or_default();
    let nodes = status.desired_number_scheduled;
    ensure!(
        status.observed_generation == set.metadata.generation,
        "its last change has not been acted on"
    );
    ensure!(nodes > 0, "no node matches its nodeSelector and affinity");
    let working = status
        .updated_number_scheduled
        .unwrap_or(0)
        .min(status.number_ready);
    ensure!(
        working == nodes,
        "only {working} of {nodes} nodes have a ready agent of this version. The log of a pod that is not ready says why"
    );
    Ok(nodes)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_node_must_have_a_ready_agent_of_this_version() {
        let nodes = |observed: i64, desired: i32, updated: i32, ready: i32| {
            let set = json!({"metadata": {"generation": 2}, "status": {
                "observedGeneration": observed, "desiredNumberScheduled": desired,
                "updatedNumberScheduled": updated, "numberReady": ready,
            }});
            ready_nodes(serde_json::from_value(set).unwrap()).ok()
        };
        assert_eq!(nodes(2, 3, 3, 3), Some(3));
        assert_eq!(
            [
                nodes(1, 3, 3, 3),
                nodes(2, 0, 0, 0),
                nodes(2, 3, 2, 3),
                nodes(2, 3, 3, 2)
            ],
            [None; 4]
        );
    }
}
