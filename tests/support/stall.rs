//! A relay in front of containerd that holds chosen status calls, as a wedged runtime would.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use tokio::net::UnixListener;
use tonic::Status;
use tonic::body::Body;
use tonic::transport::Channel;
use tower::ServiceExt;

use super::{TOKIO, cri, grpc, node};

pub const SOCKET: &str = "/run/stalling-runtime.sock";

static STALLED: Mutex<Vec<String>> = Mutex::new(Vec::new());
static HELD: AtomicUsize = AtomicUsize::new(0);

pub fn start() {
    let runtime = cri::channel(node::CONTAINERD);
    let listener = TOKIO.block_on(async { UnixListener::bind(SOCKET) }).unwrap();
    TOKIO.spawn(grpc::serve(listener, move |request| relay(runtime.clone(), request)));
}

/// From now on, status calls for these sandboxes and containers hang, and no others.
pub fn only(ids: Vec<String>) {
    *STALLED.lock().unwrap() = ids;
}

/// How many calls have been held so far.
pub fn calls_held() -> usize {
    HELD.load(Ordering::Relaxed)
}

fn is_stalled(request: &Request<Bytes>) -> bool {
    let message = String::from_utf8_lossy(grpc::message(request));
    matches!(grpc::method(request), "PodSandboxStatus" | "ContainerStatus")
        && STALLED.lock().unwrap().iter().any(|id| message.contains(id))
}

async fn relay(runtime: Channel, request: Request<Bytes>) -> Response<Body> {
    HELD.fetch_add(is_stalled(&request).into(), Ordering::Relaxed);
    while is_stalled(&request) {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    let reply = runtime.oneshot(request.map(|body| Body::new(Full::new(body)))).await;
    reply.unwrap_or_else(|error| Status::unavailable(error.to_string()).into_http())
}
