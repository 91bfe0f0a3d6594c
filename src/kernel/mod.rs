//! The one seam to the kernel: descriptors, flags, mounts and `/proc`.

pub mod cgroup;
mod dir;
pub mod flags;
pub mod heap;
pub mod mountinfo;
mod namespace;
pub mod network;
mod newest_mount;
pub mod pod_files;
pub mod process;
mod socket;
pub mod walk;
pub mod worker;

pub use dir::{Dir, Entry, Kind};
pub use namespace::MountNamespace;
pub use newest_mount::newest_mount;
pub use socket::Socket;

use std::fmt::Display;
use std::io;

/// Makes an error name its operation and its path.
pub trait Doing<T> {
    fn doing(self, operation: &str, what: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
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
