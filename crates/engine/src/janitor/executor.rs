//! Starts a plan's due repairs, as far as the rate limit and the free workers allow.
//!
//! Parking goes to `parking`, calls to a CSI driver or to the runtime are made here, and everything else runs in
//! a worker process.

use std::collections::{HashMap, HashSet};
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use super::limiter::{Admission, Limit, RepairLimiter};
use crate::act::{Job, PodActions, collect, driver};
use crate::config::Settings;
use crate::cri;
use crate::kernel::{Role, Slot, Workers};
use crate::observe::{Caller, PodStates};
use crate::parking::Parking;
use crate::queue::{Key, WorkQueue};
use crate::report::{Attempt, EventTarget, PodRepairs, Recorder, any_done};
use planner::model::{Action, DriverAnswer, Finding, Outcome, Pod, Policy, Snapshot, Verdict};

/// For one action.
const WORKER_TIME: Duration = Duration::from_secs(20);
/// A driver that is done answers at once. For any other the call goes on, and nobody waits for it.
const DRIVER_WAIT: Duration = Duration::from_secs(3);
const SOONEST_RETRY: Duration = Duration::from_millis(500);
/// For a repair that waits for a worker, or for room under the node's limit.
const BACKLOG_RETRY: Duration = Duration::from_secs(3);
/// Pods whose repairs cannot block share a worker, or thousands of old folders would need a process each.
const BATCH: usize = 250;
/// Past this many, batches grow instead: what finds no free worker needs another reconcile of every pod.
const MOST_BATCHES: usize = 8;

/// The UIDs of the pods that have a job under way. None is the node.
type BusyPods = Arc<Mutex<HashSet<Option<String>>>>;

type Running = JoinHandle<Vec<Attempt>>;

#[derive(Default)]
pub struct Started {
    pub jobs: Vec<Running>,
    /// Something is due that has to wait for a job under way.
    pub deferred: bool,
    /// Something is due that the node's limit holds back.
    pub over_limit: bool,
}

impl Started {
    pub async fn attempts(self) -> Vec<Attempt> {
        join_all(self.jobs)
            .await
            .into_iter()
            .flatten()
            .flatten()
            .collect()
    }
}

#[derive(derive_new::new)]
pub struct Executor {
    settings: Arc<Settings>,
    states: Arc<PodStates>,
    parking: Arc<Parking>,
    recorder: Arc<Recorder>,
    workers: Workers,
    queue: Arc<WorkQueue>,
    caller: Caller,
    #[new(default)]
    limiter: Mutex<RepairLimiter>,
    #[new(default)]
    busy: BusyPods,
    /// Held while garbage is collected, which is done for one pod after another.
    #[new(default)]
    collecting: Arc<tokio::sync::Mutex<()>>,
}

