//! The `engine` that makes one pass from observing to repairing, and its three callers: the `sweeper` on a timer, the
//! `teardown` hooks around a call, and a `command`. The `agent` has only the sweeper. This file builds them.

pub mod agent;
mod command;
mod engine;
mod executor;
mod handoff;
mod kubelet_starts;
mod limiter;
mod maintenance;
mod policy;
pub mod quarantine;
mod reload;
mod rest;
mod sweeper;
mod teardown;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use limiter::RepairLimiter;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::config::Settings;
use crate::gate;
use crate::kernel::Workers;
use crate::observe::{Caller, Observer};
use crate::parking::Parking;
use crate::report::{Metrics, Recorder, Reporter};
use crate::timer::SweepTimer;
pub use command::{Command, Progress};
use engine::Engine;
pub use engine::Plan;
use executor::Executor;
use kubelet_starts::Bypass;
pub use kubelet_starts::{KubeletStarts, next_settings};
use planner::model::Policy;
use policy::LivePolicy;
use sweeper::Sweeper;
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
            timer,
            ..
        } = &parts;
        let janitor = Self {
            policies: policy.subscribe(),
            volumes: parking.clone(),
            repairs: TeardownRepairs::new(
                engine.clone(),
                observer.clone(),
                recorder.clone(),
                timer.clone(),
            ),
        };
        runtime.spawn(shutdown.run_until_cancelled_owned(parts.run(starts)));
        drop(inside);
        let thread = std::thread::Builder::new().name("janitor".into());
        thread.spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        Ok(janitor)
    }
}

/// For when the janitor cannot be trusted. It runs on the caller's thread, and makes no pass.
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
    timer: Arc<SweepTimer>,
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
        let is_command = caller == Caller::Command;
        let settings = Arc::new(settings.clone());
        let workers = Workers::default();
        let timer = Arc::<SweepTimer>::default();
        let observer = Arc::new(Observer::new(settings.clone(), workers.clone(), caller));
        let reporter = reporter.unwrap_or_else(|| {
            Reporter::new(&settings.node_name, observer.cluster().link()).into()
        });
        let recorder = Arc::new(Recorder::new(
            reporter.clone(),
            metrics.clone(),
            settings.action_log().by(caller.into()),
            timer.clone(),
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
            timer.clone(),
        );
        let parking = Arc::new(parking);
        let cache = observer.cache().clone();
        let limiter = RepairLimiter::new(!is_command).into();
        let executor = Executor::new(
            settings.clone(),
            cache,
            parking.clone(),
            recorder.clone(),
            workers.clone(),
            limiter,
        );
        // A command shows its findings on the terminal instead.
        let warns = !is_command;
        let agent = (caller == Caller::Proxy).then(|| settings.run_dir());
        let engine = Arc::new(Engine::new(
            observer.clone(),
            policy.clone(),
            executor,
            recorder.clone(),
            warns,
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
            timer,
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
            cache: self.observer.cache().clone(),
            recorder: self.recorder.clone(),
            reporter: self.reporter.clone(),
            metrics: self.metrics.clone(),
        }
    }

    /// What the agent and the proxy both do for as long as they look after the node.
    async fn run(self, starts: KubeletStarts) {
        let gate = self.gate_owner();
        let Self {
            settings,
            engine,
            observer,
            policy,
            reporter,
            timer,
            workers,
            metrics,
            caller,
            ..
        } = self;
        metrics.set_mode(settings.policy.mode);
        let on_change = timer.clone();
        let pods = observer
            .cluster()
            .clone()
            .watch(move || on_change.sweep_within(Duration::ZERO));
        let bypass = Bypass {
            settings: settings.clone(),
            caller,
            starts: starts.clone(),
            metrics: metrics.clone(),
            reporter: reporter.clone(),
        };
        let sweeper = Sweeper {
            settings,
            engine,
            observer,
            policy,
            reporter,
            metrics,
            timer,
            workers,
            caller,
            starts,
        };
        tokio::join!(gate.run(), pods, bypass.report_for_ever(), sweeper.run());
    }
}
