//! Rewrites `:authority` in the bytes that an HTTP/2 client sends. No I/O.
//!
//! The first header block decides. If `h2` would accept it, every byte of the connection passes unchanged.
//! Otherwise every block is decoded and written again, because later ones refer to the first through HPACK's table.

use bytes::{BufMut, BytesMut};
use http::uri::Authority;
use loona_hpack::Decoder;
use loona_hpack::encoder::encode_integer;

use crate::proxy::limits::MAX_HEADER_LIST;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const FRAME_HEAD: usize = 9;
/// HTTP/2's defaults, which the server does not raise.
const MAX_FRAME: usize = 16_384;
const MAX_TABLE: usize = 4_096;
/// What HTTP/2 counts for each header beside its name and value.
const HEADER_OVERHEAD: usize = 32;
/// The most that is held of one block, frames and all. `h2` gives up on a connection at the same size.
const MAX_BLOCK: usize = 4 * MAX_HEADER_LIST as usize;

const HEADERS: u8 = 0x1;
const CONTINUATION: u8 = 0x9;
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BadHeaders {
    #[error("a header block is longer than {MAX_BLOCK} bytes")]
    TooLong,
    #[error("a frame is longer than {MAX_FRAME} bytes")]
    FrameTooLong,
    #[error("a header block is interrupted, or badly padded")]
    Framing,
    #[error("a header block is not valid HPACK")]
    Compression,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Preface,
    Undecided,
    Rewriting,
    PassingThrough,
}

pub struct Rewriter {
    stage: Stage,
    /// Less than one frame, between calls.
    input: BytesMut,
    block: Option<Block>,
    decoder: Decoder<'static>,
}

/// A header block whose last frame has not come yet.
struct Block {
    stream: [u8; 4],
    end_stream: u8,
    frames: Vec<u8>,
    fragments: Vec<u8>,
}

impl Default for Rewriter {
    fn default() -> Self {
        let mut decoder = Decoder::new();
        decoder.set_max_allowed_table_size(MAX_TABLE);
        Self {
            stage: Stage::Preface,
            input: BytesMut::new(),
            block: None,
            decoder,
        }
    }
}

impl Rewriter {
    /// Whether all that follows would pass unchanged.
    pub fn passes_through(&self) -> bool {
        self.stage == Stage::PassingThrough
    }

    /// Takes the next bytes, cut anywhere. After an error the connection must be closed.
    pub fn feed(&mut self, bytes: &[u8], output: &mut BytesMut) -> Result<(), BadHeaders> {
        self.input.extend_from_slice(bytes);
        if self.stage == Stage::Preface {
            if self.input.starts_with(PREFACE) {
                output.put(self.input.split_to(PREFACE.len()));
                self.stage = Stage::Undecided;
            } else if !PREFACE.starts_with(&self.input) {
                self.stage = Stage::PassingThrough;
            }
        }
        while let (Stage::Undecided | Stage::Rewriting, &[high, middle, low, ..]) =
            (self.stage, &self.input[..])
        {
            let length = u32::from_be_bytes([0, high, middle, low]) as usize;
            if length > MAX_FRAME {
                return Err(BadHeaders::FrameTooLong);
            }
            if self.input.len() < FRAME_HEAD + length {
                break;
            }
            let frame = self.input.split_to(FRAME_HEAD + length);
            self.frame(&frame, output)?;
        }
        if self.passes_through() {
            output.put(self.input.split());
        }
        Ok(())
    }

    fn frame(&mut self, frame: &[u8], output: &mut BytesMut) -> Result<(), BadHeaders> {
        let (&[_, _, _, kind, flags, ref stream @ ..], payload) = frame
            .split_first_chunk::<FRAME_HEAD>()
            .ok_or(BadHeaders::Framing)?;
        let (mut block, fragment) = match (kind, self.block.take()) {
            (HEADERS, None) => {
                let block = Block {
                    stream: *stream,
                    end_stream: flags & END_STREAM,
                    frames: vec![],
                    fragments: vec![],
                };
                (
                    block,
                    first_fragment(flags, payload).ok_or(BadHeaders::Framing)?,
                )
            }
            (CONTINUATION, Some(block)) if block.stream == *stream => (block, payload),
            (CONTINUATION, _) | (_, Some(_)) => return Err(BadHeaders::Framing),
            (_, None) => {
                output.put(frame);
                return Ok(());
            }
        };
        block.frames.extend(frame);
        block.fragments.extend(fragment);
        if block.frames.len() > MAX_BLOCK {
            Err(BadHeaders::TooLong)
        } else if flags & END_HEADERS == 0 {
            self.block = Some(block);
            Ok(())
        } else {
            self.whole_block(&block, output)
        }
    }

    fn whole_block(&mut self, block: &Block, output: &mut BytesMut) -> Result<(), BadHeaders> {
        let mut literals = Vec::new();
        let mut list_size = 0;
        let mut replaced = false;
        let decoded = self
            .decoder
            .decode_with_cb(&block.fragments, |name, value| {
                let refused = *name == *b":authority" && Authority::try_from(&*value).is_err();
                let value = if refused { b"localhost" } else { &*value };
                replaced |= refused;
                // A few bytes can name a long table entry again and again. Once over the limit, `h2` refuses the call.
                if list_size <= MAX_HEADER_LIST as usize {
                    list_size += name.len() + value.len() + HEADER_OVERHEAD;
                    put_literal(&name, value, &mut literals);
                }
            });
        decoded.map_err(|_| BadHeaders::Compression)?;
        if replaced || self.stage == Stage::Rewriting {
            self.stage = Stage::Rewriting;
            put_frames(block, &literals, output);
        } else {
            self.stage = Stage::PassingThrough;
            output.put(&block.frames[..]);
        }
        Ok(())
    }
}

/// The payload of a HEADERS frame without its padding and its priority, which `h2` ignores.
fn first_fragment(flags: u8, payload: &[u8]) -> Option<&[u8]> {
    let (&padding, payload) = if flags & PADDED == 0 {
        (&0, payload)
    } else {
        payload.split_first()?
    };
    let start = if flags & PRIORITY == 0 { 0 } else { 5 };
    payload.get(start..payload.len().checked_sub(padding.into())?)
}

/// A literal that is not indexed, so the server's table stays empty and its size does not matter.
fn put_literal(name: &[u8], value: &[u8], block: &mut Vec<u8>) {
    block.push(0);
    for text in [name, value] {
        block.extend(encode_integer(text.len(), 7));
        block.extend(text);
    }
}

fn put_frames(block: &Block, mut fragments: &[u8], output: &mut BytesMut) {
    let mut kind = HEADERS;
    let mut flags = block.end_stream;
    loop {
        let (fragment, rest) = fragments.split_at(fragments.len().min(MAX_FRAME));
        output.put_uint(fragment.len() as u64, 3);
        output.put_slice(&[
            kind,
            if rest.is_empty() {
                flags | END_HEADERS
            } else {
                flags
            },
        ]);
        output.put_slice(&block.stream);
        output.put_slice(fragment);
        if rest.is_empty() {
            return;
        }
        kind = CONTINUATION;
        flags = 0;
        fragments = rest;
    }
}
