//! Keeps a pool at a declared rollout, from inside the cluster: it drives the rollout, and afterwards gives each node
//! that joins the version that the pool has settled on. A rollout that was rolled back is not tried again.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Node;
use kube::api::DeleteParams;
use kube::{Api, ResourceExt};
use tokio::time::{Instant, sleep};

use super::Rollout;
use super::order::{INSTALLER, Order, is_done};
use super::run::{Halt, Update, pause_for};
use super::spec::{INSTALLER_PREFIX, Spec};
use super::state::Phase;
use engine::apiserver::{is_ready, unless_gone};

/// An operator's `abort` or `resume` gets this long. Then the controller drives again, in case their terminal closed.
const OPERATORS_TURN: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(10);

impl Rollout<'_> {
    pub async fn control(&self, declared: &Spec) -> Infallible {
        let mut said = String::new();
        let mut was_idle = false;
        loop {
            let outcome = self.reconcile(declared, was_idle).await;
            was_idle = outcome.as_ref().is_ok_and(|(_, pause)| !pause.is_zero());
            let (news, pause) = match outcome {
                Ok(outcome) => outcome,
                Err(error) if matches!(error.downcast_ref(), Some(Halt::TakenOver)) => {
                    (error.to_string(), OPERATORS_TURN)
                }
                Err(error) => (format!("Trying again soon: {error:#}"), RETRY),
            };
            if news != said {
                (self.listener)(Update::Note(&news));
            }
            said = news;
            sleep(pause).await;
        }
    }

    /// Returns how things stand, and when to look again.
    async fn reconcile(&self, declared: &Spec, was_idle: bool) -> Result<(String, Duration)> {
        let state = self.store.load().await?;
        let is_declared = state.as_ref().is_some_and(|state| state.spec == *declared);
        match state.as_ref().map(|state| state.phase) {
            None | Some(Phase::Done | Phase::RolledBack) => {}
            Some(Phase::Paused) if is_declared => {}
            Some(_) if was_idle => return Err(Halt::TakenOver.into()),
            Some(_) if is_declared => {
                return Ok((self.take_over_as_it_is().await?.summary(), Duration::ZERO));
            }
            Some(_) => {
                return Ok((
                    self.end()
                        .await?
                        .map(|state| state.summary())
                        .unwrap_or_default(),
                    Duration::ZERO,
                ));
            }
        }
        let pool = self.cluster.pool(declared).await?;
        if state.as_ref().is_none_or(|state| state.phase.is_over()) {
            self.release_those_outside(&pool, declared).await?;
        }
        let Some(state) = state.filter(|_| is_declared) else {
            return Ok((
                self.begin(declared.clone()).await?.summary(),
                Duration::ZERO,
            ));
        };
        if let Some(settled) = state.settled() {
            self.cover(&self.cluster.pool(settled).await?, &pool, settled)
                .await?;
        }
        Ok((state.summary(), pause_for(pool.len()) * 10))
    }

    async fn cover(&self, settled_pool: &[Node], pool: &[Node], settled: &Spec) -> Result<()> {
        let is_in_both = |node: &&Node| {
            pool.iter()
                .any(|each| each.metadata.name == node.metadata.name)
        };
        let nodes: Vec<_> = settled_pool.iter().filter(is_in_both).collect();
        let order = settled.last_order();
        let joining = uncovered(&nodes, settled);
        if !joining.is_empty() {
            self.cluster.ensure_installer(settled).await?;
        }
        for node in joining {
            self.cluster.order(node, Some(&order)).await?;
            (self.listener)(Update::Node(
                &node.name_any(),
                &format!("gets {}", settled.image),
            ));
        }
        Ok(())
    }

    /// A node that has left the pool gets its runtime back. One that was labelled by hand is not the controller's.
    async fn release_those_outside(&self, pool: &[Node], declared: &Spec) -> Result<()> {
        let mut nodes = self.cluster.nodes(INSTALLER).await?;
        nodes.retain(|node| {
            let is_ours =
                Order::of(node).is_some_and(|order| order.installer.starts_with(INSTALLER_PREFIX));
            is_ours
                && is_ready(node)
                && pool
                    .iter()
                    .all(|each| each.metadata.name != node.metadata.name)
        });
        if nodes.is_empty() {
            return Ok(());
        }
        self.take_off(
            &nodes,
            declared.batch,
            Duration::from_secs(declared.node_timeout_seconds),
        )
        .await
    }

    /// Deletes the controller's Deployment, and waits until its pod is gone. It would install again.
    pub async fn stop_controller(&self, name: &str, limit: Duration) -> Result<()> {
        let deployments =
            Api::<Deployment>::namespaced(self.cluster.client.clone(), &self.cluster.namespace);
        unless_gone(deployments.delete(name, &DeleteParams::foreground()).await)?;
        let deadline = Instant::now() + limit;
        while deployments.get_opt(name).await?.is_some() {
            ensure!(
                Instant::now() < deadline,
                "the pod of Deployment {name} does not go away"
            );
            sleep(Duration::from_millis(500)).await;
        }
        Ok(())
    }
}

