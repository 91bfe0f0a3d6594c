//! Reads the IDs from a list as it passes, without holding or decoding it.
//!
//! A unary list and each message of a streamed one have their entries in field 1, and an entry begins with its ID.

use std::sync::Arc;

use bytes::Bytes;

use super::memory::{Kind, MAX_ID, Memory};
use crate::cri::Code;
use crate::proxy::{Watcher, grpc};

/// Field 1, of a length that follows.
const FIRST_FIELD: u8 = 0x0a;
/// Two keys, two lengths and an ID.
const LOOKAHEAD: usize = 2 * (1 + 10) + MAX_ID;

pub struct ListWatcher {
    memory: Arc<Memory>,
    kind: Kind,
    began: u64,
    scanner: IdScanner,
}

impl ListWatcher {
    /// To be made before the list is asked for.
    pub fn new(memory: Arc<Memory>, kind: Kind) -> Self {
        Self {
            began: memory.now(),
            memory,
            kind,
            scanner: IdScanner::default(),
        }
    }
}

impl Watcher for ListWatcher {
    fn data(&mut self, chunk: &Bytes) {
        self.scanner
            .feed(chunk, |id| self.memory.listed(self.kind, id, self.began));
    }

    fn end(&mut self, code: Code) {
        if code == Code::Ok && self.scanner.read_all() {
            self.memory.list_ended(self.kind, self.began);
        }
    }
}

#[derive(Default)]
pub struct IdScanner {
    /// The start of a prefix or an entry, while it is too short to read.
    start: Vec<u8>,
    skip: usize,
    left_in_message: usize,
    lost: bool,
}

enum Stop {
    NeedsMore,
    /// Compressed, or of another shape.
    Lost,
}

impl IdScanner {
    pub fn feed(&mut self, mut chunk: &[u8], mut found: impl FnMut(&str)) {
        while !self.lost {
            let skipped = self.skip.min(chunk.len());
            self.skip -= skipped;
            chunk = &chunk[skipped..];
            if chunk.is_empty() {
                return;
            }
            let held = self.start.len();
            self.start
                .extend(&chunk[..chunk.len().min(LOOKAHEAD - held)]);
            match self.step(&mut found) {
                Ok(length) => {
                    self.skip = length - held;
                    self.start.clear();
                }
                Err(Stop::NeedsMore) if self.start.len() < LOOKAHEAD => return,
                Err(_) => self.lost = true,
            }
        }
    }

    /// Whether every entry was found, if the list ends here.
    pub fn read_all(&self) -> bool {
        !self.lost && self.start.is_empty() && self.skip == 0 && self.left_in_message == 0
    }

    /// Reads the prefix or the entry at `start`, and returns its whole length.
    fn step(&mut self, found: &mut impl FnMut(&str)) -> Result<usize, Stop> {
        if self.left_in_message == 0 {
            let prefix = self.start.first_chunk().ok_or(Stop::NeedsMore)?;
            self.left_in_message = grpc::plain_length(*prefix).ok_or(Stop::Lost)?;
            return Ok(grpc::PREFIX);
        }
        let (entry_length, entry) = first_field(&self.start)?;
        let (id_length, rest) = first_field(entry)?;
        let id = rest.get(..id_length).ok_or(Stop::NeedsMore)?;
        let length = entry_length.saturating_add(self.start.len() - entry.len());
        if entry.len() - rest.len() + id_length > entry_length || length > self.left_in_message {
            return Err(Stop::Lost);
        }
        found(str::from_utf8(id).map_err(|_| Stop::Lost)?);
        self.left_in_message -= length;
        Ok(length)
    }
}

/// The length of field 1, and the bytes from its content on.
fn first_field(bytes: &[u8]) -> Result<(usize, &[u8]), Stop> {
    match bytes {
        [FIRST_FIELD, rest @ ..] => {
            let last = rest
                .iter()
                .position(|byte| byte & 0x80 == 0)
                .ok_or(Stop::NeedsMore)?;
            let (varint, content) = rest.split_at(last + 1);
            Ok((
                prost::decode_length_delimiter(varint).map_err(|_| Stop::Lost)?,
                content,
            ))
        }
        [] => Err(Stop::NeedsMore),
        _ => Err(Stop::Lost),
    }
}
