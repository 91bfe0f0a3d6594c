//! What `revert.sh` needs to undo the change of one file, and no change that someone else made to it.
//!
//! `NAME.path` has the path, `NAME.saved` the old content and `NAME.written` the new; a missing one stands for no
//! file. `NAME.sed` takes the change out of a file that is no longer as it was written. With no such script, the saved
//! copy goes back whatever is there: that is for the binary, which may be ruined, and for the install record.

use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::config;
use super::plan::Plan;
use engine::config::DEFAULT_CONFIG;
use engine::kubelet::endpoint_of;
use engine::store::files;
use engine::store::install::{INSTALL_RECORD, InstallRecord};
use planner::model::Mode;

struct Entry {
    name: PathBuf,
    path: PathBuf,
}

impl Entry {
    fn new(folder: &Path, path: &Path) -> Self {
        Self {
            name: folder.join(planner::model::fingerprint(path.as_os_str().as_bytes())),
            path: path.into(),
        }
    }

    fn read(&self, part: &str) -> Result<Option<Vec<u8>>> {
        files::read(self.name.with_extension(part))
    }

    fn write(&self, part: &str, content: Option<&[u8]>) -> Result<()> {
        let path = self.name.with_extension(part);
        content.map_or_else(
            || files::remove(&path),
            |content| files::write(&path, content, 0o600),
        )
    }

    fn is_ours_alone(&self) -> bool {
        self.path == Path::new(INSTALL_RECORD) || self.path.ends_with("cri-janitor")
    }

    /// On a trial that is already open the oldest copy stays, and the latest change is undone first.
    fn add(&self, new: Option<&[u8]>, undo: impl Fn(&[u8]) -> String) -> Result<()> {
        let now = files::read(&self.path)?;
        let is_new = self.read("path")?.is_none();
        if let (true, Some(now)) = (is_new, &now) {
            files::write_like(&self.name.with_extension("saved"), now, 0o600, &self.path)?;
        }
        if !self.is_ours_alone() {
            // A file that the installation made is removed whole or stays whole.
            let saved = self.read("saved")?;
            let script = now
                .as_deref()
                .filter(|_| saved.is_some())
                .map(undo)
                .unwrap_or_default();
            self.write(
                "sed",
                Some(&[script.into_bytes(), self.read("sed")?.unwrap_or_default()].concat()),
            )?;
            // Otherwise the new content holds someone else's change, which the copy lacks.
            if now == saved || now == self.read("written")? {
                self.write("written", new)?;
            }
        }
        self.write("path", Some(self.path.as_os_str().as_bytes()))
    }
}

/// Where the folder keeps a part of what it knows of the file, such as `saved`.
pub fn part_of(folder: &Path, path: &str, part: &str) -> PathBuf {
    Entry::new(folder, path.as_ref()).name.with_extension(part)
}

pub fn record(folder: &Path, plan: &Plan) -> Result<()> {
    let listen = &plan.settings.listen;
    let runtime_socket = &plan.settings.runtime_socket;
    files::write(folder.join("listen"), listen.as_os_str().as_bytes(), 0o600)?;
    files::write(folder.join("unit"), plan.kubelet_unit.as_bytes(), 0o600)?;
    for change in &plan.changes {
        let new = change.content.as_deref();
        Entry::new(folder, &change.path).add(new, |old| {
            keys_back(&change.path, old, new.unwrap_or_default())
        })?;
    }
    for edit in &plan.kubelet_edits {
        Entry::new(folder, &edit.path).add(Some(edit.after.as_bytes()), |_| {
            endpoint_back(listen, runtime_socket)
        })?;
    }
    Ok(())
}

