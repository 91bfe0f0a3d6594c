//! The one path from the node to a repair: observe, plan, act, report.
//!
//! The controller, the hooks and the commands differ only in the [`Scope`] that they ask for, so they cannot disagree.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::OnceCell;

use super::executor::{Executor, Started};
use super::handoff;
use super::policy::LivePolicy;
use crate::observe::{Observer, Scope, Selection};
use crate::report::Recorder;
use planner::faults;
use planner::model::{Finding, Policy, Snapshot};

pub struct Plan {
    pub snapshot: Snapshot,
    pub findings: Vec<Finding>,
}

#[derive(derive_new::new)]
pub struct Engine {
    observer: Arc<Observer>,
    policy: Arc<LivePolicy>,
    executor: Executor,
    recorder: Arc<Recorder>,
    /// For a proxy, the folder in which an agent would have its lock.
    agent: Option<PathBuf>,
    #[new(default)]
    agent_stands_by: OnceCell<()>,
}

impl Engine {
    /// Makes a plan, and starts what is due in it. Parking is over when this returns; the rest runs in workers.
    pub async fn reconcile(&self, scope: Scope) -> Result<(Plan, Started)> {
        if let Some(run_dir) = &self.agent {
            self.agent_stands_by
                .get_or_init(|| handoff::until_standing_by(run_dir))
                .await;
        }
        self.policy
            .ensure_in_runtime_namespaces(self.observer.runtime())
            .await?;
        let plan = self.plan(scope).await?;
        let started = self.executor.start(&plan.snapshot, &plan.findings).await;
        Ok((plan, started))
    }

    /// The first half of a reconcile, which changes nothing.
    pub async fn plan(&self, scope: Scope) -> Result<Plan> {
        let mut snapshot = self.observer.observe(&scope, self.policy()).await?;
        snapshot
            .pods
            .iter_mut()
            .for_each(|pod| pod.repaired = self.recorder.last_unblocking(&pod.id.uid));
        let plan = move || {
            let pods = snapshot.pods.iter().filter(|pod| scope.covers(pod));
            let mut findings: Vec<_> = pods
                .flat_map(|pod| faults::plan_pod(&snapshot, pod))
                .collect();
            if scope.pods == Selection::Node {
                findings.extend(faults::plan_node(&snapshot));
            }
            Plan { snapshot, findings }
        };
        // Thousands of pods take a while, and the hooks share this thread.
        Ok(tokio::task::spawn_blocking(plan).await?)
    }

    pub fn policy(&self) -> Policy {
        self.policy.current()
    }

    /// Whether the node's limit holds repairs back.
    pub fn is_paused(&self) -> bool {
        self.executor.is_paused()
    }
}
