//! A way to containerd whose listening process is gone, as that of a runtime is for a moment when it crashes.
#![allow(unsafe_code)]

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::socket::{Backlog, listen};
use tokio::net::UnixStream;

use super::shell::output;
use super::{TOKIO, node};

pub struct DyingRuntime(OwnedFd);

impl DyingRuntime {
    pub const SOCKET: &str = "/run/dying-runtime.sock";

    pub fn start() -> Self {
        let _ = fs::remove_file(Self::SOCKET);
        let listener = UnixListener::bind(Self::SOCKET).unwrap();
        let fd = listener.as_raw_fd();
        let mut child = Command::new("true");
        // A socket's peer is the process that last called `listen` on it.
        // SAFETY: the child makes one system call, on a descriptor that it has inherited.
        unsafe {
            child.pre_exec(move || {
                Ok(nix::errno::Errno::result(nix::libc::listen(fd, 128)).map(drop)?)
            })
        };
        output(&mut child).unwrap();
        let kept = listener.try_clone().unwrap().into();
        listener.set_nonblocking(true).unwrap();
        TOKIO.spawn(async move {
            let listener = tokio::net::UnixListener::from_std(listener).unwrap();
            while let Ok((mut caller, _)) = listener.accept().await {
                tokio::spawn(async move {
                    tokio::io::copy_bidirectional(
                        &mut caller,
                        &mut UnixStream::connect(node::runtime_socket()).await?,
                    )
                    .await
                });
            }
        });
        Self(kept)
    }

    pub fn come_back(&self) {
        listen(&self.0, Backlog::MAXCONN).unwrap();
    }
}
