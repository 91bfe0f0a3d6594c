//! The two halves of one call. When both are dropped before its end, the peer gets a reset.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use h2::Reason;
use parking_lot::Mutex;

use super::headers::Headers;
use super::session::Session;
use super::streams::{End, wait};

struct Handle {
    session: Arc<Mutex<Session>>,
    id: u32,
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.session.lock().remove(self.id);
    }
}

pub struct Sender(Arc<Handle>);
pub struct Receiver(Arc<Handle>);

pub(super) fn halves(session: Arc<Mutex<Session>>, id: u32) -> (Sender, Receiver) {
    let handle = Arc::new(Handle { session, id });
    (Sender(handle.clone()), Receiver(handle))
}

impl Sender {
    /// A response's head, or trailers.
    pub fn send_headers(&mut self, headers: &Headers, ends: bool) {
        self.0.session.lock().send_headers(self.0.id, headers, ends);
    }

    /// Waits for room. False if the peer takes no more.
    pub async fn send_data(&mut self, mut data: Bytes, ends: bool) -> bool {
        poll_fn(|cx| self.0.session.lock().streams.poll_send(cx, self.0.id, &mut data, ends)).await
    }

    pub fn reset(&mut self, reason: Reason) {
        self.0.session.lock().streams.reset(self.0.id, reason, End::Reset(reason));
    }

    /// Ready once the peer has reset the stream, or is gone.
    pub fn poll_aborted(&mut self, cx: &Context<'_>) -> Poll<()> {
        let mut session = self.0.session.lock();
        let stream = session.streams.get(self.0.id);
        if stream.is_aborted { Poll::Ready(()) } else { wait(&mut stream.writer, cx) }
    }
}

impl Receiver {
    /// A response's head, or how the stream ended without one.
    pub fn poll_head(&mut self, cx: &Context<'_>) -> Poll<Result<Headers, End>> {
        let mut session = self.0.session.lock();
        let stream = session.streams.get(self.0.id);
        match (stream.head.take(), &stream.end) {
            (Some(head), _) => Poll::Ready(Ok(head)),
            (None, Some(end)) => Poll::Ready(Err(end.clone())),
            (None, None) => wait(&mut stream.reader, cx),
        }
    }

    /// The next bytes, which are never empty, or the end. Taking them lets the peer send more.
    pub fn poll_data(&mut self, cx: &Context<'_>) -> Poll<Result<Bytes, End>> {
        let mut session = self.0.session.lock();
        let stream = session.streams.get(self.0.id);
        match (stream.data.pop_front(), &mut stream.end) {
            (Some(data), _) => {
                session.streams.release(self.0.id, data.len() as u32);
                Poll::Ready(Ok(data))
            }
            (None, Some(end)) => Poll::Ready(Err(std::mem::replace(end, End::Plain))),
            (None, None) => wait(&mut stream.reader, cx),
        }
    }

    /// Whether nothing is left but an end with no trailers.
    pub fn is_at_plain_end(&self) -> bool {
        let mut session = self.0.session.lock();
        let stream = session.streams.get(self.0.id);
        stream.data.is_empty() && matches!(stream.end, Some(End::Plain))
    }
}
