//! The loop of observe, plan, act and report, and the moments at which it runs.

pub mod aside;
mod command;
mod guard;
mod hooks;
mod pace;
mod preview;
mod reload;
mod repair;
mod sweeper;
mod upkeep;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::config::Settings;
use crate::model::{Mode, Policy};
use crate::observe::Observer;
use crate::report::Reporter;
use crate::report::metrics::Metrics;
pub use command::{Progress, Sweep};
pub use guard::Start;
use pace::Pace;
pub use preview::Preview;
pub use repair::Attempt;
use sweeper::Alarm;

/// How long a verdict on the namespaces holds. They change only if the runtime restarts elsewhere.
const PLACEMENT_LASTS: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Janitor(Arc<Shared>);

pub struct Shared {
    observer: Observer,
    reporter: Reporter,
    metrics: Metrics,
    configured: Mutex<Policy>,
    /// The configured policy, or `observe` while the janitor is outside the runtime's namespaces.
    policy: watch::Sender<Policy>,
    placement: Mutex<Option<(bool, Instant)>>,
    pace: Mutex<Pace>,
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
            Self::new(settings, metrics, false)
        };
        let (watcher, sweeper) = (janitor.clone(), janitor.clone());
        runtime.spawn(
            async move { watcher.observer.cluster.clone().watch(|| watcher.alarm.ring_in(Duration::ZERO)).await },
        );
        runtime.spawn(shutdown.run_until_cancelled_owned(sweeper.sweep_for_ever()));
        std::thread::Builder::new()
            .name("janitor".into())
            .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        Ok(janitor)
    }

    fn new(settings: &Settings, metrics: Metrics, is_command: bool) -> Self {
        let observer = Observer::new(settings, is_command);
        metrics.set_mode(settings.policy.mode);
        Self(Arc::new(Shared {
            reporter: Reporter::start(&settings.node_name, observer.cluster.link()),
            observer,
            metrics,
            configured: Mutex::new(settings.policy.clone()),
            policy: watch::Sender::new(settings.policy.clone()),
            placement: Mutex::default(),
            pace: Mutex::new(Pace::new(!is_command)),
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

    /// Safety rule 10. While the runtime is down the last verdict stands.
    async fn is_well_placed(&self) -> bool {
        let last = *self.placement.lock();
        if let Some((verdict, _)) = last.filter(|(_, at)| at.elapsed() < PLACEMENT_LASTS) {
            return verdict;
        }
        let Ok(verdict) = self.observer.shares_the_runtimes_namespaces().await else {
            return last.is_none_or(|(verdict, _)| verdict);
        };
        let last = self.placement.lock().replace((verdict, Instant::now()));
        if !verdict && last.is_none_or(|(verdict, _)| verdict) {
            self.reporter.relay_only(
                "cri-janitor only relays: it is not in the runtime's mount namespace, or not in its PID namespace. \
                 Run `cri-janitor doctor`.",
            );
        }
        self.metrics.set_relay_only(!verdict);
        self.publish_policy();
        verdict
    }

    fn publish_policy(&self) {
        let mut policy = self.configured.lock().clone();
        if self.placement.lock().is_some_and(|(verdict, _)| !verdict) {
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
