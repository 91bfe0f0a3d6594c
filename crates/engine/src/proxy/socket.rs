//! Buffers a socket in both directions, since each write is a system call and also wakes the peer.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::{AsyncWrite, BufReader, BufWriter};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

const BUFFER: usize = 64 << 10;
const KERNEL_SEND_BUFFER: usize = 1 << 20;

pub fn split(stream: UnixStream) -> (BufReader<OwnedReadHalf>, Writer) {
    // Only root may go past the machine's limit. Without it large messages are merely slower.
    let _ = setsockopt(&stream, sockopt::SndBufForce, &KERNEL_SEND_BUFFER);
    let (reader, writer) = stream.into_split();
    let writer = Writer {
        socket: BufWriter::with_capacity(BUFFER, writer),
        defers_flush: false,
    };
    (BufReader::with_capacity(BUFFER, reader), writer)
}

/// `h2` flushes after each payload that it writes from a slice of its own. This puts off that flush, so that a reply
/// leaves in one write with its trailers.
pub struct Writer {
    socket: BufWriter<OwnedWriteHalf>,
    defers_flush: bool,
}

impl AsyncWrite for Writer {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.defers_flush = bufs.len() > 1;
        let length = bufs.iter().map(|buf| buf.len()).sum();
        Pin::new(&mut self.socket)
            .poll_write_vectored(cx, bufs)
            .map(|written| ignore_broken_pipe(written, length))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if std::mem::take(&mut self.defers_flush) {
            // `h2` flushes whenever it is polled.
            cx.waker().wake_by_ref();
            return Poll::Ready(Ok(()));
        }
        Pin::new(&mut self.socket)
            .poll_flush(cx)
            .map(|flushed| ignore_broken_pipe(flushed, ()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

/// The peer is gone, but its last replies may still wait to be read.
fn ignore_broken_pipe<T>(result: io::Result<T>, success: T) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(success),
        result => result,
    }
}
