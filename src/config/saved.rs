//! The copy of the last good config file, for a start that finds the file lost.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Config, DEFAULT_CONFIG, DEFAULT_STATE_DIR};
use crate::kernel::{Dir, if_present};
use crate::store;

#[derive(Serialize, Deserialize)]
struct Record {
    text: String,
}

pub enum Copy {
    Absent,
    Current(String),
    /// The operator may have chosen something else since. The text is empty if it cannot be read.
    Doubtful(String),
}

#[derive(Clone, Debug)]
pub struct Saved {
    folder: PathBuf,
    current: String,
    stale: String,
}

impl Saved {
    /// Only flags decide the place, since `state-dir` is lost along with the file.
    pub fn of(args: &Config) -> Self {
        let path = args.config.as_deref().and_then(|path| std::path::absolute(path).ok());
        let name = match path.filter(|path| path != Path::new(DEFAULT_CONFIG)) {
            Some(path) => format!("last-config-{}", crate::model::fingerprint(path.as_os_str().as_encoded_bytes())),
            None => "last-config".into(),
        };
        let folder = args.state_dir.clone().unwrap_or_else(|| DEFAULT_STATE_DIR.into());
        Self { folder, current: format!("{name}.json"), stale: format!("{name}.stale") }
    }

    pub fn load(&self) -> Copy {
        let read = |name| if_present(fs::read(self.folder.join(name))).transpose();
        let text = |bytes: io::Result<Vec<u8>>| Some(store::decode::<Record>(&bytes.ok()?).ok()?.text);
        match read(&self.current).map(text) {
            Some(Some(text)) => Copy::Current(text),
            Some(None) => Copy::Doubtful(String::new()),
            None => read(&self.stale).map_or(Copy::Absent, |bytes| Copy::Doubtful(text(bytes).unwrap_or_default())),
        }
    }

    /// If this fails, the older copy is marked as stale, which needs no free space.
    pub fn store(&self, text: &str) -> io::Result<()> {
        if matches!(self.load(), Copy::Current(saved) if saved == text) {
            return Ok(());
        }
        let write = || {
            fs::create_dir_all(&self.folder)?;
            Dir::trusted(&self.folder)?.write(&self.current, &store::encode(&Record { text: text.into() })?, true)
        };
        let stale = self.folder.join(&self.stale);
        let written = write();
        if written.is_ok() {
            let _ = fs::remove_file(&stale);
        } else if fs::rename(self.folder.join(&self.current), &stale).is_err() {
            let _ = File::options().append(true).create(true).open(&stale);
        }
        written
    }

    pub fn forget(&self) -> io::Result<()> {
        let remove = |name| if_present(fs::remove_file(self.folder.join(name)));
        remove(&self.current).and_then(|_| remove(&self.stale)).map(drop)
    }
}
