//! A Unix socket that wakes the process only when there is something to do.
//!
//! tokio's own always listens for room to write, and so is woken each time that the peer reads.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, Interest, ReadBuf};

const SEND_BUFFER: usize = 1 << 20;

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

    pub fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        loop {
            if let Some(room) = &self.awaited_room {
                ready!(room.poll_write_ready(cx))?.clear_ready();
            }
            match (&*self.writer).write(bytes) {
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

#[allow(unsafe_code)]
fn watch(stream: Arc<UnixStream>, interest: Interest) -> io::Result<AsyncFd<Arc<UnixStream>>> {
    // SAFETY: a shared `UnixStream` keeps its one descriptor open for as long as the `AsyncFd` holds it.
    Ok(unsafe { AsyncFd::register_with_interest(stream, interest) }?)
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        loop {
            let mut readable = ready!(self.reader.poll_read_ready(cx))?;
            let Ok(read) = readable.try_io(|stream| (&**stream.get_ref()).read(buf.initialize_unfilled())) else {
                continue;
            };
            buf.advance(read?);
            // A short read has emptied the socket, which spares the call that would say so.
            if buf.remaining() > 0 {
                readable.clear_ready();
            }
            return Poll::Ready(Ok(()));
        }
    }
}
