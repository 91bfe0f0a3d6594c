//! The open streams of one connection, with their flow control in both directions. No I/O.

use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use fnv::FnvHashMap;
use h2::Reason;

use super::frame::Side;
use super::headers::Headers;
use super::outbox::Outbox;
use super::{DEFAULT_WINDOW, MAX_FRAME, STREAM_WINDOW};

/// How one direction of a stream ends.
#[derive(Clone, Debug, PartialEq)]
pub enum End {
    Plain,
    Trailers(Headers),
    Reset(Reason),
    /// The connection was lost, for this reason.
    Broken(String),
}

#[derive(Default)]
pub struct Stream {
    /// A response's, until it is taken.
    pub head: Option<Headers>,
    pub awaits_head: bool,
    pub data: VecDeque<Bytes>,
    /// The peer will send no more.
    pub end: Option<End>,
    pub has_sent_all: bool,
    /// Nothing more can be sent on it.
    pub is_aborted: bool,
    /// What the peer has granted beyond its initial window, less what was sent.
    credit: i64,
    /// What the peer has used of its window, and how much of that has been passed on.
    used: u32,
    taken: u32,
    /// It is in the queue for room on the connection.
    is_queued: bool,
    pub reader: Option<Waker>,
    pub writer: Option<Waker>,
}

impl Stream {
    pub fn finish(&mut self, end: End) {
        self.end.get_or_insert(end);
        wake(&mut self.reader);
    }

    /// What had arrived whole can still be read.
    pub fn abort(&mut self, end: End) {
        self.is_aborted = true;
        self.finish(end);
        wake(&mut self.writer);
    }
}

pub fn wake(slot: &mut Option<Waker>) {
    if let Some(waker) = slot.take() {
        waker.wake();
    }
}

/// Has the task woken by whoever takes from `slot`.
pub fn wait<T>(slot: &mut Option<Waker>, cx: &Context<'_>) -> Poll<T> {
    if !slot.as_ref().is_some_and(|waker| waker.will_wake(cx.waker())) {
        *slot = Some(cx.waker().clone());
    }
    Poll::Pending
}

pub struct Streams {
    pub outbox: Outbox,
    /// A stream stays here until its handles are dropped.
    pub by_id: FnvHashMap<u32, Stream>,
    initial_window: i64,
    connection_window: i64,
    /// Those that wait for the connection's window or for its socket.
    queue: VecDeque<u32>,
}

impl Default for Streams {
    fn default() -> Self {
        let (outbox, by_id, queue) = Default::default();
        Self { outbox, by_id, queue, initial_window: DEFAULT_WINDOW.into(), connection_window: DEFAULT_WINDOW.into() }
    }
}

impl Streams {
    pub fn get(&mut self, id: u32) -> &mut Stream {
        self.by_id.get_mut(&id).expect("a handle keeps its stream")
    }

    pub fn receive_headers(&mut self, id: u32, headers: Option<Headers>, ends: bool) {
        let Some(stream) = self.by_id.get_mut(&id).filter(|stream| stream.end.is_none()) else { return };
        match headers {
            Some(head) if stream.awaits_head => {
                (stream.head, stream.awaits_head, stream.end) = (Some(head), false, ends.then_some(End::Plain));
                wake(&mut stream.reader);
            }
            Some(trailers) if ends => stream.finish(End::Trailers(trailers)),
            _ => self.fail(id, Reason::PROTOCOL_ERROR, "its headers are too long or out of place"),
        }
    }

    pub fn receive_data(&mut self, id: u32, data: Bytes, length: u32, ends: bool) {
        let Some(stream) = self.by_id.get_mut(&id).filter(|stream| stream.end.is_none()) else { return };
        stream.used += length;
        if stream.awaits_head {
            return self.fail(id, Reason::PROTOCOL_ERROR, "a body came before its headers");
        } else if stream.used > STREAM_WINDOW {
            return self.fail(id, Reason::FLOW_CONTROL_ERROR, "more was sent than the window allows");
        }
        let padding = length - data.len() as u32;
        stream.data.extend((!data.is_empty()).then_some(data));
        stream.end = ends.then_some(End::Plain);
        wake(&mut stream.reader);
        if padding > 0 {
            self.release(id, padding);
        }
    }

