//! What the agent keeps in the run folder: its mode, for the commands, and two locks.
//!
//! It holds `agent.lock` for life, so that a node has one agent. It holds `acting.lock` while it may change anything. A
//! proxy opens its socket and then waits for that lock, and the agent lets go when the kubelet uses that socket.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::kernel::Durability;
use crate::kernel::IoContext;
use planner::model::Mode;

pub const ALIVE: &str = "agent.lock";
pub const ACTING: &str = "acting.lock";
const STATUS: &str = "agent.json";

/// None if another process holds it.
pub fn try_lock(run_dir: &Path, name: &str) -> io::Result<Option<File>> {
    let path = super::private_dir(run_dir)?.path().join(name);
    let file = File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(&path)
        .doing("open", &path)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error).doing("lock", &path),
    }
}

/// A lock that cannot be looked at counts as held.
pub fn is_acting(run_dir: &Path) -> bool {
    match File::open(run_dir.join(ACTING)) {
        Ok(file) => file.try_lock_shared().is_err(),
        Err(error) => !matches!(
            error.kind(),
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
        ),
    }
}

#[derive(Serialize, Deserialize)]
pub struct AgentStatus {
    pub mode: Mode,
    pub patience: Duration,
    /// Why its gate does not work.
    pub guard_error: Option<String>,
}

impl AgentStatus {
    pub fn save(&self, run_dir: &Path) -> io::Result<()> {
        super::private_dir(run_dir)?.write(STATUS, &super::encode(self)?, Durability::Cached)
    }

    pub fn clear(run_dir: &Path) {
        let _ = std::fs::remove_file(run_dir.join(STATUS));
    }

    /// None if no agent runs, or it stands by.
    pub fn current(run_dir: &Path) -> Option<Self> {
        super::decode(&std::fs::read(run_dir.join(STATUS)).ok()?)
            .ok()
            .filter(|_| is_acting(run_dir))
    }
}
