//! When the next sweep is due. Whoever learns of a change can bring it forward.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

pub const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
pub const STRAY_INTERVAL: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct SweepTimer {
    sweep: Mutex<Option<Instant>>,
    strays: Mutex<Option<Instant>>,
    moved: Notify,
}

impl SweepTimer {
    pub fn sweep_within(&self, wait: Duration) {
        let at = Instant::now() + wait.min(SWEEP_INTERVAL * 4);
        let mut sweep = self.sweep.lock();
        if sweep.is_none_or(|due| at < due) {
            *sweep = Some(at);
            self.moved.notify_one();
        }
    }

    /// Says whether anyone has asked for a sweep.
    pub async fn wait(&self, at_most: Duration) -> bool {
        let latest = Instant::now() + at_most;
        let due = || self.sweep.lock().map_or(latest, |due| due.min(latest));
        while timeout_at(due(), self.moved.notified()).await.is_ok() {}
        self.sweep.lock().take().is_some()
    }

    pub fn look_for_strays_soon(&self) {
        let mut strays = self.strays.lock();
        *strays = strays.min(Some(Instant::now() + Duration::from_secs(1)));
    }

    pub fn take_turn_for_strays(&self) -> bool {
        take_turn(&mut self.strays.lock(), STRAY_INTERVAL)
    }
}

/// Says whether the time has come, and if so sets when it comes next.
pub fn take_turn(next: &mut Option<Instant>, interval: Duration) -> bool {
    let is_due = next.is_none_or(|next| next <= Instant::now());
    if is_due {
        *next = Some(Instant::now() + interval);
    }
    is_due
}
