//! Two locks in the run folder, which tell whether the node has a gate and whether a janitor has taken charge of it.

use std::fs::File;
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::SystemTime;

use crate::kernel::{IoContext, presence};

/// Held by each gate while it guards every pod. It was last written when that began, with no gap since.
const ARMED: &str = "gate.lock";
/// Held by each janitor whose own gate is armed, or that wants none.
const OWNED: &str = "gate-owner.lock";

fn open(run_dir: &Path, name: &str) -> io::Result<File> {
    let path = super::private_dir(run_dir)?.path().join(name);
    File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .mode(0o600)
        .open(&path)
        .doing("open", &path)
}

/// The node counts as guarded until the result is dropped.
pub fn announce_armed(run_dir: &Path) -> io::Result<File> {
    let file = open(run_dir, ARMED)?;
    if !presence::is_shown(&file)? {
        // This sets the time by the clock that dates the kubelet's markers, and needs no room.
        rustix::fs::futimens(&file, &NOW)?;
    }
    presence::show(&file)?;
    Ok(file)
}

const NOW: rustix::fs::Timestamps = {
    let now = rustix::fs::Timespec {
        tv_sec: 0,
        tv_nsec: rustix::fs::UTIME_NOW,
    };
    rustix::fs::Timestamps {
        last_access: now,
        last_modification: now,
    }
};

/// Since when a gate has held every delete. None if none does, or if that cannot be told.
pub fn armed_since(run_dir: &Path) -> Option<SystemTime> {
    let file = File::open(run_dir.join(ARMED)).ok()?;
    presence::is_shown(&file)
        .ok()?
        .then(|| file.metadata().ok()?.modified().ok())?
}

pub struct Ownership(File);

impl Ownership {
    pub fn open(run_dir: &Path) -> io::Result<Self> {
        open(run_dir, OWNED).map(Self)
    }

    /// Until this is dropped, a gate whose janitor has ended is not needed.
    pub fn take(run_dir: &Path) -> io::Result<Self> {
        let ownership = Self::open(run_dir)?;
        presence::show(&ownership.0)?;
        Ok(ownership)
    }

    /// Whether another janitor has taken charge, or the last one has been uninstalled.
    pub fn has_passed_on(&self) -> io::Result<bool> {
        Ok(presence::is_shown(&self.0)? || self.0.metadata()?.nlink() == 0)
    }
}

/// Ends the gates whose janitors have ended. A janitor that is in charge has done so already, and keeps its lock.
pub fn dismiss(run_dir: &Path) -> anyhow::Result<()> {
    let path = run_dir.join(OWNED);
    if File::open(&path)
        .and_then(|file| presence::is_shown(&file))
        .unwrap_or(false)
    {
        return Ok(());
    }
    super::files::remove(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_survives_a_handover_and_not_a_gap() {
        let run = tempfile::tempdir().unwrap();
        let since = || armed_since(run.path());
        assert_eq!(since(), None);
        let old = announce_armed(run.path()).unwrap();
        old.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        let new = announce_armed(run.path()).unwrap();
        drop(old);
        assert_eq!(since(), Some(SystemTime::UNIX_EPOCH));
        drop(new);
        // A child that another test is starting may hold the file for a moment.
        while since().is_some() {}
        let _next = announce_armed(run.path()).unwrap();
        assert!(since() > Some(SystemTime::UNIX_EPOCH));
    }

    #[test]
    fn a_gate_is_relieved_by_a_successor_or_an_uninstall() {
        let run = tempfile::tempdir().unwrap();
        let watched = Ownership::open(run.path()).unwrap();
        assert!(!watched.has_passed_on().unwrap());
        let successor = Ownership::take(run.path()).unwrap();
        assert!(watched.has_passed_on().unwrap());
        dismiss(run.path()).unwrap();
        assert!(run.path().join(OWNED).exists());
        drop(successor);
        // A child that another test is starting may hold the file for a moment.
        while watched.has_passed_on().unwrap() {}
        dismiss(run.path()).unwrap();
        assert!(watched.has_passed_on().unwrap());
    }
}
