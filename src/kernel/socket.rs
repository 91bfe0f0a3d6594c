//! A Unix socket that wakes the process only when there is something to do.
//!
//! tokio's own always listens for room to write, and so is woken each time that the peer reads.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind, IoSlice};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::BytesMut;
use nix::sys::socket::{setsockopt, sockopt};
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags, recv, send, sendmsg};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

const SEND_BUFFER: usize = 1 << 20;
/// The kernel takes no more in one call.
const MOST_SLICES: usize = 1024;

pub struct Socket {
    reader: AsyncFd<Arc<UnixStream>>,
    /// A second descriptor, since one can be registered only once.
    writer: Arc<UnixStream>,
    /// The writer's registration, while the socket is full.
    awaited_room: Option<AsyncFd<Arc<UnixStream>>>,
}

impl Socket {
    pub fn new(stream: tokio::net::UnixStream) -> io::Result<Self> {
        let stream = stream.into_std()?;
        // Only root may go past the machine's limit. Without it large messages are merely slower.
        let _ = setsockopt(&stream, sockopt::SndBufForce, &SEND_BUFFER);
        let writer = Arc::new(stream.try_clone()?);
        Ok(Self { reader: watch(stream.into(), Interest::READABLE)?, writer, awaited_room: None })
    }

    /// Appends to the buffer, which is asked for only when there is something to read, and must have room.
    pub fn poll_read<'a>(
        &self,
        cx: &mut Context<'_>,
        buffer: impl FnOnce() -> &'a mut BytesMut,
    ) -> Poll<io::Result<usize>> {
        let mut readable = ready!(self.reader.poll_read_ready(cx))?;
        let buffer = buffer();
        loop {
            let room: &mut [MaybeUninit<u8>] = buffer.spare_capacity_mut();
            let (read, is_short) = match recv(readable.get_inner(), room, RecvFlags::empty()) {
                Err(rustix::io::Errno::AGAIN) => {
                    readable.clear_ready();
                    readable = ready!(self.reader.poll_read_ready(cx))?;
                    continue;
                }
                received => received.map(|((filled, rest), _)| (filled.len(), !rest.is_empty()))?,
            };
            // SAFETY: `recv` has filled this much of the spare capacity.
            unsafe { buffer.set_len(buffer.len() + read) };
            // A short read has emptied the socket, which spares the call that would say so.
            if is_short {
                readable.clear_ready();
            }
            return Poll::Ready(Ok(read));
        }
    }

    pub fn poll_write(&mut self, cx: &mut Context<'_>, slices: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        loop {
            if let Some(room) = &self.awaited_room {
                ready!(room.poll_write_ready(cx))?.clear_ready();
            }
            let sent = match &slices[..slices.len().min(MOST_SLICES)] {
                [only] => send(&self.writer, only, SendFlags::NOSIGNAL),
                many => sendmsg(&self.writer, many, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL),
            };
            match sent.map_err(io::Error::from) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                written => {
                    self.awaited_room = None;
                    return Poll::Ready(written);
                }
            }
            if self.awaited_room.is_none() {
                self.awaited_room = Some(watch(self.writer.clone(), Interest::WRITABLE)?);
            }
        }
    }

    pub fn shut_down(&self) -> io::Result<()> {
        self.writer.shutdown(Shutdown::Write)
    }
}

fn watch(stream: Arc<UnixStream>, interest: Interest) -> io::Result<AsyncFd<Arc<UnixStream>>> {
    // SAFETY: a shared `UnixStream` keeps its one descriptor open for as long as the `AsyncFd` holds it.
    Ok(unsafe { AsyncFd::register_with_interest(stream, interest) }?)
}
