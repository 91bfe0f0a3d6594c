//! One `flock` for each pod orders its repairs and its starts, across processes.

use std::fs::{File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use crate::kernel::{IoContext, presence};
use planner::model::NodePath;

/// What the holders of a pod's lock tell the next.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// The last start, parking or putting back. A plan from before it is void.
    pub changed: Option<SystemTime>,
    /// Volumes that a repair unmounted behind the kubelet's back.
    pub bare: Vec<NodePath>,
}

pub struct PodLock {
    file: File,
    path: PathBuf,
    pub record: Record,
    /// False if someone else kept it throughout the wait.
    pub held: bool,
    /// A RunPodSandbox was in flight when it was taken.
    pub is_starting: bool,
}

impl PodLock {
    pub fn take(run_dir: &Path, uid: &str, wait: Duration) -> io::Result<Self> {
        let path = super::private_dir(&run_dir.join("locks"))?
            .path()
            .join(uid)
            .to_path_buf();
        let deadline = Instant::now() + wait;
        loop {
            let opened = File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .mode(0o600)
                .open(&path);
            let mut file = opened.doing("open", NodePath::from(&path))?;
            let held = match file.try_lock() {
                // It was pruned between the open and the lock.
                Ok(()) if file.metadata()?.nlink() == 0 => continue,
                Ok(()) => true,
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(10));
                    continue;
                }
                Err(TryLockError::WouldBlock) => false,
                Err(TryLockError::Error(error)) => {
                    return Err(error).doing("lock", NodePath::from(&path));
                }
            };
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes)?;
            let record = super::decode(&bytes).unwrap_or_default();
            let is_starting = presence::is_shown(&file)?;
            return Ok(Self {
                file,
                path,
                record,
                held,
                is_starting,
            });
        }
    }

    /// Until this lock is dropped or its process ends, others see a start.
    pub fn announce_start(&self) -> io::Result<()> {
        presence::show(&self.file).doing("lock", NodePath::from(&self.path))
    }

    /// Writes in place, since the lock is on this very file. The padding spares a second step.
    pub fn save(&self) -> io::Result<()> {
        let mut bytes = super::encode(&self.record)?;
        bytes.resize(
            bytes
                .len()
                .max(usize::try_from(self.file.metadata()?.len()).unwrap_or(0)),
            b' ',
        );
        self.file
            .write_all_at(&bytes, 0)
            .doing("write", NodePath::from(&self.path))
    }

    pub fn mark_changed(&mut self) -> io::Result<()> {
        self.record.changed = Some(SystemTime::now());
        self.save()
    }

    /// A time in the future is left from before the clock was set back, and says nothing.
    pub fn changed_since(&self, observed: SystemTime) -> bool {
        self.record
            .changed
            .is_some_and(|changed| observed <= changed && changed <= SystemTime::now())
    }
}

/// False only if it is certain that no repair or start has left a record for the pod.
pub fn may_exist(run_dir: &Path, uid: &str) -> bool {
    let absent = [io::ErrorKind::NotFound, io::ErrorKind::NotADirectory];
    !run_dir
        .join("locks")
        .join(uid)
        .metadata()
        .is_err_and(|error| absent.contains(&error.kind()))
}

/// Removes the locks of pods that are no more.
pub fn prune(run_dir: &Path, is_known: impl Fn(&str) -> bool) {
    for entry in std::fs::read_dir(run_dir.join("locks"))
        .into_iter()
        .flatten()
        .flatten()
    {
        if let Some(uid) = entry.file_name().to_str().filter(|uid| !is_known(uid))
            && let Ok(lock @ PodLock { held: true, .. }) =
                PodLock::take(run_dir, uid, Duration::ZERO)
        {
            let _ = std::fs::remove_file(&lock.path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_start_is_seen_while_it_lasts_and_voids_earlier_plans() {
        let run = tempfile::tempdir().unwrap();
        let take = || PodLock::take(run.path(), "u", Duration::ZERO).unwrap();
        let planned = SystemTime::now();
        let mut start = take();
        start.announce_start().unwrap();
        start.mark_changed().unwrap();
        prune(run.path(), |_| false);
        let meanwhile = take();
        assert!(!meanwhile.held && meanwhile.is_starting);
        drop(start);
        let later = PodLock::take(run.path(), "u", Duration::from_secs(5)).unwrap();
        assert!(later.held && !later.is_starting);
        assert!(
            !take().held && !take().is_starting,
            "another holder is taken for the start"
        );
        assert!(later.changed_since(planned) && !later.changed_since(SystemTime::now()));
    }
}
