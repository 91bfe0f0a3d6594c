//! What the janitor does every two seconds, whatever its pods do: it rereads its config file, and renews its gauges and
//! the status file that commands read.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::engine::Engine;
use super::node_status::NodeStatus;
use super::policy::LivePolicy;
use super::reload::Reloader;
use crate::config::Settings;
use crate::kernel::{Workers, blocking};
use crate::observe::{Caller, Observer};
use crate::report::{Guard, Metrics, Reporter};
use crate::store::{AgentStatus, ProxyStatus};
use planner::model::{PendingCall, Policy};

const INTERVAL: Duration = Duration::from_secs(2);

pub struct Heartbeat {
    pub settings: Arc<Settings>,
    pub caller: Caller,
    pub engine: Arc<Engine>,
    pub observer: Arc<Observer>,
    pub policy: Arc<LivePolicy>,
    pub status: Arc<NodeStatus>,
    pub reporter: Arc<Reporter>,
    pub metrics: Metrics,
    pub workers: Workers,
}

/// What commands are told.
#[derive(Clone, PartialEq)]
struct Announcement {
    policy: Policy,
    calls: Vec<PendingCall>,
    guard: Guard,
}

impl Heartbeat {
    pub async fn run(self) {
        let mut reloader = Reloader::new(self.settings.source.clone());
        let mut announced = None;
        loop {
            let second_read = reloader.reload(&self.policy, &self.reporter, &self.metrics);
            self.status.publish();
            self.publish_pause();
            let blocked = self.workers.blocked();
            self.metrics.blocked_workers.set(blocked as i64);
            let now = Announcement {
                policy: self.policy.current(),
                calls: self.observer.states().lasting_calls(),
                guard: self.metrics.health.lock().guard.clone(),
            };
            if announced.as_ref() != Some(&now) && self.announce(now.clone()).await.is_ok() {
                announced = Some(now);
            }
            sleep(second_read.unwrap_or(INTERVAL).min(INTERVAL)).await;
        }
    }

    fn publish_pause(&self) {
        let is_paused = self.engine.is_paused();
        let was_paused = self.metrics.repairs_paused.set(i64::from(is_paused)) == 1;
        if is_paused && !was_paused {
            let limit = self.policy.current().max_repairs_per_minute;
            self.reporter.paused(limit);
        }
    }

    async fn announce(&self, announcement: Announcement) -> std::io::Result<()> {
        let Policy { mode, patience, .. } = announcement.policy;
        let run_dir = self.settings.run_dir();
        if self.caller == Caller::Agent {
            let guard_error = match announcement.guard {
                Guard::Failed(why) => Some(why),
                _ => None,
            };
            let status = AgentStatus {
                mode,
                patience,
                guard_error,
            };
            return blocking(move || status.save(&run_dir)).await;
        }
        let status = ProxyStatus {
            listen: self.settings.listen.clone(),
            mode,
            patience,
            metrics_address: Some(self.settings.metrics_address),
            calls: Some(announcement.calls),
        };
        blocking(move || status.save(&run_dir)).await
    }
}
