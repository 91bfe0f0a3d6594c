//! The bytes of a request or a response, in either direction.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Context, Poll, ready};

use bytes::Bytes;

use super::grpc;
use super::http2::{End, Reason, Receiver, Sender};
use crate::cri::{Code, Status};

/// Sees a response pass. It is dropped without an `end` if the caller gives up first.
pub trait Watcher: Send + Sync + 'static {
    fn data(&mut self, _chunk: &Bytes) {}
    fn end(&mut self, code: Code);
}

impl End {
    /// That of its status, which is costly to make.
    pub(super) fn code(&self) -> Code {
        let code = if let Self::Trailers(trailers) = self { grpc::code(trailers) } else { None };
        code.unwrap_or_else(|| self.status().code())
    }

    /// What a gRPC client makes of a response that ends so.
    pub(super) fn status(&self) -> Status {
        match self {
            Self::Trailers(trailers) => grpc::status(trailers).unwrap_or_else(|| Self::Plain.status()),
            Self::Plain => Status::internal("the runtime ended the call without a status"),
            Self::Reset(Reason::CANCEL) => Status::cancelled("the runtime cancelled the call"),
            Self::Reset(Reason::REFUSED_STREAM) => Status::unavailable("the runtime refused the call"),
            Self::Reset(reason) => Status::internal(format!("the runtime reset the call: {reason}")),
            Self::Broken(why) => Status::unavailable(format!("cri-janitor lost its connection to the runtime: {why}")),
        }
    }
}

enum Rest {
    Arriving(Receiver),
    Ended(End),
}

/// What has been read ahead, and what is still to come.
pub struct Body {
    held: VecDeque<Bytes>,
    rest: Rest,
    watchers: Vec<Box<dyn Watcher>>,
}

impl From<Receiver> for Body {
    fn from(stream: Receiver) -> Self {
        Self { held: VecDeque::new(), rest: Rest::Arriving(stream), watchers: Vec::new() }
    }
}

impl Body {
    pub fn empty() -> Self {
        Self::whole(Bytes::new(), End::Plain)
    }

    pub(super) fn whole(bytes: Bytes, end: End) -> Self {
        let held = if bytes.is_empty() { VecDeque::new() } else { [bytes].into() };
        Self { held, rest: Rest::Ended(end), watchers: Vec::new() }
    }

    pub(super) fn watch(&mut self, watcher: Box<dyn Watcher>) {
        self.watchers.push(watcher);
    }

    /// The end, if it has arrived and no bytes stand before it.
    pub(super) fn bare_end(&self) -> Option<&End> {
        match &self.rest {
            _ if !self.held.is_empty() => None,
            Rest::Arriving(stream) => stream.is_at_plain_end().then_some(&End::Plain),
            Rest::Ended(end) => Some(end),
        }
    }

    /// Reads to the end, unless that is more than `limit` bytes away. Either way the body can still be relayed.
    pub(super) async fn read_ahead(&mut self, limit: usize) -> Option<(Bytes, &End)> {
        let mut size: usize = self.held.iter().map(Bytes::len).sum();
        while let Some(chunk) = poll_fn(|cx| self.poll_arrival(cx)).await {
            size += chunk.len();
            self.held.push_back(chunk);
            if size > limit {
                return None;
            }
        }
        if self.held.len() > 1 {
            self.held = [self.held.make_contiguous().concat().into()].into();
        }
        let Rest::Ended(end) = &self.rest else { return None };
        Some((self.held.front().cloned().unwrap_or_default(), end))
    }

    /// Relays the body at the reader's pace. Returns an end that was not sent, because it is no regular one.
    pub(super) async fn copy_to(mut self, to: &mut Sender) -> Option<End> {
        loop {
            let next = poll_fn(|cx| match self.poll_chunk(cx) {
                Poll::Pending => to.poll_aborted(cx).map(|()| None),
                chunk => chunk.map(Some),
            });
            let Some(chunk) = next.await? else { break };
            let is_last = matches!(self.bare_end(), Some(End::Plain));
            // A failure to send means that the reader is gone, and there is nobody to tell.
            to.send_data(chunk, is_last).await.then_some(())?;
            if is_last {
                self.finish();
                return None;
            }
        }
        match self.finish() {
            End::Plain => _ = to.send_data(Bytes::new(), true).await,
            End::Trailers(trailers) => to.send_headers(&trailers, true),
            end => return Some(end),
        }
        None
    }

    /// Takes the end of a body that has no bytes left, and tells the watchers.
    pub(super) fn finish(self) -> End {
        let end = if let Rest::Ended(end) = self.rest { end } else { End::Plain };
        for mut watcher in self.watchers {
            watcher.end(end.code());
        }
        end
    }

    pub(super) fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        let chunk = match self.held.pop_front() {
            None => ready!(self.poll_arrival(cx)),
            held => held,
        };
        if let Some(chunk) = &chunk {
            for watcher in &mut self.watchers {
                watcher.data(chunk);
            }
        }
        Poll::Ready(chunk)
    }

    fn poll_arrival(&mut self, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        if let Rest::Arriving(stream) = &mut self.rest {
            match ready!(stream.poll_data(cx)) {
                Ok(chunk) => return Poll::Ready(Some(chunk)),
                Err(end) => self.rest = Rest::Ended(end),
            }
        }
        Poll::Ready(None)
    }
}
