//! The record of each action: its intent in the action log before it is done, and its outcome there, in an event and in
//! the metrics afterwards.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::metrics::Metrics;
use super::{EventTarget, Reporter};
use crate::kernel::blocking;
use crate::queue::{Key, WorkQueue};
use crate::store::action_log::Logged;
use crate::store::{ActionLog, Entry};
use planner::model::{Action, Finding, FindingKey, Outcome, Repair, Verdict};

const RETRY_AFTER: Duration = Duration::from_millis(300);
const REPAIRS_REMEMBERED: Duration = Duration::from_secs(5 * 60);
/// Longer than the time between two thorough sweeps.
const SIGHTINGS_REMEMBERED: Duration = Duration::from_secs(15 * 60);

/// One pod's findings that are about to be acted on, or the node's.
pub struct PodRepairs {
    pub target: EventTarget,
    /// Each with the number of this try.
    pub findings: Vec<(Finding, u32)>,
}

impl PodRepairs {
    pub fn actions(&self) -> impl Iterator<Item = &Action> {
        self.findings
            .iter()
            .filter_map(|(finding, _)| finding.action())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub finding: Finding,
    pub outcome: Outcome,
}

#[derive(derive_new::new)]
pub struct Recorder {
    reporter: Arc<Reporter>,
    metrics: Metrics,
    log: ActionLog,
    queue: Arc<WorkQueue>,
    /// By the pod's UID.
    #[new(default)]
    last_repairs: Mutex<HashMap<String, Instant>>,
    /// The same without parking, which frees no pod.
    #[new(default)]
    unblockings: Mutex<HashMap<String, (SystemTime, Repair)>>,
    /// What was due in `observe` mode.
    #[new(default)]
    observed: Sightings,
    #[new(default)]
    possible_losses: Sightings,
}

/// Lets a finding count once, however many reconciles make it.
#[derive(Default)]
struct Sightings(Mutex<HashMap<FindingKey, Instant>>);

impl Sightings {
    fn is_first(&self, finding: &Finding) -> bool {
        let mut seen = self.0.lock();
        let is_first = seen.insert(finding.key(), Instant::now()).is_none();
        // Only now and then, since a node can have thousands.
        if is_first && seen.len().is_power_of_two() {
            seen.retain(|_, at| at.elapsed() < SIGHTINGS_REMEMBERED);
        }
        is_first
    }
}

impl Recorder {
    pub fn last_repair(&self, uid: &str) -> Option<Instant> {
        self.last_repairs.lock().get(uid).copied()
    }

    pub fn last_unblocking(&self, uid: &str) -> Option<(SystemTime, Repair)> {
        self.unblockings.lock().get(uid).copied()
    }

    /// For a command, which has not seen what others did.
    pub fn recall(&self, actions: &[Logged]) {
        for action in actions
            .iter()
            .filter(|action| action.outcome.as_deref() == Some("done"))
        {
            if let Some((pod, repair)) = action
                .pod
                .as_ref()
                .zip(action.repair.as_ref().and_then(|it| it.parse().ok()))
            {
                self.note_unblocking(&pod.uid, action.time.into(), repair);
            }
        }
    }

    fn note_unblocking(&self, uid: &str, at: SystemTime, repair: Repair) {
        if repair != Repair::Park && is_recent(at) {
            self.unblockings.lock().insert(uid.into(), (at, repair));
        }
    }

    /// Tells of a finding that nothing is being done about. It may be called at every reconcile.
    pub fn unrepaired(&self, target: &EventTarget, finding: &Finding) {
        if let Some(action) = finding
            .action()
            .filter(|_| finding.verdict == Verdict::Observed)
            && self.observed.is_first(finding)
        {
            self.metrics.repair_observed(action.repair());
        }
        self.warn_if_too_late(target, finding);
        self.reporter.unrepaired(target, finding);
    }

    /// For what the gate has done and logged.
    pub fn announce(&self, target: &EventTarget, Attempt { finding, outcome }: &Attempt) {
        self.count(finding, outcome);
        self.warn_if_too_late(target, finding);
        self.reporter.outcome(target, finding, outcome);
        self.requeue(finding, outcome);
    }

    fn warn_if_too_late(&self, target: &EventTarget, finding: &Finding) {
        if finding.action().is_some_and(Action::comes_too_late)
            && self.possible_losses.is_first(finding)
        {
            self.metrics.possible_loss();
            self.reporter.files_may_be_lost(target, finding);
        }
    }

    /// Returns once the intents are on disk.
    pub async fn begin(&self, repairs: &[PodRepairs]) -> io::Result<()> {
        let findings = repairs
            .iter()
            .flat_map(|pod| &pod.findings)
            .map(|(finding, _)| finding.clone());
        let findings: Vec<_> = findings.collect();
        let log = self.log.clone();
        blocking(move || log.append(findings.iter().map(Entry::intent))).await
    }

    /// `outcomes` has one for each finding, in order.
    pub async fn end(&self, repairs: Vec<PodRepairs>, outcomes: Vec<Outcome>) -> Vec<Attempt> {
        self.last_repairs
            .lock()
            .retain(|_, at| at.elapsed() < REPAIRS_REMEMBERED);
        self.unblockings.lock().retain(|_, (at, _)| is_recent(*at));
        let mut outcomes = outcomes.into_iter();
        let mut attempts = Vec::new();
        for PodRepairs { target, findings } in repairs {
            for ((finding, tries), outcome) in findings.into_iter().zip(outcomes.by_ref()) {
                self.count(&finding, &outcome);
                self.warn_if_too_late(&target, &finding);
                // A first failure is often only the kubelet looking at the same mount in that instant.
                let is_guard = finding.action().is_some_and(Action::is_guard);
                if tries > 1 || is_guard || !matches!(outcome, Outcome::Failed(_)) {
                    self.reporter.outcome(&target, &finding, &outcome);
                }
                attempts.push(Attempt { finding, outcome });
            }
        }
        if !attempts.is_empty() {
            let log = self.log.clone();
            let ended = attempts.clone();
            let _ = blocking(move || {
                log.append(
                    ended
                        .iter()
                        .map(|each| Entry::result(&each.finding, &each.outcome)),
                )
            })
            .await;
            for Attempt { finding, outcome } in &attempts {
                self.requeue(finding, outcome);
            }
        }
        attempts
    }

    /// One repair uncovers the next.
    fn requeue(&self, finding: &Finding, outcome: &Outcome) {
        let key = Key::pod_or_node(finding.pod.as_ref().map(|pod| pod.uid.as_str()));
        match outcome {
            Outcome::Done => self.queue.add(key),
            _ => self.queue.add_after(key, RETRY_AFTER),
        }
    }

    fn count(&self, finding: &Finding, outcome: &Outcome) {
        if let Some(action) = finding.action() {
            self.metrics.repair_tried(action.repair(), outcome);
        }
        if let (Some(pod), Some(action), Outcome::Done) = (&finding.pod, finding.action(), outcome)
        {
            self.note_unblocking(&pod.uid, SystemTime::now(), action.repair());
            self.last_repairs
                .lock()
                .insert(pod.uid.clone(), Instant::now());
        }
    }
}

fn is_recent(time: SystemTime) -> bool {
    time + REPAIRS_REMEMBERED > SystemTime::now()
}

pub fn any_done(attempts: &[Attempt]) -> bool {
    attempts
        .iter()
        .any(|attempt| attempt.outcome == Outcome::Done)
}