/// The nodes that get the settled version now. One that has failed keeps its place in the batch, so a version that
/// breaks every new node stops spreading.
fn uncovered<'a>(pool: &[&'a Node], settled: &Spec) -> Vec<&'a Node> {
    let order = settled.last_order();
    let (covered, others): (Vec<&Node>, Vec<&Node>) = pool
        .iter()
        .partition(|node| Order::of(node).as_ref() == Some(&order));
    let wanted = settled
        .steps
        .last()
        .map_or(0, |step| step.of(pool.len()))
        .saturating_sub(covered.len());
    let room = settled
        .batch
        .saturating_sub(covered.iter().filter(|node| !is_done(node)).count());
    // An order to revert or to uninstall is an operator's.
    let is_free = |node: &&Node| {
        Order::of(node).is_none_or(|order| !order.trial && order.install_mode().is_some())
    };
    others
        .into_iter()
        .filter(|node| is_ready(node))
        .filter(is_free)
        .take(wanted.min(room))
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::rollout::order::{MODE, Progress, REPORT, Report};

    fn spec(last_step: &str) -> Spec {
        let spec = json!({
            "selector": "", "image": "a:1", "steps": [last_step.parse::<crate::rollout::Step>().unwrap()],
            "modes": ["repair"], "soakSeconds": 1, "revertAfterSeconds": 1, "nodeTimeoutSeconds": 1, "batch": 2, "tolerance": 1,
        });
        serde_json::from_value(spec).unwrap()
    }

    fn node(mode: Option<&str>, progress: Progress, ready: &str) -> Node {
        let order = spec("1").last_order();
        let labels = mode.map(|mode| json!({INSTALLER: order.installer, MODE: mode}));
        let report = json!(Report {
            format: 1,
            order,
            binary: String::new(),
            progress,
            message: String::new()
        });
        let metadata = json!({"labels": labels, "annotations": {REPORT: report.to_string()}});
        serde_json::from_value(
            json!({"metadata": metadata, "status": {"conditions": [{"type": "Ready", "status": ready}]}}),
        )
        .unwrap()
    }

    #[test]
    fn new_nodes_are_covered_a_batch_at_a_time_and_only_up_to_the_last_step() {
        let [done, failed] = [Progress::Done, Progress::Failed]
            .map(|progress| node(Some("repair"), progress, "True"));
        let [new, down] = ["True", "False"].map(|ready| node(None, Progress::Done, ready));
        let taken_off = node(Some("uninstall"), Progress::Done, "True");
        let count = |pool: &[&Node], last_step| uncovered(pool, &spec(last_step)).len();
        assert_eq!(count(&[&done, &new, &new, &new], "100%"), 2);
        assert_eq!(count(&[&done, &new, &new, &new], "50%"), 1);
        assert_eq!(count(&[&failed, &failed, &new], "100%"), 0);
        assert_eq!(count(&[&done, &down, &taken_off], "100%"), 0);
    }
}
