//! Calls on mounts, each made through a descriptor and only on the mount that was meant.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{OFlag, ResolveFlag, openat};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::stat::Mode;

use super::dir::{beneath, mount_id};
use super::{Dir, Doing, mountinfo};
use crate::model::{Health, Mount, MountTable, Visit};

pub struct MountNamespace {
    /// The janitor's own `/proc`, which another namespace may not have.
    proc: Dir,
    root: Dir,
    pid: String,
}

impl MountNamespace {
    /// Runs `work` in the janitor's own namespace or in another, on a thread whose working folder can change.
    pub fn visit<T: Send>(other: Option<&Visit>, work: impl FnOnce(&Self) -> io::Result<T> + Send) -> io::Result<T> {
        let pid = other.map_or_else(|| "self".into(), |visit| visit.pid.to_string());
        let enter = || {
            let namespace =
                Self { proc: Dir::trusted("/proc")?, root: Dir::trusted(format!("/proc/{pid}/root"))?, pid };
            unshare(CloneFlags::CLONE_FS)?;
            if let Some(visit) = other {
                let handle = File::open(format!("/proc/{}/ns/mnt", visit.pid))?;
                if handle.metadata()?.ino() != visit.inode {
                    return Err(ErrorKind::NotFound.into());
                }
                setns(handle, CloneFlags::CLONE_NEWNS).doing("enter the mount namespace of PID", visit.pid)?;
            }
            nix::unistd::fchdir(&namespace.proc)?;
            work(&namespace)
        };
        std::thread::scope(|scope| scope.spawn(enter).join()).map_err(|_| io::Error::other("a thread panicked"))?
    }

    pub fn table(&self) -> io::Result<MountTable> {
        let path = format!("{}/mountinfo", self.pid);
        mountinfo::whole(|| Ok(openat(&self.proc, path.as_str(), OFlag::O_CLOEXEC, Mode::empty())?.into()))
    }

    pub fn unmount(&self, target: &Mount, flags: MntFlags) -> io::Result<()> {
        // The handle on the mount itself would make it busy, so the call goes through its parent.
        let (parent, _) = self.reach(target)?;
        let path = Path::new(&link(&parent)).join(target.point.file_name().unwrap_or_default());
        umount2(&path, flags | MntFlags::UMOUNT_NOFOLLOW).doing("unmount", &target.point)
    }

    pub fn make_private(&self, target: &Mount, whole_tree: bool) -> io::Result<()> {
        let (_, handle) = self.reach(target)?;
        let flags = if whole_tree { MsFlags::MS_PRIVATE | MsFlags::MS_REC } else { MsFlags::MS_PRIVATE };
        mount(None::<&str>, link(&handle).as_str(), None::<&str>, flags, None::<&str>)
            .doing("make private", &target.point)
    }

    /// Blocks for as long as the filesystem hangs.
    pub fn probe(&self, target: &Mount) -> io::Result<Health> {
        let is_dead = |errno| matches!(errno, Errno::ENOTCONN | Errno::ECONNABORTED | Errno::ESTALE);
        let handle = match self.reach(target) {
            Err(error) if error.kind() == ErrorKind::StaleNetworkFileHandle => return Ok(Health::Dead),
            reached => reached?.1,
        };
        // No cache answers statfs; but only stat notices a stale handle on a server that is up.
        let answer = nix::sys::statfs::fstatfs(&handle).and_then(|_| nix::sys::stat::fstat(&handle));
        Ok(if answer.is_err_and(is_dead) { Health::Dead } else { Health::Answers })
    }

    /// Handles on the folder that holds the mount point, and on the mount. `NotFound` if another one is there.
    fn reach(&self, target: &Mount) -> io::Result<(OwnedFd, OwnedFd)> {
        let open = || {
            let relative = target.point.strip_prefix("/").map_err(|_| Errno::EINVAL)?;
            let (dir, name) = relative.parent().zip(relative.file_name()).ok_or(Errno::EINVAL)?;
            let parent = beneath(self.root.as_fd(), dir, OFlag::O_DIRECTORY, ResolveFlag::empty())?;
            let handle = beneath(parent.as_fd(), Path::new(name), OFlag::empty(), ResolveFlag::empty())?;
            if mount_id(&self.proc, handle.as_fd())? == target.id { Ok((parent, handle)) } else { Err(Errno::ENOENT) }
        };
        open().doing("reach the mount at", &target.point)
    }
}

/// The descriptor as a path, from `/proc`.
fn link(fd: &OwnedFd) -> String {
    format!("self/fd/{}", fd.as_raw_fd())
}
