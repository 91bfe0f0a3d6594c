use bytes::BytesMut;
use loona_hpack::Encoder;
use loona_hpack::encoder::encode_integer;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::{frame, read};
use crate::model::seeded;
use crate::proxy::http2::frame::*;
use crate::proxy::http2::{Decoder, Headers, MAX_HEADER_LIST, Reason};

type Fields = Vec<(Vec<u8>, Vec<u8>)>;

#[derive(Clone, Debug)]
enum Item {
    Block(Fields),
    Data(Vec<u8>),
}

/// How an item is laid out in frames.
#[derive(Clone, Debug)]
struct Layout {
    stream: u32,
    ends: bool,
    padding: Option<u8>,
    priority: bool,
    fragment: usize,
}

const PLAIN: Layout = Layout { stream: 1, ends: true, padding: None, priority: false, fragment: 16_384 };

impl Layout {
    fn padded(&self, kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
        let padded = [self.padding.as_slice(), payload, &vec![0; self.padding.unwrap_or(0).into()]].concat();
        frame(kind, flags | u8::from(self.ends) | (u8::from(self.padding.is_some()) * 0x8), self.stream, &padded)
    }

    fn block(&self, block: &[u8]) -> Vec<u8> {
        let (first, rest) = block.split_at(self.fragment.min(block.len()));
        let flags = (u8::from(rest.is_empty()) * END_HEADERS) | (u8::from(self.priority) * 0x20);
        let mut bytes = self.padded(HEADERS, flags, &[if self.priority { &[0; 5][..] } else { &[] }, first].concat());
        let mut fragments = rest.chunks(self.fragment).peekable();
        while let Some(fragment) = fragments.next() {
            bytes.extend(frame(
                CONTINUATION,
                u8::from(fragments.peek().is_none()) * END_HEADERS,
                self.stream,
                fragment,
            ));
        }
        bytes
    }
}

/// The bytes, and the frames that they mean.
fn write(items: Vec<(Item, Layout)>) -> (Vec<u8>, Vec<Frame>) {
    let mut encoder = Encoder::new();
    let write = |(item, layout @ Layout { stream, ends, .. }): (Item, Layout)| match item {
        Item::Block(fields) => (
            layout.block(&encoder.encode(fields.iter().map(|(name, value)| (&name[..], &value[..])))),
            Frame::Headers { stream, headers: Some(Headers::from_iter(fields)), ends },
        ),
        Item::Data(data) => {
            let bytes = layout.padded(DATA, 0, &data);
            let length = bytes.len() as u32 - 9;
            (bytes, Frame::Data { stream, data: data.into(), length, ends })
        }
    };
    let (bytes, frames): (Vec<_>, _) = items.into_iter().map(write).unzip();
    (bytes.concat(), frames)
}

fn fields() -> impl Strategy<Value = Fields> {
    let value = prop_oneof![20 => vec(any::<u8>(), 0..400), 20 => Just(b"again".to_vec()), 1 => Just(vec![7; 20_000])];
    vec((select(vec![":path", "grpc-timeout", "x-a", "x-b"]).prop_map(Vec::from), value), 0..6)
}

fn items() -> impl Strategy<Value = Vec<(Item, Layout)>> {
    let data = prop_oneof![vec(any::<u8>(), 0..50), Just(vec![7; 16_000])];
    let layout = (1..1000_u32, any::<(bool, Option<u8>, bool)>(), prop_oneof![1..50_usize, Just(16_000)])
        .prop_map(|(stream, (ends, padding, priority), fragment)| Layout { stream, ends, padding, priority, fragment });
    vec((prop_oneof![fields().prop_map(Item::Block), data.prop_map(Item::Data)], layout), 0..12)
}

