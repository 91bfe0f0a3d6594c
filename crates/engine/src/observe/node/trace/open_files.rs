//! Who else has a file open: the holder of a lock, the other end of a pipe or a socket, a fanotify or FUSE server.

use std::cell::OnceCell;
use std::fs;
use std::path::{Path, PathBuf};

use nix::libc;

use super::family::Family;
use crate::kernel::process;

/// The events for which the kernel waits for a verdict.
const PERMISSION_EVENTS: u64 =
    libc::FAN_OPEN_PERM | libc::FAN_ACCESS_PERM | libc::FAN_OPEN_EXEC_PERM;

/// Each descriptor, with what `/proc` calls its file.
pub fn of(pid: i32) -> Vec<(i32, PathBuf)> {
    let descriptors = process::numbers_in(format!("/proc/{pid}/fd").as_ref());
    let link = |fd| Some((fd, fs::read_link(format!("/proc/{pid}/fd/{fd}")).ok()?));
    (descriptors.into_iter().flatten().filter_map(link)).collect()
}

pub fn socket_inode(link: &Path) -> Option<u64> {
    let inode = link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?;
    inode.parse().ok()
}

/// A descriptor's `fdinfo`, which unlike a `stat` asks nothing of the filesystem.
pub struct Info(String);

impl Info {
    pub fn of(pid: i32, fd: i32) -> Self {
        Self(fs::read_to_string(format!("/proc/{pid}/fdinfo/{fd}")).unwrap_or_default())
    }

    pub fn field(&self, name: &str) -> Option<&str> {
        let mut lines = self.0.lines();
        lines.find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
    }

    fn mode(&self) -> Option<i32> {
        let flags = i32::from_str_radix(self.field("flags")?, 8).ok()?;
        (flags & libc::O_PATH == 0).then_some(flags & libc::O_ACCMODE)
    }

    pub fn reads(&self) -> bool {
        self.mode().is_some_and(|mode| mode != libc::O_WRONLY)
    }

    pub fn writes(&self) -> bool {
        self.mode().is_some_and(|mode| mode != libc::O_RDONLY)
    }

    pub fn holds_a_lock(&self) -> bool {
        self.field("lock").is_some()
    }

    pub fn gives_verdicts(&self) -> bool {
        let marks = self.0.lines().filter(|it| it.starts_with("fanotify "));
        let masks = marks.flat_map(|mark| mark.split(' ').find_map(|it| it.strip_prefix("mask:")));
        (masks.flat_map(|mask| u64::from_str_radix(mask, 16))).any(|it| it & PERMISSION_EVENTS != 0)
    }
}

/// Every open file of the node. That is the costly part of a trace, so it is read only when a wait needs it.
#[derive(derive_new::new)]
pub struct OpenFiles<'a> {
    family: &'a Family,
    #[new(default)]
    all: OnceCell<Vec<(i32, i32, PathBuf)>>,
}

impl OpenFiles<'_> {
    /// The processes that have such a file open, in such a way.
    pub fn users(&self, file: impl Fn(&Path) -> bool, way: impl Fn(&Info) -> bool) -> Vec<i32> {
        let all = self.all.get_or_init(|| {
            let pids = self.family.all().map(|process| process.pid);
            pids.flat_map(|pid| of(pid).into_iter().map(move |(fd, path)| (pid, fd, path)))
                .collect()
        });
        let matching =
            (all.iter()).filter(|(pid, fd, path)| file(path) && way(&Info::of(*pid, *fd)));
        let mut pids: Vec<_> = matching.map(|(pid, ..)| *pid).collect();
        pids.dedup();
        pids
    }

    /// `/proc/locks` names whoever took a lock, but a child can inherit it and outlive that process.
    pub fn lockers(&self, path: &Path, waiters: &Info) -> Vec<i32> {
        match waiters.field("ino") {
            // Another mount namespace can have the folder at another path.
            Some(inode) => self.users(
                |other| other.file_name() == path.file_name(),
                |info| info.holds_a_lock() && info.field("ino") == Some(inode),
            ),
            // Before Linux 5.14.
            None => self.users(|other| other == path, Info::holds_a_lock),
        }
    }
}
