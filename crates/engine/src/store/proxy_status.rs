//! The mode and patience of the running proxy, so that `status` and `explain` say what it will really do, and the calls
//! that it waits for.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::kernel::Durability;
use planner::model::{Mode, PendingCall};

const FILE: &str = "serving.json";

#[derive(Serialize, Deserialize)]
pub struct ProxyStatus {
    /// Only while this socket answers does the record hold.
    pub listen: PathBuf,
    pub mode: Mode,
    pub patience: Duration,
    pub metrics_address: Option<std::net::SocketAddr>,
    /// As of its last sweep. None if it does not tell.
    pub calls: Option<Vec<PendingCall>>,
}

impl ProxyStatus {
    pub fn save(&self, run_dir: &Path) -> io::Result<()> {
        std::fs::create_dir_all(run_dir)?;
        crate::kernel::Dir::trusted(run_dir)?.write(FILE, &super::encode(self)?, Durability::Cached)
    }

    /// None if no proxy runs.
    pub fn current(run_dir: &Path) -> Option<Self> {
        Self::last(run_dir)
            .filter(|proxy| std::os::unix::net::UnixStream::connect(&proxy.listen).is_ok())
    }

    /// The socket of a proxy that may run: the last one's, or else `usual`. systemd keeps it open across restarts.
    pub async fn listening(run_dir: &Path, usual: &Path) -> Option<PathBuf> {
        let is_absent = |error: io::Error| {
            matches!(
                error.kind(),
                ErrorKind::NotFound | ErrorKind::ConnectionRefused
            )
        };
        for socket in Self::last(run_dir)
            .map(|last| last.listen)
            .into_iter()
            .chain([usual.into()])
        {
            if !tokio::net::UnixStream::connect(&socket)
                .await
                .is_err_and(is_absent)
            {
                return Some(socket);
            }
        }
        None
    }

    pub fn last(run_dir: &Path) -> Option<Self> {
        super::decode(&std::fs::read(run_dir.join(FILE)).ok()?).ok()
    }
}
