//! Makes a pass over the whole node every five seconds, and sooner whenever something is about to fall due. While
//! nothing happens it leaves most of them out: see `rest`.
//!
//! From each it derives the metrics on stuck pods and the node's condition.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::engine::{Engine, Plan};
use super::kubelet_starts::KubeletStarts;
use super::maintenance::Maintenance;
use super::policy::LivePolicy;
use super::reload::Reloader;
use super::rest::{self, Rest};
use crate::config::Settings;
use crate::kernel::Workers;
use crate::observe::{Caller, Depth, Observer, Scope};
use crate::report::condition::{self, State};
use crate::report::{Metrics, Reporter};
use crate::store::agent;
use crate::timer::{SWEEP_INTERVAL, SweepTimer, take_turn};
use planner::faults::diagnosis::{Need, stuck_pods};
use planner::faults::timing;
use planner::model::Cause;

/// Copies in other namespaces give no sign of themselves, and finding them means reading every process.
const THOROUGH_INTERVAL: Duration = rest::LONGEST;
const API_WAIT: Duration = Duration::from_secs(3);
/// A runtime that restarts is no reason to change the node's condition.
const UNKNOWN_AFTER: Duration = Duration::from_secs(30);

pub struct Sweeper {
    pub settings: Arc<Settings>,
    pub engine: Arc<Engine>,
    pub observer: Arc<Observer>,
    pub policy: Arc<LivePolicy>,
    pub reporter: Arc<Reporter>,
    pub metrics: Metrics,
    pub timer: Arc<SweepTimer>,
    pub workers: Workers,
    pub caller: Caller,
    pub starts: KubeletStarts,
}

/// What one sweep leaves for the next.
#[derive(Default)]
struct Sweeps {
    maintenance: Maintenance,
    next_thorough: Option<Instant>,
    /// Since when they fail, and the last error.
    failing: Option<(Instant, String)>,
    is_paused: bool,
    /// Each stuck pod's cause, and the end of its grace period.
    stuck: Vec<(Cause, Option<SystemTime>)>,
}

impl Sweeper {
    pub async fn run(self) {
        let condition = watch::Sender::new(None);
        let link = self.observer.cluster().link();
        let keep_condition =
            condition::keep(self.settings.node_name.clone(), link, condition.subscribe());
        tokio::join!(keep_condition, self.sweep_for_ever(&condition));
    }

    async fn sweep_for_ever(&self, condition: &watch::Sender<Option<State>>) {
        let mut reloader = Reloader::new(self.settings.source.clone());
        let mut sweeps = Sweeps::default();
        let mut rest = Rest::new(Instant::now());
        let mut was_asked = true;
        loop {
            let began = Instant::now();
            if let Some(wait) = reloader.reload(&self.policy, &self.reporter, &self.metrics) {
                self.timer.sweep_within(wait);
            }
            let signs = self
                .observer
                .signs()
                .await
                .map(|signs| (signs, self.policy.current()));
            if self.leaves_it_to_the_agent() {
                rest = Rest::new(began);
            } else if rest.needs_a_sweep(signs, was_asked, began) {
                let state = self.sweep(&mut sweeps, &mut rest).await;
                if state.is_some() && state != *condition.borrow() {
                    condition.send_replace(state);
                }
            } else {
                self.publish_stuck_pods(&sweeps);
            }
            sweeps.maintenance.trim_heap();
            self.metrics
                .api_server_reachable
                .set(i64::from(self.has_api()));
            self.metrics
                .blocked_workers
                .set(self.workers.blocked() as i64);
            let took = began.elapsed();
            // However much is going on, sweeps leave the node at least as much time as they take.
            let pause = took.clamp(Duration::from_millis(20), Duration::from_millis(300));
            sleep(pause).await;
            was_asked = self
                .timer
                .wait(SWEEP_INTERVAL - pause + (took * 5).min(SWEEP_INTERVAL * 2))
                .await;
        }
    }

    /// For a proxy that the kubelet does not call.
    fn leaves_it_to_the_agent(&self) -> bool {
        self.caller == Caller::Proxy
            && self
                .starts
                .borrow()
                .as_ref()
                .is_some_and(|start| start.bypasses(&self.settings.listen))
            && agent::is_acting(&self.settings.run_dir())
    }

