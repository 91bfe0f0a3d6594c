//! Project IDs, by which XFS and ext4 count a folder against a quota.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use nix::errno::Errno;

/// `FS_XFLAG_PROJINHERIT`: what is made in the folder gets its ID, and nothing with another can be moved in.
const INHERIT: u32 = 0x200;

/// The kernel's `fsxattr`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Attributes {
    flags: u32,
    extents: [u32; 2],
    project: u32,
    rest: [u32; 3],
}

nix::ioctl_read!(get_attributes, b'X', 31, Attributes);
nix::ioctl_write_ptr!(set_attributes, b'X', 32, Attributes);

/// 0 for none.
pub fn id(file: &File) -> io::Result<u32> {
    Ok(get(file)?.project)
}

pub fn set_id(file: &File, project: u32) -> io::Result<()> {
    set(
        file,
        Attributes {
            project,
            ..get(file)?
        },
    )
}

/// Runs `rename` while the folder takes files of any project.
pub fn admitting_all(folder: &File, rename: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let before = get(folder)?;
    if before.flags & INHERIT == 0 {
        return rename();
    }
    set(
        folder,
        Attributes {
            flags: before.flags & !INHERIT,
            ..before
        },
    )?;
    let renamed = rename();
    set(folder, before).and(renamed)
}

fn get(file: &File) -> io::Result<Attributes> {
    let mut attributes = Attributes::default();
    // SAFETY: the descriptor is open, and the kernel writes one `fsxattr` to a place that lives through the call.
    match unsafe { get_attributes(file.as_raw_fd(), &raw mut attributes) } {
        Ok(_) | Err(Errno::ENOTTY | Errno::EOPNOTSUPP | Errno::ENOSYS) => Ok(attributes),
        Err(errno) => Err(errno.into()),
    }
}

fn set(file: &File, attributes: Attributes) -> io::Result<()> {
    // SAFETY: the descriptor is open, and the kernel reads one `fsxattr` from a place that lives through the call.
    unsafe { set_attributes(file.as_raw_fd(), &raw const attributes) }?;
    Ok(())
}
