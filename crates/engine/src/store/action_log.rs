//! The action log: one JSON line on disk before each action, and one after it.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::fcntl::{FallocateFlags, fallocate};
use serde::{Deserialize, Serialize};

use crate::kernel::Durability;
use crate::kernel::{IoContext, read_file};
use planner::model::{Action, Cause, Finding, NodePath, Outcome, PodRef, Repair};

const LOG: &str = "actions.log";
const OVERFLOW: &str = "actions.overflow";
/// A file of its own, since the log gets replaced.
const LOCK: &str = "actions.lock";
/// A writer that is stopped or waits for its disk must not hold up a repair for longer.
const LOCK_WAIT: Duration = Duration::from_secs(1);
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
    by: &'static str,
    #[serde(flatten)]
    phase: Phase<'a>,
}

#[derive(Serialize)]
#[serde(tag = "phase", rename_all = "lowercase")]
enum Phase<'a> {
    Intent {
        repair: Option<Repair>,
        action: String,
        detail: &'a str,
        item: Option<String>,
    },
    Result(&'a Outcome),
}

impl<'a> Entry<'a> {
    pub fn intent(finding: &'a Finding) -> Self {
        let (repair, action) = finding
            .action()
            .map(|action| (action.repair(), action.summary()))
            .unzip();
        let item = finding
            .action()
            .and_then(Action::item)
            .map(ToString::to_string);
        Self::of(
            finding,
            Phase::Intent {
                repair,
                action: action.unwrap_or_default(),
                detail: &finding.detail,
                item,
            },
        )
    }

    pub fn result(finding: &'a Finding, outcome: &'a Outcome) -> Self {
        Self::of(finding, Phase::Result(outcome))
    }

    fn of(finding: &'a Finding, phase: Phase<'a>) -> Self {
        Self::new(
            finding.pod.as_ref(),
            finding.cause,
            finding.path.as_ref(),
            phase,
        )
    }

    fn new(
        pod: Option<&'a PodRef>,
        cause: Cause,
        path: Option<&'a NodePath>,
        phase: Phase<'a>,
    ) -> Self {
        Self {
            time: jiff::Timestamp::now(),
            pod,
            cause,
            path,
            by: "",
            phase,
        }
    }
}

/// An item of `quarantine list` that an operator moves.
pub struct Item<'a> {
    pub id: &'a str,
    pub pod: &'a PodRef,
    pub cause: Cause,
    pub path: &'a NodePath,
}

/// An action, read back with its outcome. The names stay text, since a later version may have written them.
#[derive(Serialize, Deserialize)]
pub struct Logged {
    pub time: jiff::Timestamp,
    pub pod: Option<PodRef>,
    pub cause: String,
    path: Option<String>,
    /// `proxy`, `agent` or `command`.
    pub by: Option<String>,
    pub repair: Option<String>,
    pub action: Option<String>,
    pub detail: Option<String>,
    /// Its ID in the quarantine.
    pub item: Option<String>,
    /// None if it was cut short, or is under way.
    pub outcome: Option<String>,
    pub reason: Option<String>,
}

#[derive(Clone)]
pub struct ActionLog {
    state_dir: PathBuf,
    /// Where the lines wait while the state folder is full.
    overflow_dir: PathBuf,
    by: &'static str,
}

impl ActionLog {
    /// The folder of the proxy's `socket` is in memory on any usual node, and so has room when the disks have none.
    pub fn new(state_dir: &Path, socket: &Path) -> Self {
        Self {
            state_dir: state_dir.into(),
            overflow_dir: socket.parent().unwrap_or(socket).into(),
            by: "command",
        }
    }

    /// Names the writer in each line.
    pub fn by(self, by: &'static str) -> Self {
        Self { by, ..self }
    }

    /// Makes an operator's move, with its intent on disk before it and its result after it.
    pub fn around(
        &self,
        item: &Item,
        action: String,
        work: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let entry = |phase| {
            [Entry::new(
                Some(item.pod),
                item.cause,
                Some(item.path),
                phase,
            )]
        };
        self.append(entry(Phase::Intent {
            repair: None,
            action,
            detail: "Asked for by hand",
            item: Some(item.id.into()),
        }))?;
        let result = work();
        let outcome = result.as_ref().map_or_else(
            |error| Outcome::Failed(error.to_string()),
            |()| Outcome::Done,
        );
        let _ = self.append([Entry::new(
            Some(item.pod),
            item.cause,
            Some(item.path),
            Phase::Result(&outcome),
        )]);
        result
    }

