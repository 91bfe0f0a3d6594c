//! A folder held by descriptor. Nothing reached through it follows a symlink or enters a mount, so a pod can neither
//! redirect a call nor make it hang.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use nix::dir::Type;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, OpenHow, RenameFlags, ResolveFlag, openat, openat2, renameat2};
use nix::sys::stat::{Mode, SFlag, fstat, fstatat, mkdirat};
use nix::unistd::{UnlinkatFlags, unlinkat};

use super::IoContext;
use planner::model::{MountId, NodePath};

/// No metadata file that the janitor reads comes near this.
const LARGEST_FILE: u64 = 4 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    /// It is on disk when the write returns.
    Synced,
    /// A power cut may lose it.
    Cached,
}

#[derive(Debug)]
pub struct Dir {
    fd: OwnedFd,
    path: NodePath,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Dir,
    File,
    Other,
}

#[derive(Debug)]
pub struct Entry {
    pub name: OsString,
    pub kind: Kind,
}

impl Dir {
    /// Opens a folder of the node's own, by a path that no pod controls.
    pub fn trusted(path: impl AsRef<Path>) -> io::Result<Self> {
        let path = NodePath::from(path.as_ref());
        let fd = nix::fcntl::open(
            &*path,
            OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC,
            Mode::empty(),
        );
        Ok(Self {
            fd: fd.doing("open", &path)?,
            path,
        })
    }

    /// The folder that holds a path which no pod controls, and its name there.
    pub fn trusted_parent_of(path: &Path) -> io::Result<(Self, &OsStr)> {
        let (parent, name) = path
            .parent()
            .zip(path.file_name())
            .ok_or(ErrorKind::InvalidInput)?;
        Ok((Self::trusted(parent)?, name))
    }

    pub fn path(&self) -> &NodePath {
        &self.path
    }

    /// Fails with `CrossesDevices` at a mount point.
    pub fn open(&self, relative: impl AsRef<Path>) -> io::Result<Self> {
        let path = self.path.join(&relative);
        let fd = beneath(
            self.fd.as_fd(),
            relative.as_ref(),
            OFlag::O_DIRECTORY,
            ResolveFlag::RESOLVE_NO_XDEV,
        );
        Ok(Self {
            fd: fd.doing("open", &path)?,
            path,
        })
    }

    /// Opens the folder, making each missing part for root alone.
    pub fn create(&self, relative: impl AsRef<Path>) -> io::Result<Self> {
        let mut names = relative.as_ref().iter();
        names.try_fold(self.open("")?, |dir, name| {
            dir.make(name, 0o700).and_then(|()| dir.open(name))
        })
    }

    pub fn make(&self, name: &OsStr, mode: u32) -> io::Result<()> {
        match mkdirat(&self.fd, name, Mode::from_bits_truncate(mode)) {
            Err(Errno::EEXIST) => Ok(()),
            made => made.doing("create", self.path.join(name)),
        }
    }

