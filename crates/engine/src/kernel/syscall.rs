//! The system call that a thread sleeps in, and the file that it is about.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use nix::libc::{self, c_long};

/// Their first argument is a descriptor.
#[rustfmt::skip]
const ON_A_DESCRIPTOR: [c_long; 22] = [
    libc::SYS_read, libc::SYS_readv, libc::SYS_pread64, libc::SYS_write, libc::SYS_writev, libc::SYS_pwrite64,
    libc::SYS_pwritev, libc::SYS_fsync, libc::SYS_fdatasync, libc::SYS_syncfs, libc::SYS_ftruncate, libc::SYS_fallocate,
    libc::SYS_fstat, libc::SYS_getdents64, libc::SYS_ioctl, libc::SYS_openat, libc::SYS_unlinkat, libc::SYS_mkdirat,
    libc::SYS_statx, libc::SYS_newfstatat, libc::SYS_flock, libc::SYS_fcntl,
];
const WITH_A_PATH_FIRST: [c_long; 4] = [
    libc::SYS_execve,
    libc::SYS_umount2,
    libc::SYS_statfs,
    libc::SYS_chdir,
];
#[rustfmt::skip]
const WITH_A_PATH_SECOND: [c_long; 9] = [
    libc::SYS_openat, libc::SYS_unlinkat, libc::SYS_mkdirat, libc::SYS_statx, libc::SYS_newfstatat,
    libc::SYS_readlinkat, libc::SYS_faccessat, libc::SYS_renameat2, libc::SYS_mount,
];
const LONGEST_PATH: usize = 512;

pub struct Syscall {
    thread: i32,
    number: c_long,
    arguments: [u64; 2],
}

impl Syscall {
    /// None if the thread runs, is in no call, or cannot be read.
    pub fn of(thread: i32) -> Option<Self> {
        let line = fs::read_to_string(format!("/proc/{thread}/syscall")).ok()?;
        let mut words = line.split(' ');
        let number = words.next()?.parse().ok()?;
        let mut argument = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
        Some(Self {
            thread,
            number,
            arguments: [argument()?, argument()?],
        })
    }

    pub fn descriptor(&self) -> Option<i32> {
        let first = i32::try_from(self.arguments[0]).ok();
        first.filter(|_| ON_A_DESCRIPTOR.contains(&self.number))
    }

    pub fn waits_for_a_lock(&self) -> bool {
        let is_blocking = |command| matches!(command, libc::F_SETLKW | libc::F_OFD_SETLKW);
        self.number == libc::SYS_flock
            || (self.number == libc::SYS_fcntl
                && self.arguments[1].try_into().is_ok_and(is_blocking))
    }

    /// As the thread's own mount namespace spells it. For a pipe or a socket, what `/proc` calls that.
    pub fn file(&self) -> Option<PathBuf> {
        let opened = (self.descriptor())
            .and_then(|fd| fs::read_link(format!("/proc/{}/fd/{fd}", self.thread)).ok());
        match (opened, self.path()) {
            (Some(folder), Some(path)) => Some(folder.join(path)),
            (opened, path) => opened.or(path),
        }
    }

    fn path(&self) -> Option<PathBuf> {
        let address = match self.number {
            number if WITH_A_PATH_FIRST.contains(&number) => self.arguments[0],
            number if WITH_A_PATH_SECOND.contains(&number) => self.arguments[1],
            _ => return None,
        };
        let mut bytes = [0; LONGEST_PATH];
        let memory = File::open(format!("/proc/{}/mem", self.thread)).ok()?;
        memory.read_at(&mut bytes, address).ok()?;
        let path = bytes.split(|byte| *byte == 0).next()?;
        (!path.is_empty()).then(|| OsStr::from_bytes(path).into())
    }
}
