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

#[derive(derive_new::new)]
pub struct RepairLimiter {
    /// An operator's own `sweep` has no limit.
    is_limited: bool,
    #[new(default)]
    recent: VecDeque<Instant>,
    #[new(default)]
    tries: HashMap<Key, (u32, Instant)>,
}

#[derive(Debug, PartialEq)]
pub enum Admission {
    /// With the number of this try.
    Go(u32),
    Later(Instant),
    OverLimit,
}

impl RepairLimiter {
    /// A `low_priority` repair may use only half of the limit, so that thousands of old folders hold up no stuck pod.
    pub fn admit(
        &mut self,
        key: Key,
        limit: Option<u32>,
        low_priority: bool,
        now: Instant,
    ) -> Admission {
        let (tries, due) = self.tries.get(&key).copied().unwrap_or((0, now));
        if due > now {
            return Admission::Later(due);
        }
        if let Some(limit) = limit
            .filter(|_| self.is_limited)
            .map(|limit| limit as usize)
        {
            self.recent
                .drain(..self.recent.partition_point(|at| now - *at >= WINDOW));
            if self.recent.len() >= limit {
                return Admission::OverLimit;
            }
            let must_leave_room = low_priority && self.recent.len() >= limit.div_ceil(2).max(50);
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
        let mut limiter = RepairLimiter::new(true);
        let now = Instant::now();
        let answers: Vec<_> = (0..4)
            .map(|_| limiter.admit(key(0), None, false, now))
            .collect();
        let later = Admission::Later(now + Duration::from_secs(1));
        assert_eq!(
            answers,
            [Admission::Go(1), Admission::Go(2), Admission::Go(3), later]
        );
    }

    #[test]
    fn the_limit_holds_for_a_minute_and_old_folders_leave_room() {
        let mut limiter = RepairLimiter::new(true);
        let now = Instant::now();
        let mut admitted = |pods: std::ops::Range<u32>, low_priority, at| {
            pods.filter(|pod| {
                matches!(
                    limiter.admit(key(*pod), Some(200), low_priority, at),
                    Admission::Go(_)
                )
            })
            .count()
        };
        assert_eq!(admitted(0..1000, true, now), 100);
        assert_eq!(admitted(1000..2000, false, now), 100);
        assert_eq!(admitted(2000..3000, false, now + WINDOW), 200);
    }
}
