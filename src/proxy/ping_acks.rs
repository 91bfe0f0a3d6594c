//! Answers bandwidth probes slowly, so that the kubelet and the runtime send few.
//!
//! grpc-go pings when a message arrives, unless its last ping is still unanswered. That costs each side a write and a
//! wake-up for every call. All that it learns is how far to open its window for large messages.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;
use tokio::time::{Sleep, sleep};

use super::batched::Batched;

/// The whole frame that answers a probe. Pings that keep alive or close a connection have other payloads.
const PONG: [u8; 17] = [0, 0, 8, 0x6, 0x1, 0, 0, 0, 0, 2, 4, 16, 16, 9, 14, 7, 7];
const WAIT: Duration = Duration::from_secs(1);
/// Half of the first window. Past it the peer's estimate matters.
const BULK: usize = 32 << 10;

pub struct DelayedPingAcks {
    io: Batched,
    /// `h2` flushes only after whole frames and header blocks.
    is_between_frames: bool,
    held: Option<Held>,
}

struct Held {
    due: Pin<Box<Sleep>>,
    written_since: usize,
}

impl DelayedPingAcks {
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        Ok(Self { io: Batched::new(stream)?, is_between_frames: true, held: None })
    }
}

impl AsyncRead for DelayedPingAcks {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buf)
    }
}

impl AsyncWrite for DelayedPingAcks {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.is_between_frames && self.held.is_none() && bufs.first().is_some_and(|buf| buf.starts_with(&PONG)) {
            self.held = Some(Held { due: Box::pin(sleep(WAIT)), written_since: 0 });
            return Poll::Ready(Ok(PONG.len()));
        }
        let written = ready!(Pin::new(&mut self.io).poll_write_vectored(cx, bufs))?;
        self.is_between_frames = false;
        if let Some(held) = &mut self.held {
            held.written_since += written;
        }
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.is_between_frames = true;
        if self.held.take_if(|held| held.written_since >= BULK || held.due.as_mut().poll(cx).is_ready()).is_some() {
            self.io.queue(&PONG);
        }
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{ErrorKind, Read};

    use futures_util::FutureExt;
    use tokio::io::AsyncWriteExt;

    use super::*;

    struct Pair(DelayedPingAcks, std::os::unix::net::UnixStream);

    impl Pair {
        fn new() -> Self {
            let (ours, theirs) = UnixStream::pair().unwrap();
            Self(DelayedPingAcks::new(ours).unwrap(), theirs.into_std().unwrap())
        }

        /// Writes and flushes, and returns what has arrived.
        fn send(&mut self, writes: &[&[u8]]) -> Vec<u8> {
            for bytes in writes {
                self.0.write_all(bytes).now_or_never().unwrap().unwrap();
            }
            self.0.flush().now_or_never().unwrap().unwrap();
            let mut arrived = Vec::new();
            assert_eq!(self.1.read_to_end(&mut arrived).unwrap_err().kind(), ErrorKind::WouldBlock);
            arrived
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_probe_is_answered_once_after_the_wait_and_delays_nothing_else() {
        let mut pair = Pair::new();
        assert_eq!(pair.send(&[&[&PONG[..], b"request"].concat()]), b"request");
        sleep(WAIT * 2).await;
        assert_eq!(pair.send(&[]), PONG);
        assert_eq!(pair.send(&[]), b"");
    }

    #[tokio::test(start_paused = true)]
    async fn a_large_message_ends_the_wait() {
        let mut pair = Pair::new();
        assert_eq!(pair.send(&[&PONG]), b"");
        assert_eq!(pair.send(&[&[7; BULK]]), [&[7; BULK][..], &PONG].concat());
    }

    #[tokio::test(start_paused = true)]
    async fn other_pongs_and_bodies_that_look_alike_pass_at_once() {
        let (mut pair, keep_alive) = (Pair::new(), [&PONG[..9], &[0; 8]].concat());
        assert_eq!(pair.send(&[&keep_alive]), keep_alive);
        assert_eq!(pair.send(&[b"head", &PONG]), [b"head", &PONG[..]].concat());
    }
}
