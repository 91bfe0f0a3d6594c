//! The bottom of the stack. Each client has its own connections to the runtime, which are made again whenever a call
//! finds one gone.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use h2::{Reason, SendStream};
use http::Uri;
use tokio::net::UnixStream;
use tokio::time::{Instant, timeout};

use super::body::End;
use super::limits::{CONNECTION_WINDOW, SEND_BUFFER, STREAM_WINDOW};
use super::listener::same_file;
use super::{Body, Call, Next, Request, Response, grpc, socket};
use crate::cri::Status;

/// How long a runtime that listens may take to say anything. The kubelet allows the same.
const GREETING: Duration = Duration::from_secs(5);

struct Upstream {
    socket: PathBuf,
    own_socket: PathBuf,
    /// So that an outage is logged once, not at every call.
    is_down: AtomicBool,
}

pub fn upstream(socket: &Path, own_socket: &Path) -> Next {
    let upstream = Arc::new(Upstream {
        socket: socket.into(),
        own_socket: own_socket.into(),
        is_down: false.into(),
    });
    Next::new(move |request| upstream.clone().forward(request))
}

impl Upstream {
    async fn forward(
        self: Arc<Self>,
        Request {
            call,
            mut head,
            body,
        }: Request,
    ) -> Response {
        if let Some(end @ End::OverBudget) = body.bare_end() {
            return Response::error(end.status());
        }
        if head.uri.authority().is_none() {
            head.uri = Uri::try_from(format!("http://localhost{}", head.uri)).unwrap_or(head.uri);
        }
        // It differs in every call, and would only push the other headers out of HPACK's table.
        if let Some(timeout) = head.headers.get_mut(grpc::TIMEOUT) {
            timeout.set_sensitive(true);
        }
        let started = Instant::now();
        let bodiless = matches!(body.bare_end(), Some(End::Plain));
        let (response, stream) = match self
            .open(&call, http::Request::from_parts(head, ()), bodiless)
            .await
        {
            Ok(opened) => opened,
            Err(error) => {
                // Never DeadlineExceeded: the kubelet would count that as a failed probe.
                let text = format!(
                    "cri-janitor cannot reach the runtime at {}: {error}",
                    self.socket.display()
                );
                return Response::error(Status::unavailable(text));
            }
        };
        if !bodiless {
            send_body(body, stream);
        }
        let response = match response.await.map_err(End::from) {
            Ok(response) => response.map(|stream| Body::arriving(stream, call.link.budget.clone())),
            Err(reset @ End::Reset(_)) => http::Response::new(Body::whole(Bytes::new(), reset)),
            Err(broken) => {
                return Response {
                    runtime_time: started.elapsed(),
                    ..Response::error(broken.status())
                };
            }
        };
        let (head, body) = response.into_parts();
        Response {
            head,
            body,
            runtime_time: started.elapsed(),
        }
    }

    async fn open(
        &self,
        call: &Call,
        request: http::Request<()>,
        bodiless: bool,
    ) -> Result<(ResponseFuture, SendStream<Bytes>)> {
        let mut connection = call.link.connection(call.delivery).lock().await;
        let mut sender = match connection.clone().take_if(takes_calls) {
            Some(sender) => sender,
            None => connection.insert(Box::pin(self.reconnect()).await?).clone(),
        };
        Ok(sender.send_request(request, bodiless)?)
    }

    async fn reconnect(&self) -> Result<SendRequest<Bytes>> {
        let connected = self.connect().await;
        let socket = self.socket.display();
        match (&connected, self.is_down.swap(connected.is_err(), Relaxed)) {
            (Ok(_), true) => tracing::info!(%socket, "the runtime is back"),
            (Err(error), false) => tracing::warn!(%socket, %error, "cannot reach the runtime"),
            _ => {}
        }
        connected
    }

    async fn connect(&self) -> Result<SendRequest<Bytes>> {
        ensure!(
            !same_file(&self.socket, &self.own_socket),
            "that is the proxy's own socket"
        );
        let (reader, writer) = socket::split(UnixStream::connect(&self.socket).await?);
        let (sender, mut connection) = h2::client::Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_send_buffer_size(SEND_BUFFER)
            // This count never falls, and the kubelet's connection lives for months.
            .max_local_error_reset_streams(None)
            .enable_push(false)
            // Calls wait in the proxy until the runtime's settings arrive, so one that fails here was never made.
            .initial_max_send_streams(0)
            .handshake(tokio::io::join(reader, writer))
            .await?;
        tokio::spawn(async move {
            let ended = match timeout(GREETING, &mut connection).await {
                Ok(ended) => ended,
                Err(_) if connection.max_concurrent_send_streams() > 0 => connection.await,
                Err(_) => {
                    return tracing::warn!(
                        "the runtime listens, but has not answered in {GREETING:?}"
                    );
                }
            };
            tracing::debug!(error = ?ended.err(), "a connection to the runtime is closed");
        });
        Ok(sender)
    }
}

/// A fresh clone never has to wait, so no waker is needed.
fn takes_calls(sender: &mut SendRequest<Bytes>) -> bool {
    matches!(
        sender.poll_ready(&mut Context::from_waker(Waker::noop())),
        Poll::Ready(Ok(()))
    )
}

/// Nearly every body is already here, and needs no task. A stream's goes on beside its response.
fn send_body(body: Body, mut stream: SendStream<Bytes>) {
    let mut sending = Box::pin(async move {
        if body.copy_to(&mut stream).await.is_some() {
            stream.send_reset(Reason::CANCEL);
        }
    });
    if sending
        .as_mut()
        .poll(&mut Context::from_waker(Waker::noop()))
        .is_pending()
    {
        tokio::spawn(sending);
    }
}
