//! Has the kernel kill this process if it stalls. That takes no other process, which could be stalled too.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use nix::sys::signal::{SigEvent, SigevNotify, Signal};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

use super::IoContext;

pub struct Watchdog {
    timer: Timer,
    limit: Duration,
}

impl Watchdog {
    /// SIGKILL also ends a process that is stopped, traced, or frozen by cgroup v2.
    pub fn start(limit: Duration) -> io::Result<Self> {
        let kill = SigEvent::new(SigevNotify::SigevSignal {
            signal: Signal::SIGKILL,
            si_value: 0,
        });
        let timer =
            Timer::new(ClockId::CLOCK_MONOTONIC, kill).doing("create", "the watchdog's timer")?;
        let mut watchdog = Self { timer, limit };
        watchdog.feed()?;
        Ok(watchdog)
    }

    /// Poll it beside the work that must not stall.
    pub async fn feed_for_ever(mut self) -> io::Result<Infallible> {
        loop {
            tokio::time::sleep(self.limit / 5).await;
            self.feed()?;
        }
    }

    fn feed(&mut self) -> io::Result<()> {
        let expiration = Expiration::OneShot(self.limit.into());
        self.timer
            .set(expiration, TimerSetTimeFlags::empty())
            .doing("set", "the watchdog's timer")
    }
}