    /// Lets the peer send as many bytes again. It is told only now and then, since that wakes it.
    pub fn release(&mut self, id: u32, bytes: u32) {
        let Some(stream) = self.by_id.get_mut(&id).filter(|stream| stream.end.is_none()) else { return };
        stream.taken += bytes;
        if stream.taken >= STREAM_WINDOW / 2 {
            stream.used -= stream.taken;
            self.outbox.window_update(id, std::mem::take(&mut stream.taken));
        }
    }

    pub fn receive_window(&mut self, id: u32, increment: u32) {
        if id == 0 {
            self.connection_window = self.connection_window.saturating_add(increment.into());
        } else if let Some(stream) = self.by_id.get_mut(&id) {
            stream.credit = stream.credit.saturating_add(increment.into());
            wake(&mut stream.writer);
        }
    }

    pub fn set_initial_window(&mut self, window: u32) {
        self.initial_window = window.into();
        for stream in self.by_id.values_mut() {
            wake(&mut stream.writer);
        }
    }

    /// Sends as much of `data` as there is room for. False if the stream is aborted.
    pub fn poll_send(&mut self, cx: &Context<'_>, id: u32, data: &mut Bytes, ends: bool) -> Poll<bool> {
        let Some(stream) = self.by_id.get_mut(&id).filter(|stream| !stream.is_aborted) else {
            return Poll::Ready(false);
        };
        loop {
            let own_window = self.initial_window.saturating_add(stream.credit);
            let room = if self.outbox.is_full() { 0 } else { own_window.min(self.connection_window) };
            let size = data.len().min(room.clamp(0, MAX_FRAME as i64) as usize);
            if size == 0 && !data.is_empty() {
                if own_window > 0 && !std::mem::replace(&mut stream.is_queued, true) {
                    self.queue.push_back(id);
                }
                return wait(&mut stream.writer, cx);
            }
            stream.credit -= size as i64;
            self.connection_window -= size as i64;
            if size == data.len() {
                stream.has_sent_all = ends;
                self.outbox.data(id, std::mem::take(data), ends);
                return Poll::Ready(true);
            }
            self.outbox.data(id, data.split_to(size), false);
        }
    }

    /// To be called whenever the connection may have room again.
    pub fn wake_queue(&mut self) {
        if self.queue.is_empty() || self.connection_window <= 0 || self.outbox.is_full() {
            return;
        }
        // The first may take all of the room, so each time another one is first.
        self.queue.rotate_left(1);
        for id in self.queue.drain(..) {
            if let Some(stream) = self.by_id.get_mut(&id) {
                stream.is_queued = false;
                wake(&mut stream.writer);
            }
        }
    }

    pub fn reset(&mut self, id: u32, reason: Reason, end: End) {
        if let Some(stream) = self.by_id.get_mut(&id).filter(|stream| !stream.is_aborted) {
            stream.abort(end);
            self.outbox.reset(id, reason);
        }
    }

    fn fail(&mut self, id: u32, reason: Reason, why: &str) {
        self.reset(id, reason, End::Broken(why.into()));
    }

    /// Resets the stream, unless both directions have ended.
    pub fn remove(&mut self, id: u32, side: Side) {
        let Some(stream) = self.by_id.remove(&id) else { return };
        if stream.is_queued {
            self.queue.retain(|queued| *queued != id);
        }
        match (stream.has_sent_all, stream.end) {
            _ if stream.is_aborted => {}
            (true, Some(_)) => {}
            // The response is whole, and the rest of the request is not needed.
            (true, None) if side == Side::Server => self.outbox.reset(id, Reason::NO_ERROR),
            _ => self.outbox.reset(id, Reason::CANCEL),
        }
    }
}
