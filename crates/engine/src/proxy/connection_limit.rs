//! Caps the connections. A new one is never refused, since it may be the kubelet's: the least useful one is closed.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use parking_lot::Mutex;
use tokio::task::{AbortHandle, Id};
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use crate::kernel::process;

const MOST: u64 = 1024;
const WARN_EVERY: Duration = Duration::from_secs(60);

/// One connection's peer, and what it does.
pub struct Client {
    pub pid: Option<i32>,
    pub calls: TaskTracker,
    is_kubelet: bool,
    connected: Instant,
    last_call: Mutex<Option<Instant>>,
}

impl Client {
    pub fn new(pid: Option<i32>) -> Arc<Self> {
        let is_kubelet = pid.is_some_and(
            |pid| matches!(process::command(pid), Ok(Some(name)) if name == "kubelet"),
        );
        Arc::new(Self {
            pid,
            calls: TaskTracker::new(),
            is_kubelet,
            connected: Instant::now(),
            last_call: None.into(),
        })
    }

    pub fn call_began(&self, now: Instant) {
        *self.last_call.lock() = Some(now);
    }
}

pub struct ConnectionLimit {
    limit: usize,
    clients: HashMap<Id, (Arc<Client>, AbortHandle)>,
    warning: LogThrottle,
}

impl ConnectionLimit {
    /// A client takes up to three descriptors, so over three quarters of them are left for the janitor.
    pub fn within_descriptor_limit() -> Self {
        let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft);
        let limit = (descriptors / 16).clamp(8, MOST) as usize;
        Self {
            limit,
            clients: HashMap::new(),
            warning: LogThrottle::default(),
        }
    }

    /// Returns whether another connection was closed to make room.
    pub fn admit(&mut self, client: Arc<Client>, task: AbortHandle) -> bool {
        let is_full = self.clients.len() >= self.limit;
        let least_useful = is_full.then(|| self.least_useful()).flatten();
        if let Some((closed, task)) = least_useful.and_then(|id| self.clients.remove(&id)) {
            task.abort();
            if let Some(times) = self.warning.is_due() {
                let limit = self.limit;
                let peer_pid = closed.pid;
                tracing::warn!(
                    limit,
                    peer_pid,
                    times,
                    "too many connections, so one was closed"
                );
            }
        }
        self.clients.insert(task.id(), (client, task));
        is_full
    }

    pub fn left(&mut self, task: Id) {
        self.clients.remove(&task);
    }

    /// A process that holds a large share pays first, and the kubelet last. Among equals it is one that never called,
    /// if those are many, and then the one that has been idle longest. A few that never called are merely new.
    fn least_useful(&self) -> Option<Id> {
        let share = self.limit / 4;
        let mut held = HashMap::<_, usize>::new();
        let mut mute = 0;
        for (client, _) in self.clients.values() {
            *held.entry(client.pid).or_default() += 1;
            mute += usize::from(client.last_call.lock().is_none());
        }
        let worth = |client: &Client| {
            let is_modest = held[&client.pid] <= share;
            let last_call = *client.last_call.lock();
            let may_call = last_call.is_some() || mute <= share;
            (
                is_modest,
                client.is_kubelet,
                may_call,
                !client.calls.is_empty(),
                last_call.unwrap_or(client.connected),
            )
        };
        self.clients
            .iter()
            .min_by_key(|(_, (client, _))| worth(client))
            .map(|(id, _)| *id)
    }
}

/// Keeps a warning that comes with every connection from flooding the log.
#[derive(Default)]
pub struct LogThrottle {
    said: Option<Instant>,
    times: u64,
}

impl LogThrottle {
    /// If it is time to warn: how often it has happened since the last warning.
    pub fn is_due(&mut self) -> Option<u64> {
        self.times += 1;
        self.said
            .is_none_or(|said| said.elapsed() >= WARN_EVERY)
            .then(|| {
                self.said = Some(Instant::now());
                std::mem::take(&mut self.times)
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_kubelet_and_a_call_in_flight_outlast_any_crowd() {
        for (one_process, busy) in [(true, true), (true, false), (false, true), (false, false)] {
            let mut connection_limit = ConnectionLimit {
                limit: 16,
                clients: HashMap::new(),
                warning: LogThrottle::default(),
            };
            let mut connect = async |pid, is_kubelet, busy| {
                tokio::time::advance(Duration::from_secs(1)).await;
                let client = Client {
                    is_kubelet,
                    ..Arc::into_inner(Client::new(Some(pid))).unwrap()
                };
                client.call_began(Instant::now());
                if busy {
                    client.calls.spawn(std::future::pending::<()>());
                }
                let task = tokio::spawn(std::future::pending::<()>());
                connection_limit.admit(client.into(), task.abort_handle());
                task.id()
            };
            let kubelet = connect(-1, true, false).await;
            let puller = connect(-2, false, true).await;
            for number in 0..100 {
                connect(if one_process { 1 } else { number }, false, busy).await;
            }
            assert_eq!(connection_limit.clients.len(), 16);
            assert!(connection_limit.clients.contains_key(&kubelet));
            assert_eq!(
                connection_limit.clients.contains_key(&puller),
                one_process || !busy
            );
        }
    }
}
