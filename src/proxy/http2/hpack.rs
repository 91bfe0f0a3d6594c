//! Decodes header blocks (RFC 7541). No I/O.
//!
//! The crates that do only this build their Huffman tree anew for each string, or panic on a block that is cut short.

use std::borrow::Cow;
use std::collections::VecDeque;

use httlib_huffman::DecoderSpeed;

use super::headers::{Headers, take_integer, take_string};

/// HTTP/2's default, which the proxy does not raise.
const MAX_TABLE: usize = 4_096;
/// What HTTP/2 counts for each header beside its name and value.
const OVERHEAD: usize = 32;

#[rustfmt::skip]
const STATIC_TABLE: [(&str, &str); 61] = [
    (":authority", ""), (":method", "GET"), (":method", "POST"), (":path", "/"), (":path", "/index.html"),
    (":scheme", "http"), (":scheme", "https"), (":status", "200"), (":status", "204"), (":status", "206"),
    (":status", "304"), (":status", "400"), (":status", "404"), (":status", "500"), ("accept-charset", ""),
    ("accept-encoding", "gzip, deflate"), ("accept-language", ""), ("accept-ranges", ""), ("accept", ""),
    ("access-control-allow-origin", ""), ("age", ""), ("allow", ""), ("authorization", ""), ("cache-control", ""),
    ("content-disposition", ""), ("content-encoding", ""), ("content-language", ""), ("content-length", ""),
    ("content-location", ""), ("content-range", ""), ("content-type", ""), ("cookie", ""), ("date", ""), ("etag", ""),
    ("expect", ""), ("expires", ""), ("from", ""), ("host", ""), ("if-match", ""), ("if-modified-since", ""),
    ("if-none-match", ""), ("if-range", ""), ("if-unmodified-since", ""), ("last-modified", ""), ("link", ""),
    ("location", ""), ("max-forwards", ""), ("proxy-authenticate", ""), ("proxy-authorization", ""), ("range", ""),
    ("referer", ""), ("refresh", ""), ("retry-after", ""), ("server", ""), ("set-cookie", ""),
    ("strict-transport-security", ""), ("transfer-encoding", ""), ("user-agent", ""), ("vary", ""), ("via", ""),
    ("www-authenticate", ""),
];

/// Must see every block of one direction of a connection, in order.
pub struct Decoder {
    /// The newest first.
    table: VecDeque<(Vec<u8>, Vec<u8>)>,
    size: usize,
    capacity: usize,
}

impl Default for Decoder {
    fn default() -> Self {
        Self { table: VecDeque::new(), size: 0, capacity: MAX_TABLE }
    }
}

impl Decoder {
    /// The headers, and whether they are whole: a few bytes can name a long entry again and again, so those past
    /// `limit` are left out. None if the block is not valid, after which no other can be read.
    pub fn decode(&mut self, mut block: &[u8], limit: usize) -> Option<(Headers, bool)> {
        let (mut headers, mut size) = (Headers::with_room(), 0_usize);
        let mut add = |name: &[u8], value: &[u8]| {
            size = size.saturating_add(name.len() + value.len() + OVERHEAD);
            if size <= limit {
                headers.push(name, value);
            }
        };
        while let Some(&first) = block.first() {
            match first {
                0x80.. => {
                    let (name, value) = self.entry(take_integer(&mut block, 0x7f)?)?;
                    add(name, value);
                }
                0x20..0x40 => {
                    self.capacity = take_integer(&mut block, 0x1f).filter(|capacity| *capacity <= MAX_TABLE)?;
                    self.evict();
                }
                _ => {
                    let is_indexed = first >= 0x40;
                    let name = match take_integer(&mut block, if is_indexed { 0x3f } else { 0x0f })? {
                        0 => take_text(&mut block)?,
                        index => self.entry(index)?.0.into(),
                    };
                    let value = take_text(&mut block)?;
                    add(&name, &value);
                    if is_indexed {
                        self.insert(name.into_owned(), value.into_owned());
                    }
                }
            }
        }
        Some((headers, size <= limit))
    }

    fn entry(&self, index: usize) -> Option<(&[u8], &[u8])> {
        match STATIC_TABLE.get(index.checked_sub(1)?) {
            Some((name, value)) => Some((name.as_bytes(), value.as_bytes())),
            None => self.table.get(index - 1 - STATIC_TABLE.len()).map(|(name, value)| (&name[..], &value[..])),
        }
    }

    fn insert(&mut self, name: Vec<u8>, value: Vec<u8>) {
        self.size += name.len() + value.len() + OVERHEAD;
        self.table.push_front((name, value));
        self.evict();
    }

    fn evict(&mut self) {
        while self.size > self.capacity
            && let Some((name, value)) = self.table.pop_back()
        {
            self.size -= name.len() + value.len() + OVERHEAD;
        }
    }
}

fn take_text<'a>(block: &mut &'a [u8]) -> Option<Cow<'a, [u8]>> {
    let is_huffman = block.first()? & 0x80 != 0;
    let bytes = take_string(block)?;
    if !is_huffman {
        return Some(bytes.into());
    }
    let mut text = Vec::with_capacity(bytes.len() * 8 / 5);
    httlib_huffman::decode(bytes, &mut text, DecoderSpeed::FourBits).ok()?;
    Some(text.into())
}
