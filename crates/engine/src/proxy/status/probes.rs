//! The status probes in flight. An ID that hangs has only one, and its callers do not wait for it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};

use super::memory::{Memory, Subject};
use super::timeouts::{TimeoutBasis, Timeouts};
use crate::cri::Code;
use crate::hooks::Answer;
use crate::proxy::Reply;
use crate::report::Metrics;

/// The kubelet's usual deadline for a status.
const USUAL_LIFE: Duration = Duration::from_secs(120);
/// The longest that a platform is known to set.
const LONGEST_LIFE: Duration = Duration::from_secs(15 * 60);
/// With more IDs in trouble than this, a probe that nobody waits for is cancelled.
const MAX_SLOTS: usize = 4096;

#[derive(derive_new::new)]
pub struct Probes {
    timeout: Duration,
    metrics: Metrics,
    memory: Arc<Memory>,
    #[new(default)]
    slots: Mutex<HashMap<Subject, Slot>>,
}

#[derive(Default)]
struct Slot {
    attempts: usize,
    in_flight: usize,
    /// Changes whenever a probe ends.
    ended: watch::Sender<()>,
    health: Health,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Health {
    #[default]
    Answers,
    /// A probe is in flight, and its caller stopped waiting at this time.
    Overdue(Instant, TimeoutBasis),
    /// The last probe was never answered.
    Silent,
}

/// One caller's probe. Each makes its own, since one begun earlier may give a stale answer.
pub struct Attempt {
    probes: Arc<Probes>,
    subject: Subject,
    probe: BoxFuture<'static, Reply>,
    ended: watch::Receiver<()>,
    /// When the probe was sent, or until then, when the caller came.
    since: Instant,
    deadline: Instant,
    in_flight: bool,
    basis: TimeoutBasis,
}

impl Probes {
    pub fn attempt(
        self: &Arc<Self>,
        subject: &Subject,
        deadline: Option<Instant>,
        probe: BoxFuture<'static, Reply>,
    ) -> Attempt {
        let since = Instant::now();
        let deadline = deadline
            .unwrap_or(since + USUAL_LIFE)
            .min(since + LONGEST_LIFE);
        let mut slots = self.slots();
        let slot = slots.entry(subject.clone()).or_default();
        slot.attempts += 1;
        let probes = self.clone();
        let subject = subject.clone();
        let ended = slot.ended.subscribe();
        Attempt {
            probes,
            subject,
            probe,
            ended,
            since,
            deadline,
            in_flight: false,
            basis: TimeoutBasis::Timeout,
        }
    }

    pub fn timeouts(&self) -> Timeouts {
        let hang = |slot: &Slot| match slot.health {
            Health::Overdue(at, basis) => Some((basis, at.elapsed())),
            Health::Answers | Health::Silent => None,
        };
        Timeouts::new(self.timeout, self.slots().values().filter_map(hang))
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.slots().is_empty()
    }

    fn slots(&self) -> MutexGuard<'_, HashMap<Subject, Slot>> {
        self.slots.lock()
    }
}

impl Attempt {
    /// `None` when patience ends. `list_took` is how long a list took just now. It may be called again.
    pub async fn wait(&mut self, list_took: Duration) -> Option<Reply> {
        let mut end = self.end_of_wait(list_took);
        loop {
            if let Ok(reply) = timeout_at(end, self.reply()).await {
                return Some(reply);
            }
            // The probe may have been sent only meanwhile, or another may have shown that the runtime is slow.
            end = self.end_of_wait(list_took);
            if end <= Instant::now() {
                return None;
            }
        }
    }

    /// Dropping this future leaves the probe in flight.
    pub async fn reply(&mut self) -> Reply {
        self.start_probe().await;
        let reply = (&mut self.probe).await;
        if !self.is_behind_a_hang() {
            self.set(Health::Answers);
        }
        reply
    }

    /// Whether an earlier probe of this ID hangs.
    pub fn is_behind_a_hang(&self) -> bool {
        self.slot(|slot| matches!(slot.health, Health::Overdue(..)))
    }

    /// The probe goes on alone, so that a late answer is still learned.
    pub fn give_up(self) {
        if self.in_flight && !self.is_behind_a_hang() && self.probes.slots().len() <= MAX_SLOTS {
            self.set(Health::Overdue(Instant::now(), self.basis));
            tokio::spawn(self.finish_alone());
        }
    }

    fn end_of_wait(&mut self, list_took: Duration) -> Instant {
        let timeouts = self.probes.timeouts();
        let mut times = self.probes.memory.times(&self.subject);
        times.runtime = times.runtime.max(list_took);
        let wait;
        (wait, self.basis) = match self.slot(|slot| slot.health) {
            Health::Overdue(..) if !self.in_flight => (Duration::ZERO, TimeoutBasis::Timeout),
            Health::Silent => (timeouts.shortest(), TimeoutBasis::Timeout),
            _ => timeouts.for_status(times, self.deadline.saturating_duration_since(self.since)),
        };
        self.since + wait.min(LONGEST_LIFE)
    }

    /// Where answers are quick, a caller waits for the probe before it, which may be about to hang. Where they are
    /// slow, that would double its time.
    async fn start_probe(&mut self) {
        let mut saw_an_end = false;
        while !self.in_flight {
            let is_slow = || {
                let times = self.probes.memory.times(&self.subject);
                times.runtime.max(times.subject[0]) > self.probes.timeouts().shortest()
            };
            if !self.is_behind_a_hang()
                && (self.slot(|slot| slot.in_flight == 0) || saw_an_end || is_slow())
            {
                self.slot(|slot| slot.in_flight += 1);
                self.in_flight = true;
                self.since = Instant::now();
            } else {
                saw_an_end = self.ended.changed().await.is_ok();
            }
        }
    }

    async fn finish_alone(mut self) {
        let answered = timeout_at(self.deadline, &mut self.probe)
            .await
            .is_ok_and(|reply| {
                !reply.status().is_err_and(|status| {
                    matches!(status.code(), Code::DeadlineExceeded | Code::Cancelled)
                })
            });
        self.set(if answered {
            Health::Answers
        } else {
            Health::Silent
        });
        if !answered {
            self.probe = Box::pin(std::future::pending());
            self.end_probe();
            self.probes.memory.forget_times(&self.subject);
            sleep(USUAL_LIFE).await;
        }
    }

    fn end_probe(&mut self) {
        if std::mem::take(&mut self.in_flight) {
            self.slot(|slot| {
                slot.in_flight -= 1;
                slot.ended.send_replace(());
            });
        }
    }

    fn set(&self, health: Health) {
        if self.slot(|slot| std::mem::replace(&mut slot.health, health)) != health {
            let overdue = self
                .probes
                .slots()
                .values()
                .filter(|slot| matches!(slot.health, Health::Overdue(..)))
                .count();
            self.probes.metrics.hung_statuses.set(overdue as i64);
        }
    }

    fn slot<T>(&self, with: impl FnOnce(&mut Slot) -> T) -> T {
        with(
            self.probes
                .slots()
                .get_mut(&self.subject)
                .expect("an attempt keeps its slot"),
        )
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        self.end_probe();
        let mut slots = self.probes.slots();
        if let Some(slot) = slots.get_mut(&self.subject) {
            slot.attempts -= 1;
            if slot.attempts == 0 {
                slots.remove(&self.subject);
            }
        }
    }
}
