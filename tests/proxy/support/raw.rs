//! A client that writes its frames out, for what no HTTP/2 library will send.

use std::path::Path;

use bytes::BufMut;
use loona_hpack::Encoder;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::soon;

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const PRIORITY: u8 = 2;
pub const RST_STREAM: u8 = 3;
pub const SETTINGS: u8 = 4;
pub const PING: u8 = 6;
pub const GOAWAY: u8 = 7;
pub const WINDOW_UPDATE: u8 = 8;

pub const END_STREAM: u8 = 0x1;
pub const END_HEADERS: u8 = 0x4;

pub struct Frame {
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
    pub payload: Vec<u8>,
}

impl Frame {
    pub fn new(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Self {
        Self {
            kind,
            flags,
            stream,
            payload: payload.into(),
        }
    }
}

pub struct RawClient {
    socket: UnixStream,
    encoder: Encoder<'static>,
    authority: &'static str,
}

impl RawClient {
    pub async fn connect(socket: &Path, authority: &'static str) -> Self {
        let mut socket = UnixStream::connect(socket).await.unwrap();
        socket
            .write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            .await
            .unwrap();
        let mut client = Self {
            socket,
            encoder: Encoder::new(),
            authority,
        };
        client.write(&[Frame::new(SETTINGS, 0, 0, b"")]).await;
        client
    }

    /// The header block of a call. Blocks must be sent in the order in which they were made.
    pub fn header_block(&mut self, path: &str) -> Vec<u8> {
        let headers = [
            (":method", "POST"),
            (":scheme", "http"),
            (":path", path),
            (":authority", self.authority),
            ("x-a", "b"),
        ];
        self.encoder
            .encode(headers.map(|(name, value)| (name.as_bytes(), value.as_bytes())))
    }

    pub async fn send_call(&mut self, stream: u32, path: &str, body: &[u8]) {
        let headers = Frame::new(HEADERS, END_HEADERS, stream, &self.header_block(path));
        self.write(&[headers, Frame::new(DATA, END_STREAM, stream, body)])
            .await;
    }

    pub async fn write(&mut self, frames: &[Frame]) {
        let mut bytes = vec![];
        for frame in frames {
            bytes.put_uint(frame.payload.len() as u64, 3);
            bytes.put_slice(&[frame.kind, frame.flags]);
            bytes.put_u32(frame.stream);
            bytes.put_slice(&frame.payload);
        }
        soon(self.socket.write_all(&bytes)).await.unwrap();
    }

    /// `None` once the connection is closed.
    pub async fn read(&mut self) -> Option<Frame> {
        let mut head = [0; 9];
        soon(self.socket.read_exact(&mut head)).await.ok()?;
        let [high, middle, low, kind, flags, stream @ ..] = head;
        let mut payload = vec![0; u32::from_be_bytes([0, high, middle, low]) as usize];
        soon(self.socket.read_exact(&mut payload)).await.ok()?;
        Some(Frame {
            kind,
            flags,
            stream: u32::from_be_bytes(stream),
            payload,
        })
    }
}
