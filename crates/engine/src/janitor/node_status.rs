//! Derives what is said of the node as a whole: its condition, the metrics on stuck pods, and the agent's readiness.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::observe::Observer;
use crate::report::condition::State;
use crate::report::publisher::Diagnosed;
use crate::report::{Metrics, Reporter};

/// A runtime that restarts is no reason to change the node's condition.
const UNKNOWN_AFTER: Duration = Duration::from_secs(30);

#[derive(derive_new::new)]
pub struct NodeStatus {
    observer: Arc<Observer>,
    reporter: Arc<Reporter>,
    metrics: Metrics,
    /// None until the janitor has something true to say.
    #[new(default)]
    pub condition: watch::Sender<Option<State>>,
    #[new(default)]
    pub diagnosed: watch::Sender<Vec<Arc<Diagnosed>>>,
    #[new(default)]
    coverage: Mutex<Coverage>,
}

/// How far the pods' states can be trusted to cover the node.
#[derive(Default)]
enum Coverage {
    /// There has been no resync yet, or the last one lacked the API server.
    #[default]
    Partial,
    Whole,
    Failing {
        since: Instant,
        error: String,
    },
}

impl NodeStatus {
    pub fn resynced(&self, api_error: Option<String>) {
        *self.coverage.lock() = match api_error {
            None => Coverage::Whole,
            Some(_) => Coverage::Partial,
        };
        self.metrics.swept();
        let outcome = api_error.map_or(Ok(()), Err);
        self.metrics.health.lock().swept(outcome);
    }

    pub fn reconcile_failed(&self, began: Instant, error: String) {
        let mut coverage = self.coverage.lock();
        let (since, is_news) = match &*coverage {
            Coverage::Failing { since, error: last } => (*since, *last != error),
            _ => (began, true),
        };
        if is_news {
            tracing::warn!(error, "cannot sweep");
        }
        self.metrics.health.lock().swept(Err(error.clone()));
        if since.elapsed() >= UNKNOWN_AFTER {
            self.reporter.sweeps_failing(&error);
            self.set_condition(State::Unknown(error.clone()));
        }
        *coverage = Coverage::Failing { since, error };
    }

    /// It is called now and then too, since a stuck pod's age grows between its reconciles.
    pub fn publish(&self) {
        let stuck = self.observer.states().stuck_pods();
        let ages = stuck.iter().map(|pod| {
            let age = pod.deadline.elapsed();
            (pod.cause.into(), age.unwrap_or_default())
        });
        self.metrics.set_stuck_pods(ages);
        let needs = Vec::from_iter(stuck.iter().map(|pod| pod.need));
        self.metrics.set_needs(&needs);
        let has_api = self.observer.cluster().error().is_none();
        self.metrics.api_server_reachable.set(i64::from(has_api));
        if has_api && matches!(*self.coverage.lock(), Coverage::Whole) {
            let diagnosed = Vec::from_iter(stuck.iter().map(|pod| pod.diagnosed.clone()));
            if *self.diagnosed.borrow() != diagnosed {
                self.diagnosed.send_replace(diagnosed);
            }
            let pods = stuck.into_iter().map(|pod| (pod.id, pod.cause));
            self.set_condition(State::Stuck(pods.collect()));
        }
    }

    fn set_condition(&self, state: State) {
        let state = Some(state);
        if *self.condition.borrow() != state {
            self.condition.send_replace(state);
        }
    }
}
