//! Moves a session's bytes to and from its socket.
//!
//! Whatever is queued wakes this task, which runs after the calls that were ready before it. So their frames leave in
//! one write, and the peer is woken once.

use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::BytesMut;
use parking_lot::Mutex;
use tokio::time::{Sleep, sleep};

use super::MAX_31_BITS;
use super::frame::{FrameReader, Side, Violation};
use super::headers::Headers;
use super::session::Session;
use super::stream::{Receiver, Sender, halves};
use super::streams::wait;
use crate::kernel::Socket;

/// More than a peer's socket holds by default, so that one read empties it.
const READ_BUFFER: usize = 256 << 10;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Violation(#[from] Violation),
    #[error("the connection was closed")]
    Closed,
}

/// Nothing moves unless [`Self::accept`] is being awaited. Dropping it breaks off its calls.
pub struct Connection {
    socket: Socket,
    input: BytesMut,
    reader: FrameReader,
    session: Arc<Mutex<Session>>,
    timer: Pin<Box<Sleep>>,
}

/// Begins calls on a client's connection, which closes after them once this is dropped.
pub struct Opener(Arc<Mutex<Session>>);

impl Connection {
    pub fn server(socket: Socket) -> Self {
        Self::new(socket, Side::Server)
    }

    pub fn client(socket: Socket) -> (Self, Opener) {
        let connection = Self::new(socket, Side::Client);
        let opener = Opener(connection.session.clone());
        (connection, opener)
    }

    fn new(socket: Socket, side: Side) -> Self {
        let (session, timer) = (Arc::new(Mutex::new(Session::new(side))), Box::pin(sleep(Duration::ZERO)));
        Self { socket, input: BytesMut::new(), reader: FrameReader::new(side), session, timer }
    }

    /// The next call, which a client never gets. None once the connection has closed in good order.
    pub async fn accept(&mut self) -> Result<Option<(Headers, Sender, Receiver)>, Error> {
        let call = poll_fn(|cx| {
            let polled = self.poll(cx);
            if let Poll::Ready(Err(error)) = &polled {
                self.fail(cx, error);
            }
            polled
        });
        let Some((id, head)) = call.await? else { return Ok(None) };
        let (sender, receiver) = halves(self.session.clone(), id);
        Ok(Some((head, sender, receiver)))
    }

    pub fn drain(&mut self) {
        self.session.lock().drain();
    }

    pub fn has_been_greeted(&self) -> bool {
        self.session.lock().has_been_greeted()
    }

    pub fn break_off(&mut self, why: &str) {
        self.session.lock().close(why, 0);
    }

    /// Sends the end of the connection, and discards what comes until the peer closes it too.
    pub async fn linger(&mut self) -> io::Result<()> {
        self.socket.shut_down()?;
        while poll_fn(|cx| self.poll_read(cx)).await? > 0 {
            self.input.clear();
        }
        Ok(())
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<(u32, Headers)>, Error>> {
        loop {
            if let Some(call) = self.session.lock().next_call() {
                return Poll::Ready(Ok(Some(call)));
            }
            let Poll::Ready(read) = self.poll_read(cx)? else { break };
            if read == 0 {
                return Poll::Ready(Err(Error::Closed));
            }
            let mut session = self.session.lock();
            // This task is running, and need not be woken for its own replies.
            session.streams.outbox.writer = None;
            let may_have_more = self.input.len() == self.input.capacity();
            while let Some(frame) = self.reader.next(&mut self.input)? {
                session.receive(frame)?;
            }
            // The calls pass on what was read while it is still in the cache.
            if may_have_more {
                cx.waker().wake_by_ref();
                break;
            }
        }
        self.flush(cx)?;
        let mut session = self.session.lock();
        if session.is_over() { Poll::Ready(Ok(None)) } else { wait(&mut session.streams.outbox.writer, cx) }
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        self.socket.poll_read(cx, || {
            // Payloads that are still on their way share the old buffer.
            if !self.input.try_reclaim(READ_BUFFER - self.input.len()) {
                let rest = std::mem::replace(&mut self.input, BytesMut::with_capacity(READ_BUFFER));
                self.input.extend_from_slice(&rest);
            }
            &mut self.input
        })
    }

    fn flush(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        let (again, failure) =
            self.session.lock().flush(|slices: &[IoSlice]| match self.socket.poll_write(cx, slices) {
                // The peer is gone, but its last replies may still wait to be read.
                Poll::Ready(Err(error)) if error.kind() == ErrorKind::BrokenPipe => {
                    Ok(slices.iter().map(|slice| slice.len()).sum())
                }
                Poll::Ready(written) => written.map_err(Some),
                Poll::Pending => Err(None),
            });
        if let Some(again) = again.filter(|again| *again != self.timer.deadline()) {
            self.timer.as_mut().reset(again);
            if self.timer.as_mut().poll(cx).is_ready() {
                cx.waker().wake_by_ref();
            }
        }
        failure.flatten().map_or(Ok(()), Err)
    }

    fn fail(&mut self, cx: &mut Context<'_>, error: &Error) {
        if let Error::Violation(violation) = error {
            self.session.lock().refuse(*violation);
            // The connection ends whether or not the peer learns why.
            let _ = self.flush(cx);
        }
        self.break_off(&error.to_string());
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.break_off(&Error::Closed.to_string());
    }
}

impl Opener {
    pub fn takes_calls(&self) -> bool {
        self.0.lock().takes_calls()
    }

    pub async fn open(&self, head: &Headers, ends: bool) -> Result<(Sender, Receiver), String> {
        let id = poll_fn(|cx| self.0.lock().poll_open(cx, head, ends)).await?;
        Ok(halves(self.0.clone(), id))
    }
}

impl Drop for Opener {
    fn drop(&mut self) {
        self.0.lock().close("nobody needs it any more", MAX_31_BITS);
    }
}
