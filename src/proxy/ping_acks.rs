//! Answers bandwidth probes slowly, so that the kubelet and the runtime send few.
//!
//! grpc-go pings when a message arrives, unless its last ping is still unanswered. That costs each side a write and a
//! wake-up for every call. All that it learns is how far to open its window for large messages.

use std::io::IoSlice;
use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use tokio::time::{Sleep, sleep};

/// The whole frame that answers a probe. Pings that keep alive or close a connection have other payloads.
const PONG: [u8; 17] = [0, 0, 8, 0x6, 0x1, 0, 0, 0, 0, 2, 4, 16, 16, 9, 14, 7, 7];
const WAIT: Duration = Duration::from_secs(1);
/// Half of the first window. Past it the peer's estimate matters.
const BULK: usize = 32 << 10;

#[derive(Default)]
pub struct DelayedPingAck {
    /// `h2` flushes only after whole frames and header blocks.
    is_mid_frame: bool,
    held: Option<Held>,
}

struct Held {
    due: Pin<Box<Sleep>>,
    written_since: usize,
}

impl DelayedPingAck {
    /// Sees each write. If that begins with an answer, it is held back, and its length is returned.
    pub fn intercept(&mut self, bufs: &[IoSlice<'_>]) -> Option<usize> {
        if !self.is_mid_frame && self.held.is_none() && bufs.first().is_some_and(|buf| buf.starts_with(&PONG)) {
            self.held = Some(Held { due: Box::pin(sleep(WAIT)), written_since: 0 });
            return Some(PONG.len());
        }
        self.is_mid_frame = true;
        self.held.as_mut()?.written_since += bufs.iter().map(|buf| buf.len()).sum::<usize>();
        None
    }

    /// At a flush: the answer, if its time has come.
    pub fn take_due(&mut self, cx: &mut Context<'_>) -> Option<&'static [u8]> {
        self.is_mid_frame = false;
        self.held.take_if(|held| held.written_since >= BULK || held.due.as_mut().poll(cx).is_ready()).and(Some(&PONG))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{ErrorKind, Read};

    use futures_util::FutureExt;
    use tokio::io::AsyncWriteExt;
    use tokio::net::UnixStream;

    use super::*;
    use crate::proxy::batched::Batched;

    struct Pair(Batched, std::os::unix::net::UnixStream);

    impl Pair {
        fn new() -> Self {
            let (ours, theirs) = UnixStream::pair().unwrap();
            Self(Batched::new(ours).unwrap(), theirs.into_std().unwrap())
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
