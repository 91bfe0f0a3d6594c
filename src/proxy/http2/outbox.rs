//! The frames that wait to be written to one connection. No I/O.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::task::Waker;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use h2::Reason;

use super::frame::{CONTINUATION, DATA, END_HEADERS, END_STREAM, GOAWAY, HEADERS, RST_STREAM, WINDOW_UPDATE};
use super::headers::Headers;
use super::{LARGE_PAYLOAD, MAX_FRAME};

/// With this much waiting, bodies wait for the socket.
const FULL: usize = 512 << 10;
/// An HPACK instruction to keep no table.
const NO_TABLE: u8 = 0x20;

#[derive(Default)]
pub struct Outbox {
    /// Large payloads, each after the bytes that came before it.
    parts: VecDeque<Bytes>,
    tail: BytesMut,
    waiting: usize,
    /// All that was ever queued.
    pub total: u64,
    /// The peer has set the size of its HPACK table, and may insist on an answer.
    pub owes_table_size: bool,
    /// The task that writes.
    pub writer: Option<Waker>,
}

impl Outbox {
    pub fn waiting(&self) -> usize {
        self.waiting
    }

    pub fn is_full(&self) -> bool {
        self.waiting >= FULL
    }

    pub fn raw(&mut self, bytes: &[u8]) {
        self.tail.extend_from_slice(bytes);
        self.count(bytes.len());
    }

    pub fn frame(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        self.head(kind, flags, stream, payload.len());
        self.tail.extend_from_slice(payload);
    }

    /// At most one frame's worth.
    pub fn data(&mut self, stream: u32, data: Bytes, ends: bool) {
        self.head(DATA, if ends { END_STREAM } else { 0 }, stream, data.len());
        match data.len() {
            ..LARGE_PAYLOAD => self.tail.extend_from_slice(&data),
            _ => self.parts.extend([self.tail.split().freeze(), data]),
        }
    }

    pub fn headers(&mut self, stream: u32, headers: &Headers, ends: bool) {
        let prefixed = std::mem::take(&mut self.owes_table_size).then(|| [&[NO_TABLE], headers.block()].concat());
        let mut block = prefixed.as_deref().unwrap_or(headers.block());
        let (mut kind, mut flags) = (HEADERS, if ends { END_STREAM } else { 0 });
        while block.len() > MAX_FRAME {
            self.frame(kind, flags, stream, &block[..MAX_FRAME]);
            (kind, flags, block) = (CONTINUATION, 0, &block[MAX_FRAME..]);
        }
        self.frame(kind, flags | END_HEADERS, stream, block);
    }

    pub fn reset(&mut self, stream: u32, reason: Reason) {
        self.frame(RST_STREAM, 0, stream, &u32::from(reason).to_be_bytes());
    }

    pub fn window_update(&mut self, stream: u32, increment: u32) {
        self.frame(WINDOW_UPDATE, 0, stream, &increment.to_be_bytes());
    }

    pub fn go_away(&mut self, last_stream: u32, reason: Reason) {
        self.frame(GOAWAY, 0, 0, [last_stream, reason.into()].map(u32::to_be_bytes).as_flattened());
    }

    /// Offers what waits to `write`, and drops as much as that took.
    pub fn write_with<E>(&mut self, write: impl FnOnce(&[IoSlice]) -> Result<usize, E>) -> Result<(), E> {
        let mut written = match self.parts.is_empty() {
            true => write(&[IoSlice::new(&self.tail)]),
            false => write(&Vec::from_iter(
                self.parts.iter().map(|part| &part[..]).chain([&self.tail[..]]).map(IoSlice::new),
            )),
        }?;
        self.waiting -= written;
        while let Some(part) = self.parts.front_mut() {
            if part.len() > written {
                part.advance(written);
                return Ok(());
            }
            written -= part.len();
            self.parts.pop_front();
        }
        // Clearing keeps the same few cache lines in use.
        if written == self.tail.len() {
            self.tail.clear()
        } else {
            self.tail.advance(written)
        }
        Ok(())
    }

    pub fn wake_writer(&mut self) {
        if let Some(writer) = self.writer.take() {
            writer.wake();
        }
    }

    fn head(&mut self, kind: u8, flags: u8, stream: u32, length: usize) {
        let ([_, high, middle, low], [a, b, c, d]) = ((length as u32).to_be_bytes(), stream.to_be_bytes());
        self.tail.put_slice(&[high, middle, low, kind, flags, a, b, c, d]);
        self.count(9 + length);
    }

    fn count(&mut self, bytes: usize) {
        self.waiting += bytes;
        self.total += bytes as u64;
        self.wake_writer();
    }
}
