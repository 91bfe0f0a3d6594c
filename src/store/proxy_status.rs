//! The mode and patience of the running proxy, so that `status` and `explain` say what it will really do, and the calls
//! that it waits for.

use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::{Mode, PendingCall};

const FILE: &str = "serving.json";

#[derive(Serialize, Deserialize)]
pub struct ProxyStatus {
    /// Only while this socket answers does the record hold.
    pub listen: std::path::PathBuf,
    pub mode: Mode,
    pub patience: Duration,
    pub metrics_address: Option<std::net::SocketAddr>,
    /// As of its last sweep. None if it does not tell.
    pub calls: Option<Vec<PendingCall>>,
}

impl ProxyStatus {
    pub fn save(&self, run_dir: &Path) -> std::io::Result<()> {
        std::fs::create_dir_all(run_dir)?;
        crate::kernel::Dir::trusted(run_dir)?.write(FILE, &super::encode(self)?, false)
    }

    /// None if no proxy runs.
    pub fn current(run_dir: &Path) -> Option<Self> {
        Self::last(run_dir).filter(|proxy| std::os::unix::net::UnixStream::connect(&proxy.listen).is_ok())
    }

    pub fn last(run_dir: &Path) -> Option<Self> {
        super::decode(&std::fs::read(run_dir.join(FILE)).ok()?).ok()
    }
}
