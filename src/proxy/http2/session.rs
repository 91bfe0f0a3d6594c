//! What concerns a whole connection: its settings, its pings, which streams may begin, and its end. No I/O.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::task::{Context, Poll, Waker};

use bytes::BufMut;
use h2::Reason;
use tokio::time::Instant;

use super::frame::{ACK, Frame, PING, PREFACE, SETTINGS, Side, Violation};
use super::headers::Headers;
use super::ping_ack::PingAcks;
use super::streams::{End, Streams};
use super::{DEFAULT_WINDOW, MAX_31_BITS, MAX_HEADER_LIST, STREAM_WINDOW};

const HEADER_TABLE_SIZE: u16 = 1;
const ENABLE_PUSH: u16 = 2;
const MAX_CONCURRENT_STREAMS: u16 = 3;
const INITIAL_WINDOW_SIZE: u16 = 4;
const MAX_HEADER_LIST_SIZE: u16 = 6;

/// Its answer shows that the client has read the first GOAWAY, and begins no more calls.
const DRAIN_PING: [u8; 8] = *b"draining";
/// Bodies wait for room, so only a peer that keeps asking and never reads gets this far behind.
const MOST_UNSENT: usize = 32 << 20;

pub struct Session {
    side: Side,
    pub(super) streams: Streams,
    /// The newest stream.
    last_id: u32,
    /// None until the peer's settings have come.
    max_streams: Option<u32>,
    /// What the peer has used of the connection's window.
    used: u32,
    pings: PingAcks,
    /// The calls that the server has yet to take.
    accepted: VecDeque<(u32, Headers)>,
    /// The calls that the client has yet to begin.
    openers: Vec<Waker>,
    is_draining: bool,
    /// Why no stream begins any more.
    closing: Option<String>,
}

impl Session {
    pub fn new(side: Side) -> Self {
        let (mut streams, mut settings) = (Streams::default(), Vec::new());
        let own = match side {
            Side::Server => (MAX_HEADER_LIST_SIZE, MAX_HEADER_LIST as u32),
            Side::Client => (ENABLE_PUSH, 0),
        };
        // There is no limit on calls: the kubelet has one connection, and hung calls must not starve Status.
        for (name, value) in [(INITIAL_WINDOW_SIZE, STREAM_WINDOW), own] {
            settings.put_u16(name);
            settings.put_u32(value);
        }
        streams.outbox.raw(if side == Side::Client { PREFACE } else { &[] });
        streams.outbox.frame(SETTINGS, 0, 0, &settings);
        streams.outbox.window_update(0, MAX_31_BITS - DEFAULT_WINDOW);
        let (last_id, max_streams, used, pings, accepted, openers, is_draining, closing) = Default::default();
        Self { side, streams, last_id, max_streams, used, pings, accepted, openers, is_draining, closing }
    }

    pub fn receive(&mut self, frame: Frame) -> Result<(), Violation> {
        if self.max_streams.is_none() && !matches!(frame, Frame::Settings(_)) {
            return Err(Violation(Reason::PROTOCOL_ERROR, "the peer did not begin with its settings"));
        } else if self.streams.outbox.waiting() > MOST_UNSENT {
            return Err(Violation(Reason::ENHANCE_YOUR_CALM, "the peer does not read"));
        }
        match frame {
            Frame::Headers { stream, headers, ends } if self.side == Side::Server && stream > self.last_id => {
                self.accept(stream, headers, ends)?;
            }
            Frame::Headers { stream, headers, ends } => self.streams.receive_headers(stream, headers, ends),
            Frame::Data { stream, data, length, ends } => {
                self.streams.receive_data(stream, data, length, ends);
                self.used += length;
                if self.used > MAX_31_BITS / 2 {
                    self.streams.outbox.window_update(0, std::mem::take(&mut self.used));
                }
            }
            Frame::Reset { stream, reason } => {
                if let Some(stream) = self.streams.by_id.get_mut(&stream) {
                    stream.abort(End::Reset(reason));
                }
            }
            Frame::WindowUpdate { stream, increment } => self.streams.receive_window(stream, increment),
            Frame::Settings(settings) => self.apply(&settings)?,
            Frame::Ping { payload, is_ack: false } => self.pings.answer(payload, &mut self.streams.outbox),
            Frame::Ping { payload: DRAIN_PING, .. } if self.is_draining && self.closing.is_none() => {
                self.streams.outbox.go_away(self.last_id, Reason::NO_ERROR);
                self.close("the proxy is draining", MAX_31_BITS);
            }
            Frame::GoAway { last_stream } if self.side == Side::Client => {
                self.close("it is shutting down", last_stream)
            }
            Frame::Ping { .. } | Frame::GoAway { .. } | Frame::Ignored => {}
        }
        Ok(())
    }

