//! Accepts connections, answers their calls through the stack, and drains.

use std::future::{pending, poll_fn};
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::server::SendResponse;
use tokio::net::UnixListener;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::authority::Adapter;
use super::batched::Batched;
use super::body::End;
use super::connection_limit::{Client, ConnectionLimit, LogThrottle};
use super::{CONNECTION_WINDOW, Call, Listener, MAX_HEADER_LIST, Next, Request, Response, STREAM_WINDOW, grpc};
use crate::cri::{Method, Status};

/// How long a client may take to say hello, and in a drain to take its last replies and leave.
const CLIENT_GRACE: Duration = Duration::from_secs(5);
/// How long a drained connection stays open. A client whose write fails may never read that its call was not taken.
const LINGER: Duration = Duration::from_secs(1);
/// How long a drain waits for a call of an unknown method that has no deadline, and so may be an endless stream.
const UNKNOWN_CALL_GRACE: Duration = Duration::from_secs(10);

/// How long to wait for the calls in flight.
#[derive(Clone, Copy, Debug)]
pub enum Drain {
    Fully,
    Within(Duration),
}

/// Relays until `shutdown` resolves. Then it closes the listener, sends each client GOAWAY, ends event streams,
/// and waits for the other calls. Dropping the future closes every connection.
pub async fn serve(listener: Listener, stack: Next, shutdown: impl Future<Output = Drain>) -> io::Result<()> {
    let listener = listener.into_tokio()?;
    let draining = CancellationToken::new();
    let mut connections = JoinSet::new();
    let (mut connection_limit, mut failures) = (ConnectionLimit::within_descriptor_limit(), LogThrottle::default());
    let mut shutdown = pin!(shutdown);
    let drain = loop {
        tokio::select! {
            drain = &mut shutdown => break drain,
            Some(ended) = connections.join_next_with_id() => {
                connection_limit.left(ended.map_or_else(|error| error.id(), |(id, ())| id));
            }
            accepted = accept(&listener) => match accepted {
                Ok((stream, client)) => {
                    let task = connections.spawn(connection(stream, client.clone(), stack.clone(), draining.clone()));
                    if connection_limit.admit(client, task) {
                        // The closed one's descriptors are free only once its task has had a turn.
                        tokio::task::yield_now().await;
                    }
                }
                Err(error) => {
                    // Out of descriptors, most likely. The connections that exist go on.
                    if let Some(times) = failures.is_due() {
                        tracing::warn!(%error, times, "cannot accept a connection");
                    }
                    sleep(Duration::from_millis(250)).await;
                }
            },
        }
    };
    drop(listener);
    draining.cancel();
    let closed = async { while connections.join_next().await.is_some() {} };
    let limit = if let Drain::Within(limit) = drain { limit } else { Duration::MAX };
    if timeout(limit, closed).await.is_err() {
        tracing::warn!("calls are still in flight after {limit:?}; their callers get Unavailable");
    }
    Ok(())
}

async fn accept(listener: &UnixListener) -> io::Result<(Batched, Arc<Client>)> {
    let (stream, _) = listener.accept().await?;
    let peer_pid = stream.peer_cred().ok().and_then(|peer| peer.pid()).filter(|pid| *pid != 0);
    Ok((Batched::new(stream)?, Client::new(peer_pid)))
}

async fn connection(mut stream: Batched, client: Arc<Client>, stack: Next, draining: CancellationToken) {
    let peer_pid = client.pid;
    let has_left = |error: &h2::Error| error.get_io().is_some_and(|error| error.kind() != io::ErrorKind::InvalidData);
    match accept_calls(&mut stream, &client, stack, draining.clone()).await {
        Ok(()) if draining.is_cancelled() => {
            _ = timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await
        }
        Ok(()) => {}
        // Health checks connect and leave, and clients exit without a goodbye.
        Err(error) if has_left(&error) => tracing::debug!(peer_pid, %error, "a client left"),
        Err(error) => tracing::warn!(peer_pid, %error, "closed a connection that broke the rules of HTTP/2"),
    }
}

async fn accept_calls(
    stream: &mut Batched,
    client: &Client,
    stack: Next,
    draining: CancellationToken,
) -> Result<(), h2::Error> {
    // There is no limit on calls: the kubelet has one connection, and hung calls must not starve Status.
    let handshake = h2::server::Builder::new()
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_header_list_size(MAX_HEADER_LIST)
        .max_pending_accept_reset_streams(usize::MAX)
        .max_local_error_reset_streams(None)
        .handshake(Adapter::new(stream));
    let mut drain_begins = pin!(draining.cancelled());
    let mut connection = tokio::select! {
        connection = handshake => connection?,
        () = async { draining.cancelled().await; sleep(CLIENT_GRACE).await } => return Ok(()),
    };
    let calls = &client.calls;
    loop {
        tokio::select! {
            biased;
            () = &mut drain_begins, if !calls.is_closed() => {
                connection.graceful_shutdown();
                calls.close();
            }
            accepted = connection.accept() => {
                let Some((request, respond)) = accepted.transpose()? else { return Ok(()) };
                let (head, body) = request.into_parts();
                let method = Method::from_path(head.uri.path());
                let received = Instant::now();
                let first_of_connection = client.call_began(received);
                let call = Call { method, peer_pid: client.pid, first_of_connection, received };
                let cut_off = drain_grace(method, &head).map(|grace| (draining.clone(), grace));
                calls.spawn(answer(stack.clone(), Request { call, head, body: body.into() }, respond, cut_off));
            }
            () = async { calls.wait().await; sleep(CLIENT_GRACE).await }, if calls.is_closed() => return Ok(()),
        }
    }
}

/// How long a drain waits for a call that may never end by itself.
fn drain_grace(method: Method, head: &http::request::Parts) -> Option<Duration> {
    match method {
        Method::GetContainerEvents => Some(Duration::ZERO),
        Method::Other if !head.headers.contains_key(grpc::TIMEOUT) => Some(UNKNOWN_CALL_GRACE),
        _ => None,
    }
}

/// A failure to send is ignored here: it means that the caller is gone.
async fn answer(
    stack: Next,
    request: Request,
    mut respond: SendResponse<Bytes>,
    cut_off: Option<(CancellationToken, Duration)>,
) {
    let mut cut_off = pin!(async {
        let Some((draining, grace)) = cut_off else { return pending().await };
        draining.cancelled().await;
        sleep(grace).await;
        Status::unavailable("cri-janitor is restarting; call again")
    });
    let Response { head, body, .. } = tokio::select! {
        biased;
        _ = poll_fn(|cx| respond.poll_reset(cx)) => return,
        response = stack.run(request) => response,
        status = &mut cut_off => Response::error(status),
    };
    let head = http::Response::from_parts(head, ());
    if let Some(End::Plain | End::Reset(_)) = body.bare_end() {
        return match body.finish() {
            End::Reset(reason) => respond.send_reset(reason),
            _ => drop(respond.send_response(head, true)),
        };
    }
    let Ok(mut stream) = respond.send_response(head, false) else { return };
    let status = tokio::select! {
        biased;
        status = cut_off => status,
        unsent = body.copy_to(&mut stream) => match unsent {
            None => return,
            Some(End::Reset(reason)) => return stream.send_reset(reason),
            Some(broken) => broken.status(),
        },
    };
    let _ = stream.send_trailers(grpc::trailers(&status));
}
