//! Sweeps the node on a timer, and sooner whenever something is about to fall due.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout_at};

use super::Janitor;
use super::maintenance::Maintenance;
use super::reload::Reloader;
use crate::faults::diagnosis::stuck_pods;
use crate::faults::plan;
use crate::model::evidence::Doomed;
use crate::model::timing::{HOUSEKEEPING, STUCK_AFTER};
use crate::model::{Cause, Finding, Pod, Remedy, Snapshot, Verdict};
use crate::observe::{Look, needs_inspection_from};
use crate::report::EventTarget;
use crate::report::condition::{self, State};

const INTERVAL: Duration = Duration::from_secs(5);
const STRAY_INTERVAL: Duration = Duration::from_secs(20);
/// Copies in other namespaces give no sign of themselves, and finding them means reading every process.
const THOROUGH_INTERVAL: Duration = Duration::from_secs(5 * 60);
const API_WAIT: Duration = Duration::from_secs(3);
/// A runtime that restarts is no reason to change the node's condition.
const UNKNOWN_AFTER: Duration = Duration::from_secs(30);

/// When the next sweep is due.
#[derive(Default)]
pub struct Alarm {
    sweep: Mutex<Option<Instant>>,
    strays: Mutex<Option<Instant>>,
    moved: Notify,
}

impl Alarm {
    pub fn ring_in(&self, wait: Duration) {
        let (at, mut sweep) = (Instant::now() + wait.min(INTERVAL * 4), self.sweep.lock());
        if sweep.is_none_or(|due| at < due) {
            *sweep = Some(at);
            self.moved.notify_one();
        }
    }

    pub fn look_for_strays_soon(&self) {
        let mut strays = self.strays.lock();
        *strays = strays.min(Some(Instant::now() + Duration::from_secs(1)));
    }

    fn ring_at(&self, time: SystemTime) {
        self.ring_in(time.duration_since(SystemTime::now()).unwrap_or_default());
    }

    async fn wait(&self) {
        let due = || self.sweep.lock().unwrap_or_else(|| Instant::now() + INTERVAL);
        while timeout_at(due(), self.moved.notified()).await.is_ok() {}
        *self.sweep.lock() = None;
    }
}

/// Whether the time has come, and if so when it comes next.
fn is_time(next: &mut Option<Instant>, interval: Duration) -> bool {
    let is_time = next.is_none_or(|next| next <= Instant::now());
    if is_time {
        *next = Some(Instant::now() + interval);
    }
    is_time
}

impl Janitor {
    pub(super) async fn sweep_for_ever(self) {
        let state = watch::Sender::new(None);
        let node_name = self.observer.settings.node_name.clone();
        tokio::join!(condition::keep(node_name, self.observer.cluster.link(), state.subscribe()), self.sweeps(&state));
    }

    async fn sweeps(&self, state: &watch::Sender<Option<State>>) {
        let (mut reloader, mut maintenance, mut thorough) = (Reloader::default(), Maintenance::default(), None);
        let (mut last_good, mut last_error) = (Instant::now(), None);
        loop {
            let began = Instant::now();
            reloader.reload_policy(self);
            let has_api = self.observer.cluster.error().is_none();
            let strays = has_api && is_time(&mut self.alarm.strays.lock(), STRAY_INTERVAL);
            let look = Look {
                strays,
                thorough: has_api && is_time(&mut thorough, THOROUGH_INTERVAL),
                api_wait: API_WAIT,
                ..Look::default()
            };
            // As a task of its own, so that a panic ends only this sweep.
            let swept = tokio::spawn(self.clone().sweep(look)).await.unwrap_or_else(|panic| Err(panic.into()));
            let now = match swept {
                Ok((snapshot, stuck)) => {
                    (last_good, last_error) = (Instant::now(), None);
                    let now = snapshot.api_error.is_none().then_some(stuck);
                    maintenance.after_sweep(self, snapshot).await;
                    now
                }
                Err(error) => {
                    let error = format!("{error:#}");
                    if last_error.replace(error.clone()).as_ref() != Some(&error) {
                        tracing::warn!(error, "cannot sweep");
                    }
                    self.alarm.ring_in(Duration::from_secs(1));
                    (last_good.elapsed() >= UNKNOWN_AFTER).then_some(State::Unknown(error))
                }
            };
            state.send_if_modified(|state| now.is_some() && std::mem::replace(state, now.clone()) != now);
            self.metrics.set_api_server_reachable(self.observer.cluster.error().is_none());
            self.metrics.set_blocked_workers(self.observer.workers.blocked());
            let took = began.elapsed();
            self.alarm.ring_in(INTERVAL + (took * 5).min(INTERVAL * 2));
            // However much is going on, sweeps leave the node at least as much time as they take.
            sleep(took.clamp(Duration::from_millis(20), Duration::from_millis(300))).await;
            self.alarm.wait().await;
        }
    }