/// Adds what a list in format 1 lacks: it has only the copies.
pub fn complete(folder: &Path) -> Result<()> {
    if files::read(folder.join("format"))?.is_none_or(|format| format != b"1\n") {
        return Ok(());
    }
    let Some(record) = InstallRecord::load()? else {
        return Ok(());
    };
    let changed = |path: &Path| fs::metadata(path).and_then(|file| file.modified()).ok();
    let applied = changed(&folder.join("applied"));
    for name in fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))? {
        let name = name?.path();
        let Some(path) = name
            .extension()
            .filter(|part| *part == "path")
            .map(|_| fs::read(&name))
        else {
            continue;
        };
        let entry = Entry::new(folder, Path::new(&std::ffi::OsString::from_vec(path?)));
        if entry.is_ours_alone() {
            continue;
        }
        let (written, script) = match record
            .kubelet_edits
            .iter()
            .find(|edit| edit.path == entry.path)
        {
            Some(edit) => (
                Some(edit.after.clone().into_bytes()),
                endpoint_back(&record.listen, &record.runtime_socket),
            ),
            None if applied.is_some() && changed(&entry.path) > applied => {
                let back = |old: Vec<u8>| {
                    keys_back(&entry.path, &old, likely_written(&old, &record).as_bytes())
                };
                let script = entry.read("saved")?.map(back);
                (None, script.unwrap_or_default())
            }
            None => {
                let saved = entry.read("saved")?;
                let now = files::read(&entry.path)?;
                let script = saved
                    .zip(now.as_ref())
                    .map(|(old, new)| keys_back(&entry.path, &old, new));
                (now, script.unwrap_or_default())
            }
        };
        entry.write("written", written.as_deref())?;
        entry.write("sed", Some(script.as_bytes()))?;
    }
    files::write(
        folder.join("listen"),
        record.listen.as_os_str().as_bytes(),
        0o600,
    )?;
    files::write(folder.join("format"), b"2\n", 0o600)
}

/// The lines that an installation may have put into a config file whose text it did not record. Any mode above the old
/// one counts, since a revert must not leave the proxy doing more than before.
fn likely_written(old: &[u8], record: &InstallRecord) -> String {
    let old = config::parse(&String::from_utf8_lossy(old)).ok();
    let mode: Mode = old
        .and_then(|old| old.get("mode")?.clone().try_into().ok())
        .unwrap_or_default();
    let modes = [Mode::Repair, Mode::Force]
        .into_iter()
        .filter(|each| *each > mode);
    let endpoint = format!(
        "runtime-endpoint = \"{}\"\n",
        endpoint_of(&record.runtime_socket)
    );
    let guess = || {
        modes
            .map(|mode| format!("mode = \"{mode}\"\n"))
            .chain([endpoint])
            .collect()
    };
    record.own_config.clone().unwrap_or_else(guess)
}

fn endpoint_back(listen: &Path, runtime_socket: &Path) -> String {
    let proxy = endpoint_of(listen);
    let runtime = endpoint_of(runtime_socket);
    format!(
        "s/{}/{}/g\n",
        escaped(&proxy, PATTERN),
        escaped(&runtime, REPLACEMENT)
    )
}

/// Puts back each key of the config file whose line is still as it was written.
fn keys_back(path: &Path, old: &[u8], new: &[u8]) -> String {
    let settings = |text: &[u8]| -> Vec<(String, String)> {
        let key = |line: &str| {
            let (key, value) = line
                .trim_end()
                .parse::<toml::Table>()
                .ok()?
                .into_iter()
                .next()?;
            value.is_str().then(|| (key, line.to_owned()))
        };
        String::from_utf8_lossy(text)
            .trim_start_matches('\u{feff}')
            .split('\n')
            .filter_map(key)
            .collect()
    };
    let old = settings(old);
    let command = |(key, line): (String, String)| {
        let pattern = format!("^\\(\u{feff}\\)*{}$", escaped(&line, PATTERN));
        match old.iter().find(|(same, _)| *same == key) {
            Some((_, before)) => format!("s/{pattern}/{}/\n", escaped(before, REPLACEMENT)),
            None => format!("/{pattern}/d\n"),
        }
    };
    let is_set_here =
        |setting: &(String, String)| path == Path::new(DEFAULT_CONFIG) && !old.contains(setting);
    settings(new)
        .into_iter()
        .filter(is_set_here)
        .map(command)
        .collect()
}

const PATTERN: &str = r"\/.*[^$";
const REPLACEMENT: &str = r"\/&";

fn escaped(text: &str, special: &str) -> String {
    text.chars()
        .flat_map(|each| {
            special
                .contains(each)
                .then_some('\\')
                .into_iter()
                .chain([each])
        })
        .collect()
}
