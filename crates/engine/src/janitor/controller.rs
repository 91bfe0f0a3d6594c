//! Takes each batch from the work queue, reconciles it, and queues its keys again as the planner says.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use super::engine::{Engine, Plan};
use super::executor::Started;
use super::kubelet_starts::KubeletStarts;
use super::maintenance::Maintenance;
use super::node_status::NodeStatus;
use crate::config::Settings;
use crate::observe::{Caller, Depth, Observer, Scope, Selection};
use crate::queue::{Batch, Key, WorkQueue};
use crate::report::{EventTarget, Recorder};
use crate::store::agent;
use planner::faults::schedule;
use planner::faults::warning::{Progress, is_worth_a_warning};
use planner::model::{Finding, Pod, Snapshot};

/// Nothing announces a copy of a mount in another namespace, and finding one means reading every process.
const THOROUGH_INTERVAL: Duration = Duration::from_secs(5 * 60);
const RETRY_AFTER: Duration = Duration::from_secs(1);
const API_WAIT: Duration = Duration::from_secs(3);
/// A batch that takes longer waits for something that hangs, so the next one starts beside it.
const SLOW_BATCH: Duration = Duration::from_secs(1);
const MOST_BATCHES: usize = 4;
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);

pub struct Controller {
    pub settings: Arc<Settings>,
    pub caller: Caller,
    pub starts: KubeletStarts,
    pub queue: Arc<WorkQueue>,
    pub engine: Arc<Engine>,
    pub observer: Arc<Observer>,
    pub recorder: Arc<Recorder>,
    pub status: Arc<NodeStatus>,
    pub maintenance: Maintenance,
    pub last_thorough: Mutex<Option<Instant>>,
}

impl Controller {
    pub async fn run(self: Arc<Self>) {
        let slots = Arc::new(Semaphore::new(MOST_BATCHES));
        self.queue.add(Key::Node);
        while let Ok(slot) = slots.clone().acquire_owned().await {
            let batch = self.queue.next().await;
            let began = Instant::now();
            let controller = self.clone();
            let work = tokio::spawn(async move {
                controller.process(batch).await;
                drop(slot);
            });
            // However much is going on, the node gets at least as much time as a batch takes.
            if timeout(SLOW_BATCH, work).await.is_ok() {
                sleep(began.elapsed().max(SHORTEST_PAUSE)).await;
            }
        }
    }

    async fn process(self: Arc<Self>, batch: Batch) {
        if self.leaves_it_to_the_agent() {
            return self.queue.add_after(Key::Node, RETRY_AFTER);
        }
        let began = Instant::now();
        // As a task of its own, so that a panic ends only this reconcile.
        let reconciled = tokio::spawn(self.clone().reconcile(self.scope(&batch.keys))).await;
        let Err(error) = reconciled.unwrap_or_else(|panic| Err(panic.into())) else {
            return;
        };
        self.status.reconcile_failed(began, format!("{error:#}"));
        // The resync will tell when the failure is over.
        for key in batch.keys.iter().cloned().chain([Key::Node]) {
            self.queue.add_after(key, RETRY_AFTER);
        }
    }

    /// For a proxy that the kubelet does not call.
    fn leaves_it_to_the_agent(&self) -> bool {
        let starts = self.starts.borrow();
        let is_bypassed = starts
            .as_ref()
            .is_some_and(|start| start.bypasses(&self.settings.listen));
        self.caller == Caller::Proxy && is_bypassed && agent::is_acting(&self.settings.run_dir())
    }

    fn scope(&self, keys: &HashSet<Key>) -> Scope {
        if !keys.contains(&Key::Node) {
            let uids = keys.iter().filter_map(Key::uid).map(str::to_owned);
            return Scope {
                pods: Selection::Pods(uids.collect()),
                api_wait: API_WAIT,
                ..Scope::default()
            };
        }
        let has_api = self.observer.cluster().error().is_none();
        let mut scope = Scope {
            orphans: has_api,
            api_wait: API_WAIT,
            ..Scope::default()
        };
        let mut last_thorough = self.last_thorough.lock();
        if has_api && last_thorough.is_none_or(|last| last.elapsed() >= THOROUGH_INTERVAL) {
            *last_thorough = Some(Instant::now());
            scope.depth = Depth::Thorough;
        } else {
            // They have their own time, so that a stuck pod is not inspected at each resync.
            scope.except = self.queue.pods();
            scope.except.retain(|uid| {
                !keys.contains(&Key::pod(uid)) && self.observer.states().has_a_verdict(uid)
            });
        }
        scope
    }

    async fn reconcile(self: Arc<Self>, scope: Scope) -> Result<()> {
        let (Plan { snapshot, findings }, started) = self.engine.reconcile(scope.clone()).await?;
        let mut by_key = HashMap::<_, Vec<_>>::new();
        for finding in findings {
            let key = Key::pod_or_node(finding.pod.as_ref().map(|pod| pod.uid.as_str()));
            by_key.entry(key).or_default().push(finding);
        }
        for pod in snapshot.pods.iter().filter(|pod| scope.covers(pod)) {
            let key = Key::pod(&pod.id.uid);
            let findings = by_key.remove(&key).unwrap_or_default();
            let unchanged_for = self.observer.states().record(&snapshot, pod, &findings);
            self.warn(&snapshot, Some(pod), &findings, &started);
            if let Some(at) = schedule::next_reconcile(&snapshot, pod, &findings, unchanged_for) {
                self.requeue(key, &snapshot, at);
            }
        }
        if scope.pods == Selection::Node {
            let findings = by_key.remove(&Key::Node).unwrap_or_default();
            self.warn(&snapshot, None, &findings, &started);
            let at = schedule::next_resync(&snapshot, &findings);
            self.requeue(Key::Node, &snapshot, at);
            self.status.resynced(snapshot.api_error.clone());
        }
        self.status.publish();
        self.maintenance.after_reconcile(snapshot, scope.pods).await;
        Ok(())
    }

    fn requeue(&self, key: Key, snapshot: &Snapshot, at: SystemTime) {
        // A clock that was set back meanwhile must not lengthen the wait.
        let now = SystemTime::now().max(snapshot.now);
        self.queue
            .add_after(key, at.duration_since(now).unwrap_or_default());
    }

    fn warn(
        &self,
        snapshot: &Snapshot,
        pod: Option<&Pod>,
        findings: &[Finding],
        started: &Started,
    ) {
        let last_repair = pod.and_then(|pod| self.recorder.last_repair(&pod.id.uid));
        for finding in findings {
            let progress = Progress {
                is_backlogged: started.over_limit || started.deferred,
                since_last_repair: last_repair.map(|at| at.elapsed()),
                since_first_seen: self.observer.states().age_of(finding, snapshot.now),
            };
            if is_worth_a_warning(snapshot.now, pod, finding, progress) {
                self.recorder.unrepaired(&EventTarget::of(pod), finding);
            }
        }
    }
}
