//! The immutable and append-only flags, which stop even root from deleting or renaming a file.

use std::fs::File;
use std::io;

use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags};

const PINNING: IFlags = IFlags::IMMUTABLE.union(IFlags::APPEND);

/// A file's flags as they were before [`unpin`].
pub struct Unpinned(File, IFlags);

/// A filesystem without flags has none set.
pub fn is_pinned(file: &File) -> bool {
    ioctl_getflags(file).is_ok_and(|flags| flags.intersects(PINNING))
}

/// Returns `None` if neither flag was set.
pub fn unpin(file: File) -> io::Result<Option<Unpinned>> {
    let Some(flags) = ioctl_getflags(&file)
        .ok()
        .filter(|flags| flags.intersects(PINNING))
    else {
        return Ok(None);
    };
    ioctl_setflags(&file, flags.difference(PINNING))?;
    Ok(Some(Unpinned(file, flags)))
}

impl Unpinned {
    pub fn pin_again(self) -> io::Result<()> {
        Ok(ioctl_setflags(&self.0, self.1)?)
    }
}
