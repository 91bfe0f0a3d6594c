use bytes::{BufMut, BytesMut};
use loona_hpack::{Decoder, Encoder};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::{BadHeaders, Rewriter};
use crate::proxy::limits::MAX_HEADER_LIST;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const OLD_AUTHORITIES: [&str; 2] = [
    "/run/cri-janitor/cri.sock",
    "%2Frun%2Fcri-janitor%2Fcri.sock",
];

type Headers = Vec<(Vec<u8>, Vec<u8>)>;

#[derive(Clone, Debug, PartialEq)]
enum Item {
    Block {
        stream: u32,
        end_stream: bool,
        headers: Headers,
    },
    Other(Vec<u8>),
}

/// How a block is laid out in frames.
#[derive(Clone, Debug)]
struct Layout {
    padding: Option<u8>,
    priority: bool,
    fragment: usize,
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let mut frame = vec![];
    frame.put_uint(payload.len() as u64, 3);
    frame.put_slice(&[kind, flags]);
    frame.put_u32(stream);
    frame.put_slice(payload);
    frame
}

fn frames(stream: u32, end_stream: bool, block: &[u8], layout: &Layout) -> Vec<u8> {
    let (first, rest) = block.split_at(layout.fragment.min(block.len()));
    let padding = vec![0; layout.padding.unwrap_or(0).into()];
    let payload = [
        layout.padding.as_slice(),
        if layout.priority { &[0; 5] } else { &[] },
        first,
        &padding,
    ]
    .concat();
    let flags = [
        (end_stream, 0x1),
        (rest.is_empty(), 0x4),
        (layout.padding.is_some(), 0x8),
        (layout.priority, 0x20),
    ];
    let mut bytes = frame(
        1,
        flags.iter().map(|(set, bit)| u8::from(*set) * bit).sum(),
        stream,
        &payload,
    );
    let mut fragments = rest.chunks(layout.fragment).peekable();
    while let Some(fragment) = fragments.next() {
        bytes.extend(frame(
            9,
            if fragments.peek().is_none() { 0x4 } else { 0 },
            stream,
            fragment,
        ));
    }
    bytes
}

fn with_authority(item: &Item, authority: &str) -> Item {
    let mut item = item.clone();
    if let Item::Block { headers, .. } = &mut item {
        headers.insert(0, (b":authority".into(), authority.into()));
    }
    item
}

fn write(items: &[(Item, Layout)], authority: &str) -> Vec<u8> {
    let mut encoder = Encoder::new();
    let mut bytes = PREFACE.to_vec();
    for (item, layout) in items {
        bytes.extend(match with_authority(item, authority) {
            Item::Other(frame) => frame,
            Item::Block {
                stream,
                end_stream,
                headers,
            } => {
                let block =
                    encoder.encode(headers.iter().map(|(name, value)| (&name[..], &value[..])));
                frames(stream, end_stream, &block, layout)
            }
        });
    }
    bytes
}

fn read(bytes: &[u8]) -> Vec<Item> {
    let mut bytes = bytes.strip_prefix(PREFACE).unwrap();
    let mut decoder = Decoder::new();
    let mut items = vec![];
    let mut block = vec![];
    let mut end_stream = false;
    while let [a, b, c, kind, flags, s0, s1, s2, s3, ..] = *bytes {
        let length = u32::from_be_bytes([0, a, b, c]) as usize;
        assert!(length <= 16_384);
        let frame;
        (frame, bytes) = bytes.split_at(9 + length);
        if kind != 1 && kind != 9 {
            items.push(Item::Other(frame.into()));
            continue;
        }
        assert_eq!(kind == 1, block.is_empty());
        end_stream = if kind == 1 {
            flags & 0x1 != 0
        } else {
            end_stream
        };
        block.extend(&frame[9..]);
        if flags & 0x4 != 0 {
            let headers = decoder.decode(&std::mem::take(&mut block)).unwrap();
            items.push(Item::Block {
                stream: u32::from_be_bytes([s0, s1, s2, s3]),
                end_stream,
                headers,
            });
        }
    }
    assert!(bytes.is_empty() && block.is_empty());
    items
}

fn rewrite(bytes: &[u8], chunk: usize) -> Result<Vec<u8>, BadHeaders> {
    let mut rewriter = Rewriter::default();
    let mut output = BytesMut::new();
    bytes
        .chunks(chunk)
        .try_for_each(|chunk| rewriter.feed(chunk, &mut output))?;
    Ok(output.into())
}

