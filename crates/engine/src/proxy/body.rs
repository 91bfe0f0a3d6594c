//! The bytes of a request or a response, in either direction.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::{Reason, RecvStream, SendStream};
use http::HeaderMap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::grpc;
use super::limits::{BUFFER_BUDGET, MAX_BUFFERED_BODY};
use crate::cri::{Code, Status};

/// This much is queued without asking for room, so that a small message leaves in one write with its headers.
const SENT_WITHOUT_WAITING: usize = 16 << 10;

/// Sees a response pass. It is dropped without an `end` if the caller gives up first.
pub trait Watcher: Send + Sync + 'static {
    fn data(&mut self, _chunk: &Bytes) {}
    fn end(&mut self, code: Code);
}

#[derive(Clone, Debug)]
pub(super) enum End {
    Plain,
    Trailers(HeaderMap),
    Reset(Reason),
    /// The connection was lost, for this reason.
    Broken(String),
    /// A layer had to buffer the body, and the client's budget had no room for it.
    OverBudget,
}

impl From<h2::Error> for End {
    fn from(error: h2::Error) -> Self {
        match error.reason() {
            Some(reason) if error.is_reset() && error.is_remote() => Self::Reset(reason),
            _ => Self::Broken(error.to_string()),
        }
    }
}

impl End {
    /// That of its status, which is costly to make.
    pub(super) fn code(&self) -> Code {
        let code = if let Self::Trailers(trailers) = self {
            grpc::code(trailers)
        } else {
            None
        };
        code.unwrap_or_else(|| self.status().code())
    }

    /// What a gRPC client makes of a response that ends so.
    pub(super) fn status(&self) -> Status {
        match self {
            Self::Trailers(trailers) => {
                grpc::status(trailers).unwrap_or_else(|| Self::Plain.status())
            }
            Self::Plain => Status::internal("the runtime ended the call without a status"),
            Self::Reset(Reason::CANCEL) => Status::cancelled("the runtime cancelled the call"),
            Self::Reset(Reason::REFUSED_STREAM) => {
                Status::unavailable("the runtime refused the call")
            }
            Self::Reset(reason) => {
                Status::internal(format!("the runtime reset the call: {reason}"))
            }
            Self::Broken(why) => Status::unavailable(format!(
                "cri-janitor lost its connection to the runtime: {why}"
            )),
            Self::OverBudget => Status::resource_exhausted(format!(
                "cri-janitor already buffers {} MiB for this connection",
                BUFFER_BUDGET >> 20
            )),
        }
    }
}

enum Remainder {
    /// With the budget of the client that it belongs to.
    Arriving(RecvStream, Arc<Semaphore>),
    Ended(End),
}

/// Buffered bytes. They count against the client's budget until the last slice of them is dropped.
struct Charged {
    bytes: Bytes,
    _permit: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// What has been read ahead, and what is still to come.
pub struct Body {
    held: VecDeque<Bytes>,
    /// The charge for `held`, while the body is not whole.
    permit: Option<OwnedSemaphorePermit>,
    remainder: Remainder,
    watchers: Vec<Box<dyn Watcher>>,
}

impl Body {
    pub fn empty() -> Self {
        Self::whole(Bytes::new(), End::Plain)
    }

    pub(super) fn arriving(stream: RecvStream, budget: Arc<Semaphore>) -> Self {
        Self {
            held: VecDeque::new(),
            permit: None,
            remainder: Remainder::Arriving(stream, budget),
            watchers: Vec::new(),
        }
    }

    pub(super) fn whole(bytes: Bytes, end: End) -> Self {
        let held = if bytes.is_empty() {
            VecDeque::new()
        } else {
            [bytes].into()
        };
        Self {
            held,
            permit: None,
            remainder: Remainder::Ended(end),
            watchers: Vec::new(),
        }
    }

    pub(super) fn watch(&mut self, watcher: Box<dyn Watcher>) {
        self.watchers.push(watcher);
    }

