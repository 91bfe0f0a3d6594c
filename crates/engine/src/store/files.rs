//! Small files that are replaced whole or not at all, and lock files.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::kernel::if_present;

/// The file's bytes, or `None` if it does not exist.
pub fn read(path: impl AsRef<Path>) -> Result<Option<Vec<u8>>> {
    if_present(fs::read(&path)).with_context(|| format!("cannot read {}", path.as_ref().display()))
}

pub fn read_text(path: impl AsRef<Path>) -> Result<Option<String>> {
    let text = read(&path)?.map(String::from_utf8).transpose();
    text.with_context(|| format!("{} is not UTF-8", path.as_ref().display()))
}

pub fn read_json<T: DeserializeOwned>(path: &str) -> Result<Option<T>> {
    read(path)?
        .map(|bytes| serde_json::from_slice(&bytes))
        .transpose()
        .with_context(|| format!("{path} is damaged"))
}

/// Replaces the file durably. One that exists keeps its owner and mode, and a new one gets `mode`.
pub fn write(path: impl AsRef<Path>, content: &[u8], mode: u32) -> Result<()> {
    let path = path.as_ref();
    write_like(path, content, mode, path)
}

/// As [`write`], with the owner and mode of `model`.
pub fn write_like(path: &Path, content: &[u8], mode: u32, model: &Path) -> Result<()> {
    let folder = path.parent().context("a file's path is needed")?;
    // By thread, so that two threads can write to one folder.
    let draft = folder.join(format!(".cri-janitor-{}.draft", nix::unistd::gettid()));
    let replace = || {
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(folder)?;
        let mut file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&draft)?;
        let model = fs::metadata(model).ok();
        if let Some(model) = &model {
            fchown(&file, Some(model.uid()), Some(model.gid()))?;
        }
        file.set_permissions(Permissions::from_mode(
            model.map_or(mode, |model| model.mode()),
        ))?;
        file.write_all(content)?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        File::open(folder)?.sync_all()
    };
    replace()
        .inspect_err(|_| _ = fs::remove_file(&draft))
        .with_context(|| format!("cannot write {}", path.display()))
}

pub fn write_json(path: &str, value: &impl Serialize) -> Result<()> {
    write(path, &serde_json::to_vec_pretty(value)?, 0o644)
}

/// A file that is already gone is no error.
pub fn remove(path: impl AsRef<Path>) -> Result<()> {
    if_present(fs::remove_file(&path))
        .map(drop)
        .with_context(|| format!("cannot remove {}", path.as_ref().display()))
}

/// Locks a file that only its owner can open. Any user could lock a folder, or a file that all may read.
/// None if another process kept the lock throughout the wait.
pub fn lock(path: &Path, wait: Duration) -> io::Result<Option<File>> {
    let flags = nix::libc::O_NOFOLLOW | nix::libc::O_NONBLOCK;
    let file = File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .custom_flags(flags)
        .open(path)?;
    let deadline = Instant::now() + wait;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(Some(file)),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(2))
            }
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replaced_file_keeps_its_mode_and_no_draft_stays() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/file");
        write(&path, b"one", 0o640).unwrap();
        write(&path, b"two", 0o777).unwrap();
        assert_eq!(read(&path).unwrap().unwrap(), b"two");
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o640);
        assert!(write(folder.path().join("new"), b"over a folder", 0o600).is_err());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