impl Executor {
    pub async fn start(&self, snapshot: &Snapshot, findings: &[Finding]) -> Started {
        self.limiter.lock().prune(Instant::now());
        let pods: HashMap<_, _> = snapshot.pods.iter().map(|pod| (&pod.id.uid, pod)).collect();
        let due = findings
            .iter()
            .filter(|finding| finding.verdict == Verdict::Due);
        let (garbage, due): (Vec<_>, Vec<_>) =
            due.partition(|finding| matches!(finding.action(), Some(Action::Collect(_))));
        let mut started = Started::default();
        let pod_of = |finding: &Finding| pods.get(&finding.pod.as_ref()?.uid).copied();
        let collecting = self.collecting.clone().try_lock_owned().ok();
        let mut collected = Vec::new();
        for finding in garbage {
            if collecting.is_some() && collected.len() < BATCH {
                collected.push(self.admit(
                    &snapshot.policy,
                    pod_of(finding),
                    &[finding],
                    &mut started,
                ));
                collected.pop_if(|last| last.findings.is_empty());
            } else {
                self.requeue(pod_of(finding), BACKLOG_RETRY);
            }
        }
        if let Some(lock) = collecting.filter(|_| !collected.is_empty()) {
            started.jobs.push(self.collect(lock, collected));
        }
        let mut batch: Option<(Slot, Vec<PodRepairs>)> = None;
        let batch_size = BATCH.max(due.len() / MOST_BATCHES);
        for group in due.chunk_by(|a, b| a.pod == b.pod) {
            let pod = pod_of(group[0]);
            let (moves, repairs): (Vec<_>, Vec<_>) = group
                .iter()
                .partition(|finding| finding.action().is_some_and(Action::is_guard));
            let moves = self.admit(&snapshot.policy, pod, &moves, &mut started);
            // One that waits for its next try is no job, or a command would reconcile again and again meanwhile.
            if let Some(pod) = pod.filter(|_| !moves.findings.is_empty()) {
                let attempts = self.parking.apply(snapshot, pod, moves).await;
                let has_moved = any_done(&attempts);
                started.jobs.push(tokio::spawn(async { attempts }));
                // The other findings name the paths from before.
                if has_moved {
                    continue;
                }
            }
            let (calls, repairs): (Vec<_>, Vec<_>) = repairs
                .into_iter()
                .partition(|finding| matches!(finding.action(), Some(Action::AskDriver(..))));
            let PodRepairs {
                target,
                findings: calls,
            } = self.admit(&snapshot.policy, pod, &calls, &mut started);
            for call in calls {
                started.jobs.extend(self.call_driver(PodRepairs {
                    target: target.clone(),
                    findings: vec![call],
                }));
            }
            let uid = pod.map(|pod| pod.id.uid.clone());
            if repairs.is_empty() {
                continue;
            }
            if self.busy.lock().contains(&uid) {
                self.defer(pod, &mut started);
            } else if repairs
                .iter()
                .all(|finding| finding.action().is_some_and(Action::cannot_block))
            {
                if batch.is_none() {
                    batch = self
                        .workers
                        .slot(Role::Act, &format!("batch {}", fastrand::u64(..)))
                        .zip(Some(Vec::new()));
                }
                let Some((_, batched)) = &mut batch else {
                    self.defer(pod, &mut started);
                    continue;
                };
                batched.push(self.admit(&snapshot.policy, pod, &repairs, &mut started));
                batched.pop_if(|last| last.findings.is_empty());
                if let Some((slot, full)) =
                    batch.take_if(|(_, batched)| batched.len() >= batch_size)
                {
                    started.jobs.extend(self.launch(snapshot, slot, full));
                }
            } else if let Some((slot, repairs)) =
                self.slot_for(uid.as_deref().unwrap_or_default(), repairs)
            {
                let admitted = self.admit(&snapshot.policy, pod, &repairs, &mut started);
                started
                    .jobs
                    .extend(self.launch(snapshot, slot, vec![admitted]));
            } else {
                self.defer(pod, &mut started);
            }
        }
        if let Some((slot, rest)) = batch {
            started.jobs.extend(self.launch(snapshot, slot, rest));
        }
        started
    }

    pub fn is_paused(&self) -> bool {
        self.limiter.lock().is_paused(Instant::now())
    }

    fn defer(&self, pod: Option<&Pod>, started: &mut Started) {
        started.deferred = true;
        self.requeue(pod, BACKLOG_RETRY);
    }

    fn requeue(&self, pod: Option<&Pod>, wait: Duration) {
        let key = Key::pod_or_node(pod.map(|pod| pod.id.uid.as_str()));
        self.queue.add_after(key, wait.max(SOONEST_RETRY));
    }

