//! The policy in force: the configured one, or `observe` outside the runtime's mount and PID namespaces.
//!
//! That is safety rule 10. Elsewhere, what the janitor sees is not the node.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::observe::RuntimeClient;
use crate::report::{Metrics, Reporter};
use planner::model::{Mode, Policy};

/// The namespaces change only if the runtime restarts elsewhere.
const CHECK_LASTS: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
struct NamespaceCheck {
    made: Instant,
    is_shared: bool,
}

pub struct LivePolicy {
    configured: watch::Sender<Policy>,
    in_force: watch::Sender<Policy>,
    /// Before the first, nothing is repaired.
    last_check: Mutex<Option<NamespaceCheck>>,
    reporter: Arc<Reporter>,
    metrics: Metrics,
}

impl LivePolicy {
    pub fn new(policy: Policy, reporter: Arc<Reporter>, metrics: Metrics) -> Self {
        metrics.set_mode(policy.mode);
        let configured = watch::Sender::new(policy.clone());
        Self {
            configured,
            in_force: watch::Sender::new(policy),
            last_check: Mutex::default(),
            reporter,
            metrics,
        }
    }

    pub fn current(&self) -> Policy {
        self.in_force.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Policy> {
        self.in_force.subscribe()
    }

    pub fn configured(&self) -> watch::Receiver<Policy> {
        self.configured.subscribe()
    }

    pub fn configure(&self, policy: Policy) {
        if *self.configured.borrow() != policy {
            tracing::info!(mode = %policy.mode, patience = ?policy.patience, switched_off = ?policy.disabled, "the config has changed");
            self.configured.send_replace(policy);
            self.publish();
        }
    }

    /// While the runtime is down or dying, the last check stands.
    pub async fn ensure_in_runtime_namespaces(&self, runtime: &RuntimeClient) -> Result<()> {
        let checked = *self.last_check.lock();
        if checked.is_none_or(|check| check.made.elapsed() >= CHECK_LASTS) {
            match runtime.shares_our_namespaces().await {
                Ok(is_shared) => self.note_check(is_shared),
                Err(error) if checked.is_none() => return Err(error),
                Err(_) => {}
            }
        }
        ensure!(
            self.last_check.lock().is_some_and(|check| check.is_shared),
            "cri-janitor is outside the runtime's namespaces, and repairs nothing"
        );
        Ok(())
    }

    pub fn note_check(&self, is_shared: bool) {
        let before = self.last_check.lock().replace(NamespaceCheck {
            made: Instant::now(),
            is_shared,
        });
        if !is_shared && before.is_none_or(|check| check.is_shared) {
            self.reporter.relay_only(
                "cri-janitor only relays and parks: it is not in the runtime's mount namespace, or not in its PID \
                 namespace. Run `cri-janitor doctor`.",
            );
        }
        self.metrics.relay_only.set(i64::from(!is_shared));
        self.publish();
    }

    fn publish(&self) {
        let mut policy = self.configured.borrow().clone();
        if self.last_check.lock().is_some_and(|check| !check.is_shared) {
            policy.mode = Mode::Observe;
        }
        self.metrics.set_mode(policy.mode);
        if self.current() != policy {
            self.in_force.send_replace(policy);
        }
    }
}
