//! Makes a pass over the whole node every five seconds, and sooner whenever something is about to fall due.
//!
//! From each it derives the metrics on stuck pods and the node's condition.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::engine::{Engine, Plan};
use super::maintenance::Maintenance;
use super::policy::LivePolicy;
use super::reload::Reloader;
use crate::config::Settings;
use crate::faults::diagnosis::{Need, stuck_pods};
use crate::faults::timing;
use crate::kernel::Workers;
use crate::model::Pod;
use crate::observe::{Caller, Cluster, Depth, Scope};
use crate::report::condition::{self, State};
use crate::report::{Metrics, Reporter};
use crate::timer::{SWEEP_INTERVAL, SweepTimer, take_turn};

/// Copies in other namespaces give no sign of themselves, and finding them means reading every process.
const THOROUGH_INTERVAL: Duration = Duration::from_secs(5 * 60);
const API_WAIT: Duration = Duration::from_secs(3);
/// A runtime that restarts is no reason to change the node's condition.
const UNKNOWN_AFTER: Duration = Duration::from_secs(30);

pub struct Sweeper {
    pub settings: Arc<Settings>,
    pub engine: Arc<Engine>,
    pub cluster: Cluster,
    pub policy: Arc<LivePolicy>,
    pub reporter: Arc<Reporter>,
    pub metrics: Metrics,
    pub timer: Arc<SweepTimer>,
    pub workers: Workers,
    pub caller: Caller,
}

impl Sweeper {
    pub async fn run(self) {
        let condition = watch::Sender::new(None);
        let keep_condition =
            condition::keep(self.settings.node_name.clone(), self.cluster.link(), condition.subscribe());
        tokio::join!(keep_condition, self.sweep_for_ever(&condition));
    }

    async fn sweep_for_ever(&self, condition: &watch::Sender<Option<State>>) {
        let (mut reloader, mut maintenance) = (Reloader::new(self.settings.source.clone()), Maintenance::default());
        let (mut next_thorough, mut last_good, mut last_error, mut was_paused) = (None, Instant::now(), None, false);
        loop {
            let began = Instant::now();
            reloader.reload(&self.policy, &self.reporter, &self.metrics);
            let has_api = self.cluster.error().is_none();
            let is_thorough = has_api && take_turn(&mut next_thorough, THOROUGH_INTERVAL);
            let scope = Scope {
                depth: if is_thorough { Depth::Thorough } else { Depth::Overdue },
                strays: has_api && self.timer.take_turn_for_strays(),
                api_wait: API_WAIT,
                ..Scope::default()
            };
            // As a task of its own, so that a panic ends only this sweep.
            let engine = self.engine.clone();
            let passed = tokio::spawn(async move { engine.pass(scope).await }).await;
            let state = match passed.unwrap_or_else(|panic| Err(panic.into())) {
                Ok((plan, started)) => {
                    if started.over_limit && !was_paused {
                        self.reporter.paused(plan.snapshot.policy.max_repairs_per_minute);
                    }
                    (last_good, last_error, was_paused) = (Instant::now(), None, started.over_limit);
                    self.metrics.repairs_paused.set(i64::from(was_paused));
                    self.set_timer(&plan);
                    let stuck = self.count_stuck_pods(&plan);
                    let state = plan.snapshot.api_error.is_none().then_some(stuck);
                    maintenance.after_sweep(self.caller, &self.settings, &self.metrics, plan.snapshot).await;
                    state
                }
                Err(error) => {
                    let error = format!("{error:#}");
                    if last_error.as_ref() != Some(&error) {
                        tracing::warn!(error, "cannot sweep");
                        last_error = Some(error.clone());
                    }
                    self.timer.sweep_within(Duration::from_secs(1));
                    (last_good.elapsed() >= UNKNOWN_AFTER).then_some(State::Unknown(error))
                }
            };
            if state.is_some() && state != *condition.borrow() {
                condition.send_replace(state);
            }
            self.metrics.api_server_reachable.set(i64::from(self.cluster.error().is_none()));
            self.metrics.blocked_workers.set(self.workers.blocked() as i64);
            let took = began.elapsed();
            self.timer.sweep_within(SWEEP_INTERVAL + (took * 5).min(SWEEP_INTERVAL * 2));
            // However much is going on, sweeps leave the node at least as much time as they take.
            sleep(took.clamp(Duration::from_millis(20), Duration::from_millis(300))).await;
            self.timer.wait().await;
        }
    }

    fn count_stuck_pods(&self, Plan { snapshot, findings }: &Plan) -> State {
        let stuck = stuck_pods(snapshot, findings);
        let age = |pod: &Pod| pod.overdue(snapshot.now).unwrap_or_default();
        self.metrics.set_stuck_pods(stuck.iter().map(|(pod, cause)| (cause.into(), age(pod))));
        self.metrics.set_needs(&Vec::from_iter(stuck.iter().map(|(pod, _)| Need::of(pod, findings))));
        State::Stuck(stuck.into_iter().map(|(pod, cause)| (pod.id.clone(), cause)).collect())
    }

    fn set_timer(&self, Plan { snapshot, findings }: &Plan) {
        let until = |time: SystemTime| time.duration_since(SystemTime::now()).unwrap_or_default();
        for wait in
            timing::next_change(snapshot, findings).map(until).into_iter().chain(timing::poll_interval(snapshot))
        {
            self.timer.sweep_within(wait);
        }
        if timing::has_new_strays(snapshot) {
            self.timer.look_for_strays_soon();
        }
    }
}
