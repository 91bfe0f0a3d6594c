//! One status probe in flight for each ID, and a bound on how long callers wait for them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::OwnedMutexGuard;
use tokio::time::{Instant, sleep, timeout_at};

use super::memory::Subject;
use crate::cri::Code;
use crate::proxy::Reply;
use crate::report::metrics::Metrics;

/// The kubelet's own deadline for a status.
const PROBE_LIFE: Duration = Duration::from_secs(120);
/// With more IDs in trouble than this, a probe that nobody waits for is cancelled.
const MAX_SLOTS: usize = 4096;
/// The shortest wait is the timeout divided by this.
const SHORTEST: u32 = 12;
/// A hang shortens others' waits for this many timeouts.
const RECENT: u32 = 10;

pub struct Probes {
    timeout: Duration,
    metrics: Metrics,
    slots: Mutex<HashMap<Subject, Slot>>,
}

#[derive(Default)]
struct Slot {
    /// Held by the probe in flight. Each caller makes its own, since one begun earlier may give a stale answer.
    turn: Arc<tokio::sync::Mutex<()>>,
    tickets: usize,
    health: Health,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Health {
    #[default]
    Answers,
    /// A probe is in flight, and its caller stopped waiting at this time.
    Overdue(Instant),
    /// The last probe was never answered.
    Silent,
}

/// Keeps a slot in the table.
struct Ticket {
    probes: Arc<Probes>,
    subject: Subject,
}

impl Probes {
    pub fn new(timeout: Duration, metrics: Metrics) -> Self {
        Self { timeout, metrics, slots: Mutex::default() }
    }

    /// `None` if the runtime hangs. The probe then goes on alone, so that a late answer is still learned.
    pub async fn run(
        self: &Arc<Self>,
        subject: &Subject,
        deadline: Option<Instant>,
        mut probe: BoxFuture<'static, Reply>,
    ) -> Option<Reply> {
        let (ticket, turn, wait) = self.enter(subject)?;
        let started = Instant::now();
        let patience = started + wait;
        let turn = timeout_at(patience, turn.lock_owned()).await.ok()?;
        if let Ok(reply) = timeout_at(patience, &mut probe).await {
            ticket.set(Health::Answers);
            return Some(reply);
        }
        if self.slots().len() <= MAX_SLOTS {
            ticket.set(Health::Overdue(Instant::now()));
            let end = deadline.map_or(started + PROBE_LIFE, |deadline| deadline.min(started + PROBE_LIFE));
            tokio::spawn(ticket.see_out(turn, timeout_at(end, probe)));
        }
        None
    }

    fn enter(self: &Arc<Self>, subject: &Subject) -> Option<(Ticket, Arc<tokio::sync::Mutex<()>>, Duration)> {
        let mut slots = self.slots();
        let wait = match slots.get(subject).map(|slot| slot.health).unwrap_or_default() {
            Health::Overdue(_) => return None,
            Health::Silent => self.timeout / SHORTEST,
            // The kubelet asks for one status after another, so the full wait for each of many pods would add up
            // to a NotReady node. Each recent hang halves it.
            Health::Answers => {
                let recent =
                    |slot: &&Slot| matches!(slot.health, Health::Overdue(at) if at.elapsed() / RECENT < self.timeout);
                self.timeout / SHORTEST.min(2_u32.saturating_pow(slots.values().filter(recent).count() as u32))
            }
        };
        let slot = slots.entry(subject.clone()).or_default();
        slot.tickets += 1;
        Some((Ticket { probes: self.clone(), subject: subject.clone() }, slot.turn.clone(), wait.min(PROBE_LIFE)))
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.slots().is_empty()
    }

    fn slots(&self) -> MutexGuard<'_, HashMap<Subject, Slot>> {
        self.slots.lock()
    }
}

impl Ticket {
    fn set(&self, health: Health) {
        let mut slots = self.probes.slots();
        let Some(slot) = slots.get_mut(&self.subject).filter(|slot| slot.health != health) else { return };
        slot.health = health;
        let overdue = slots.values().filter(|slot| matches!(slot.health, Health::Overdue(_)));
        self.probes.metrics.set_hung_statuses(overdue.count());
    }

    async fn see_out<E>(self, turn: OwnedMutexGuard<()>, probe: impl Future<Output = Result<Reply, E>>) {
        let answered = probe.await.is_ok_and(|reply| {
            !reply.status().is_err_and(|status| matches!(status.code(), Code::DeadlineExceeded | Code::Cancelled))
        });
        self.set(if answered { Health::Answers } else { Health::Silent });
        drop(turn);
        if !answered {
            sleep(PROBE_LIFE).await;
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut slots = self.probes.slots();
        if let Some(slot) = slots.get_mut(&self.subject) {
            slot.tickets -= 1;
            if slot.tickets == 0 {
                slots.remove(&self.subject);
            }
        }
    }
}