fn items() -> impl Strategy<Value = Vec<(Item, Layout)>> {
    let value = prop_oneof![20 => vec(any::<u8>(), 0..200), 20 => Just(b"again".to_vec()), 1 => Just(vec![7; 20_000])];
    let header = (
        select(vec![":path", "grpc-timeout", "x-a", "x-b"]).prop_map(Vec::from),
        value,
    );
    let block = (1..1000_u32, any::<bool>(), vec(header, 0..6)).prop_map(
        |(stream, end_stream, headers)| Item::Block {
            stream,
            end_stream,
            headers,
        },
    );
    let other = (
        select(vec![0, 3, 4, 6, 8, 0xfe]),
        any::<u8>(),
        0..1000_u32,
        vec(any::<u8>(), 0..50),
    )
        .prop_map(|(kind, flags, stream, payload)| {
            Item::Other(frame(kind, flags, stream, &payload))
        });
    let layout = (
        any::<Option<u8>>(),
        any::<bool>(),
        prop_oneof![1..50_usize, Just(16_000)],
    )
        .prop_map(|(padding, priority, fragment)| Layout {
            padding,
            priority,
            fragment,
        });
    vec((prop_oneof![block, other], layout), 0..12)
}

proptest! {
    #![proptest_config(proptest::test_runner::Config::with_cases(128))]

    #[test]
    fn only_the_authority_changes(items in items(), authority in select(&OLD_AUTHORITIES[..]), chunk in 1..5000_usize) {
        let expected: Vec<_> = items.iter().map(|(item, _)| with_authority(item, "localhost")).collect();
        prop_assert_eq!(read(&rewrite(&write(&items, authority), chunk).unwrap()), expected);
    }

    #[test]
    fn a_client_that_needs_no_help_passes_byte_for_byte(items in items(), chunk in 1..5000_usize) {
        let bytes = write(&items, "localhost:1");
        prop_assert_eq!(rewrite(&bytes, chunk).unwrap(), bytes);
    }

    #[test]
    fn damaged_input_reads_the_same_however_it_is_cut(
        items in items(),
        damage in vec(any::<(prop::sample::Index, u8)>(), 1..6),
        chunk in 1..100_usize,
    ) {
        let mut bytes = write(&items, OLD_AUTHORITIES[0]);
        damage.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
        prop_assert_eq!(rewrite(&bytes, chunk), rewrite(&bytes, bytes.len()));
    }
}

const WHOLE: Layout = Layout {
    padding: None,
    priority: false,
    fragment: 16_384,
};

#[test]
fn a_block_that_expands_is_cut_just_past_the_limit() {
    // An authority of "/", a table entry of 4,000 bytes, then its index 100,000 times: 400 MB in all.
    let block = [
        &b"\x01\x01/\x40\x01x\x7f\xa1\x1e"[..],
        &[b'v'; 4000],
        &[0xbe; 100_000],
    ]
    .concat();
    let output = rewrite(&[PREFACE, &frames(1, true, &block, &WHOLE)].concat(), 4096).unwrap();
    let [Item::Block { headers, .. }] = &read(&output)[..] else {
        panic!("not one block")
    };
    let size: usize = headers
        .iter()
        .map(|(name, value)| name.len() + value.len() + 32)
        .sum();
    assert!(
        (1..5000).contains(&(size - MAX_HEADER_LIST as usize)),
        "{size}"
    );
}

#[test]
fn broken_blocks_are_refused() {
    let open = frame(1, 0, 1, b"");
    let cases = [
        (
            [open.clone(), frame(9, 0, 1, b"").repeat(120_000)].concat(),
            BadHeaders::TooLong,
        ),
        (
            [open.clone(), frame(0, 0, 1, b"")].concat(),
            BadHeaders::Framing,
        ),
        ([open, frame(9, 0x4, 3, b"")].concat(), BadHeaders::Framing),
        (frame(1, 0x4 | 0x8, 1, b"\x05ab"), BadHeaders::Framing),
        (frame(1, 0x4, 1, b"\xff\x7f"), BadHeaders::Compression),
        (
            frame(1, 0x4, 1, b"\x3f\xe1\xff\x7f\x82"),
            BadHeaders::Compression,
        ),
        (vec![0xff; 3], BadHeaders::FrameTooLong),
    ];
    for (bytes, error) in cases {
        assert_eq!(rewrite(&[PREFACE, &bytes].concat(), 4096), Err(error));
    }
}

#[test]
fn another_protocol_passes_for_the_server_to_refuse() {
    assert_eq!(
        rewrite(b"GET / HTTP/1.1\r\n", 1).unwrap(),
        b"GET / HTTP/1.1\r\n"
    );
}