    async fn sweep(self, look: Look) -> Result<(Snapshot, State)> {
        self.check_placement().await?;
        let snapshot = self.observer.look(look, self.policy()).await?;
        let (snapshot, findings) = tokio::task::spawn_blocking(move || {
            let findings = plan(&snapshot);
            (snapshot, findings)
        })
        .await?;
        let dispatched = self.dispatch(&snapshot, &findings).await;
        if !std::mem::replace(&mut self.limiter.lock().paused, dispatched.over_limit) && dispatched.over_limit {
            self.reporter.paused(snapshot.policy.max_repairs_per_minute);
        }
        self.metrics.set_repairs_paused(dispatched.over_limit);
        self.report(&snapshot, &findings, dispatched.over_limit || dispatched.deferred);
        self.set_alarm(&snapshot, &findings);
        self.limiter.lock().prune(Instant::now());

        let stuck = stuck_pods(&snapshot, &findings);
        let age = |pod: &Pod| pod.overdue(snapshot.now).unwrap_or_default();
        self.metrics.set_stuck_pods(stuck.iter().map(|(pod, cause)| (cause.name(), age(pod))));
        let state = State::Stuck(stuck.into_iter().map(|(pod, cause)| (pod.id.clone(), cause)).collect());
        Ok((snapshot, state))
    }

    fn report(&self, snapshot: &Snapshot, findings: &[Finding], due_ones_wait: bool) {
        let pods: HashMap<_, _> = snapshot.pods.iter().map(|pod| (&pod.id.uid, pod)).collect();
        for finding in findings {
            let pod = finding.pod.as_ref().and_then(|pod| pods.get(&pod.uid).copied());
            let is_stuck = pod.is_none_or(|pod| pod.stuck_from().is_some_and(|from| from <= snapshot.now));
            let is_still = || pod.is_none_or(|pod| !self.has_just_moved(pod, snapshot.now));
            let is_worth_saying = match (finding.verdict, &finding.remedy) {
                (Verdict::Observed, _) => true,
                (Verdict::SwitchedOff | Verdict::OptedOut, Remedy::Act { not_before, .. }) => {
                    is_stuck || *not_before <= snapshot.now
                }
                // Its outcome will tell; and the folder of a pod that is gone keeps nobody waiting.
                (Verdict::Due, _) => is_stuck && due_ones_wait && pod.is_some_and(|pod| !pod.is_gone()),
                (Verdict::Waiting, _) => is_stuck && is_still() && pod.is_some_and(|pod| !pod.is_gone()),
                // A look during an abort sees a task that is on its way out.
                _ if finding.cause == Cause::BlockedTask => is_stuck && is_still(),
                _ => is_stuck && (!finding.cause.is_kubelets_turn() || is_still()),
            };
            if is_worth_saying {
                self.reporter.unrepaired(&EventTarget::of(pod), finding);
            }
        }
    }

    /// After a repair or a step of teardown the kubelet needs a moment to go on, which is nothing to warn of.
    fn has_just_moved(&self, pod: &Pod, now: SystemTime) -> bool {
        let mut steps = pod.tasks.iter().filter_map(|task| task.dead_since).chain(pod.finished_since);
        steps.any(|step| step + HOUSEKEEPING > now)
            || self.limiter.lock().repaired.get(&pod.id.uid).is_some_and(|at| at.elapsed() < STUCK_AFTER)
    }

    fn set_alarm(&self, snapshot: &Snapshot, findings: &[Finding]) {
        let waiting = findings.iter().filter_map(|finding| match finding.remedy {
            Remedy::Act { not_before, .. } => Some(not_before),
            Remedy::Manual(_) => None,
        });
        let turning = snapshot
            .pods
            .iter()
            .flat_map(|pod| [needs_inspection_from(snapshot, pod), Doomed::time(pod), pod.stuck_from()]);
        if let Some(next) = waiting.chain(turning.flatten()).filter(|time| *time > snapshot.now).min() {
            self.alarm.ring_at(next);
        }
        // Nothing announces that a container has died or that the kubelet has tried, so what is recent is polled.
        let age = |time: SystemTime| snapshot.now.duration_since(time).ok();
        let stops = snapshot.pods.iter().flat_map(|pod| &pod.tasks).filter_map(|task| task.stop.asked);
        let overdue_stops = snapshot
            .pods
            .iter()
            .flat_map(|pod| &pod.tasks)
            .filter_map(|task| task.stop.asked?.checked_add(task.stop.grace));
        let troubles = snapshot.pods.iter().filter_map(|pod| needs_inspection_from(snapshot, pod));
        match stops.chain(overdue_stops).chain(troubles).filter_map(age).min().map(|age| age.as_secs()) {
            Some(0..4) => self.alarm.ring_in(Duration::from_millis(300)),
            Some(4..30) => self.alarm.ring_in(Duration::from_secs(1)),
            _ => {}
        }
        if snapshot
            .strays
            .get()
            .is_some_and(|strays| strays.iter().any(|stray| age(stray.since) < Some(snapshot.policy.patience * 2)))
        {
            self.alarm.look_for_strays_soon();
        }
    }
}
