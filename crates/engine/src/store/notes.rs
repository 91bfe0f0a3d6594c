//! What the proxy saw of each sandbox and container, kept for its successor and for `explain`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::kernel::Dir;
use crate::kernel::Durability;
use planner::model::{NodePath, StopRecord, is_plain_name};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Note {
    /// The proof that the runtime made this file, once the runtime has forgotten it.
    pub netns: Option<NodePath>,
    pub stop: StopRecord,
}

pub struct Notes {
    /// None for a command that only reads.
    dir: Option<PathBuf>,
    notes: Mutex<HashMap<String, Note>>,
}

impl Notes {
    /// For a command, whose changes stay in its memory.
    pub fn load_read_only(run_dir: &Path) -> Self {
        Self {
            dir: None,
            ..Self::load(run_dir)
        }
    }

    pub fn load(run_dir: &Path) -> Self {
        let path = run_dir.join("tasks");
        let read = |dir: &Dir, name: std::ffi::OsString| {
            let note = super::decode(&dir.read(&name).ok()?).ok()?;
            Some((name.into_string().ok()?, note))
        };
        let notes = Dir::trusted(&path).and_then(|dir| {
            Ok(dir
                .entries()?
                .into_iter()
                .filter_map(|entry| read(&dir, entry.name))
                .collect())
        });
        Self {
            dir: Some(path),
            notes: Mutex::new(notes.unwrap_or_default()),
        }
    }

    pub fn all(&self) -> HashMap<String, Note> {
        self.notes.lock().clone()
    }

    pub fn update(&self, id: &str, change: impl FnOnce(&mut Note)) {
        if !is_plain_name(id) {
            return;
        }
        let mut notes = self.notes.lock();
        let before = notes.remove(id).unwrap_or_default();
        let mut note = before.clone();
        change(&mut note);
        let is_blank = note == Note::default();
        if let Some(path) = self.dir.as_ref().filter(|_| note != before) {
            let saved = super::private_dir(path).and_then(|dir| match is_blank {
                true => dir.remove_file(id),
                false => dir.write(id, &super::encode(&note)?, Durability::Cached),
            });
            if let Err(error) = saved {
                tracing::debug!(%error, "a note is kept in memory only");
            }
        }
        if !is_blank {
            notes.insert(id.into(), note);
        }
    }

    pub fn forget(&self, id: &str) {
        self.update(id, |note| *note = Note::default());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_successor_reads_them_and_a_bad_id_writes_nothing() {
        let run = tempfile::tempdir().unwrap();
        let notes = Notes::load(run.path());
        for id in ["kept", "forgotten", "../escape"] {
            notes.update(id, |note| note.stop.succeeded = true);
        }
        notes.forget("forgotten");
        assert_eq!(
            Notes::load_read_only(run.path())
                .all()
                .keys()
                .collect::<Vec<_>>(),
            ["kept"]
        );
        assert!(!run.path().join("escape").exists());
    }
}
