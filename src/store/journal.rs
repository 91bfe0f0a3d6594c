//! The action log: one JSON line on disk before each action, and one after it.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use nix::fcntl::{FallocateFlags, fallocate};
use serde::Serialize;

use crate::kernel::Doing;
use crate::model::{Cause, Finding, NodePath, Outcome, PodRef, Repair};

/// Beyond this the log becomes `actions.log.1`, which replaces the one before.
const ROTATE_AT: u64 = 4 << 20;
/// The log's room on the disk is taken in advance: no repair is made without a record, and a full disk needs repairs.
const RESERVED: i64 = 5 << 20;

#[derive(Serialize)]
pub struct Entry<'a> {
    time: jiff::Timestamp,
    pod: Option<&'a PodRef>,
    cause: Cause,
    path: Option<&'a NodePath>,
    #[serde(flatten)]
    phase: Phase<'a>,
}

#[derive(Serialize)]
#[serde(tag = "phase", rename_all = "lowercase")]
enum Phase<'a> {
    Intent { repair: Option<Repair>, action: String, detail: &'a str },
    Result(&'a Outcome),
}

impl<'a> Entry<'a> {
    pub fn intent(finding: &'a Finding) -> Self {
        let (repair, action) = finding.action().map(|action| (action.repair(), action.summary())).unzip();
        Self::of(finding, Phase::Intent { repair, action: action.unwrap_or_default(), detail: &finding.detail })
    }

    pub fn result(finding: &'a Finding, outcome: &'a Outcome) -> Self {
        Self::of(finding, Phase::Result(outcome))
    }

    /// An operator's `quarantine restore`.
    pub fn restore(pod: &'a PodRef, cause: Cause, from: &'a NodePath, to: &NodePath) -> Self {
        let phase = Phase::Intent { repair: None, action: format!("restore to {to}"), detail: "asked for by hand" };
        Self { time: jiff::Timestamp::now(), pod: Some(pod), cause, path: Some(from), phase }
    }

    fn of(finding: &'a Finding, phase: Phase<'a>) -> Self {
        let (pod, path) = (finding.pod.as_ref(), finding.path.as_ref());
        Self { time: jiff::Timestamp::now(), pod, cause: finding.cause, path, phase }
    }
}

/// Makes the log and takes its room, which is best done before the disk is full.
pub fn create(state_dir: &Path) -> io::Result<()> {
    append(state_dir, [])
}

/// Returns once the intents among `entries` are on disk.
pub fn append<'a>(state_dir: &Path, entries: impl IntoIterator<Item = Entry<'a>>) -> io::Result<()> {
    let (mut lines, mut durable) = (Vec::new(), false);
    for entry in entries {
        durable |= matches!(entry.phase, Phase::Intent { .. });
        lines.extend(super::encode(&entry)?);
        lines.push(b'\n');
    }
    let path = state_dir.join("actions.log");
    let write = || {
        super::private_dir(state_dir)?;
        // The lock is on the folder, since the file gets replaced.
        let folder = File::open(state_dir)?;
        folder.lock()?;
        if path.metadata().is_ok_and(|log| log.len() >= ROTATE_AT) {
            std::fs::rename(&path, state_dir.join("actions.log.1"))?;
        }
        let mut log = File::options().read(true).append(true).create(true).mode(0o600).open(&path)?;
        // Not every filesystem can, and the write tells whether there is room.
        let _ = fallocate(&log, FallocateFlags::FALLOC_FL_KEEP_SIZE, 0, RESERVED);
        let (length, mut last) = (log.metadata()?.len(), [b'\n']);
        log.read_at(&mut last, length.saturating_sub(1))?;
        // A crash or a full disk may have torn the last line.
        log.write_all(if last == [b'\n'] { b"" } else { b"\n" })?;
        log.write_all(&lines)?;
        if length == 0 {
            folder.sync_all()?;
        }
        if durable { log.sync_data() } else { Ok(()) }
    };
    write().doing("write the action log", path.display())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_is_bounded_and_a_torn_line_spoils_no_other() {
        let state = tempfile::tempdir().unwrap();
        let log = state.path().join("actions.log");
        let (pod, path) = (PodRef::default(), NodePath::from("x".repeat(1 << 20)));
        let entry = || [Entry::restore(&pod, Cause::ParkedVolume, &path, &"/to".into())];
        std::fs::write(&log, "{\"torn").unwrap();
        append(state.path(), entry()).unwrap();
        let line: serde_json::Value =
            serde_json::from_str(std::fs::read_to_string(&log).unwrap().lines().nth(1).unwrap()).unwrap();
        assert_eq!((&line["format"], &line["phase"]), (&1.into(), &"intent".into()));
        for _ in 0..20 {
            append(state.path(), entry()).unwrap();
        }
        let size: u64 =
            std::fs::read_dir(state.path()).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
        assert!(size < 2 * ROTATE_AT + (2 << 20), "{size}");
    }
}
