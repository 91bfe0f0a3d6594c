//! Accepts connections, answers their calls through the stack, and drains.

use std::future::{pending, poll_fn};
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::server::SendResponse;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::authority::Adapter;
use super::body::End;
use super::connection_limit::{Client, ConnectionLimit, LogThrottle};
use super::limits::{CONNECTION_WINDOW, MAX_HEADER_LIST, MAX_STREAMS, SEND_BUFFER, STREAM_WINDOW};
use super::link::{Delivery, Link};
use super::{Body, Call, Listener, Next, Request, Response, grpc, socket};
use crate::cri::{Method, Status};

/// How long a client may take in a drain to take its last replies and leave.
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
pub async fn serve(
    listener: Listener,
    stack: Next,
    shutdown: impl Future<Output = Drain>,
) -> io::Result<()> {
    let listener = listener.into_tokio()?;
    let draining = CancellationToken::new();
    let mut connections = JoinSet::new();
    let mut connection_limit = ConnectionLimit::within_descriptor_limit();
    let mut failures = LogThrottle::default();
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
                        // The closed one's descriptors are free only once its task has run.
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
    let limit = if let Drain::Within(limit) = drain {
        limit
    } else {
        Duration::MAX
    };
    if timeout(limit, closed).await.is_err() {
        tracing::warn!("calls are still in flight after {limit:?}; their callers get Unavailable");
    }
    Ok(())
}

async fn accept(listener: &UnixListener) -> io::Result<(UnixStream, Arc<Client>)> {
    let (stream, _) = listener.accept().await?;
    let peer_pid = stream
        .peer_cred()
        .ok()
        .and_then(|peer| peer.pid())
        .filter(|pid| *pid != 0);
    Ok((stream, Client::new(peer_pid)))
}

async fn connection(
    stream: UnixStream,
    client: Arc<Client>,
    stack: Next,
    draining: CancellationToken,
) {
    let peer_pid = client.pid;
    let (mut reader, writer) = socket::split(stream);
    let socket = tokio::io::join(Adapter::new(&mut reader), writer);
    match accept_calls(socket, &client, stack, draining.clone()).await {
        Ok(()) if draining.is_cancelled() => {
            _ = timeout(
                LINGER,
                tokio::io::copy_buf(&mut reader, &mut tokio::io::sink()),
            )
            .await;
        }
        Ok(()) => {}
        Err(error) if is_violation(&error) => {
            tracing::warn!(peer_pid, %error, "closed a connection that broke the rules of HTTP/2");
        }
        // Health checks connect and leave, and clients exit without a goodbye.
        Err(error) => tracing::debug!(peer_pid, %error, "a client left"),
    }
}

/// The adapter reports its refusals as invalid data.
fn is_violation(error: &h2::Error) -> bool {
    error.get_io().map_or(error.is_library(), |error| {
        error.kind() == io::ErrorKind::InvalidData
    })
}

async fn accept_calls(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    client: &Client,
    stack: Next,
    draining: CancellationToken,
) -> Result<(), h2::Error> {
    let handshake = h2::server::Builder::new()
        .max_concurrent_streams(MAX_STREAMS)
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_send_buffer_size(SEND_BUFFER)
        .max_header_list_size(MAX_HEADER_LIST)
        // A client may cancel all of its calls at once.
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        // This count never falls, and the kubelet's connection lives for months.
        .max_local_error_reset_streams(None)
        .handshake(socket);
    let mut connection = tokio::select! {
        connection = handshake => connection?,
        () = async { draining.cancelled().await; sleep(CLIENT_GRACE).await } => return Ok(()),
    };
    let mut drain_begins = pin!(draining.cancelled());
    let calls = &client.calls;
    let link = Arc::<Link>::default();
    loop {
        tokio::select! {
            biased;
            () = &mut drain_begins, if !calls.is_closed() => {
                connection.graceful_shutdown();
                calls.close();
            }
            accepted = connection.accept() => {
                let Some((request, respond)) = accepted.transpose()? else { return Ok(()) };
                let request = begin_call(request, client, &link);
                let cut_off = drain_grace(&request.call).map(|grace| (draining.clone(), grace));
                calls.spawn(answer(stack.clone(), request, respond, cut_off));
            }
            () = async { calls.wait().await; sleep(CLIENT_GRACE).await }, if calls.is_closed() => return Ok(()),
        }
    }
}

fn begin_call(
    request: http::Request<h2::RecvStream>,
    client: &Client,
    link: &Arc<Link>,
) -> Request {
    let (head, stream) = request.into_parts();
    let received = Instant::now();
    client.call_began(received);
    let call = Call {
        method: Method::from_path(head.uri.path()),
        received,
        deadline: grpc::timeout(&head.headers).and_then(|timeout| received.checked_add(timeout)),
        link: link.clone(),
        delivery: Delivery::Streamed,
    };
    Request {
        call,
        head,
        body: Body::arriving(stream, link.budget.clone()),
    }
}

/// How long a drain waits for a call that may never end by itself.
fn drain_grace(call: &Call) -> Option<Duration> {
    match call.method {
        Method::GetContainerEvents => Some(Duration::ZERO),
        Method::Other if call.deadline.is_none() => Some(UNKNOWN_CALL_GRACE),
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
        let Some((draining, grace)) = cut_off else {
            return pending().await;
        };
        Box::pin(async {
            draining.cancelled().await;
            sleep(grace).await
        })
        .await;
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
    let Ok(mut stream) = respond.send_response(head, false) else {
        return;
    };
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