    /// The end, if it has arrived and no bytes stand before it.
    pub(super) fn bare_end(&self) -> Option<&End> {
        match &self.remainder {
            _ if !self.held.is_empty() => None,
            Remainder::Arriving(stream, _) => stream.is_end_stream().then_some(&End::Plain),
            Remainder::Ended(end) => Some(end),
        }
    }

    /// Reads to the end, unless the body is too large to inspect. Either way it can still be relayed.
    ///
    /// A body that is over the client's budget is dropped and ends in an error. To relay it unread would skip the guard.
    pub(super) async fn read_ahead(&mut self) -> Option<(Bytes, &End)> {
        let mut size: usize = self.held.iter().map(Bytes::len).sum();
        while let Some(chunk) = poll_fn(|cx| self.poll_arrival(cx)).await {
            size += chunk.len();
            self.hold(chunk);
            if size > MAX_BUFFERED_BODY && !self.held.is_empty() {
                return None;
            }
        }
        if let Some(permit) = self.permit.take() {
            let bytes = match self.held.make_contiguous() {
                [only] => only.clone(),
                chunks => chunks.concat().into(),
            };
            self.held.clear();
            self.held.push_back(Bytes::from_owner(Charged {
                bytes,
                _permit: permit,
            }));
        }
        let Remainder::Ended(end) = &self.remainder else {
            return None;
        };
        Some((self.held.front().cloned().unwrap_or_default(), end))
    }

    fn hold(&mut self, chunk: Bytes) {
        let Remainder::Arriving(_, budget) = &self.remainder else {
            return;
        };
        let Ok(permit) = budget.clone().try_acquire_many_owned(chunk.len() as u32) else {
            self.held.clear();
            self.permit = None;
            self.remainder = Remainder::Ended(End::OverBudget);
            return;
        };
        match &mut self.permit {
            Some(earlier) => earlier.merge(permit),
            None => self.permit = Some(permit),
        }
        self.held.push_back(chunk);
    }

    /// Relays the body at the reader's pace. Returns an end that was not sent, because it is no regular one.
    pub(super) async fn copy_to(mut self, to: &mut SendStream<Bytes>) -> Option<End> {
        let mut sent = 0;
        loop {
            let next = poll_fn(|cx| match self.poll_chunk(cx) {
                Poll::Pending => to.poll_reset(cx).map(|_| None),
                chunk => chunk.map(Some),
            });
            let Some(chunk) = next.await? else { break };
            if sent >= SENT_WITHOUT_WAITING {
                to.reserve_capacity(1);
                while to.capacity() == 0 {
                    poll_fn(|cx| to.poll_capacity(cx)).await?.ok()?;
                }
            }
            sent = chunk.len().saturating_add(sent);
            let is_last = matches!(self.bare_end(), Some(End::Plain));
            to.send_data(chunk, is_last).ok()?;
            if is_last {
                self.finish();
                return None;
            }
        }
        // A failure to send means that the reader is gone, and there is nobody to tell.
        match self.finish() {
            End::Plain => to.send_data(Bytes::new(), true).ok().and(None),
            End::Trailers(trailers) => to.send_trailers(trailers).ok().and(None),
            end => Some(end),
        }
    }

    /// Takes the end of a body that has no bytes left, and tells the watchers.
    pub(super) fn finish(self) -> End {
        let end = if let Remainder::Ended(end) = self.remainder {
            end
        } else {
            End::Plain
        };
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
        while let Remainder::Arriving(stream, _) = &mut self.remainder {
            self.remainder = Remainder::Ended(match ready!(stream.poll_data(cx)) {
                Some(Ok(chunk)) if chunk.is_empty() => continue,
                Some(Ok(chunk)) => {
                    // This fails only for a stream that is closed and needs no more room.
                    let _ = stream.flow_control().release_capacity(chunk.len());
                    return Poll::Ready(Some(chunk));
                }
                Some(Err(error)) => error.into(),
                None => match ready!(stream.poll_trailers(cx)) {
                    Ok(trailers) => trailers.map_or(End::Plain, End::Trailers),
                    Err(error) => error.into(),
                },
            });
        }
        Poll::Ready(None)
    }
}
