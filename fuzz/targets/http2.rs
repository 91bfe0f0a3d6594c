//! Whatever a peer sends reads the same however it is cut, and what a session then writes is well formed.
#![no_main]

use std::task::{Context, Waker};

use bytes::BytesMut;
use cri_janitor::proxy::http2::{Frame, FrameReader, Headers, Session, Side, Violation};

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((cut, bytes)) = data.split_first() else { return };
    for (side, peer, preface) in [(Side::Server, Side::Client, PREFACE), (Side::Client, Side::Server, &[][..])] {
        let input = [preface, bytes].concat();
        let read_in_chunks = read(side, &input, usize::from(*cut) + 1);
        assert_eq!(read_in_chunks, read(side, &input, usize::MAX), "the cut matters");
        let (output, sent) = play(side, read_in_chunks.0);
        let (frames, violation) = read(peer, &output, usize::MAX);
        assert_eq!(violation, None);
        let headers = |frame| if let Frame::Headers { headers, .. } = frame { headers } else { None };
        let mut arrived: Vec<_> = frames.into_iter().filter_map(headers).collect();
        arrived.retain(|headers| sent.contains(headers) || headers.get(":status") != Some(b"431"));
        assert!(arrived.iter().all(|headers| sent.contains(headers)), "headers have changed");
    }
});

fn read(side: Side, bytes: &[u8], chunk: usize) -> (Vec<Frame>, Option<Violation>) {
    let (mut reader, mut input, mut frames) = (FrameReader::new(side), BytesMut::new(), Vec::new());
    for chunk in bytes.chunks(chunk) {
        input.extend_from_slice(chunk);
        while let Some(frame) = reader.next(&mut input).transpose() {
            match frame {
                Ok(frame) => frames.push(frame),
                Err(violation) => return (frames, Some(violation)),
            }
        }
    }
    (frames, None)
}

/// A server answers each call with its own headers, and a client begins calls. Both drop the oldest of many. It
/// returns all that was written, and the headers that were meant.
fn play(side: Side, frames: Vec<Frame>) -> (Vec<u8>, Vec<Headers>) {
    let (mut session, mut output, mut open) = (Session::new(side), Vec::new(), Vec::new());
    let mut sent = vec![Headers::from_iter([(":path", "/a.B/C")])];
    for frame in frames {
        if let Err(violation) = session.receive(frame) {
            session.refuse(violation);
            break;
        }
        if let Some((id, head)) = session.next_call() {
            session.send_headers(id, &head, id % 4 == 1);
            sent.push(head);
            open.push(id);
        } else if side == Side::Client {
            _ = session.poll_open(&Context::from_waker(Waker::noop()), &sent[0], false).map_ok(|id| open.push(id));
        }
        if open.len() > 3 {
            session.remove(open.remove(0));
        }
    }
    session.flush(|slices| {
        output.extend(slices.iter().flat_map(|slice| slice.iter()));
        Ok::<_, ()>(slices.iter().map(|slice| slice.len()).sum())
    });
    (output, sent)
}
