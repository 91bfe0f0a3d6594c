//! The `:authority` adapter changes that header alone, and nothing for a client that `h2` accepts as it is.
#![no_main]

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use bytes::{Bytes, BytesMut};
use engine::proxy::authority::{BadHeaders, Rewriter};
use engine::proxy::limits::MAX_HEADER_LIST;
use http::uri::Authority;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

#[derive(Debug, PartialEq)]
enum Item {
    Block {
        stream: Vec<u8>,
        end_stream: bool,
        headers: Vec<(Vec<u8>, Vec<u8>)>,
    },
    Other(Vec<u8>),
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((cut, frames)) = data.split_first() else {
        return;
    };
    let input = [PREFACE, frames].concat();
    let output = rewrite(&input, usize::from(*cut) + 1);
    assert_eq!(output, rewrite(&input, usize::MAX), "the cut matters");
    if h2_accepts_the_first_call(&input) {
        assert_eq!(output.as_ref(), Ok(&input));
    }
    if let Some(output) = output.ok().filter(|output| !input.starts_with(output)) {
        assert_eq!(
            rewrite(&output, usize::MAX).as_ref(),
            Ok(&output),
            "it needs rewriting again"
        );
        assert_eq!(read(&output, false), read(&input, true));
    }
});

fn rewrite(bytes: &[u8], chunk: usize) -> Result<Vec<u8>, BadHeaders> {
    let mut rewriter = Rewriter::default();
    let mut output = BytesMut::new();
    bytes
        .chunks(chunk)
        .try_for_each(|chunk| rewriter.feed(chunk, &mut output))?;
    Ok(output.into())
}

fn h2_accepts_the_first_call(input: &[u8]) -> bool {
    let accept = pin!(async {
        let handshake = h2::server::Builder::new()
            .handshake::<_, Bytes>(tokio::io::join(input, tokio::io::sink()));
        let (_, respond) = handshake.await.ok()?.accept().await?.ok()?;
        Some(respond.stream_id().as_u32())
    });
    accept.poll(&mut Context::from_waker(Waker::noop())) == Poll::Ready(Some(1))
}

/// The whole frames and blocks of a connection that the adapter has let through. With `mend`, as they should leave it.
fn read(bytes: &[u8], mend: bool) -> Vec<Item> {
    let mut bytes = &bytes[PREFACE.len()..];
    let mut decoder = loona_hpack::Decoder::new();
    let mut items = vec![];
    let mut block = vec![];
    let mut end_stream = false;
    while let [high, middle, low, kind, flags, ..] = *bytes
        && let Some((frame, rest)) =
            bytes.split_at_checked(9 + u32::from_be_bytes([0, high, middle, low]) as usize)
    {
        bytes = rest;
        match kind {
            1 => {
                let padded = usize::from(flags & 0x8 != 0);
                let priority = usize::from(flags & 0x20 != 0);
                let padding = if padded == 1 { frame[9].into() } else { 0 };
                block = frame[9 + padded + 5 * priority..frame.len() - padding].to_vec();
                end_stream = flags & 0x1 != 0;
            }
            9 => block.extend(&frame[9..]),
            _ => items.push(Item::Other(frame.into())),
        }
        if matches!(kind, 1 | 9) && flags & 0x4 != 0 {
            let mut headers = decoder.decode(&block).unwrap();
            let mut size = 0;
            if mend {
                headers.retain_mut(|(name, value)| {
                    if name == b":authority" && Authority::try_from(&value[..]).is_err() {
                        *value = b"localhost".into();
                    }
                    let before = size;
                    size += name.len() + value.len() + 32;
                    before <= MAX_HEADER_LIST as usize
                });
            }
            items.push(Item::Block {
                stream: frame[5..9].into(),
                end_stream,
                headers,
            });
        }
    }
    items
}
