//! gRPC's framing, deadlines and statuses, and the skimmer of lists, against prost.
#![no_main]

use bytes::Bytes;
use engine::proxy::grpc;
use engine::proxy::status::IdScanner;
use http::{HeaderMap, HeaderValue};
use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint};

#[derive(Message)]
struct List {
    #[prost(bytes = "vec", repeated, tag = "1")]
    entries: Vec<Vec<u8>>,
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((cut, data)) = data.split_first() else {
        return;
    };
    let body = Bytes::copy_from_slice(data);
    let framed = grpc::frame(data);
    assert_eq!(grpc::only_message(&framed).as_ref(), Some(&body));
    assert!(grpc::only_message(&body).is_none_or(|message| grpc::frame(&message) == body));
    for stream in [body, framed] {
        let (ids, read_all) = skim(&stream, usize::from(*cut) + 1);
        assert_eq!(
            (ids.clone(), read_all),
            skim(&stream, usize::MAX),
            "the cut matters"
        );
        // What a whole list lacks is forgotten, so one that is called whole must have given every ID.
        if read_all {
            assert_eq!(ids, decoded_ids(stream));
        }
    }
    if let Ok(value) = HeaderValue::from_bytes(data) {
        headers(value);
    }
});

fn skim(stream: &[u8], chunk: usize) -> (Vec<String>, bool) {
    let mut skimmer = IdScanner::default();
    let mut ids = vec![];
    stream
        .chunks(chunk)
        .for_each(|chunk| skimmer.feed(chunk, |id| ids.push(id.to_owned())));
    (ids, skimmer.read_all())
}

fn decoded_ids(mut stream: Bytes) -> Vec<String> {
    let mut ids = vec![];
    while !stream.is_empty() {
        let length =
            grpc::plain_length(stream.split_to(grpc::PREFIX)[..].try_into().unwrap()).unwrap();
        for entry in List::decode(stream.split_to(length)).unwrap().entries {
            let entry = &mut &entry[..];
            assert_eq!(decode_key(entry).unwrap(), (1, WireType::LengthDelimited));
            let length = decode_varint(entry).unwrap() as usize;
            ids.push(str::from_utf8(&entry[..length]).unwrap().into());
        }
    }
    ids
}

fn headers(value: HeaderValue) {
    let timeout = |value| grpc::timeout(&[(grpc::TIMEOUT, value)].into_iter().collect());
    if let Some(asked) = timeout(value.clone()) {
        assert!(
            timeout(grpc::timeout_value(asked)).unwrap() >= asked,
            "a deadline came nearer"
        );
    }
    for (code, message) in [
        (value.clone(), HeaderValue::from_static("m")),
        (HeaderValue::from(5), value),
    ] {
        let headers: HeaderMap = [
            (grpc::STATUS, code),
            ("grpc-message".parse().unwrap(), message),
        ]
        .into_iter()
        .collect();
        let status = grpc::status(&headers).unwrap();
        assert_eq!(
            Some(status.code()),
            grpc::code(&headers),
            "a message changed the code"
        );
        let again = grpc::status(&grpc::trailers(&status)).unwrap();
        assert_eq!(
            (again.code(), again.message()),
            (status.code(), status.message())
        );
    }
}
