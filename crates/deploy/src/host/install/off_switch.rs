//! Lowers the mode in the config file, which the running proxy reloads. It checks nothing and restarts nothing, so it
//! works on a node in any state, even while an installation is under way.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use parking_lot::Mutex;

use super::{config, copies, undo};
use engine::config::{Config, DEFAULT_CONFIG};
use engine::kernel::if_present;
use engine::store::files;
use engine::store::install::{INSTALL_RECORD, InstallRecord};
use planner::model::Mode;

/// Held while this process rewrites the config file or its copies.
pub(super) static FILES: Mutex<()> = Mutex::new(());

/// Returns whether the file had a higher mode. It is an error if the file is missing or does not parse.
pub fn lower_to(max: Mode) -> Result<bool> {
    let _files = FILES.lock();
    let was_higher = lower_file(DEFAULT_CONFIG.as_ref(), max)?;
    let was_higher = was_higher.with_context(|| format!("{DEFAULT_CONFIG} is missing"))?;
    lower_record(INSTALL_RECORD.as_ref(), max)?;
    // A revert must not bring the higher mode back. It renames the folder, which a write by path would make again.
    if let Some(handle) = if_present(File::open(undo::UNDO))? {
        let folder = PathBuf::from(format!("/proc/self/fd/{}", handle.as_raw_fd()));
        for part in ["saved", "written"] {
            lower_file(&copies::part_of(&folder, DEFAULT_CONFIG, part), max)?;
        }
        lower_record(&copies::part_of(&folder, INSTALL_RECORD, "saved"), max)?;
    }
    Ok(was_higher)
}

/// None if the mode is low enough.
fn lowered(text: &str, max: Mode) -> Result<Option<String>> {
    let mode = config::parse(text)?
        .remove("mode")
        .map(|mode| mode.try_into());
    let mode: Mode = mode.transpose()?.unwrap_or_default();
    let args = Config {
        mode: Some(max),
        ..Config::default()
    };
    (mode > max)
        .then(|| config::with_flags(text, &args))
        .transpose()
}

/// None if there is no such file.
fn lower_file(path: &Path, max: Mode) -> Result<Option<bool>> {
    let Some(text) = files::read_text(path)? else {
        return Ok(None);
    };
    let new = lowered(&text, max)?;
    if let Some(new) = &new {
        files::write(path, new.as_bytes(), 0o644)?;
    }
    Ok(Some(new.is_some()))
}

/// By the record's copy, `uninstall` knows a config file that nobody else has written.
fn lower_record(path: &Path, max: Mode) -> Result<()> {
    let Some(bytes) = files::read(path)? else {
        return Ok(());
    };
    let mut record: InstallRecord = serde_json::from_slice(&bytes)?;
    let own = record.own_config.as_deref().filter(|_| record.format == 1);
    if let Some(new) = own.map(|text| lowered(text, max)).transpose()?.flatten() {
        record.own_config = Some(new);
        files::write(path, &serde_json::to_vec_pretty(&record)?, 0o600)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_only_ever_lowers_and_keeps_the_rest() {
        let to = |text, max| lowered(text, max).unwrap();
        let forced = "# ours\nmode = 'FORCE'\n[repairs]\nthaw = false\n";
        assert_eq!(
            to(forced, Mode::Repair),
            Some(forced.replace("'FORCE'", "\"repair\""))
        );
        assert_eq!(to("mode = 'observe'", Mode::Repair), None);
        assert_eq!(
            to("patience = '1s'", Mode::Observe).unwrap(),
            "mode = \"observe\"\npatience = '1s'"
        );
        assert!(lowered("mode = ", Mode::Observe).is_err());
    }
}
