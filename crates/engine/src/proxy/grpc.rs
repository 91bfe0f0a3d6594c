//! The few parts of gRPC's wire format that the proxy reads: message framing, deadlines and status.

use std::time::Duration;

use bytes::{BufMut, Bytes};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::cri::{Code, Status};

pub const TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
pub const STATUS: HeaderName = HeaderName::from_static("grpc-status");
const MESSAGE: HeaderName = HeaderName::from_static("grpc-message");

/// A flag for compression, then the length.
pub const PREFIX: usize = 5;

pub fn frame(message: &[u8]) -> Bytes {
    let mut framed = Vec::with_capacity(PREFIX + message.len());
    framed.put_u8(0);
    framed.put_u32(message.len() as u32);
    framed.put_slice(message);
    framed.into()
}

/// The length of the message behind this prefix, unless it is compressed.
pub fn plain_length(prefix: [u8; PREFIX]) -> Option<usize> {
    let [compressed, length @ ..] = prefix;
    (compressed == 0).then_some(u32::from_be_bytes(length) as usize)
}

/// The message of a body that is exactly one uncompressed message.
pub fn only_message(body: &Bytes) -> Option<Bytes> {
    let (prefix, message) = body.split_first_chunk()?;
    (plain_length(*prefix)? == message.len()).then(|| body.slice(PREFIX..))
}

const UNITS: [(char, Duration); 6] = [
    ('n', Duration::from_nanos(1)),
    ('u', Duration::from_micros(1)),
    ('m', Duration::from_millis(1)),
    ('S', Duration::from_secs(1)),
    ('M', Duration::from_secs(60)),
    ('H', Duration::from_secs(3600)),
];
/// A timeout has at most eight digits.
const MAX_COUNT: u32 = 99_999_999;

pub fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(TIMEOUT)?.to_str().ok()?;
    let (count, unit) = UNITS
        .iter()
        .find_map(|(letter, unit)| Some((text.strip_suffix(*letter)?, unit)))?;
    unit.checked_mul(count.parse().ok().filter(|count| *count <= MAX_COUNT)?)
}

/// Rounds up, so that the runtime's deadline never comes before the caller's.
pub fn timeout_value(timeout: Duration) -> HeaderValue {
    let mut counts = UNITS
        .iter()
        .map(|(letter, unit)| (timeout.as_nanos().div_ceil(unit.as_nanos()).max(1), *letter));
    let (count, letter) = counts
        .find(|(count, _)| *count <= MAX_COUNT.into())
        .unwrap_or((MAX_COUNT.into(), 'H'));
    HeaderValue::try_from(format!("{count}{letter}"))
        .expect("digits and a letter are a header value")
}

pub fn code(headers: &HeaderMap) -> Option<Code> {
    headers
        .get(STATUS)
        .map(|value| Code::from_bytes(value.as_bytes()))
}

/// The code and the message alone: the details are not needed, and may not decode.
pub fn status(headers: &HeaderMap) -> Option<Status> {
    let field = |name| headers.get(&name).map(|value| (name, value.clone()));
    let read = Status::from_header_map(
        &[field(STATUS), field(MESSAGE)]
            .into_iter()
            .flatten()
            .collect(),
    )?;
    // tonic turns any code into Unknown if the message is not UTF-8.
    Some(Status::new(code(headers)?, read.message()))
}

pub fn response_head() -> http::response::Parts {
    let (mut head, ()) = http::Response::new(()).into_parts();
    head.headers
        .insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    head
}

pub fn trailers(status: &Status) -> HeaderMap {
    let mut trailers = HeaderMap::new();
    if status.add_header(&mut trailers).is_err() {
        trailers.insert(STATUS, (status.code() as i32).into());
    }
    trailers
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn parse(value: HeaderValue) -> Option<Duration> {
        timeout(&[(TIMEOUT, value)].into_iter().collect())
    }

    #[test]
    fn a_malformed_timeout_is_none() {
        for text in ["", "S", "5", "5s", "-5S", "123456789S", "1.5S"] {
            assert_eq!(parse(HeaderValue::from_static(text)), None, "{text}");
        }
    }

    #[test]
    fn a_status_is_read_whatever_its_details() {
        let mut headers = trailers(&Status::not_found("100% \"gone\"\n"));
        headers.insert(
            "grpc-status-details-bin",
            HeaderValue::from_static("not base64!"),
        );
        let status = status(&headers).unwrap();
        assert_eq!(
            (status.code(), status.message()),
            (Code::NotFound, "100% \"gone\"\n")
        );
    }

    #[test]
    fn a_message_that_is_not_utf_8_leaves_the_code_alone() {
        for message in [&b"1\xff\xff\xff999m"[..], b"%FF"] {
            let headers = [
                (STATUS, 5.into()),
                (MESSAGE, HeaderValue::from_bytes(message).unwrap()),
            ];
            assert_eq!(
                status(&headers.into_iter().collect()).unwrap().code(),
                Code::NotFound
            );
        }
    }

    proptest! {
        #![proptest_config(proptest::test_runner::Config::with_cases(256))]

        #[test]
        fn only_one_whole_plain_message_is_read(message in vec(any::<u8>(), 0..300), cut: prop::sample::Index) {
            let framed = frame(&message);
            prop_assert_eq!(only_message(&framed), Some(message.into()));
            prop_assert_eq!(only_message(&framed.slice(..cut.index(framed.len()))), None);
            prop_assert_eq!(only_message(&framed.repeat(2).into()), None);
            prop_assert_eq!(only_message(&[&[1], &framed[1..]].concat().into()), None);
        }

        #[test]
        fn a_timeout_is_never_shortened_and_barely_lengthened(nanos: u64, shift in 0..64_u32) {
            let exact = Duration::from_nanos((nanos >> shift).max(1));
            let sent = parse(timeout_value(exact)).unwrap();
            prop_assert!(sent >= exact && sent - exact <= exact / 50_000, "{sent:?} for {exact:?}");
        }
    }
}
