//! Binds the proxy's Unix socket, or takes it over from systemd or a predecessor.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt, lchown};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr, sockopt};
use nix::sys::stat::{Mode, fchmod};

/// A listening socket that is not the runtime's. Its file stays when it closes, since a successor may hold it too.
#[derive(Debug)]
pub struct Listener(UnixListener);

impl Listener {
    /// Listens on `path`, in place of a stale socket, for those who may use `runtime_socket`.
    pub fn bind(path: &Path, runtime_socket: &Path) -> Result<Self> {
        bind(&follow_links(path), runtime_socket)
            .with_context(|| format!("cannot listen on {}", path.display()))
    }

    /// Takes over a socket from systemd or from a predecessor.
    pub fn adopt(fd: impl Into<OwnedFd>, runtime_socket: &Path) -> Result<Self> {
        let listener = UnixListener::from(fd.into());
        let address = listener
            .local_addr()
            .context("the inherited descriptor is no Unix socket")?;
        ensure!(
            socket::getsockopt(&listener, sockopt::AcceptConn)?,
            "the inherited socket is not listening"
        );
        if let Some(path) = address.as_pathname() {
            refuse_loop(path, runtime_socket)?;
        }
        Ok(Self(listener))
    }

    pub(super) fn into_tokio(self) -> io::Result<tokio::net::UnixListener> {
        self.0.set_nonblocking(true)?;
        tokio::net::UnixListener::from_std(self.0)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn bind(path: &Path, runtime_socket: &Path) -> Result<Listener> {
    let address = UnixAddr::new(path).context("a socket's path may be 107 bytes long at most")?;
    let folder = path.parent().context("it is no file's path")?;
    fs::DirBuilder::new()
        .recursive(true)
        .mode(0o755)
        .create(folder)
        .context("cannot create its folder")?;
    refuse_loop(path, runtime_socket)?;
    // Two proxies that start together must not take each other's new socket for a stale one.
    let _lock = crate::store::files::lock(&folder.join("listen.lock"), Duration::from_secs(1));
    remove_stale(path, &address)?;

    // The file takes the mode that the socket has at `bind`, and nobody can connect before `listen`.
    let fd = new_socket()?;
    fchmod(&fd, Mode::S_IRUSR | Mode::S_IWUSR)?;
    socket::bind(fd.as_raw_fd(), &address)?;
    if let Some((uid, gid, mode)) = access_to(runtime_socket) {
        match lchown(path, Some(uid), Some(gid)) {
            Ok(()) => fs::set_permissions(path, Permissions::from_mode(mode))?,
            Err(error) => {
                tracing::warn!(%error, "cannot give the socket the runtime's owner, so it stays private")
            }
        }
    }
    socket::listen(&fd, Backlog::MAXCONN)?;
    Ok(Listener(fd.into()))
}

fn new_socket() -> nix::Result<OwnedFd> {
    socket::socket(
        AddressFamily::Unix,
        SockType::Stream,
        SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK,
        None,
    )
}

fn remove_stale(path: &Path, address: &UnixAddr) -> Result<()> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        file => ensure!(
            file?.file_type().is_socket(),
            "a file that is no socket is in the way"
        ),
    }
    let probe = new_socket()?;
    match socket::connect(probe.as_raw_fd(), address) {
        Err(Errno::ECONNREFUSED) => fs::remove_file(path).context("cannot remove the stale socket"),
        Ok(()) | Err(Errno::EAGAIN) => match socket::getsockopt(&probe, sockopt::PeerCredentials) {
            Ok(peer) if peer.pid() != 0 => {
                bail!("process {} is already listening there", peer.pid())
            }
            _ => bail!("another process is already listening there"),
        },
        Err(error) => Err(error).context("cannot tell whether the socket that is there is in use"),
    }
}

/// The socket's owner and mode, less the rights that a folder above it denies.
fn access_to(runtime_socket: &Path) -> Option<(u32, u32, u32)> {
    let path = runtime_socket.canonicalize().ok()?;
    let socket = fs::metadata(&path)
        .ok()
        .filter(|file| file.file_type().is_socket())?;
    let mut mode = socket.mode() & 0o777;
    for folder in path.ancestors().skip(1) {
        let folder = fs::metadata(folder).ok()?;
        if folder.mode() & 0o001 == 0 {
            let open_to_group = folder.mode() & 0o010 != 0 && folder.gid() == socket.gid();
            mode &= if open_to_group { 0o770 } else { 0o700 };
        }
    }
    Some((socket.uid(), socket.gid(), mode))
}

/// Neither file need exist yet, and a runtime that is down must not lose its path.
fn refuse_loop(path: &Path, runtime_socket: &Path) -> Result<()> {
    let ours = follow_links(path);
    let theirs = follow_links(runtime_socket);
    let same_folder = ours
        .parent()
        .zip(theirs.parent())
        .is_some_and(|(ours, theirs)| same_file(ours, theirs));
    ensure!(
        !(same_file(&ours, &theirs) || same_folder && ours.file_name() == theirs.file_name()),
        "the runtime endpoint {} is the proxy's own socket; point --runtime-endpoint at the runtime, and --listen \
         at a path of its own",
        runtime_socket.display()
    );
    Ok(())
}

pub(super) fn same_file(one: &Path, other: &Path) -> bool {
    let identity = |path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    identity(one).is_some_and(|one| Some(one) == identity(other))
}

/// Where the last part of `path` leads, whether or not anything is there.
fn follow_links(path: &Path) -> PathBuf {
    const KERNEL_LIMIT: usize = 40;
    let mut path = path.to_owned();
    for _ in 0..KERNEL_LIMIT {
        let Ok(target) = fs::read_link(&path) else {
            break;
        };
        path.pop();
        path.push(target);
    }
    path
}
