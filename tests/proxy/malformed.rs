//! A client that breaks the rules of HTTP/2 is refused, and no other client notices.

use crate::support::raw::*;
use crate::support::*;

/// The runtime never answers it, so its stream stays open.
const HANGS: &str = "/a.B/Hang";

type Sequence = fn(&mut RawClient) -> Vec<Frame>;

fn headers(client: &mut RawClient, stream: u32, flags: u8) -> Frame {
    Frame::new(
        HEADERS,
        END_HEADERS | flags,
        stream,
        &client.header_block(HANGS),
    )
}

/// Each follows a whole request on stream 5.
const SEQUENCES: [(&str, Sequence); 10] = [
    ("HEADERS on a half-closed stream", |client| {
        vec![headers(client, 5, END_STREAM)]
    }),
    ("DATA on a half-closed stream", |_| {
        vec![Frame::new(DATA, 0, 5, b"more")]
    }),
    ("a falling stream ID", |client| {
        vec![headers(client, 3, END_STREAM)]
    }),
    ("an even stream ID", |client| {
        vec![headers(client, 6, END_STREAM)]
    }),
    ("PRIORITY on stream 0", |_| {
        vec![Frame::new(PRIORITY, 0, 0, &[0, 0, 0, 1, 0])]
    }),
    ("a WINDOW_UPDATE of 0", |_| {
        vec![Frame::new(WINDOW_UPDATE, 0, 0, &[0; 4])]
    }),
    ("a window over 31 bits", |_| {
        vec![Frame::new(WINDOW_UPDATE, 0, 0, &[0x7f, 0xff, 0xff, 0xff])]
    }),
    ("PING on a stream", |_| {
        vec![Frame::new(PING, 0, 5, &[0; 8])]
    }),
    ("an upper-case header name", |client| {
        let mut frame = headers(client, 7, END_STREAM);
        frame.payload.extend(b"\0\x01X\x01a");
        vec![frame]
    }),
    ("Huffman padding of zeros", |client| {
        let mut frame = headers(client, 7, END_STREAM);
        frame.payload.extend(b"\0\x01x\x81\x18");
        vec![frame]
    }),
];

/// Whether a reset, a GOAWAY or the end of the connection comes before the answer to a later call.
async fn is_refused(client: &mut RawClient, mut frames: Vec<Frame>) -> bool {
    frames.push(Frame::new(
        HEADERS,
        END_HEADERS | END_STREAM,
        9,
        &client.header_block("/a.B/Echo"),
    ));
    client.write(&frames).await;
    while let Some(frame) = client.read().await {
        match frame.kind {
            RST_STREAM | GOAWAY => return true,
            HEADERS if frame.stream == 9 => return false,
            _ => {}
        }
    }
    true
}

#[tokio::test]
async fn malformed_sequences_are_refused_with_and_without_the_authority_adapter() {
    let proxy = Proxy::start();
    let _runtime = proxy.runtime(async |call| match call.method() {
        "Hang" => _ = call.hang().await,
        _ => call.echo().await,
    });
    let bystander = Caller::connect(&proxy.socket).await;
    for authority in ["localhost", "/run/cri-janitor/cri.sock"] {
        let connect = async || {
            let mut client = RawClient::connect(&proxy.socket, authority).await;
            client.send_call(5, HANGS, &frame(b"")).await;
            client
        };
        assert!(
            !is_refused(&mut connect().await, vec![]).await,
            "a sound client at {authority}"
        );
        for (name, sequence) in SEQUENCES {
            let mut client = connect().await;
            let frames = sequence(&mut client);
            assert!(
                is_refused(&mut client, frames).await,
                "{name} at {authority}"
            );
            assert_eq!(
                bystander.call("/a.B/Echo", frame(b"x")).await.body,
                frame(b"x")
            );
        }
    }
}