    /// Makes the log and takes its room, which is best done before the disk is full.
    pub fn create(&self) -> io::Result<()> {
        self.write(&[], Durability::Cached)
    }

    /// Returns once the intents among `entries` are on disk.
    pub fn append<'a>(&self, entries: impl IntoIterator<Item = Entry<'a>>) -> io::Result<()> {
        let mut lines = Vec::new();
        let mut durability = Durability::Cached;
        for entry in entries {
            if matches!(entry.phase, Phase::Intent { .. }) {
                durability = Durability::Synced;
            }
            lines.extend(super::encode(&Entry {
                by: self.by,
                ..entry
            })?);
            lines.push(b'\n');
        }
        match self.write(&lines, durability) {
            Err(full) if super::is_full(&full) => {
                let overflow = std::fs::create_dir_all(&self.overflow_dir)
                    .and_then(|()| Writer::of(&self.overflow_dir));
                overflow
                    .and_then(|overflow| overflow.append(OVERFLOW, &lines, Durability::Cached))
                    .map_err(|_| full)
            }
            written => written,
        }
    }

    /// Oldest first. A line that a crash has cut short is left out.
    pub fn read(&self) -> io::Result<Vec<Logged>> {
        let mut actions = Vec::<Logged>::new();
        for (folder, name) in [(&self.state_dir, LOG), (&self.overflow_dir, OVERFLOW)] {
            let [older, newer] =
                [format!("{name}.1"), name.into()].map(|name| read_file(folder.join(name)));
            let lines = [older?.unwrap_or_default(), newer?.unwrap_or_default()].join(&b'\n');
            for line in lines
                .split(|byte| *byte == b'\n')
                .filter_map(|line| super::decode::<Logged>(line).ok())
            {
                let is_its = |it: &&mut Logged| {
                    (&it.pod, &it.cause, &it.path) == (&line.pod, &line.cause, &line.path)
                };
                if line.outcome.is_none() {
                    actions.push(line);
                } else if let Some(intent) = actions
                    .iter_mut()
                    .rev()
                    .filter(|it| it.outcome.is_none())
                    .find(is_its)
                {
                    intent.outcome = line.outcome;
                    intent.reason = line.reason;
                }
            }
        }
        Ok(actions)
    }

    /// Whether lines wait for room in the state folder.
    pub fn has_overflow(&self) -> bool {
        self.overflow_dir.join(OVERFLOW).exists()
    }

    fn write(&self, lines: &[u8], durability: Durability) -> io::Result<()> {
        let write = || {
            super::private_dir(&self.state_dir)?;
            let writer = Writer::of(&self.state_dir)?;
            if writer.is_alone() && self.has_overflow() {
                self.take_overflow(&writer)?;
            }
            writer.append(LOG, lines, durability)
        };
        write().doing("write the action log", self.state_dir.join(LOG).display())
    }

    fn take_overflow(&self, writer: &Writer) -> io::Result<()> {
        let overflow = (self.state_dir != self.overflow_dir)
            .then(|| Writer::of(&self.overflow_dir))
            .transpose()?;
        if overflow
            .as_ref()
            .is_some_and(|overflow| !overflow.is_alone())
        {
            return Ok(());
        }
        for file in
            [format!("{OVERFLOW}.1"), OVERFLOW.into()].map(|name| self.overflow_dir.join(name))
        {
            if let Some(lines) = read_file(&file)? {
                writer.append(LOG, &lines, Durability::Synced)?;
                std::fs::remove_file(file)?;
            }
        }
        Ok(())
    }
}

/// Writes the logs in one folder. If it did not get the lock it only appends, which harms no other writer's lines.
struct Writer<'a> {
    folder: &'a Path,
    lock: Option<File>,
}

impl<'a> Writer<'a> {
    fn of(folder: &'a Path) -> io::Result<Self> {
        Ok(Self {
            folder,
            lock: super::files::lock(&folder.join(LOCK), LOCK_WAIT)?,
        })
    }

    fn is_alone(&self) -> bool {
        self.lock.is_some()
    }