    /// The folder that holds `relative`, and its name there.
    pub fn parent_of<'a>(&self, relative: &'a Path) -> io::Result<(Self, &'a OsStr)> {
        let name = relative
            .file_name()
            .ok_or(ErrorKind::InvalidInput)
            .doing("open", self.path.join(relative))?;
        Ok((self.open(relative.parent().unwrap_or(Path::new("")))?, name))
    }

    pub fn entries(&self) -> io::Result<Vec<Entry>> {
        self.first_entries(usize::MAX)
    }

    pub fn is_empty(&self) -> io::Result<bool> {
        Ok(!self.has_more_than(0)?)
    }

    /// Reads no more of a large folder than it must.
    pub fn has_more_than(&self, entries: usize) -> io::Result<bool> {
        Ok(self.first_entries(entries + 1)?.len() > entries)
    }

    /// The names of its folders.
    pub fn folders(&self) -> io::Result<Vec<OsString>> {
        Ok(self
            .entries()?
            .into_iter()
            .filter(|entry| entry.kind == Kind::Dir)
            .map(|entry| entry.name)
            .collect())
    }

    /// Whether anything has this name. A mount point counts, and is not entered.
    pub fn has(&self, relative: impl AsRef<Path>) -> io::Result<bool> {
        match beneath(
            self.fd.as_fd(),
            relative.as_ref(),
            OFlag::empty(),
            ResolveFlag::RESOLVE_NO_XDEV,
        ) {
            Ok(_) | Err(Errno::EXDEV) => Ok(true),
            Err(Errno::ENOENT | Errno::ENOTDIR) => Ok(false),
            Err(errno) => Err(errno).doing("open", self.path.join(relative)),
        }
    }

    /// Opens a folder, or gives None if nothing has the name, or a file, a symlink or a mount point has.
    pub fn try_open(&self, relative: impl AsRef<Path>) -> io::Result<Option<Self>> {
        use ErrorKind::{CrossesDevices, NotADirectory, NotFound};
        match self.open(relative) {
            Err(error) if matches!(error.kind(), NotFound | NotADirectory | CrossesDevices) => {
                Ok(None)
            }
            opened => opened.map(Some),
        }
    }

    /// Whether a rename leads from one to the other. Each subvolume of btrfs has its own device.
    pub fn shares_a_mount_with(&self, other: &Self) -> io::Result<bool> {
        let proc = Self::trusted("/proc")?;
        let place =
            |dir: &Self| nix::Result::Ok((mount_id(&proc, dir.as_fd())?, fstat(dir)?.st_dev));
        Ok(place(self).doing("stat", &self.path)? == place(other).doing("stat", &other.path)?)
    }

    /// Makes an empty file, which takes no block of the disk. It replaces nothing.
    pub fn make_file(&self, name: &OsStr) -> io::Result<File> {
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        let made = openat(&self.fd, name, flags, Mode::S_IRUSR | Mode::S_IWUSR);
        made.map(File::from).doing("create", self.path.join(name))
    }

    /// Makes a symlink. It replaces nothing.
    pub fn link(&self, name: &OsStr, target: &Path) -> io::Result<()> {
        nix::unistd::symlinkat(target, &self.fd, name).doing("create", self.path.join(name))
    }

    /// None if the entry is no symlink.
    pub fn link_target(&self, name: &OsStr) -> io::Result<Option<NodePath>> {
        match nix::fcntl::readlinkat(&self.fd, name) {
            Err(Errno::EINVAL) => Ok(None),
            target => target
                .map(|target| Some(target.into()))
                .doing("read", self.path.join(name)),
        }
    }

    /// The topmost mount on the entry, if it is a mount point. Its filesystem is asked nothing.
    pub fn mount_on(&self, name: &OsStr) -> io::Result<Option<MountId>> {
        let open = |resolve| beneath(self.fd.as_fd(), name.as_ref(), OFlag::empty(), resolve);
        match open(ResolveFlag::RESOLVE_NO_XDEV) {
            Err(Errno::EXDEV) => Ok(Some(mount_id(
                &Self::trusted("/proc")?,
                open(ResolveFlag::empty())?.as_fd(),
            )?)),
            opened => opened.map(|_| None).doing("open", self.path.join(name)),
        }
    }

    /// Opens a regular file or a folder for reading, and never a device or a pipe.
    pub fn open_plain(&self, relative: impl AsRef<Path>) -> io::Result<File> {
        let opened = beneath(
            self.fd.as_fd(),
            relative.as_ref(),
            OFlag::empty(),
            ResolveFlag::RESOLVE_NO_XDEV,
        );
        let reopen = |handle: OwnedFd| match kind(fstat(&handle)?.st_mode) {
            Kind::Other => Err(Errno::EINVAL),
            _ => {
                let flags = OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
                nix::fcntl::open(
                    format!("/proc/self/fd/{}", handle.as_raw_fd()).as_str(),
                    flags,
                    Mode::empty(),
                )
            }
        };
        opened
            .and_then(reopen)
            .map(File::from)
            .doing("open", self.path.join(relative))
    }

    pub fn read(&self, relative: impl AsRef<Path>) -> io::Result<Vec<u8>> {
        let file = self.open_plain(&relative)?;
        let mut bytes = Vec::new();
        file.take(LARGEST_FILE)
            .read_to_end(&mut bytes)
            .doing("read", self.path.join(relative))?;
        Ok(bytes)
    }

    /// Replaces the file in one step.
    pub fn write(
        &self,
        name: impl AsRef<OsStr>,
        bytes: &[u8],
        durability: Durability,
    ) -> io::Result<()> {
        let name = name.as_ref();
        let draft = OsString::from(format!(
            ".draft-{}-{}",
            std::process::id(),
            fastrand::u32(..)
        ));
        let write = || -> io::Result<()> {
            let mut file = self.make_file(&draft)?;
            io::Write::write_all(&mut file, bytes)?;
            if durability == Durability::Synced {
                file.sync_all()?;
            }
            Ok(nix::fcntl::renameat(&self.fd, &*draft, &self.fd, name)?)
        };
        write()
            .inspect_err(|_| _ = self.remove_file(&draft))
            .doing("write", self.path.join(name))
    }

    /// Never replaces anything.
    pub fn rename(&self, name: &OsStr, to: &Self, new_name: &OsStr) -> io::Result<()> {
        let renamed = match renameat2(
            &self.fd,
            name,
            &to.fd,
            new_name,
            RenameFlags::RENAME_NOREPLACE,
        ) {
            // Old kernels and some filesystems lack the flag.
            Err(Errno::EINVAL | Errno::ENOSYS) if !to.has(new_name)? => {
                nix::fcntl::renameat(&self.fd, name, &to.fd, new_name)
            }
            renamed => renamed,
        };
        renamed.doing(
            "rename",
            format_args!("{} to {}", self.path.join(name), to.path.join(new_name)),
        )
    }

    pub fn remove_file(&self, name: impl AsRef<OsStr>) -> io::Result<()> {
        unlinkat(&self.fd, name.as_ref(), UnlinkatFlags::NoRemoveDir)
            .doing("remove", self.path.join(name.as_ref()))
    }

    pub fn remove_empty(&self, name: impl AsRef<OsStr>) -> io::Result<()> {
        unlinkat(&self.fd, name.as_ref(), UnlinkatFlags::RemoveDir)
            .doing("remove", self.path.join(name.as_ref()))
    }

    fn first_entries(&self, most: usize) -> io::Result<Vec<Entry>> {
        let flags = OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        let listing =
            nix::dir::Dir::openat(&self.fd, ".", flags, Mode::empty()).doing("list", &self.path)?;
        let mut entries = Vec::new();
        for entry in listing {
            let entry = entry.doing("list", &self.path)?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name == "." || name == ".." {
                continue;
            }
            let kind = match entry.file_type() {
                Some(Type::Directory) => Kind::Dir,
                Some(Type::File) => Kind::File,
                Some(_) => Kind::Other,
                // The filesystem does not say. A mount point is not looked at, and is most likely a folder.
                None if self
                    .open(name)
                    .is_err_and(|error| error.kind() == ErrorKind::CrossesDevices) =>
                {
                    Kind::Dir
                }
                None => match fstatat(&self.fd, name, AtFlags::AT_SYMLINK_NOFOLLOW) {
                    Err(Errno::ENOENT) => continue,
                    stat => kind(stat.doing("list", &self.path)?.st_mode),
                },
            };
            entries.push(Entry {
                name: name.into(),
                kind,
            });
            if entries.len() == most {
                break;
            }
        }
        Ok(entries)
    }
}