    /// If the pod's last worker is still blocked, only what can free it gets another.
    fn slot_for<'a>(
        &self,
        uid: &str,
        mut repairs: Vec<&'a Finding>,
    ) -> Option<(Slot, Vec<&'a Finding>)> {
        if let Some(slot) = self.workers.slot(Role::Act, uid) {
            return Some((slot, repairs));
        }
        repairs.retain(|finding| finding.action().is_some_and(Action::frees_a_worker));
        Some((
            self.workers
                .slot(Role::Rescue, uid)
                .filter(|_| !repairs.is_empty())?,
            repairs,
        ))
    }

    fn admit(
        &self,
        policy: &Policy,
        pod: Option<&Pod>,
        findings: &[&Finding],
        started: &mut Started,
    ) -> PodRepairs {
        let mut admitted = PodRepairs {
            target: EventTarget::of(pod),
            findings: Vec::new(),
        };
        for (finding, action) in findings
            .iter()
            .filter_map(|finding| Some((*finding, finding.action()?)))
        {
            let limit = if action.is_guard() || self.caller == Caller::Command {
                Limit::None
            } else if action.cannot_block() && pod.is_some_and(Pod::is_gone) {
                Limit::LowPriority(policy.max_repairs_per_minute)
            } else {
                Limit::PerMinute(policy.max_repairs_per_minute)
            };
            let key = (finding.key(), action.namespace());
            match self.limiter.lock().admit(key, limit, Instant::now()) {
                Admission::Go(tries) => admitted.findings.push((finding.clone(), tries)),
                Admission::Later(due) => self.requeue(pod, due - Instant::now()),
                Admission::OverLimit => {
                    started.over_limit = true;
                    self.requeue(pod, BACKLOG_RETRY);
                }
            }
        }
        admitted
    }

    fn launch(
        &self,
        snapshot: &Snapshot,
        slot: Slot,
        mut repairs: Vec<PodRepairs>,
    ) -> Option<Running> {
        repairs.retain(|pod| !pod.findings.is_empty());
        repairs.first()?;
        let planned = |pod: &PodRepairs| PodActions {
            pod: pod.findings[0].0.pod.clone(),
            actions: pod.actions().cloned().collect(),
        };
        let by_pod: Vec<_> = repairs.iter().map(planned).collect();
        let uids: HashSet<_> = by_pod
            .iter()
            .map(|planned| Some(planned.pod.as_ref()?.uid.clone()))
            .collect();
        self.busy.lock().extend(uids.iter().cloned());
        let busy = scopeguard::guard(self.busy.clone(), move |all| {
            all.lock().retain(|uid| !uids.contains(uid))
        });
        let job = Job {
            layout: snapshot.layout.clone(),
            run_dir: self.settings.run_dir(),
            observed: snapshot.now,
            pods: by_pod,
        };
        let recorder = self.recorder.clone();
        Some(tokio::spawn(async move {
            let count = job.pods.iter().map(|planned| planned.actions.len()).sum();
            let outcomes = match recorder.begin(&repairs).await {
                Ok(()) => run_in_worker(slot, &job, count).await,
                Err(error) => vec![Outcome::Failed(error.to_string()); count],
            };
            let attempts = recorder.end(repairs, outcomes).await;
            drop(busy);
            attempts
        }))
    }

    fn collect(&self, lock: OwnedMutexGuard<()>, repairs: Vec<PodRepairs>) -> Running {
        let runtime = cri::Client::new(&self.settings.runtime_socket);
        let recorder = self.recorder.clone();
        tokio::spawn(async move {
            let begun = recorder.begin(&repairs).await;
            let mut outcomes = Vec::new();
            for action in repairs.iter().flat_map(PodRepairs::actions) {
                outcomes.push(match (&begun, action) {
                    (Err(error), _) => Outcome::Failed(error.to_string()),
                    (Ok(()), Action::Collect(garbage)) => collect::run(&runtime, garbage).await,
                    (Ok(()), _) => Outcome::Unneeded,
                });
            }
            (recorder.end(repairs, outcomes).await, lock).0
        })
    }

    /// The answer changes nothing by itself: the next reconcile decides what follows from it.
    fn call_driver(&self, call: PodRepairs) -> Option<Running> {
        let Some(Action::AskDriver(finished, mount, volume)) = call.actions().next().cloned()
        else {
            return None;
        };
        let states = self.states.clone();
        let recorder = self.recorder.clone();
        let root = self.settings.kubelet_root.clone();
        states.note_drivers_answer(finished.uid(), &mount, DriverAnswer::Pending);
        let called = tokio::spawn(async move {
            let call = vec![call];
            let path = root.join("pods").join(finished.uid()).join(&mount);
            let (answer, outcome) = match recorder.begin(&call).await {
                Ok(()) => (
                    driver::unpublish(&root, &volume, &path).await,
                    Outcome::Unneeded,
                ),
                Err(error) => (
                    DriverAnswer::Busy("it could not be asked".into()),
                    Outcome::Failed(error.to_string()),
                ),
            };
            states.note_drivers_answer(finished.uid(), &mount, answer);
            recorder.end(call, vec![outcome]).await
        });
        Some(tokio::spawn(async {
            timeout(DRIVER_WAIT, called)
                .await
                .ok()
                .and_then(Result::ok)
                .unwrap_or_default()
        }))
    }
}

async fn run_in_worker(slot: Slot, job: &Job, count: usize) -> Vec<Outcome> {
    let replies = slot.run(job, count, WORKER_TIME).await;
    let mut outcomes = replies.finished;
    outcomes.extend(replies.error.map(|error| match error.kind() {
        ErrorKind::TimedOut => Outcome::TimedOut(error.to_string()),
        _ => Outcome::Failed(error.to_string()),
    }));
    // The rest were never begun.
    outcomes.resize(count, Outcome::Unneeded);
    outcomes
}
