//! Clients that send the socket's path as `:authority`. No HTTP/2 library here will, so the frames are written out.

use bytes::BufMut;
use loona_hpack::{Decoder, Encoder};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::support::*;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;

struct OldClient {
    stream: UnixStream,
    encoder: Encoder<'static>,
    decoder: Decoder<'static>,
}

impl OldClient {
    async fn connect(socket: &std::path::Path) -> Self {
        let mut stream = UnixStream::connect(socket).await.unwrap();
        stream.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await.unwrap();
        let mut client = Self { stream, encoder: Encoder::new(), decoder: Decoder::new() };
        client.write(SETTINGS, 0, 0, b"").await;
        client
    }

    async fn write(&mut self, kind: u8, flags: u8, id: u32, payload: &[u8]) {
        let mut frame = vec![];
        frame.put_uint(payload.len() as u64, 3);
        frame.put_slice(&[kind, flags]);
        frame.put_u32(id);
        frame.put_slice(payload);
        self.stream.write_all(&frame).await.unwrap();
    }

    /// The reply's body, or `None` if the call is reset.
    async fn call(&mut self, id: u32, authority: &str, body: &[u8]) -> Option<Vec<u8>> {
        let path = "/runtime.v1alpha2.RuntimeService/Version";
        let headers =
            [(":method", "POST"), (":scheme", "http"), (":path", path), (":authority", authority), ("x-a", "b")];
        let block = self.encoder.encode(headers.map(|(name, value)| (name.as_bytes(), value.as_bytes())));
        self.write(HEADERS, 0x4, id, &block).await;
        self.write(DATA, 0x1, id, body).await;
        let mut reply = vec![];
        loop {
            let mut head = [0; 9];
            self.stream.read_exact(&mut head).await.unwrap();
            let mut payload = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
            self.stream.read_exact(&mut payload).await.unwrap();
            match head[3] {
                RST_STREAM => return None,
                DATA => reply.extend(payload),
                HEADERS if self.decoder.decode(&payload).unwrap().iter().any(|it| it.0 == b"grpc-status") => {
                    return Some(reply);
                }
                _ => {}
            }
        }
    }
}

#[tokio::test]
async fn a_path_as_authority_works_through_the_proxy_though_h2_alone_resets_it() {
    let proxy = Proxy::start();
    let _runtime = proxy.runtime(async |call| {
        assert_eq!(call.head.headers["x-a"], "b");
        call.echo().await;
    });
    for authority in ["/run/cri-janitor/cri.sock", "%2Frun%2Fcri-janitor%2Fcri.sock"] {
        let mut direct = OldClient::connect(&proxy.runtime_socket).await;
        assert_eq!(soon(direct.call(1, authority, &frame(b"a"))).await, None);

        let mut proxied = OldClient::connect(&proxy.socket).await;
        for id in [1, 3, 5] {
            assert_eq!(soon(proxied.call(id, authority, &frame(b"a"))).await.unwrap(), frame(b"a"));
        }
    }
}
