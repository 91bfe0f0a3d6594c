//! The `engine` that reconciles, from observing to repairing, and its three callers: the `controller` with its work
//! queue, the `teardown` hooks around a call, and a `command`. The `agent` has only the controller. This file builds them.

pub mod agent;
mod command;
mod controller;
mod engine;
mod executor;
mod free;
mod handoff;
mod heartbeat;
mod kubelet_starts;
mod limiter;
mod maintenance;
mod node_status;
mod policy;
pub mod quarantine;
mod reload;
mod teardown;
mod triggers;

use std::io;
use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::config::Settings;
use crate::gate;
use crate::kernel::Workers;
use crate::observe::{Caller, Observer};
use crate::parking::Parking;
use crate::queue::WorkQueue;
use crate::report::{Metrics, Recorder, Reporter, condition, publisher};
pub use command::{Command, Progress};
use controller::Controller;
use engine::Engine;
pub use engine::Plan;
use executor::Executor;
use free::Freeing;
use heartbeat::Heartbeat;
use kubelet_starts::Bypass;
pub use kubelet_starts::{KubeletStarts, next_settings};
use maintenance::Maintenance;
use node_status::NodeStatus;
use planner::model::Policy;
use policy::LivePolicy;
use teardown::TeardownRepairs;

/// What the proxy gets of a running janitor.
pub struct Janitor {
    pub policies: watch::Receiver<Policy>,
    pub volumes: Arc<Parking>,
    pub repairs: TeardownRepairs,
}

impl Janitor {
    /// Starts it on a thread of its own, so that none of its work delays a relayed call. It sweeps until `shutdown`, and
    /// parks for as long as the process lives.
    pub fn start(
        settings: &Settings,
        metrics: &Metrics,
        starts: KubeletStarts,
        shutdown: CancellationToken,
    ) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let inside = runtime.enter();
        let parts = Parts::new(settings, metrics, Caller::Proxy);
        let Parts {
            engine,
            observer,
            parking,
            policy,
            recorder,
            queue,
            ..
        } = &parts;
        let janitor = Self {
            policies: policy.subscribe(),
            volumes: parking.clone(),
            repairs: TeardownRepairs::new(
                engine.clone(),
                observer.clone(),
                recorder.clone(),
                queue.clone(),
            ),
        };
        runtime.spawn(shutdown.run_until_cancelled_owned(parts.run(starts)));
        drop(inside);
        let thread = std::thread::Builder::new().name("janitor".into());
        thread.spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        Ok(janitor)
    }
}

/// For when the janitor cannot be trusted. It runs on the caller's thread, and reconciles nothing.
pub fn parking_only(
    settings: &Settings,
    metrics: &Metrics,
    shutdown: CancellationToken,
) -> Arc<Parking> {
    let parts = Parts::new(settings, metrics, Caller::Proxy);
    tokio::spawn(shutdown.run_until_cancelled_owned(parts.gate_owner().run()));
    parts.parking
}

/// Wired to each other and to the current tokio runtime. Each caller keeps those that it needs.
struct Parts {
    settings: Arc<Settings>,
    engine: Arc<Engine>,
    observer: Arc<Observer>,
    parking: Arc<Parking>,
    policy: Arc<LivePolicy>,
    recorder: Arc<Recorder>,
    reporter: Arc<Reporter>,
    queue: Arc<WorkQueue>,
    workers: Workers,
    metrics: Metrics,
    caller: Caller,
}

impl Parts {
    fn new(settings: &Settings, metrics: &Metrics, caller: Caller) -> Self {
        Self::reporting_to(None, settings, metrics, caller)
    }

