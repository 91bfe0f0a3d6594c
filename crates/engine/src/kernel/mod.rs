//! Wraps the system calls that the janitor makes: descriptors, flags, mounts, cgroups and `/proc`. It decides nothing.

pub mod cgroup;
mod dir;
pub mod fanotify;
pub mod flags;
pub mod heap;
pub mod mountinfo;
mod namespace;
pub mod network;
pub mod pod_files;
pub mod presence;
pub mod process;
pub mod project;
pub mod sockets;
pub mod subtree;
pub mod syscall;
pub mod walk;
pub mod watchdog;
pub mod worker;

pub use dir::Durability;
pub use dir::{Dir, Entry, Kind, mount_behind};
pub use namespace::MountNamespace;
pub use worker::{Role, Slot, Workers};

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use nix::errno::Errno;

use planner::model::NodePath;

/// Makes an error name its operation and its path.
pub trait IoContext<T> {
    fn doing(self, operation: &str, what: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn doing(self, operation: &str, what: impl Display) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            io::Error::new(error.kind(), format!("{operation} {what}: {error}"))
        })
    }
}

/// Turns "no such file" into `None`.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// A file of the node's own. None only if it does not exist.
pub fn read_file(path: impl AsRef<Path>) -> io::Result<Option<Vec<u8>>> {
    if_present(std::fs::read(&path)).doing("read", NodePath::from(path.as_ref()))
}

/// The paths in a folder of the node's own. One that does not exist has none.
pub fn list_folder(path: impl AsRef<Path>) -> io::Result<Vec<PathBuf>> {
    let listed = std::fs::read_dir(&path)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    Ok(if_present(listed)
        .doing("list", NodePath::from(path.as_ref()))?
        .unwrap_or_default())
}

/// Runs calls that may be slow off the async thread. A panic in them is an error.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

fn is_any_of(error: &io::Error, errnos: &[Errno]) -> bool {
    error
        .raw_os_error()
        .is_some_and(|code| errnos.contains(&Errno::from_raw(code)))
}