    fn accept(&mut self, id: u32, headers: Option<Headers>, ends: bool) -> Result<(), Violation> {
        if id.is_multiple_of(2) {
            return Err(Violation(Reason::PROTOCOL_ERROR, "a client's stream has an even ID"));
        } else if self.closing.is_some() {
            // The last GOAWAY tells the client that this call was not taken.
            return Ok(());
        }
        self.last_id = id;
        self.streams.by_id.entry(id).or_default().end = ends.then_some(End::Plain);
        match headers {
            Some(headers) => self.accepted.push_back((id, headers)),
            None => {
                self.send_headers(id, &Headers::from_iter([(":status", "431")]), true);
                self.remove(id);
            }
        }
        Ok(())
    }

    fn apply(&mut self, settings: &[(u16, u32)]) -> Result<(), Violation> {
        let max_streams = self.max_streams.get_or_insert(u32::MAX);
        for &(name, value) in settings {
            match name {
                HEADER_TABLE_SIZE => self.streams.outbox.owes_table_size = true,
                MAX_CONCURRENT_STREAMS => *max_streams = value,
                INITIAL_WINDOW_SIZE if value > MAX_31_BITS => {
                    return Err(Violation(Reason::FLOW_CONTROL_ERROR, "a window is too large"));
                }
                INITIAL_WINDOW_SIZE => self.streams.set_initial_window(value),
                _ => {}
            }
        }
        self.streams.outbox.frame(SETTINGS, ACK, 0, &[]);
        self.openers.drain(..).for_each(Waker::wake);
        Ok(())
    }

    pub fn next_call(&mut self) -> Option<(u32, Headers)> {
        self.accepted.pop_front()
    }

    /// A call waits here until the peer's settings have come, so one that fails here was never made.
    pub fn poll_open(&mut self, cx: &Context<'_>, head: &Headers, ends: bool) -> Poll<Result<u32, String>> {
        if let Some(why) = &self.closing {
            return Poll::Ready(Err(why.clone()));
        } else if self.streams.by_id.len() >= self.max_streams.unwrap_or(0) as usize {
            self.openers.push(cx.waker().clone());
            return Poll::Pending;
        }
        let id = (self.last_id + 1) | 1;
        self.last_id = id;
        self.streams.by_id.entry(id).or_default().awaits_head = true;
        self.send_headers(id, head, ends);
        if id == MAX_31_BITS {
            self.close("its connection has run out of streams", id);
        }
        Poll::Ready(Ok(id))
    }

    /// Nothing is sent on a stream that is aborted.
    pub fn send_headers(&mut self, id: u32, headers: &Headers, ends: bool) {
        let stream = self.streams.get(id);
        if !stream.is_aborted {
            stream.has_sent_all = ends;
            self.streams.outbox.headers(id, headers, ends);
        }
    }

    pub fn remove(&mut self, id: u32) {
        self.streams.remove(id, self.side);
        self.openers.drain(..).for_each(Waker::wake);
        if self.closing.is_some() {
            self.streams.outbox.wake_writer();
        }
    }

    /// Tells a client to begin no more calls. Those that it has begun meanwhile are still taken.
    pub fn drain(&mut self) {
        self.is_draining = true;
        self.streams.outbox.go_away(MAX_31_BITS, Reason::NO_ERROR);
        self.streams.outbox.frame(PING, 0, 0, &DRAIN_PING);
    }

    pub fn refuse(&mut self, Violation(reason, _): Violation) {
        self.streams.outbox.go_away(if self.side == Side::Server { self.last_id } else { 0 }, reason);
    }

    /// No stream begins any more, and those after `last_kept` are broken off.
    pub fn close(&mut self, why: &str, last_kept: u32) {
        self.closing.get_or_insert_with(|| why.into());
        for (_, stream) in self.streams.by_id.iter_mut().filter(|(id, _)| **id > last_kept) {
            stream.abort(End::Broken(why.into()));
        }
        self.openers.drain(..).for_each(Waker::wake);
        self.streams.outbox.wake_writer();
    }

    /// Hands what waits to `write` until that fails. It returns when to call it again at the latest.
    pub fn flush<E>(&mut self, mut write: impl FnMut(&[IoSlice]) -> Result<usize, E>) -> (Option<Instant>, Option<E>) {
        let outbox = &mut self.streams.outbox;
        let (again, mut failure) = (self.pings.send_if_due(outbox), None);
        while outbox.waiting() > 0 && failure.is_none() {
            failure = outbox.write_with(&mut write).err();
        }
        self.streams.wake_queue();
        (again, failure)
    }

    pub fn has_been_greeted(&self) -> bool {
        self.max_streams.is_some()
    }

    pub fn takes_calls(&self) -> bool {
        self.closing.is_none()
    }

    pub fn is_over(&self) -> bool {
        self.closing.is_some() && self.streams.by_id.is_empty() && self.streams.outbox.waiting() == 0
    }
}