    fn append(&self, name: &str, lines: &[u8], durability: Durability) -> io::Result<()> {
        let path = self.folder.join(name);
        if self.is_alone() && path.metadata().is_ok_and(|log| log.len() >= ROTATE_AT) {
            std::fs::rename(&path, self.folder.join(format!("{name}.1")))?;
        }
        let mut log = File::options()
            .read(true)
            .append(true)
            .create(true)
            .mode(0o600)
            .open(&path)?;
        if name == LOG {
            // Not every filesystem can, and the write tells whether there is room.
            let _ = fallocate(&log, FallocateFlags::FALLOC_FL_KEEP_SIZE, 0, RESERVED);
        }
        let length = log.metadata()?.len();
        let mut last = [b'\n'];
        log.read_at(&mut last, length.saturating_sub(1))?;
        // A crash may have torn the last line.
        let written = log
            .write_all(if last == [b'\n'] { b"" } else { b"\n" })
            .and_then(|()| log.write_all(lines));
        if written.is_err() && self.is_alone() {
            // The lines are written again elsewhere, so none of them may stay.
            let _ = log.set_len(length);
        }
        written?;
        if length == 0 {
            File::open(self.folder)?.sync_all()?;
        }
        match durability {
            Durability::Synced => log.sync_data(),
            Durability::Cached => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_lines_stay_readable() {
        let state = tempfile::tempdir().unwrap();
        let head = r#"{"format":1,"time":"2026-01-02T03:04:05Z","pod":null,"cause":"leftover-lease","path":"/a""#;
        let intent = r#""phase":"intent","repair":"leases","action":"release","detail":"why"}"#;
        let lines =
            format!("{head},{intent}\n{head},\"phase\":\"result\",\"outcome\":\"done\"}}\n");
        std::fs::write(state.path().join(LOG), lines).unwrap();
        let [action] = &ActionLog::new(state.path(), &state.path().join("socket"))
            .read()
            .unwrap()[..]
        else {
            panic!()
        };
        assert_eq!(
            (
                &action.by,
                action.detail.as_deref(),
                action.outcome.as_deref()
            ),
            (&None, Some("why"), Some("done"))
        );
    }

    #[test]
    fn the_log_is_bounded_and_a_torn_line_spoils_no_other() {
        let state = tempfile::tempdir().unwrap();
        let log = state.path().join("actions.log");
        let action_log = ActionLog::new(state.path(), &state.path().join("socket"));
        let pod = PodRef::default();
        let path = NodePath::from("x".repeat(1 << 20));
        let intent = || Phase::Intent {
            repair: None,
            action: String::new(),
            detail: "",
            item: None,
        };
        let entry = || {
            [Entry::new(
                Some(&pod),
                Cause::ParkedVolume,
                Some(&path),
                intent(),
            )]
        };
        std::fs::write(&log, "{\"torn").unwrap();
        action_log.append(entry()).unwrap();
        let line: serde_json::Value = serde_json::from_str(
            std::fs::read_to_string(&log)
                .unwrap()
                .lines()
                .nth(1)
                .unwrap(),
        )
        .unwrap();
        assert_eq!(
            (&line["format"], &line["phase"]),
            (&1.into(), &"intent".into())
        );
        for _ in 0..20 {
            action_log.append(entry()).unwrap();
        }
        let size: u64 = std::fs::read_dir(state.path())
            .unwrap()
            .map(|file| file.unwrap().metadata().unwrap().len())
            .sum();
        assert!(size < 2 * ROTATE_AT + (2 << 20), "{size}");
    }

    #[test]
    fn no_lock_that_another_holds_keeps_a_line_from_the_log() {
        use std::os::unix::fs::MetadataExt;
        let state = tempfile::tempdir().unwrap();
        let log = ActionLog::new(state.path(), &state.path().join("socket"));
        let item = Item {
            id: "id",
            pod: &PodRef::default(),
            cause: Cause::ParkedVolume,
            path: &NodePath::default(),
        };
        let folder = File::open(state.path()).unwrap();
        folder.lock().unwrap();
        let stopped_writer = super::super::files::lock(&state.path().join(LOCK), Duration::ZERO)
            .unwrap()
            .unwrap();
        assert_eq!(
            stopped_writer.metadata().unwrap().mode() & 0o077,
            0,
            "other users can open the lock"
        );
        log.around(&item, "move".into(), || Ok(())).unwrap();
        assert_eq!(log.read().unwrap()[0].outcome.as_deref(), Some("done"));
    }
}