impl AsFd for Dir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

fn kind(mode: u32) -> Kind {
    match SFlag::from_bits_truncate(mode) & SFlag::S_IFMT {
        SFlag::S_IFDIR => Kind::Dir,
        SFlag::S_IFREG => Kind::File,
        _ => Kind::Other,
    }
}

/// A handle on what lies at `relative` below `dir`, following no symlink.
pub(super) fn beneath(
    dir: BorrowedFd,
    relative: &Path,
    flags: OFlag,
    resolve: ResolveFlag,
) -> nix::Result<OwnedFd> {
    if !relative
        .components()
        .all(|part| matches!(part, Component::Normal(_)))
    {
        return Err(Errno::EINVAL);
    }
    let flags = flags | OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    let relative = if relative.as_os_str().is_empty() {
        Path::new(".")
    } else {
        relative
    };
    match openat2(
        dir,
        relative,
        OpenHow::new()
            .flags(flags)
            .resolve(resolve | ResolveFlag::RESOLVE_NO_SYMLINKS),
    ) {
        // Before Linux 5.6; and a mount can lie deeper than the longest path that one call takes.
        Err(Errno::ENOSYS | Errno::ENAMETOOLONG) => step_by_step(dir, relative, flags, resolve),
        opened => opened,
    }
}