fn decoded(decoder: &mut Decoder, block: &[u8]) -> Option<Fields> {
    Some(decoder.decode(block, usize::MAX)?.0.iter().map(|(name, value)| (name.into(), value.into())).collect())
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn frames_read_the_same_however_they_are_laid_out_and_cut(items in items(), chunk in 1..5000_usize) {
        let (bytes, frames) = write(items);
        prop_assert_eq!(read(&bytes, chunk), Ok(frames));
    }

    #[test]
    fn so_do_damaged_ones(items in items(), damage in vec(any::<(Index, u8)>(), 1..6), chunk in 1..100_usize) {
        let mut bytes = [frame(0xfe, 0, 0, b"?"), write(items).0].concat();
        damage.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
        prop_assert_eq!(read(&bytes, chunk), read(&bytes, usize::MAX));
    }

    #[test]
    fn another_decoder_reads_what_is_sent(fields in fields()) {
        let headers = Headers::from_iter(fields.clone());
        prop_assert_eq!(loona_hpack::Decoder::new().decode(headers.block()).unwrap(), fields);
    }

    #[test]
    fn the_table_is_kept_as_another_decoder_keeps_it(steps in vec((0..4_u8, 1..70_usize, vec(any::<u8>(), 0..90)), 0..60)) {
        let (mut ours, mut theirs) = (Decoder::default(), loona_hpack::Decoder::new());
        let integer = |value, bits, first: u8| {
            let mut bytes = encode_integer(value, bits);
            bytes[0] |= first;
            bytes
        };
        for (kind, index, text) in steps {
            let mut coded = Vec::new();
            httlib_huffman::encode(&text, &mut coded).unwrap();
            let text = [integer(coded.len(), 7, 0x80), coded].concat();
            let block = match kind {
                0 => integer(index, 7, 0x80),
                1 => [integer(index, 6, 0x40), text].concat(),
                2 => [&[0x40], &text[..], &text].concat(),
                _ => [integer(index * 8, 5, 0x20), integer(index, 4, 0x10), text].concat(),
            };
            prop_assert_eq!(decoded(&mut ours, &block), theirs.decode(&block).ok());
        }
    }
}

#[test]
fn the_static_table_is_the_standards() {
    let block = Vec::from_iter(0x81..=0x80 + 61);
    assert_eq!(decoded(&mut Decoder::default(), &block), loona_hpack::Decoder::new().decode(&block).ok());
}

#[test]
fn a_block_that_expands_is_refused_alone() {
    // A table entry of 4,000 bytes, then its index 100,000 times: 400 MB in all.
    let block = [&b"\x40\x01x\x7f\xa1\x1e"[..], &[b'v'; 4000], &[0xbe; 100_000]].concat();
    assert!(Decoder::default().decode(&block, MAX_HEADER_LIST).unwrap().0.block().len() <= MAX_HEADER_LIST);
    let frames = read(&[PLAIN.block(&block), PLAIN.block(&[0xbe])].concat(), 4096).unwrap();
    let of = |headers| Frame::Headers { stream: 1, headers, ends: true };
    assert_eq!(frames, [of(None), of(Some(Headers::from_iter([("x", [b'v'; 4000])])))]);
}

#[test]
fn broken_frames_are_refused() {
    let open = frame(HEADERS, 0, 1, b"");
    let cases = [
        ([open.clone(), frame(CONTINUATION, 0, 1, b"").repeat(120_000)].concat(), Reason::ENHANCE_YOUR_CALM),
        ([open.clone(), frame(DATA, 0, 1, b"")].concat(), Reason::PROTOCOL_ERROR),
        ([open, frame(CONTINUATION, END_HEADERS, 3, b"")].concat(), Reason::PROTOCOL_ERROR),
        (frame(HEADERS, END_HEADERS | 0x8, 1, b"\x05ab"), Reason::PROTOCOL_ERROR),
        (frame(DATA, 0, 0, b""), Reason::PROTOCOL_ERROR),
        (frame(PING, 0, 0, b"short"), Reason::PROTOCOL_ERROR),
        (PLAIN.block(b"\xff\x7f"), Reason::COMPRESSION_ERROR),
        (PLAIN.block(b"\x3f\xe1\xff\x7f\x82"), Reason::COMPRESSION_ERROR),
        (PLAIN.block(b"\x01\x84\xff\xff\xff\xff"), Reason::COMPRESSION_ERROR),
        (vec![0xff; 9], Reason::FRAME_SIZE_ERROR),
    ];
    for (bytes, reason) in cases {
        assert_eq!(read(&bytes, 4096).map_err(|violation| violation.0), Err(reason), "{:?}", &bytes[..9]);
    }
    assert!(FrameReader::new(Side::Server).next(&mut BytesMut::from("GET")).is_err());
}
