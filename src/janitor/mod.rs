//! The loop of observe, plan, act and report, and the moments at which it runs.

pub mod aside;
mod command;
mod driver;
mod guard;
mod hooks;
mod limiter;
mod maintenance;
mod placement;
mod reload;
mod repair;
mod sweeper;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::config::Settings;
use crate::model::{Mode, Policy};
use crate::observe::Observer;
use crate::report::Reporter;
use crate::report::metrics::Metrics;
use crate::store::action_log::ActionLog;
pub use command::{Progress, Sweep};
pub use guard::{Listing, Start};
use limiter::RepairLimiter;
pub use repair::Attempt;
use sweeper::Alarm;

#[derive(Clone, Copy, PartialEq)]
enum Duty {
    Proxy,
    /// It parks and puts back, and does nothing else.
    GuardOnly,
    Command,
}

#[derive(Clone)]
pub struct Janitor(Arc<Shared>);

pub struct Shared {
    duty: Duty,
    observer: Observer,
    action_log: ActionLog,
    guard: guard::Memory,
    reporter: Reporter,
    metrics: Metrics,
    configured: Mutex<Policy>,
    /// The configured policy, or `observe` while the janitor is outside the runtime's namespaces.
    policy: watch::Sender<Policy>,
    placement: Mutex<Option<placement::Verdict>>,
    limiter: Mutex<RepairLimiter>,
    alarm: Alarm,
    runtime: Handle,
}

impl std::ops::Deref for Janitor {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Janitor {
    /// Starts the janitor on a thread of its own, so that none of its work delays a relayed call. It sweeps until
    /// `shutdown`, and guards for as long as the process lives.
    pub fn start(settings: &Settings, metrics: Metrics, shutdown: CancellationToken) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let janitor = {
            let _inside = runtime.enter();
            Self::new(settings, metrics, Duty::Proxy)
        };
        let (watcher, sweeper) = (janitor.clone(), janitor.clone());
        runtime.spawn(
            async move { watcher.observer.cluster.clone().watch(|| watcher.alarm.ring_in(Duration::ZERO)).await },
        );
        runtime.spawn(janitor.clone().release_sealed_for_ever());
        runtime.spawn(shutdown.run_until_cancelled_owned(sweeper.sweep_for_ever()));
        std::thread::Builder::new()
            .name("janitor".into())
            .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        Ok(janitor)
    }

    /// For when the janitor cannot be trusted. It runs on the caller's thread, and never looks at the node.
    pub fn guard_only(settings: &Settings, metrics: Metrics) -> Self {
        let janitor = Self::new(settings, metrics, Duty::GuardOnly);
        tokio::spawn(janitor.clone().release_sealed_for_ever());
        janitor
    }

    fn new(settings: &Settings, metrics: Metrics, duty: Duty) -> Self {
        let is_command = duty == Duty::Command;
        let observer = Observer::new(settings, is_command);
        if duty != Duty::GuardOnly {
            metrics.set_mode(settings.policy.mode);
        }
        Self(Arc::new(Shared {
            reporter: Reporter::start(&settings.node_name, observer.cluster.link()),
            duty,
            observer,
            action_log: ActionLog::new(&settings.state_dir, &settings.listen),
            guard: guard::Memory::default(),
            metrics,
            configured: Mutex::new(settings.policy.clone()),
            policy: watch::Sender::new(settings.policy.clone()),
            placement: Mutex::default(),
            limiter: Mutex::new(RepairLimiter::new(!is_command)),
            alarm: Alarm::default(),
            runtime: Handle::current(),
        }))
    }

    pub fn policies(&self) -> watch::Receiver<Policy> {
        self.policy.subscribe()
    }

    fn policy(&self) -> Policy {
        self.policy.borrow().clone()
    }

    fn publish_policy(&self) {
        let mut policy = self.configured.lock().clone();
        if self.placement.lock().is_some_and(|verdict| !verdict.is_beside_the_runtime) {
            policy.mode = Mode::Observe;
        }
        self.metrics.set_mode(policy.mode);
        self.policy.send_replace(policy);
    }

    /// Runs `work` on the janitor's thread, where it goes on if the caller gives up. None if it panicked.
    async fn on_own_thread<F>(&self, work: impl FnOnce(Self) -> F) -> Option<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        self.runtime.spawn(work(self.clone())).await.ok()
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
