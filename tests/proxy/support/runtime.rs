//! A runtime that does with each call whatever a script says.

use std::future::poll_fn;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use h2::server::SendResponse;
use h2::{Reason, RecvStream, SendStream};
use http::request::Parts;
use prost::Message;
use tokio::net::UnixListener;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status};

use super::{frame, read_to_end};

/// Dropping it is like killing the runtime: its connections close and its socket file stays.
pub struct Runtime(#[expect(dead_code)] AbortOnDropHandle<()>);

impl Runtime {
    pub fn start<F>(socket: &Path, script: impl Fn(Exchange) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let _ = std::fs::remove_file(socket);
        let listener = UnixListener::bind(socket).unwrap();
        let script = Arc::new(script);
        Self(AbortOnDropHandle::new(tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let stream = listener.accept().await.unwrap().0;
                let script = script.clone();
                connections.spawn(async move {
                    let Ok(mut connection) = h2::server::handshake(stream).await else {
                        return;
                    };
                    while let Some(Ok((request, respond))) = connection.accept().await {
                        let (head, body) = request.into_parts();
                        tokio::spawn(script(Exchange {
                            head,
                            body,
                            respond,
                        }));
                    }
                });
            }
        })))
    }
}

pub struct Exchange {
    pub head: Parts,
    pub body: RecvStream,
    pub respond: SendResponse<Bytes>,
}

impl Exchange {
    pub fn method(&self) -> &str {
        self.head.uri.path().rsplit('/').next().unwrap()
    }

    pub async fn request<M: Message + Default>(&mut self) -> M {
        M::decode(&read_to_end(&mut self.body).await[5..]).unwrap()
    }

    pub fn begin(&mut self) -> SendStream<Bytes> {
        let head = http::Response::builder()
            .header("content-type", "application/grpc")
            .header("x-header", "h");
        self.respond
            .send_response(head.body(()).unwrap(), false)
            .unwrap()
    }

    pub fn ok(self, message: impl Message) {
        self.ok_with_body(frame(&message.encode_to_vec()));
    }

    pub fn ok_with_body(mut self, body: Bytes) {
        let mut stream = self.begin();
        stream.send_data(body, false).unwrap();
        let trailers = [("grpc-status", "0"), ("x-trailer", "t")];
        let trailers =
            trailers.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        stream
            .send_trailers(trailers.into_iter().collect())
            .unwrap();
    }

    pub async fn echo(mut self) {
        let body = read_to_end(&mut self.body).await;
        self.ok_with_body(body);
    }

    pub fn fail(self, code: Code, text: &str) {
        self.fail_with(Status::new(code, text));
    }

    pub fn fail_with(mut self, status: Status) {
        self.respond
            .send_response(status.into_http(), true)
            .unwrap();
    }

    /// Waits for the caller to give up.
    pub async fn hang(mut self) -> Option<Reason> {
        poll_fn(|cx| self.respond.poll_reset(cx)).await.ok()
    }
}
