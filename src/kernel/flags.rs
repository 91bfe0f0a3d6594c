//! The immutable and append-only flags, which stop even root from deleting or renaming a file.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use nix::libc::{c_int, c_long};

/// `FS_IMMUTABLE_FL | FS_APPEND_FL`
const PINNING: c_int = 0x10 | 0x20;

// The request numbers are defined with a long, but the kernel reads and writes an int.
nix::ioctl_read_bad!(get_flags, nix::request_code_read!(b'f', 1, size_of::<c_long>()), c_int);
nix::ioctl_write_ptr_bad!(set_flags, nix::request_code_write!(b'f', 2, size_of::<c_long>()), c_int);

/// A file's flags as they were before [`unpin`].
pub struct Unpinned {
    file: File,
    flags: c_int,
}

pub fn is_pinned(file: &File) -> bool {
    get(file) & PINNING != 0
}

/// Returns `None` if neither flag was set.
pub fn unpin(file: File) -> io::Result<Option<Unpinned>> {
    let flags = get(&file);
    if flags & PINNING == 0 {
        return Ok(None);
    }
    set(&file, flags & !PINNING)?;
    Ok(Some(Unpinned { file, flags }))
}

impl Unpinned {
    pub fn pin_again(self) -> io::Result<()> {
        set(&self.file, self.flags)
    }
}

/// A filesystem without flags has none set.
fn get(file: &File) -> c_int {
    let mut flags = 0;
    // SAFETY: the descriptor is open, and the kernel writes one int to a place that lives through the call.
    unsafe { get_flags(file.as_raw_fd(), &raw mut flags) }.map_or(0, |_| flags)
}

fn set(file: &File, flags: c_int) -> io::Result<()> {
    // SAFETY: the descriptor is open, and the kernel reads one int from a place that lives through the call.
    unsafe { set_flags(file.as_raw_fd(), &raw const flags) }?;
    Ok(())
}
