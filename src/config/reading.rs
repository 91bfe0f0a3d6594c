//! Reads the config file, and decides whether to trust it. A file that is missing, empty or half written must not
//! switch repairs on.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use super::values::Config;
use crate::model::Mode;

/// A file that changed less than this long ago may still grow.
pub const SETTLES_IN: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct LoadedConfig {
    pub text: String,
    pub file: Config,
}

#[derive(Debug, thiserror::Error)]
pub enum ConfigProblem {
    #[error("is missing")]
    Missing(io::Error),
    #[error("cannot be read ({0})")]
    Unreadable(io::Error),
    #[error("holds no settings")]
    Empty,
    #[error("has an error ({0:#})")]
    Invalid(anyhow::Error),
    #[error("{0}")]
    Partial(&'static str, Box<Config>),
    #[error("has only just changed")]
    Fresh(Box<Config>),
}

pub fn read(path: &Path, last: Option<&LoadedConfig>) -> Result<LoadedConfig, ConfigProblem> {
    let bytes = fs::read(path).map_err(|error| match error.kind() {
        ErrorKind::NotFound => ConfigProblem::Missing(error),
        _ => ConfigProblem::Unreadable(error),
    })?;
    let file = Config::parse(&bytes).map_err(ConfigProblem::Invalid)?;
    if file == Config::default() {
        return Err(ConfigProblem::Empty);
    }
    let text = String::from_utf8_lossy(&bytes).into_owned();
    let Some(last) = last.filter(|last| file.allows_more_than(&last.file) || file.places() != last.file.places())
    else {
        return Ok(LoadedConfig { text, file });
    };
    let partial = if last.file.mode == Some(Mode::Observe) && file.mode.is_none() {
        Some("no longer names a mode (to leave observe mode, write `mode = \"repair\"`)")
    } else if last.text.starts_with(&text) {
        Some("looks cut short (if its end was removed on purpose, add a comment as its last line)")
    } else {
        has_a_writer(path).then_some("is still open for writing")
    };
    // This comes last, so that it also sees a writer that finished during the checks above.
    let changed = fs::metadata(path).and_then(|file| file.modified()).map_err(ConfigProblem::Unreadable)?;
    match partial {
        _ if changed.elapsed().unwrap_or_else(|ahead| ahead.duration()) < SETTLES_IN => {
            Err(ConfigProblem::Fresh(file.into()))
        }
        Some(why) => Err(ConfigProblem::Partial(why, file.into())),
        None => Ok(LoadedConfig { text, file }),
    }
}

/// Only the links are looked at: what they lead to may be on a mount that hangs.
fn has_a_writer(path: &Path) -> bool {
    let (Ok(path), Ok(processes)) = (path.canonicalize(), fs::read_dir("/proc")) else { return true };
    let descriptors = processes.flatten().filter_map(|process| fs::read_dir(process.path().join("fd")).ok());
    (descriptors.flatten().flatten())
        .filter(|link| fs::read_link(link.path()).is_ok_and(|target| target == path))
        .any(|link| link.metadata().is_ok_and(|link| link.mode() & 0o200 != 0))
}
