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
use super::{Dir, IoContext, mountinfo};
use planner::model::{Health, Mount, MountTable, NamespaceRef};

pub struct MountNamespace {
    /// The janitor's own `/proc`, which another namespace may not have.
    proc: Dir,
    root: Dir,
    pid: String,
}

impl MountNamespace {
    /// Runs `work` in the janitor's own namespace or in another, on a thread whose working folder can change.
    pub fn enter<T: Send>(
        other: Option<&NamespaceRef>,
        work: impl FnOnce(&Self) -> io::Result<T> + Send,
    ) -> io::Result<T> {
        let pid = other.map_or_else(|| "self".into(), |namespace| namespace.pid.to_string());
        let enter = || {
            let namespace = Self {
                proc: Dir::trusted("/proc")?,
                root: Dir::trusted(format!("/proc/{pid}/root"))?,
                pid,
            };
            unshare(CloneFlags::CLONE_FS)?;
            if let Some(namespace) = other {
                let handle = File::open(format!("/proc/{}/ns/mnt", namespace.pid))?;
                if handle.metadata()?.ino() != namespace.inode {
                    return Err(ErrorKind::NotFound.into());
                }
                setns(handle, CloneFlags::CLONE_NEWNS)
                    .doing("enter the mount namespace of PID", namespace.pid)?;
            }
            nix::unistd::fchdir(&namespace.proc)?;
            work(&namespace)
        };
        std::thread::scope(|scope| scope.spawn(enter).join())
            .map_err(|_| io::Error::other("a thread panicked"))?
    }

    pub fn table(&self) -> io::Result<MountTable> {
        let path = format!("{}/mountinfo", self.pid);
        mountinfo::whole(|| {
            Ok(openat(&self.proc, path.as_str(), OFlag::O_CLOEXEC, Mode::empty())?.into())
        })
    }

    pub fn unmount(&self, target: &Mount, flags: MntFlags) -> io::Result<()> {
        match self.pin(target) {
            // An NFS folder that this node has removed gives no handle at all, so the table must say what is there.
            Err(error) if error.kind() == ErrorKind::StaleNetworkFileHandle => {
                self.table()?
                    .resolve(&target.point)
                    .filter(|top| top.id == target.id)
                    .ok_or(ErrorKind::NotFound)?;
            }
            pinned => drop(pinned?),
        }
        // A handle on the mount itself would make it busy, so the call goes through its parent.
        let (parent, name) = self
            .parent_of(target)
            .doing("reach the mount at", &target.point)?;
        umount2(
            &Path::new(&link(&parent)).join(name),
            flags | MntFlags::UMOUNT_NOFOLLOW,
        )
        .doing("unmount", &target.point)
    }

    /// Ends the requests in flight on a pinned mount's whole filesystem.
    pub fn fail_requests(&self, pinned: &OwnedFd) -> io::Result<()> {
        match umount2(link(pinned).as_str(), MntFlags::MNT_FORCE) {
            Err(Errno::EBUSY) => Ok(()),
            forced => forced.doing("abort", "the mount's requests"),
        }
    }

    pub fn make_private(&self, target: &Mount) -> io::Result<()> {
        self.set_propagation(target, MsFlags::MS_PRIVATE)
    }

    pub fn make_tree_private(&self, target: &Mount) -> io::Result<()> {
        self.set_propagation(target, MsFlags::MS_PRIVATE | MsFlags::MS_REC)
    }

    fn set_propagation(&self, target: &Mount, flags: MsFlags) -> io::Result<()> {
        let handle = self.pin(target)?;
        mount(
            None::<&str>,
            link(&handle).as_str(),
            None::<&str>,
            flags,
            None::<&str>,
        )
        .doing("make private", &target.point)
    }

    /// Blocks for as long as the filesystem hangs.
    pub fn probe(&self, target: &Mount) -> io::Result<Health> {
        let is_dead =
            |errno| matches!(errno, Errno::ENOTCONN | Errno::ECONNABORTED | Errno::ESTALE);
        let handle = match self.pin(target) {
            Err(error) if error.kind() == ErrorKind::StaleNetworkFileHandle => {
                return Ok(Health::Dead);
            }
            pinned => pinned?,
        };
        // No cache answers statfs; but only stat notices a stale handle on a server that is up.
        let filesystem = nix::sys::statfs::fstatfs(&handle);
        if filesystem.is_err_and(is_dead) {
            return Ok(Health::Dead);
        }
        // A FUSE mount without allow_other refuses root, and the kernel answers statfs for it with zeros.
        let is_private =
            target.is_fuse() && filesystem.is_ok_and(|filesystem| filesystem.block_size() == 0);
        use Errno::{EACCES, EAGAIN, EHOSTDOWN, EIO, ENODEV, ENOENT};
        Ok(match nix::sys::stat::fstat(&handle) {
            Err(errno) if is_dead(errno) => Health::Dead,
            Err(EACCES) if is_private => Health::Answers,
            Err(errno @ (EIO | EACCES | EHOSTDOWN | EAGAIN | ENODEV | ENOENT)) => {
                Health::Failing(errno as i32)
            }
            _ => Health::Answers,
        })
    }

    /// A handle on the mount, which asks its server nothing. `NotFound` if another one is there.
    pub fn pin(&self, target: &Mount) -> io::Result<OwnedFd> {
        let open = || {
            let (parent, name) = self.parent_of(target)?;
            let handle = beneath(parent.as_fd(), name, OFlag::empty(), ResolveFlag::empty())?;
            if mount_id(&self.proc, handle.as_fd())? == target.id {
                Ok(handle)
            } else {
                Err(Errno::ENOENT)
            }
        };
        open().doing("reach the mount at", &target.point)
    }

    /// The folder that holds the mount point, and its name there.
    fn parent_of<'a>(&self, target: &'a Mount) -> nix::Result<(OwnedFd, &'a Path)> {
        let relative = target.point.strip_prefix("/").map_err(|_| Errno::EINVAL)?;
        let (dir, name) = relative
            .parent()
            .zip(relative.file_name())
            .ok_or(Errno::EINVAL)?;
        Ok((
            beneath(
                self.root.as_fd(),
                dir,
                OFlag::O_DIRECTORY,
                ResolveFlag::empty(),
            )?,
            Path::new(name),
        ))
    }
}

/// The descriptor as a path, from `/proc`.
fn link(fd: &OwnedFd) -> String {
    format!("self/fd/{}", fd.as_raw_fd())
}