fn step_by_step(
    dir: BorrowedFd,
    relative: &Path,
    flags: OFlag,
    resolve: ResolveFlag,
) -> nix::Result<OwnedFd> {
    let mut current: Option<OwnedFd> = None;
    let mut names = relative.iter().peekable();
    while let Some(name) = names.next() {
        let flags = if names.peek().is_some() {
            flags | OFlag::O_DIRECTORY
        } else {
            flags
        };
        let next = match openat(
            current.as_ref().map_or(dir, AsFd::as_fd),
            name,
            flags,
            Mode::empty(),
        ) {
            // The node's own disk has no stale handles, so this is the root of an NFS mount.
            Err(Errno::ESTALE) if resolve.contains(ResolveFlag::RESOLVE_NO_XDEV) => {
                Err(Errno::EXDEV)
            }
            opened => opened,
        }?;
        if resolve.contains(ResolveFlag::RESOLVE_NO_XDEV) {
            let proc = Dir::trusted("/proc").map_err(|_| Errno::EIO)?;
            if mount_id(&proc, next.as_fd())? != mount_id(&proc, dir)? {
                return Err(Errno::EXDEV);
            }
        }
        current = Some(next);
    }
    current.ok_or(Errno::EINVAL)
}

/// The mount that a path leads into. Through a link in `/proc`, that works even where the target is too long to be read.
pub fn mount_behind(link: &Path) -> io::Result<MountId> {
    let handle = nix::fcntl::open(link, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?;
    Ok(mount_id(&Dir::trusted("/proc")?, handle.as_fd())?)
}

/// Unlike `stat`, this asks nothing of the filesystem.
pub(super) fn mount_id(proc: &Dir, fd: BorrowedFd) -> nix::Result<MountId> {
    let path = format!("self/fdinfo/{}", fd.as_raw_fd());
    let info = File::from(openat(
        proc,
        path.as_str(),
        OFlag::O_RDONLY | OFlag::O_CLOEXEC,
        Mode::empty(),
    )?);
    io::read_to_string(info)
        .ok()
        .as_deref()
        .and_then(super::process::mount_id_in)
        .ok_or(Errno::ENOTSUP)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn neither_way_follows_a_symlink_or_enters_a_mount() {
        let top = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(top.path().join("real/inner")).unwrap();
        symlink("real", top.path().join("link")).unwrap();
        let dir = Dir::trusted(top.path()).unwrap();
        let root = Dir::trusted("/").unwrap();
        let flags = OFlag::O_DIRECTORY | OFlag::O_PATH | OFlag::O_NOFOLLOW;
        for open in [beneath, step_by_step] {
            let open = |dir: &Dir, path| {
                open(
                    dir.as_fd(),
                    Path::new(path),
                    flags,
                    ResolveFlag::RESOLVE_NO_XDEV,
                )
            };
            assert!(open(&dir, "real/inner").is_ok());
            assert!(open(&dir, "link/inner").is_err());
            assert!(open(&dir, "link").is_err());
            assert_eq!(open(&root, "proc").unwrap_err(), Errno::EXDEV);
        }
        assert!(dir.open("real/../..").is_err());
        assert!(dir.open("/etc").is_err());
    }

    #[test]
    fn a_pipe_is_never_opened_and_a_rename_replaces_nothing() {
        let top = tempfile::tempdir().unwrap();
        nix::unistd::mkfifo(&top.path().join("pipe"), Mode::S_IRWXU).unwrap();
        let dir = Dir::trusted(top.path()).unwrap();
        assert!(dir.read("pipe").is_err());
        dir.write("file", b"kept", Durability::Cached).unwrap();
        assert_eq!(
            dir.rename("pipe".as_ref(), &dir, "file".as_ref())
                .unwrap_err()
                .kind(),
            ErrorKind::AlreadyExists
        );
        assert_eq!(dir.read("file").unwrap(), b"kept");
    }
}
