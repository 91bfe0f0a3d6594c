//! Reads frames from the bytes that a peer sends (RFC 9113). No I/O.

use bytes::{Buf, Bytes, BytesMut};
use h2::Reason;

use super::headers::Headers;
use super::hpack::Decoder;
use super::{LARGE_PAYLOAD, MAX_31_BITS, MAX_FRAME, MAX_HEADER_LIST, MAX_RESPONSE_HEADER_LIST};

pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const HEAD: usize = 9;

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RST_STREAM: u8 = 3;
pub const SETTINGS: u8 = 4;
const PUSH_PROMISE: u8 = 5;
pub const PING: u8 = 6;
pub const GOAWAY: u8 = 7;
pub const WINDOW_UPDATE: u8 = 8;
pub const CONTINUATION: u8 = 9;

pub const ACK: u8 = 0x1;
pub const END_STREAM: u8 = 0x1;
pub const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;

/// What the proxy is on a connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Server,
    Client,
}

#[derive(Debug, PartialEq)]
pub enum Frame {
    /// `length` includes the padding, which counts against the windows.
    Data {
        stream: u32,
        data: Bytes,
        length: u32,
        ends: bool,
    },
    /// A whole block. None if it is over the limit.
    Headers {
        stream: u32,
        headers: Option<Headers>,
        ends: bool,
    },
    Reset {
        stream: u32,
        reason: Reason,
    },
    Settings(Vec<(u16, u32)>),
    Ping {
        payload: [u8; 8],
        is_ack: bool,
    },
    GoAway {
        last_stream: u32,
    },
    WindowUpdate {
        stream: u32,
        increment: u32,
    },
    Ignored,
}

/// A broken rule that ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("{1}")]
pub struct Violation(pub Reason, pub &'static str);

const MALFORMED: Violation = Violation(Reason::PROTOCOL_ERROR, "a frame is malformed or out of place");

pub struct FrameReader {
    awaits_preface: bool,
    header_limit: usize,
    decoder: Decoder,
    block: Option<Block>,
}

/// A header block whose last frame has not come yet.
struct Block {
    stream: u32,
    ends: bool,
    fragments: Vec<u8>,
    /// With the frames' heads, so that empty ones count too.
    length: usize,
}

impl FrameReader {
    pub fn new(side: Side) -> Self {
        let header_limit = if side == Side::Server { MAX_HEADER_LIST } else { MAX_RESPONSE_HEADER_LIST };
        Self { awaits_preface: side == Side::Server, header_limit, decoder: Decoder::default(), block: None }
    }

    /// Takes one frame from `input`, which may be cut anywhere. None if it needs more.
    pub fn next(&mut self, input: &mut BytesMut) -> Result<Option<Frame>, Violation> {
        if self.awaits_preface {
            if !PREFACE.starts_with(&input[..input.len().min(PREFACE.len())]) {
                return Err(Violation(Reason::PROTOCOL_ERROR, "the client speaks another protocol"));
            } else if input.len() < PREFACE.len() {
                return Ok(None);
            }
            input.advance(PREFACE.len());
            self.awaits_preface = false;
        }
        let Some(&[high, middle, low, kind, flags, ref stream @ ..]) = input.first_chunk::<HEAD>() else {
            return Ok(None);
        };
        let (length, stream) = (u32::from_be_bytes([0, high, middle, low]), u32::from_be_bytes(*stream) & MAX_31_BITS);
        if length as usize > MAX_FRAME {
            return Err(Violation(Reason::FRAME_SIZE_ERROR, "a frame is longer than 16 KiB"));
        }
        let end = HEAD + length as usize;
        let Some(payload) = input.get(HEAD..end) else { return Ok(None) };
        if self.block.is_some() != (kind == CONTINUATION) {
            return Err(MALFORMED);
        }
        let frame = match (kind, stream) {
            (DATA, 1..) => {
                let (data, ends) = (unpadded(flags, payload)?, flags & END_STREAM != 0);
                if data.len() == payload.len() && data.len() >= LARGE_PAYLOAD {
                    input.advance(HEAD);
                    let data = input.split_to(length as usize).freeze();
                    return Ok(Some(Frame::Data { stream, data, length, ends }));
                }
                Frame::Data { stream, data: Bytes::copy_from_slice(data), length, ends }
            }
            (HEADERS | CONTINUATION, 1..) => self.fragment(stream, flags, payload)?,
            _ => control(kind, flags, stream, payload)?,
        };
        input.advance(end);
        Ok(Some(frame))
    }

    fn fragment(&mut self, stream: u32, flags: u8, payload: &[u8]) -> Result<Frame, Violation> {
        let (mut block, fragment) = match self.block.take() {
            Some(block) if block.stream == stream => (block, payload),
            Some(_) => return Err(MALFORMED),
            None => {
                let fragment = unpadded(flags, payload)?.get(if flags & PRIORITY == 0 { 0 } else { 5 }..);
                let block = Block { stream, ends: flags & END_STREAM != 0, fragments: Vec::new(), length: 0 };
                (block, fragment.ok_or(MALFORMED)?)
            }
        };
        let is_only_one = flags & END_HEADERS != 0 && block.length == 0;
        if !is_only_one {
            block.fragments.extend_from_slice(fragment);
            block.length += HEAD + payload.len();
        }
        if block.length > 4 * self.header_limit {
            return Err(Violation(Reason::ENHANCE_YOUR_CALM, "a header block is too long"));
        } else if flags & END_HEADERS == 0 {
            self.block = Some(block);
            return Ok(Frame::Ignored);
        }
        let decoded = self.decoder.decode(if is_only_one { fragment } else { &block.fragments }, self.header_limit);
        let (headers, is_whole) =
            decoded.ok_or(Violation(Reason::COMPRESSION_ERROR, "a header block is not valid HPACK"))?;
        Ok(Frame::Headers { stream, headers: is_whole.then_some(headers), ends: block.ends })
    }
}

fn control(kind: u8, flags: u8, stream: u32, mut payload: &[u8]) -> Result<Frame, Violation> {
    let is_ack = flags & ACK != 0;
    Ok(match (kind, stream, payload.len()) {
        (RST_STREAM, 1.., 4) => Frame::Reset { stream, reason: payload.get_u32().into() },
        (SETTINGS, 0, 0) if is_ack => Frame::Ignored,
        (SETTINGS, 0, length) if !is_ack && length % 6 == 0 => {
            Frame::Settings(payload.chunks(6).map(|mut pair| (pair.get_u16(), pair.get_u32())).collect())
        }
        (PING, 0, 8) => Frame::Ping { payload: payload.get_u64().to_be_bytes(), is_ack },
        (GOAWAY, 0, 8..) => Frame::GoAway { last_stream: payload.get_u32() & MAX_31_BITS },
        (WINDOW_UPDATE, _, 4) => Frame::WindowUpdate { stream, increment: payload.get_u32() & MAX_31_BITS },
        (DATA | HEADERS | RST_STREAM | SETTINGS | PUSH_PROMISE | PING | GOAWAY | WINDOW_UPDATE | CONTINUATION, ..) => {
            return Err(MALFORMED);
        }
        _ => Frame::Ignored,
    })
}

fn unpadded(flags: u8, payload: &[u8]) -> Result<&[u8], Violation> {
    if flags & PADDED == 0 {
        return Ok(payload);
    }
    let (padding, rest) = payload.split_first().ok_or(MALFORMED)?;
    Ok(&rest[..rest.len().checked_sub((*padding).into()).ok_or(MALFORMED)?])
}
