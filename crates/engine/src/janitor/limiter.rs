//! How often repairs may run: a back-off for each finding, and a limit for the whole node.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use planner::model::FindingKey;

const WINDOW: Duration = Duration::from_secs(60);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(60);
/// A tree of mounts may need a few rounds.
const FREE_TRIES: u32 = 2;

/// With the mount namespace, since a node has dozens and each can hold a copy of a mount at the same path.
type Key = (FindingKey, Option<u64>);

/// What is held back at the limit tries again within this, so a pause does not seem to end between two tries.
const PAUSE_LASTS: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct RepairLimiter {
    recent: VecDeque<Instant>,
    tries: HashMap<Key, (u32, Instant)>,
    last_over_limit: Option<Instant>,
}

/// How many repairs of the last minute hold this one back.
#[derive(Clone, Copy)]
pub enum Limit {
    /// For parking, and for an operator's own `sweep`.
    None,
    PerMinute(u32),
    /// It may use only half, so that thousands of old folders hold up no stuck pod.
    LowPriority(u32),
}

#[derive(Debug, PartialEq)]
pub enum Admission {
    /// With the number of this try.
    Go(u32),
    Later(Instant),
    OverLimit,
}

impl RepairLimiter {
    pub fn admit(&mut self, key: Key, limit: Limit, now: Instant) -> Admission {
        let (tries, due) = self.tries.get(&key).copied().unwrap_or((0, now));
        if due > now {
            return Admission::Later(due);
        }
        if let Limit::PerMinute(most) | Limit::LowPriority(most) = limit {
            let most = most as usize;
            let expired = self.recent.partition_point(|at| now - *at >= WINDOW);
            self.recent.drain(..expired);
            if self.recent.len() >= most {
                self.last_over_limit = Some(now);
                return Admission::OverLimit;
            }
            let must_leave_room = matches!(limit, Limit::LowPriority(_))
                && self.recent.len() >= most.div_ceil(2).max(50);
            if let Some(oldest) = self.recent.front().filter(|_| must_leave_room) {
                return Admission::Later(*oldest + WINDOW);
            }
            self.recent.push_back(now);
        }
        let back_off = tries
            .checked_sub(FREE_TRIES)
            .map_or(Duration::ZERO, |over| Duration::from_secs(1 << over.min(6)));
        self.tries
            .insert(key, (tries + 1, now + back_off.min(LONGEST_BACK_OFF)));
        Admission::Go(tries + 1)
    }

    pub fn is_paused(&self, now: Instant) -> bool {
        self.last_over_limit
            .is_some_and(|at| now < at + PAUSE_LASTS)
    }

    pub fn prune(&mut self, now: Instant) {
        self.tries.retain(|_, (_, due)| now < *due + WINDOW);
        self.tries.shrink_to(self.tries.len() * 2);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use planner::model::Cause;

    fn key(pod: u32) -> Key {
        ((Some(pod.to_string()), Cause::BusyMount, None), None)
    }

    #[test]
    fn a_repair_that_keeps_being_due_backs_off() {
        let mut limiter = RepairLimiter::default();
        let now = Instant::now();
        let answers: Vec<_> = (0..4)
            .map(|_| limiter.admit(key(0), Limit::None, now))
            .collect();
        let later = Admission::Later(now + Duration::from_secs(1));
        assert_eq!(
            answers,
            [Admission::Go(1), Admission::Go(2), Admission::Go(3), later]
        );
    }

    #[test]
    fn the_limit_holds_for_a_minute_and_old_folders_leave_room() {
        let mut limiter = RepairLimiter::default();
        let now = Instant::now();
        let mut admitted = |pods: std::ops::Range<u32>, limit, at| {
            pods.filter(|pod| matches!(limiter.admit(key(*pod), limit, at), Admission::Go(_)))
                .count()
        };
        assert_eq!(admitted(0..1000, Limit::LowPriority(200), now), 100);
        assert_eq!(admitted(1000..2000, Limit::PerMinute(200), now), 100);
        assert_eq!(
            admitted(2000..3000, Limit::PerMinute(200), now + WINDOW),
            200
        );
        assert!(limiter.is_paused(now + WINDOW));
        assert!(!limiter.is_paused(now + WINDOW + PAUSE_LASTS));
    }
}
