//! Gathers a connection's frames into few system calls, since each write also wakes the peer.
//!
//! `h2` flushes after every large DATA frame. Such a flush only has the connection polled again: the frames leave with
//! the next other flush, or when `h2` next reads, which every poll begins with.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, BufReader, ReadBuf};
use tokio::net::UnixStream;

use super::ping_acks::DelayedPingAck;
use crate::kernel::Socket;

/// The most that one call reads, and the point at which gathered frames are sent in any case.
const BATCH: usize = 128 << 10;

pub struct Batched {
    socket: BufReader<Socket>,
    unsent: BytesMut,
    /// The last write was a DATA frame's head and its payload, so more is likely to follow.
    is_amid_data: bool,
    /// The socket is full, and will wake the task itself.
    is_full: bool,
    ping_ack: DelayedPingAck,
}

impl Batched {
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        let socket = BufReader::with_capacity(BATCH, Socket::new(stream)?);
        Ok(Self { socket, unsent: BytesMut::new(), is_amid_data: false, is_full: false, ping_ack: <_>::default() })
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.is_full = true;
        while !self.unsent.is_empty() {
            let sent = ready!(self.socket.get_mut().poll_write(cx, &self.unsent))?;
            self.unsent.advance(sent);
        }
        self.is_full = false;
        Poll::Ready(Ok(()))
    }

    /// Sends what the socket takes.
    fn send(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        match self.poll_send(cx) {
            // The peer is gone, but its last replies may still wait to be read.
            Poll::Ready(Err(error)) if error.kind() == ErrorKind::BrokenPipe => self.unsent.clear(),
            Poll::Ready(sent) => sent?,
            Poll::Pending => {}
        }
        Ok(())
    }
}

impl AsyncRead for Batched {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.send(cx)?;
        Pin::new(&mut self.socket).poll_read(cx, buf)
    }
}

impl AsyncWrite for Batched {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.unsent.len() >= BATCH {
            ready!(self.poll_send(cx))?;
        }
        if let Some(held) = self.ping_ack.intercept(bufs) {
            return Poll::Ready(Ok(held));
        }
        let before = self.unsent.len();
        for buf in bufs.iter() {
            self.unsent.extend_from_slice(buf);
        }
        self.is_amid_data = bufs.len() > 1;
        Poll::Ready(Ok(self.unsent.len() - before))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Some(ack) = self.ping_ack.take_due(cx) {
            self.unsent.extend_from_slice(ack);
        }
        if !self.unsent.is_empty() && !self.is_full {
            if self.is_amid_data { cx.waker().wake_by_ref() } else { self.send(cx)? }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx))?;
        Poll::Ready(self.socket.get_ref().shut_down())
    }
}
