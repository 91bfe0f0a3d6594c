//! The copy of the last good config file, for a start that finds the file lost.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Config, DEFAULT_CONFIG, DEFAULT_STATE_DIR, run_dir};
use crate::kernel::Durability;
use crate::kernel::if_present;
use crate::store;
use planner::model::fingerprint;

#[derive(Serialize, Deserialize)]
struct Record {
    text: String,
}

pub enum Saved {
    /// Nothing shows that there ever was a config file.
    Never,
    Text(String),
    /// There was a config file, and its text is not known.
    Lost,
}

pub struct SavedConfig {
    state_dir: PathBuf,
    /// Tells the config files of one node apart.
    suffix: String,
}

impl SavedConfig {
    /// Only flags decide the place, since `state-dir` is lost along with the file.
    pub fn of(args: &Config) -> Self {
        let path = std::path::absolute(args.config_path()).unwrap_or_default();
        let suffix = if args.pod.is_some() {
            "-agent".into()
        } else if path == Path::new(DEFAULT_CONFIG) {
            String::new()
        } else {
            format!("-{}", fingerprint(path.as_os_str().as_encoded_bytes()))
        };
        Self {
            state_dir: args
                .state_dir
                .clone()
                .unwrap_or_else(|| DEFAULT_STATE_DIR.into()),
            suffix,
        }
    }

    pub fn load(&self) -> Saved {
        match fs::read(self.copy()).and_then(|bytes| store::decode::<Record>(&bytes)) {
            Ok(record) => Saved::Text(record.text),
            Err(_) if self.files().any(|file| file.try_exists().unwrap_or(true)) => Saved::Lost,
            Err(_) => Saved::Never,
        }
    }

    pub fn store(&self, text: &str) -> io::Result<()> {
        let written = self.write(text);
        if written.is_err() {
            // The older copy may allow more than the operator does now. Emptying it needs no free space.
            let _ = File::create(self.copy());
        }
        let _ = fs::create_dir_all(run_dir(&self.state_dir));
        for marker in self.markers() {
            // Either one is enough, and so is the copy.
            let _ = File::create(marker);
        }
        written
    }

    pub fn forget(&self) -> io::Result<()> {
        self.files()
            .try_for_each(|file| if_present(fs::remove_file(file)).map(drop))
    }

    fn write(&self, text: &str) -> io::Result<()> {
        if matches!(self.load(), Saved::Text(saved) if saved == text) {
            return Ok(());
        }
        let record = store::encode(&Record { text: text.into() })?;
        store::private_dir(&self.state_dir)?.write(self.name(), &record, Durability::Synced)
    }

    fn name(&self) -> String {
        format!("last-config{}.json", self.suffix)
    }

    fn copy(&self) -> PathBuf {
        self.state_dir.join(self.name())
    }

    /// Empty files which say that there was a config file. One outlives a reboot, and one the state folder.
    fn markers(&self) -> [PathBuf; 2] {
        [&self.state_dir, &run_dir(&self.state_dir)]
            .map(|folder| folder.join(format!("had-config{}", self.suffix)))
    }

    /// Version 0.1.0 may have left its copy under the name `.stale`.
    fn files(&self) -> impl Iterator<Item = PathBuf> {
        [self.copy(), self.copy().with_extension("stale")]
            .into_iter()
            .chain(self.markers())
    }
}
