//! The file in which the running service says who it is. A clean stop removes it, so the next start can tell a crash.

use std::path::Path;

use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::config::SERVICE_RECORD as PATH;
use crate::store::files;

const CRASH_LIMIT: usize = 3;
const CRASH_WINDOW_SECONDS: i64 = 600;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    format: u32,
    pub pid: u32,
    pub version: String,
    /// Why the service makes no repairs.
    pub relay_only: Option<String>,
    /// When it came back from each recent crash, in seconds since boot.
    crashes: Vec<i64>,
}

impl Record {
    /// For a process that took over by a reload, which gives the janitor a new chance.
    pub fn fresh() -> Self {
        Self {
            format: 1,
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            ..Self::default()
        }
    }

    /// For a process that systemd started.
    pub fn after_start() -> Self {
        let now = clock_gettime(ClockId::CLOCK_BOOTTIME).map_or(0, |time| time.tv_sec());
        Self::load().map_or_else(Self::fresh, |crashed| crashed.after_crash(now))
    }

    fn after_crash(self, now: i64) -> Self {
        let mut crashes: Vec<_> = self
            .crashes
            .into_iter()
            .filter(|at| now - at < CRASH_WINDOW_SECONDS)
            .collect();
        crashes.push(now);
        let relay_only = (crashes.len() >= CRASH_LIMIT).then(|| {
            format!(
                "it crashed {} times in {} minutes",
                crashes.len(),
                CRASH_WINDOW_SECONDS / 60
            )
        });
        Self {
            crashes,
            relay_only,
            ..Self::fresh()
        }
    }

    /// The record of the service that runs now.
    pub fn current() -> Option<Self> {
        Self::load().filter(|record| Path::new(&format!("/proc/{}", record.pid)).exists())
    }

    fn load() -> Option<Self> {
        files::read_json(PATH).ok().flatten()
    }

    pub fn save(&self) {
        if let Err(error) = files::write_json(PATH, self) {
            tracing::warn!("crashes cannot be counted: {error:#}");
        }
    }

    pub fn clear() {
        if let Err(error) = files::remove(PATH) {
            tracing::warn!("this stop will count as a crash: {error:#}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(crashes: &[i64]) -> Option<String> {
        crashes
            .iter()
            .fold(Record::fresh(), |record, at| record.after_crash(*at))
            .relay_only
    }

    #[test]
    fn only_crashes_close_together_end_the_repairs() {
        assert_eq!(after(&[10, 20]), None);
        assert_eq!(
            after(&[10, 20, 30]).unwrap(),
            "it crashed 3 times in 10 minutes"
        );
        assert_eq!(after(&[10, 400, 800, 1200]), None);
    }
}
