//! Decides which sweeps can be left out, because nothing has happened since the last. No I/O.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use tokio::time::Instant;

use crate::timer::STRAY_INTERVAL;
use planner::model::Finding;

/// Whatever gives no sign of itself is found within this.
pub const LONGEST: Duration = Duration::from_secs(5 * 60);
/// A pod in trouble gets every sweep for this long, which is when most of its deadlines pass.
const ATTENTIVE: Duration = Duration::from_secs(60);

/// `S` is what shows that something has happened.
pub struct Rest<S> {
    /// As they were before the last sweep.
    signs: Option<S>,
    findings: u64,
    changed: Instant,
    until: Instant,
}

impl<S: PartialEq> Rest<S> {
    pub fn new(now: Instant) -> Self {
        Self {
            signs: None,
            findings: 0,
            changed: now,
            until: now,
        }
    }

    /// Signs that could not be read count as a change.
    pub fn needs_a_sweep(&mut self, signs: Option<S>, was_asked: bool, now: Instant) -> bool {
        if was_asked || signs.is_none() || signs != self.signs {
            self.signs = signs;
            self.changed = now;
            self.until = now;
        }
        self.until <= now
    }

    /// After a sweep that succeeded. The longer that trouble has stayed the same, the longer is the rest.
    pub fn swept(&mut self, findings: &[Finding], is_calm: bool, now: Instant) {
        let mut hasher = DefaultHasher::new();
        findings
            .iter()
            .for_each(|finding| (finding.key(), finding.verdict).hash(&mut hasher));
        if std::mem::replace(&mut self.findings, hasher.finish()) != self.findings {
            self.changed = now;
        }
        let unchanged = now - self.changed;
        self.until = now
            + match is_calm {
                // One more sweep, which looks for what a sandbox may have left behind.
                true if unchanged < STRAY_INTERVAL => STRAY_INTERVAL,
                true => LONGEST,
                false if unchanged < ATTENTIVE => Duration::ZERO,
                false => unchanged.min(LONGEST),
            };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which it sweeps in a quarter of an hour, with a turn every five.
    fn sweeps(is_calm: bool, turn: impl Fn(u64) -> (Option<u8>, bool)) -> Vec<u64> {
        let start = Instant::now();
        let mut sweeps = Vec::new();
        let mut rest = Rest::new(start);
        for second in (0..900).step_by(5) {
            let (signs, was_asked) = turn(second);
            let now = start + Duration::from_secs(second);
            if rest.needs_a_sweep(signs, was_asked, now) {
                rest.swept(&[], is_calm, now);
                sweeps.push(second);
            }
        }
        sweeps
    }

    #[test]
    fn a_calm_node_rests_until_a_sign_or_a_call() {
        assert_eq!(sweeps(true, |_| (Some(0), false)), [0, 20, 320, 620]);
        assert_eq!(
            sweeps(true, |second| (Some(u8::from(second >= 100)), false)),
            [0, 20, 100, 120, 420, 720]
        );
        assert_eq!(
            sweeps(true, |second| (Some(0), second == 100)),
            [0, 20, 100, 120, 420, 720]
        );
    }

    #[test]
    fn trouble_gets_every_sweep_for_a_minute_and_then_ever_fewer() {
        let expected: Vec<_> = (0..=60).step_by(5).chain([120, 240, 480, 780]).collect();
        assert_eq!(sweeps(false, |_| (Some(0), false)), expected);
    }

    #[test]
    fn there_is_no_rest_without_signs_or_after_a_sweep_that_failed() {
        assert_eq!(sweeps(true, |_| (None, false)).len(), 180);
        let now = Instant::now();
        let mut rest = Rest::new(now);
        assert!((0..3).all(|_| rest.needs_a_sweep(Some(0), false, now)));
    }
}
