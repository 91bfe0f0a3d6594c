//! Polling. Deadlines only tell "never" from "slow": no test measures speed.

use std::thread::sleep;
use std::time::{Duration, Instant};

use super::node;

/// Longer than the kubelet's longest back-off, 2 m 2 s.
pub fn deadline() -> Duration {
    Duration::from_secs(150) * slowness()
}

/// How many times slower an emulated machine is taken to be.
pub fn slowness() -> u32 {
    std::env::var("CRI_JANITOR_TEST_SLOW")
        .map_or(1, |factor| factor.parse().expect("a whole number"))
}

/// How long a thing is watched to show that the janitor leaves it alone: past the patience, and past the 10 s after
/// which a pod counts as stuck.
pub const WATCH: Duration = Duration::from_secs(20);

/// Waits for the first `Ok`. The last `Err` says what was still wrong at the deadline.
#[track_caller]
pub fn eventually<T>(mut check: impl FnMut() -> Result<T, String>) -> T {
    let started = Instant::now();
    let slow = slowness();
    let mut problem = String::new();
    loop {
        match check() {
            Ok(value) => {
                if started.elapsed() > WATCH {
                    node::note(&format!(
                        "waited {:.0?} while: {problem:.200}",
                        started.elapsed()
                    ));
                }
                return value;
            }
            Err(latest) => problem = latest,
        }
        assert!(
            started.elapsed() < deadline(),
            "after {:?}: {problem}",
            deadline()
        );
        sleep((started.elapsed() / 8).clamp(
            Duration::from_millis(100) * slow,
            Duration::from_secs(1) * slow,
        ));
    }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(|| {
        holds()
            .then_some(())
            .ok_or_else(|| format!("still waiting until {what}"))
    });
}

/// Runs the assertions again and again for a while.
pub fn throughout(period: Duration, mut assertions: impl FnMut()) {
    let started = Instant::now();
    let slow = slowness();
    while started.elapsed() < period * slow.min(2) {
        assertions();
        sleep(Duration::from_millis(500) * slow);
    }
    assertions();
}

/// `Ok` if there is no problem.
pub fn none_of(problems: Vec<String>) -> Result<(), String> {
    if problems.is_empty() {
        Ok(())
    } else {
        Err(problems.join("; "))
    }
}
