//! The bottom of the stack. Each client has a connection of its own to the runtime, as it would without the proxy, which
//! is made again whenever a call finds it gone.

use std::future::poll_fn;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Waker};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use bytes::Bytes;
use tokio::net::UnixStream;
use tokio::time::{Instant, timeout};

use super::http2::{Connection, End, Headers, Opener, Reason, Receiver, Sender};
use super::listener::same_file;
use super::{Body, Link, Next, Request, Response, grpc};
use crate::cri::Status;
use crate::kernel::Socket;

/// How long a runtime that listens may take to say anything. The kubelet allows the same.
const GREETING: Duration = Duration::from_secs(5);

struct Upstream {
    socket: PathBuf,
    own_socket: PathBuf,
    /// So that an outage is logged once, not at every call.
    is_down: AtomicBool,
}

pub fn upstream(socket: &Path, own_socket: &Path) -> Next {
    let upstream = Arc::new(Upstream { socket: socket.into(), own_socket: own_socket.into(), is_down: false.into() });
    Next::new(move |request| upstream.clone().forward(request))
}

impl Upstream {
    async fn forward(self: Arc<Self>, Request { call, mut head, body }: Request) -> Response {
        // Kubelets up to 1.30 send the socket's path, which a strict server refuses.
        if head.get(":authority").is_some_and(|host| host.iter().any(|byte| matches!(byte, b'/' | b'%'))) {
            head = head.replacing(":authority", Some(b"localhost"));
        }
        let started = Instant::now();
        let bodiless = matches!(body.bare_end(), Some(End::Plain));
        let (sender, mut receiver) = match self.open(&call.link, &head, bodiless).await {
            Ok(opened) => opened,
            Err(error) => {
                // Never DeadlineExceeded: the kubelet would count that as a failed probe.
                let text = format!("cri-janitor cannot reach the runtime at {}: {error}", self.socket.display());
                return Response::error(Status::unavailable(text));
            }
        };
        if !bodiless {
            send_body(body, sender);
        }
        let (head, body) = match poll_fn(|cx| receiver.poll_head(cx)).await {
            Ok(head) => (head, receiver.into()),
            Err(reset @ End::Reset(_)) => (Headers::default(), Body::whole(Bytes::new(), reset)),
            Err(broken) => (grpc::trailers_only(&broken.status()), Body::empty()),
        };
        Response { head, body, runtime_time: started.elapsed() }
    }

    async fn open(&self, link: &Link, head: &Headers, bodiless: bool) -> Result<(Sender, Receiver)> {
        let mut current = link.0.lock().await;
        let opener = match current.clone().filter(|opener| opener.takes_calls()) {
            Some(opener) => opener,
            None => current.insert(Box::pin(self.reconnect()).await?.into()).clone(),
        };
        drop(current);
        opener.open(head, bodiless).await.map_err(|why| anyhow!(why))
    }

    async fn reconnect(&self) -> Result<Opener> {
        let (connected, socket) = (self.connect().await, self.socket.display());
        match (&connected, self.is_down.swap(connected.is_err(), Relaxed)) {
            (Ok(_), true) => tracing::info!(%socket, "the runtime is back"),
            (Err(error), false) => tracing::warn!(%socket, %error, "cannot reach the runtime"),
            _ => {}
        }
        connected
    }

    async fn connect(&self) -> Result<Opener> {
        ensure!(!same_file(&self.socket, &self.own_socket), "that is the proxy's own socket");
        let (mut connection, opener) = Connection::client(Socket::new(UnixStream::connect(&self.socket).await?)?);
        tokio::spawn(async move {
            let ended = match timeout(GREETING, connection.accept()).await {
                Ok(ended) => ended,
                Err(_) if connection.has_been_greeted() => connection.accept().await,
                Err(_) => {
                    tracing::warn!("the runtime listens, but has not answered in {GREETING:?}");
                    return connection.break_off("it listens, but does not answer");
                }
            };
            tracing::debug!(error = ?ended.err(), "a connection to the runtime is closed");
        });
        Ok(opener)
    }
}

/// Nearly every body is already here, and needs no task. A stream's goes on beside its response.
fn send_body(body: Body, mut sender: Sender) {
    let mut sending = Box::pin(async move {
        if body.copy_to(&mut sender).await.is_some() {
            sender.reset(Reason::CANCEL);
        }
    });
    if sending.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
        tokio::spawn(sending);
    }
}
