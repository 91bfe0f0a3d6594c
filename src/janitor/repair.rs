//! From due findings to outcomes: each action is admitted, written to the log, done, and reported.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::limiter::Admission;
use super::{Janitor, blocking};
use crate::act::{Job, Order};
use crate::kernel::worker::{Role, Slot};
use crate::model::{Action, Finding, Outcome, Pod, Snapshot, Verdict};
use crate::report::{EventTarget, metrics};
use crate::store::action_log::Entry;

/// For one action.
const WORKER_TIME: Duration = Duration::from_secs(20);
/// Pods whose repairs cannot block share a worker, or thousands of old folders would need a process each.
const BATCH: usize = 250;
/// Past this many, batches grow instead: what finds no free worker needs another look at every pod.
const MOST_BATCHES: usize = 8;

#[derive(Clone, Debug)]
pub struct Attempt {
    pub finding: Finding,
    pub outcome: Outcome,
}

/// One pod's admitted findings, or the node's.
#[derive(Clone)]
pub(super) struct PodRepairs {
    pub target: EventTarget,
    /// Each with the number of this try.
    pub findings: Vec<(Finding, u32)>,
}

impl PodRepairs {
    fn uid(&self) -> Option<String> {
        self.findings.first()?.0.key().0
    }

    fn actions(&self) -> impl Iterator<Item = &Action> {
        self.findings.iter().filter_map(|(finding, _)| finding.action())
    }
}

#[derive(Default)]
pub(super) struct Dispatched {
    pub jobs: Vec<JoinHandle<Vec<Attempt>>>,
    /// Something is due that has to wait for a job under way.
    pub deferred: bool,
    /// Something is due that the node's limit holds back.
    pub over_limit: bool,
}

impl Dispatched {
    pub async fn attempts(self) -> Vec<Attempt> {
        futures_util::future::join_all(self.jobs).await.into_iter().flatten().flatten().collect()
    }
}

impl Janitor {
    /// Starts what is due. Parking is over when this returns; the rest runs in workers.
    pub(super) async fn dispatch(&self, snapshot: &Snapshot, findings: &[Finding]) -> Dispatched {
        let pods: HashMap<_, _> = snapshot.pods.iter().map(|pod| (&pod.id.uid, pod)).collect();
        let due: Vec<_> = findings.iter().filter(|finding| finding.verdict == Verdict::Due).collect();
        let mut dispatched = Dispatched::default();
        let mut batch: Option<(Slot, Vec<PodRepairs>)> = None;
        for group in due.chunk_by(|a, b| a.pod == b.pod) {
            let pod = group[0].pod.as_ref().and_then(|pod| pods.get(&pod.uid).copied());
            let (guards, repairs): (Vec<_>, Vec<_>) =
                group.iter().partition(|finding| finding.action().is_some_and(Action::is_guard));
            let guards = self.admit(snapshot, pod, &guards, &mut dispatched);
            // One that waits for its next try is no job, or a command would look again and again meanwhile.
            if let Some(pod) = pod.filter(|_| !guards.findings.is_empty()) {
                let attempts = self.guard_as_planned(snapshot, pod, guards).await;
                let has_moved = attempts.iter().any(|attempt| attempt.outcome == Outcome::Done);
                dispatched.jobs.push(tokio::spawn(async { attempts }));
                // The other findings name the paths from before.
                if has_moved {
                    continue;
                }
            }
            let (questions, repairs): (Vec<_>, Vec<_>) =
                repairs.into_iter().partition(|finding| matches!(finding.action(), Some(Action::AskDriver(..))));
            let PodRepairs { target, findings } = self.admit(snapshot, pod, &questions, &mut dispatched);
            dispatched.jobs.extend(findings.into_iter().filter_map(|query| self.ask_driver(&target, query)));
            let uid = pod.map(|pod| pod.id.uid.clone());
            if repairs.is_empty() || self.limiter.lock().busy.contains(&uid) {
                dispatched.deferred |= !repairs.is_empty();
                continue;
            }
            if repairs.iter().all(|finding| finding.action().is_some_and(Action::cannot_block)) {
                let subject = format!("batch {}", fastrand::u64(..));
                batch = batch.or_else(|| Some((self.observer.workers.slot(Role::Act, &subject)?, Vec::new())));
                let Some((_, errands)) = &mut batch else {
                    dispatched.deferred = true;
                    continue;
                };
                errands.push(self.admit(snapshot, pod, &repairs, &mut dispatched));
                errands.pop_if(|repairs_of_pod| repairs_of_pod.findings.is_empty());
                let full = batch.take_if(|(_, errands)| errands.len() >= BATCH.max(due.len() / MOST_BATCHES));
                dispatched.jobs.extend(full.and_then(|(slot, errands)| self.launch(snapshot, slot, errands)));
            } else if let Some((slot, repairs)) = self.slot_for(uid.as_deref().unwrap_or_default(), repairs) {
                let repairs_of_pod = self.admit(snapshot, pod, &repairs, &mut dispatched);
                dispatched.jobs.extend(self.launch(snapshot, slot, vec![repairs_of_pod]));
            } else {
                dispatched.deferred = true;
            }
        }
        dispatched.jobs.extend(batch.and_then(|(slot, errands)| self.launch(snapshot, slot, errands)));
        dispatched
    }