    /// Engines that share a reporter share its limit on events.
    fn reporting_to(
        reporter: Option<Arc<Reporter>>,
        settings: &Settings,
        metrics: &Metrics,
        caller: Caller,
    ) -> Self {
        let settings = Arc::new(settings.clone());
        let workers = Workers::default();
        let queue = Arc::<WorkQueue>::default();
        let observer = Arc::new(Observer::new(settings.clone(), workers.clone(), caller));
        let reporter = reporter.unwrap_or_else(|| {
            Reporter::new(&settings.node_name, observer.cluster().link()).into()
        });
        let recorder = Arc::new(Recorder::new(
            reporter.clone(),
            metrics.clone(),
            settings.action_log().by(caller.into()),
            queue.clone(),
        ));
        let policy = Arc::new(LivePolicy::new(
            settings.policy.clone(),
            reporter.clone(),
            metrics.clone(),
        ));
        let parking = Parking::new(
            settings.clone(),
            policy.configured(),
            observer.clone(),
            recorder.clone(),
            queue.clone(),
        );
        let parking = Arc::new(parking);
        let states = observer.states().clone();
        let executor = Executor::new(
            settings.clone(),
            states,
            parking.clone(),
            recorder.clone(),
            workers.clone(),
            queue.clone(),
            caller,
        );
        let agent = (caller == Caller::Proxy).then(|| settings.run_dir());
        let engine = Arc::new(Engine::new(
            observer.clone(),
            policy.clone(),
            executor,
            recorder.clone(),
            agent,
        ));
        let metrics = metrics.clone();
        Self {
            settings,
            engine,
            observer,
            parking,
            policy,
            recorder,
            reporter,
            queue,
            workers,
            metrics,
            caller,
        }
    }

    fn gate_owner(&self) -> gate::Owner {
        gate::Owner {
            settings: self.settings.clone(),
            caller: self.caller,
            policy: self.policy.configured(),
            states: self.observer.states().clone(),
            recorder: self.recorder.clone(),
            reporter: self.reporter.clone(),
            metrics: self.metrics.clone(),
        }
    }

    /// What the agent and the proxy both do for as long as they look after the node.
    async fn run(self, starts: KubeletStarts) {
        let status = NodeStatus::new(
            self.observer.clone(),
            self.reporter.clone(),
            self.metrics.clone(),
        );
        let status = Arc::new(status);
        let report = watch::Sender::default();
        let diagnoses = publisher::keep(
            self.observer.cluster().link(),
            status.diagnosed.subscribe(),
            &report,
        );
        let freeing = Freeing {
            settings: self.settings.clone(),
            observer: self.observer.clone(),
            policy: self.policy.clone(),
            recorder: self.recorder.clone(),
            reporter: self.reporter.clone(),
            queue: self.queue.clone(),
            report: report.clone(),
        };
        let freeing = Arc::new(freeing).run(status.diagnosed.subscribe());
        let condition = condition::keep(
            self.settings.node_name.clone(),
            self.observer.cluster().link(),
            status.condition.subscribe(),
            report.subscribe(),
        );
        let bypass = Bypass {
            settings: self.settings.clone(),
            caller: self.caller,
            starts: starts.clone(),
            metrics: self.metrics.clone(),
            reporter: self.reporter.clone(),
        };
        let heartbeat = Heartbeat {
            settings: self.settings.clone(),
            caller: self.caller,
            engine: self.engine.clone(),
            observer: self.observer.clone(),
            policy: self.policy.clone(),
            status: status.clone(),
            reporter: self.reporter.clone(),
            metrics: self.metrics.clone(),
            workers: self.workers.clone(),
        };
        let controller = Controller {
            settings: self.settings.clone(),
            caller: self.caller,
            starts,
            queue: self.queue.clone(),
            engine: self.engine.clone(),
            observer: self.observer.clone(),
            recorder: self.recorder.clone(),
            status,
            maintenance: Maintenance::new(self.settings.clone(), self.metrics.clone()),
            last_thorough: Default::default(),
        };
        tokio::join!(
            self.gate_owner().run(),
            bypass.report_for_ever(),
            condition,
            diagnoses,
            freeing,
            heartbeat.run(),
            triggers::run(&self.queue, &self.observer, &self.policy),
            Arc::new(controller).run(),
        );
    }
}
