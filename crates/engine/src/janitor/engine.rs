//! The one path from the node to a repair: observe, plan, act, report.
//!
//! The sweeper, the hooks and the commands differ only in the [`Scope`] that they ask for, so they cannot disagree.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::executor::{Executor, Started};
use super::handoff;
use super::policy::LivePolicy;
use crate::observe::{Observer, Scope, Selection};
use crate::report::{EventTarget, Recorder};
use planner::faults::{self, timing};
use planner::model::{Finding, FindingKey, Policy, Snapshot, Verdict};

/// Longer than any pause between two sweeps.
const FINDINGS_REMEMBERED: Duration = Duration::from_secs(60);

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
    warns: bool,
    /// For a proxy, the folder in which an agent would have its lock.
    agent: Option<PathBuf>,
    #[new(default)]
    agent_stands_by: OnceCell<()>,
    /// When each finding that waits was first and last made.
    #[new(default)]
    waiting: Mutex<HashMap<FindingKey, (Instant, Instant)>>,
}

impl Engine {
    /// Makes a plan, and starts what is due in it. Parking is over when this returns; the rest runs in workers.
    pub async fn pass(&self, scope: Scope) -> Result<(Plan, Started)> {
        if let Some(run_dir) = &self.agent {
            self.agent_stands_by
                .get_or_init(|| handoff::until_standing_by(run_dir))
                .await;
        }
        self.policy
            .ensure_in_runtime_namespaces(self.observer.runtime())
            .await?;
        let is_mid_call = matches!(scope.pods, Selection::PodOfTask(_));
        let plan = self.plan(scope).await?;
        let started = self.executor.start(&plan.snapshot, &plan.findings).await;
        if self.warns {
            self.warn(&plan, &started, is_mid_call);
        }
        Ok((plan, started))
    }

    /// The first half of a pass, which changes nothing.
    pub async fn plan(&self, scope: Scope) -> Result<Plan> {
        let mut snapshot = self.observer.observe(&scope, self.policy()).await?;
        snapshot
            .pods
            .iter_mut()
            .for_each(|pod| pod.repaired = self.recorder.last_unblocking(&pod.id.uid));
        let plan = move || {
            let findings = match scope.pods {
                Selection::Node => faults::plan(&snapshot),
                _ => snapshot
                    .pods
                    .iter()
                    .flat_map(|pod| faults::plan_pod(&snapshot, pod))
                    .collect(),
            };
            Plan { snapshot, findings }
        };
        // Thousands of pods take a while, and the hooks share this thread.
        Ok(tokio::task::spawn_blocking(plan).await?)
    }

    pub fn policy(&self) -> Policy {
        self.policy.current()
    }

    fn warn(&self, Plan { snapshot, findings }: &Plan, started: &Started, is_mid_call: bool) {
        let pods: HashMap<_, _> = snapshot.pods.iter().map(|pod| (&pod.id.uid, pod)).collect();
        let mut waiting = self.waiting.lock();
        let now = Instant::now();
        waiting.retain(|_, (_, last)| now - *last < FINDINGS_REMEMBERED);
        for finding in findings
            .iter()
            .filter(|finding| finding.verdict == Verdict::Waiting)
        {
            waiting.entry(finding.key()).or_insert((now, now)).1 = now;
        }
        // Whatever blocks the pod during a call may be over when that returns.
        for finding in findings
            .iter()
            .filter(|finding| !is_mid_call || finding.verdict == Verdict::Observed)
        {
            let pod = finding
                .pod
                .as_ref()
                .and_then(|pod| pods.get(&pod.uid).copied());
            let progress = timing::Progress {
                is_backlogged: started.over_limit || started.deferred,
                since_last_repair: pod
                    .and_then(|pod| self.recorder.last_repair(&pod.id.uid))
                    .map(|at| at.elapsed()),
                since_first_seen: waiting
                    .get(&finding.key())
                    .map_or(Duration::ZERO, |(first, _)| now - *first),
            };
            if timing::is_worth_a_warning(snapshot.now, pod, finding, progress) {
                self.recorder.unrepaired(&EventTarget::of(pod), finding);
            }
        }
    }
}
