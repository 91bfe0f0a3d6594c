//! With frames that are written out, since no library sends all of these. `tests/proxy` has whole calls.

mod reading;
mod session;

use bytes::{BufMut, BytesMut};

use super::frame::{Frame, FrameReader, PREFACE, Side, Violation};

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let mut frame = vec![];
    frame.put_uint(payload.len() as u64, 3);
    frame.put_slice(&[kind, flags]);
    frame.put_u32(stream);
    frame.put_slice(payload);
    frame
}

/// What a server makes of these bytes, if they follow the preface and arrive in chunks of this size.
fn read(bytes: &[u8], chunk: usize) -> Result<Vec<Frame>, Violation> {
    let (mut reader, mut input, mut frames) = (FrameReader::new(Side::Server), BytesMut::new(), Vec::new());
    for chunk in [PREFACE, bytes].concat().chunks(chunk) {
        input.extend_from_slice(chunk);
        while let Some(frame) = reader.next(&mut input)? {
            frames.extend((frame != Frame::Ignored).then_some(frame));
        }
    }
    Ok(frames)
}