    /// If the pod's last worker is still blocked, only what can free it gets another.
    fn slot_for<'a>(&self, uid: &str, mut repairs: Vec<&'a Finding>) -> Option<(Slot, Vec<&'a Finding>)> {
        let slot = self.observer.workers.slot(Role::Act, uid).or_else(|| {
            repairs.retain(|finding| finding.action().is_some_and(Action::frees_a_worker));
            self.observer.workers.slot(Role::Rescue, uid).filter(|_| !repairs.is_empty())
        });
        Some((slot?, repairs))
    }

    fn admit(
        &self,
        snapshot: &Snapshot,
        pod: Option<&Pod>,
        findings: &[&Finding],
        dispatched: &mut Dispatched,
    ) -> PodRepairs {
        let mut repairs_of_pod = PodRepairs { target: EventTarget::of(pod), findings: Vec::new() };
        for (finding, action) in findings.iter().filter_map(|finding| Some((*finding, finding.action()?))) {
            let limit = (!action.is_guard()).then_some(snapshot.policy.max_repairs_per_minute);
            let low_priority = action.cannot_block() && pod.is_some_and(Pod::is_gone);
            match self.limiter.lock().admit((finding.key(), action.namespace()), limit, low_priority, Instant::now()) {
                Admission::Go(tries) => repairs_of_pod.findings.push((finding.clone(), tries)),
                Admission::Later(due) => self.alarm.ring_in((due - Instant::now()).max(Duration::from_millis(500))),
                Admission::OverLimit => dispatched.over_limit = true,
            }
        }
        repairs_of_pod
    }

    fn launch(
        &self,
        snapshot: &Snapshot,
        slot: Slot,
        mut errands: Vec<PodRepairs>,
    ) -> Option<JoinHandle<Vec<Attempt>>> {
        errands.retain(|repairs_of_pod| !repairs_of_pod.findings.is_empty());
        errands.first()?;
        let order = |repairs_of_pod: &PodRepairs| Order {
            pod: repairs_of_pod.findings[0].0.pod.clone(),
            actions: repairs_of_pod.actions().cloned().collect(),
        };
        let orders: Vec<_> = errands.iter().map(order).collect();
        let job = Job {
            layout: snapshot.layout.clone(),
            run_dir: self.observer.settings.run_dir(),
            observed: snapshot.now,
            orders,
        };
        let busy = Busy::mark(self, errands.iter().map(PodRepairs::uid).collect());
        let janitor = self.clone();
        let run = async move {
            let all: Vec<_> = errands
                .iter()
                .flat_map(|repairs_of_pod| &repairs_of_pod.findings)
                .map(|(finding, _)| finding.clone())
                .collect();
            let outcomes = janitor.run(slot, &job, all).await;
            let attempts = janitor.conclude(errands, outcomes).await;
            drop(busy);
            attempts
        };
        Some(tokio::spawn(run))
    }

    async fn run(&self, slot: Slot, job: &Job, findings: Vec<Finding>) -> Vec<Outcome> {
        let (action_log, count) = (self.action_log.clone(), findings.len());
        if let Err(error) = blocking(move || action_log.append(findings.iter().map(Entry::intent))).await {
            return vec![Outcome::Failed(error.to_string()); count];
        }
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

    /// `outcomes` has one for each finding, in order.
    pub(super) async fn conclude(&self, errands: Vec<PodRepairs>, outcomes: Vec<Outcome>) -> Vec<Attempt> {
        let mut outcomes = outcomes.into_iter();
        let mut attempts = Vec::new();
        for PodRepairs { target, findings } in errands {
            for ((finding, tries), outcome) in findings.into_iter().zip(outcomes.by_ref()) {
                self.account(&finding, &outcome);
                // A first failure is often only the kubelet looking at the same mount in that instant.
                if tries > 1 || !matches!(outcome, Outcome::Failed(_)) || finding.action().is_some_and(Action::is_guard)
                {
                    self.reporter.outcome(&target, &finding, &outcome);
                }
                attempts.push(Attempt { finding, outcome });
            }
        }
        let (action_log, ended) = (self.action_log.clone(), attempts.clone());
        let results = move || action_log.append(ended.iter().map(|each| Entry::result(&each.finding, &each.outcome)));
        if !attempts.is_empty() {
            let _ = blocking(results).await;
            let has_changed = attempts.iter().any(|attempt| attempt.outcome == Outcome::Done);
            self.alarm.ring_in(if has_changed { Duration::ZERO } else { Duration::from_millis(300) });
        }
        attempts
    }

    fn account(&self, finding: &Finding, outcome: &Outcome) {
        let counted = match outcome {
            Outcome::Done => metrics::Outcome::Repaired,
            Outcome::Failed(_) => metrics::Outcome::Failed,
            Outcome::TimedOut(_) => metrics::Outcome::TimedOut,
            Outcome::Unneeded => return,
        };
        finding.action().inspect(|action| self.metrics.repair_tried(action.repair(), counted));
        if let (Some(pod), Outcome::Done) = (&finding.pod, outcome) {
            self.limiter.lock().repaired.insert(pod.uid.clone(), Instant::now());
        }
    }
}

/// Keeps further jobs off these pods, until it is dropped.
struct Busy(Janitor, Vec<Option<String>>);

impl Busy {
    fn mark(janitor: &Janitor, uids: Vec<Option<String>>) -> Self {
        janitor.limiter.lock().busy.extend(uids.iter().cloned());
        Self(janitor.clone(), uids)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut limiter = self.0.limiter.lock();
        for uid in &self.1 {
            limiter.busy.remove(uid);
        }
    }
}