    /// Returns the node's condition, unless the last one stands.
    async fn sweep(&self, sweeps: &mut Sweeps, rest: &mut Rest<impl PartialEq>) -> Option<State> {
        let is_thorough = self.has_api() && take_turn(&mut sweeps.next_thorough, THOROUGH_INTERVAL);
        let scope = Scope {
            depth: if is_thorough {
                Depth::Thorough
            } else {
                Depth::Overdue
            },
            strays: self.has_api() && self.timer.take_turn_for_strays(),
            api_wait: API_WAIT,
            ..Scope::default()
        };
        // As a task of its own, so that a panic ends only this sweep.
        let engine = self.engine.clone();
        let began = Instant::now();
        let passed = tokio::spawn(async move { engine.pass(scope).await }).await;
        let (plan, started) = match passed.unwrap_or_else(|panic| Err(panic.into())) {
            Ok(passed) => passed,
            Err(error) => return self.failed(sweeps, began, format!("{error:#}")),
        };
        if started.over_limit && !sweeps.is_paused {
            self.reporter
                .paused(plan.snapshot.policy.max_repairs_per_minute);
        }
        sweeps.failing = None;
        sweeps.is_paused = started.over_limit;
        self.metrics.repairs_paused.set(i64::from(sweeps.is_paused));
        self.metrics.sweeps.inc();
        self.metrics
            .health
            .lock()
            .swept(plan.snapshot.api_error.clone().map_or(Ok(()), Err));
        self.set_timer(&plan);
        if started.over_limit || started.deferred {
            self.timer.sweep_within(SWEEP_INTERVAL * 3);
        }
        self.observer.watch_processes_of(&plan.snapshot);
        rest.swept(
            &plan.findings,
            timing::is_calm(&plan.snapshot, &plan.findings),
            Instant::now(),
        );
        let stuck = self.count_stuck_pods(sweeps, &plan);
        let state = plan.snapshot.api_error.is_none().then_some(stuck);
        sweeps
            .maintenance
            .after_sweep(self.caller, &self.settings, &self.metrics, plan.snapshot)
            .await;
        state
    }

    fn failed(&self, sweeps: &mut Sweeps, began: Instant, error: String) -> Option<State> {
        let (since, last) = sweeps.failing.get_or_insert((began, String::new()));
        if *last != error {
            tracing::warn!(error, "cannot sweep");
            last.clone_from(&error);
        }
        self.timer.sweep_within(Duration::from_secs(1));
        self.metrics.health.lock().swept(Err(error.clone()));
        (since.elapsed() >= UNKNOWN_AFTER).then(|| {
            self.reporter.sweeps_failing(&error);
            State::Unknown(error)
        })
    }

    fn has_api(&self) -> bool {
        self.observer.cluster().error().is_none()
    }

    fn count_stuck_pods(&self, sweeps: &mut Sweeps, Plan { snapshot, findings }: &Plan) -> State {
        let stuck = stuck_pods(snapshot, findings);
        sweeps.stuck = stuck
            .iter()
            .map(|(pod, cause)| (*cause, pod.deadline()))
            .collect();
        self.publish_stuck_pods(sweeps);
        self.metrics.set_needs(&Vec::from_iter(
            stuck.iter().map(|(pod, _)| Need::of(pod, findings)),
        ));
        State::Stuck(
            stuck
                .into_iter()
                .map(|(pod, cause)| (pod.id.clone(), cause))
                .collect(),
        )
    }

    /// Their ages grow between sweeps too.
    fn publish_stuck_pods(&self, sweeps: &Sweeps) {
        let age = |deadline: &Option<SystemTime>| {
            deadline
                .and_then(|it| it.elapsed().ok())
                .unwrap_or_default()
        };
        self.metrics.set_stuck_pods(
            sweeps
                .stuck
                .iter()
                .map(|(cause, deadline)| (cause.into(), age(deadline))),
        );
    }

    fn set_timer(&self, Plan { snapshot, findings }: &Plan) {
        let until = |time: SystemTime| time.duration_since(SystemTime::now()).unwrap_or_default();
        for wait in timing::next_change(snapshot, findings)
            .map(until)
            .into_iter()
            .chain(timing::poll_interval(snapshot))
        {
            self.timer.sweep_within(wait);
        }
        if timing::has_new_strays(snapshot) {
            self.timer.look_for_strays_soon();
            self.timer.sweep_within(SWEEP_INTERVAL);
        }
    }
}
