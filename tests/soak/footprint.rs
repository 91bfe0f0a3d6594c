//! What the proxy holds while the node is at rest.

use std::fs;

use crate::support::janitor;
use crate::support::shell::sh;
use crate::support::wait::eventually;

/// Far less than what 500 pods would leave if each left its snapshot, and more than the allocator's own drift.
const MEMORY_DRIFT_KIB: u64 = 2048;

#[derive(Debug)]
pub struct Footprint {
    descriptors: Vec<String>,
    workers: usize,
    /// Resident, without the binary's own pages.
    memory_kib: u64,
}

/// Those that have ended and were not reaped count too.
pub fn workers() -> usize {
    sh("pgrep -cx janitor-worker || true").parse().unwrap()
}

impl Footprint {
    fn now() -> Self {
        let proxy = janitor::proxy();
        let status = fs::read_to_string(format!("/proc/{proxy}/status")).unwrap();
        let memory = status
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB"));
        let links = fs::read_dir(format!("/proc/{proxy}/fd")).unwrap().flatten();
        Self {
            descriptors: links
                .filter_map(|link| Some(fs::read_link(link.path()).ok()?.display().to_string()))
                .collect(),
            workers: workers(),
            memory_kib: memory.unwrap().trim().parse().unwrap(),
        }
    }

    /// Waits for two readings that agree, since a sweep opens files for a moment.
    pub fn at_rest() -> Self {
        eventually(|| {
            let first = Self::now();
            std::thread::sleep(std::time::Duration::from_millis(300));
            let second = Self::now();
            let is_at_rest = second.workers == 0 && first.descriptors == second.descriptors;
            if is_at_rest {
                Ok(second)
            } else {
                Err(format!("the proxy is not at rest: {second:?}"))
            }
        })
    }

    pub fn await_return(&self) -> Self {
        eventually(|| {
            let now = Self::at_rest();
            let is_back = now.descriptors.len() <= self.descriptors.len()
                && now.memory_kib <= self.memory_kib + MEMORY_DRIFT_KIB;
            if is_back {
                Ok(now)
            } else {
                Err(format!("the proxy has grown from {self:?} to {now:?}"))
            }
        })
    }
}

impl std::fmt::Display for Footprint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} descriptors, {} workers, {} KiB",
            self.descriptors.len(),
            self.workers,
            self.memory_kib
        )
    }
}
