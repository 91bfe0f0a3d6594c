//! Records the host's binds of tmpfs volumes while the kubelet is held just before it unmounts one. A janitor that is
//! slow or away would miss that last moment at which the mount table tells whose they are.

use std::io;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::GateConfig;
use crate::kernel::mountinfo;
use crate::observe::host_binds;
use crate::store::{self, dirs};

/// A teardown waits no longer than this for another's read of the table.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// When the last read began. The teardowns that arrive during one read share the next.
#[derive(Default)]
pub struct BindRecorder(Mutex<Option<Instant>>);

impl BindRecorder {
    pub fn record(&self, config: &GateConfig) -> io::Result<()> {
        let asked = Instant::now();
        let mut last_read = self
            .0
            .try_lock_for(LONGEST_WAIT)
            .ok_or(io::ErrorKind::TimedOut)?;
        if last_read.is_some_and(|began| began > asked) {
            return Ok(());
        }
        *last_read = Some(Instant::now());
        let layout = dirs::layout(&config.kubelet_root)?;
        let recorded = store::host_binds::list(&config.run_dir)?;
        let mounts = mountinfo::own()?;
        let binds = host_binds::find(&layout, &mounts, &recorded);
        let seen = host_binds::lowest(&mounts, &binds);
        store::host_binds::update(&config.run_dir, &recorded, &mounts, seen)
    }
}
