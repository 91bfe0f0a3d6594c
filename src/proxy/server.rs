//! Accepts connections, answers their calls through the stack, and drains.

use std::future::{pending, poll_fn};
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::UnixListener;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::connection_limit::{Client, ConnectionLimit, LogThrottle};
use super::http2::{Connection, End, Error, Sender};
use super::{Call, Link, Listener, Next, Request, Response, grpc};
use crate::cri::{Method, Status};
use crate::kernel::Socket;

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

async fn accept(listener: &UnixListener) -> io::Result<(Socket, Arc<Client>)> {
    let (stream, _) = listener.accept().await?;
    let peer_pid = stream.peer_cred().ok().and_then(|peer| peer.pid()).filter(|pid| *pid != 0);
    Ok((Socket::new(stream)?, Client::new(peer_pid)))
}

async fn connection(socket: Socket, client: Arc<Client>, stack: Next, draining: CancellationToken) {
    let (mut connection, peer_pid) = (Connection::server(socket), client.pid);
    match accept_calls(&mut connection, &client, stack, draining).await {
        Ok(()) => _ = timeout(LINGER, connection.linger()).await,
        Err(Error::Violation(error)) => {
            tracing::warn!(peer_pid, %error, "closed a connection that broke the rules of HTTP/2");
        }
        // Health checks connect and leave, and clients exit without a goodbye.
        Err(error) => tracing::debug!(peer_pid, %error, "a client left"),
    }
}

/// Ends without an error only in a drain.
async fn accept_calls(
    connection: &mut Connection,
    client: &Client,
    stack: Next,
    draining: CancellationToken,
) -> Result<(), Error> {
    let (mut drain_begins, calls, link) = (pin!(draining.cancelled()), &client.calls, Link::default());
    loop {
        tokio::select! {
            biased;
            () = &mut drain_begins, if !calls.is_closed() => {
                connection.drain();
                calls.close();
            }
            accepted = connection.accept() => {
                let Some((head, sender, receiver)) = accepted? else { return Ok(()) };
                let path = head.get(":path").and_then(|path| str::from_utf8(path).ok());
                let (method, received) = (Method::from_path(path.unwrap_or_default()), Instant::now());
                let deadline = grpc::timeout(&head).and_then(|timeout| received.checked_add(timeout));
                let (peer_pid, first_of_connection) = (client.pid, client.call_began(received));
                let call = Call { method, peer_pid, first_of_connection, received, deadline, link: link.clone() };
                let cut_off = drain_grace(&call).map(|grace| (draining.clone(), grace));
                calls.spawn(answer(stack.clone(), Request { call, head, body: receiver.into() }, sender, cut_off));
            }
            () = async { calls.wait().await; sleep(CLIENT_GRACE).await }, if calls.is_closed() => return Ok(()),
        }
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

async fn answer(stack: Next, request: Request, mut sender: Sender, cut_off: Option<(CancellationToken, Duration)>) {
    let mut cut_off = pin!(async {
        let Some((draining, grace)) = cut_off else { return pending().await };
        Box::pin(async {
            draining.cancelled().await;
            sleep(grace).await
        })
        .await;
        Status::unavailable("cri-janitor is restarting; call again")
    });
    let Response { head, body, .. } = tokio::select! {
        biased;
        () = poll_fn(|cx| sender.poll_aborted(cx)) => return,
        response = stack.run(request) => response,
        status = &mut cut_off => Response::error(status),
    };
    if let Some(End::Plain | End::Reset(_)) = body.bare_end() {
        return match body.finish() {
            End::Reset(reason) => sender.reset(reason),
            _ => sender.send_headers(&head, true),
        };
    }
    sender.send_headers(&head, false);
    let status = tokio::select! {
        biased;
        status = cut_off => status,
        unsent = body.copy_to(&mut sender) => match unsent {
            None => return,
            Some(End::Reset(reason)) => return sender.reset(reason),
            Some(broken) => broken.status(),
        },
    };
    sender.send_headers(&grpc::trailers(&status), true);
}
