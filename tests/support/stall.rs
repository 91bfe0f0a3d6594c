//! A relay in front of containerd that holds chosen status calls, as a wedged runtime would, or slows them all.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, Once};
use std::time::{Duration, Instant};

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
static SLOW_LISTS: AtomicUsize = AtomicUsize::new(0);
static MOST_SLOW_LISTS: AtomicUsize = AtomicUsize::new(0);
static PHASES: Mutex<Option<(Instant, &[Phase])>> = Mutex::new(None);

/// What becomes of the status and list calls that arrive in one second.
#[derive(Clone, Copy)]
pub enum Phase {
    Quick,
    /// In seconds. A list of the whole node takes only a little over one: the kubelet makes several at each turn of
    /// its main loop, and picks the next turn by chance, so with more it can starve for minutes even on a stock node.
    Takes(u64),
    /// The same, but lists are quick.
    StatusTakes(u64),
    Refused,
}

pub fn start() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let runtime = cri::channel(node::CONTAINERD);
        let listener = TOKIO
            .block_on(async { UnixListener::bind(SOCKET) })
            .unwrap();
        TOKIO.spawn(grpc::serve(listener, move |request| {
            relay(runtime.clone(), request)
        }));
    });
}

/// From now on, the runtime goes through these phases again and again.
pub fn cycle(phases: &'static [Phase]) {
    *PHASES.lock().unwrap() = Some((Instant::now(), phases));
}

fn phase(request: &Request<Bytes>) -> Phase {
    let is_read = matches!(
        grpc::method(request),
        "PodSandboxStatus" | "ContainerStatus" | "ListPodSandbox" | "ListContainers"
    );
    let phases = PHASES.lock().unwrap().filter(|_| is_read);
    phases.map_or(Phase::Quick, |(since, phases)| {
        phases[since.elapsed().as_secs() as usize % phases.len()]
    })
}

/// From now on, status calls for these sandboxes and containers hang, and no others.
pub fn only(ids: Vec<String>) {
    *STALLED.lock().unwrap() = ids;
}

/// How many calls have been held so far.
pub fn calls_held() -> usize {
    HELD.load(Ordering::Relaxed)
}

/// Of the slow lists of the whole node.
pub fn most_lists_at_once() -> usize {
    MOST_SLOW_LISTS.load(Ordering::Relaxed)
}

fn is_stalled(request: &Request<Bytes>) -> bool {
    let message = String::from_utf8_lossy(grpc::message(request));
    matches!(
        grpc::method(request),
        "PodSandboxStatus" | "ContainerStatus"
    ) && STALLED
        .lock()
        .unwrap()
        .iter()
        .any(|id| message.contains(id))
}

async fn relay(runtime: Channel, request: Request<Bytes>) -> Response<Body> {
    HELD.fetch_add(is_stalled(&request).into(), Ordering::Relaxed);
    while is_stalled(&request) {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    match phase(&request) {
        Phase::Quick => {}
        Phase::StatusTakes(_) if grpc::method(&request).starts_with("List") => {}
        Phase::Takes(_)
            if grpc::method(&request).starts_with("List") && grpc::message(&request).len() < 16 =>
        {
            MOST_SLOW_LISTS.fetch_max(
                SLOW_LISTS.fetch_add(1, Ordering::Relaxed) + 1,
                Ordering::Relaxed,
            );
            let _ends = scopeguard::guard((), |()| _ = SLOW_LISTS.fetch_sub(1, Ordering::Relaxed));
            tokio::time::sleep(Duration::from_millis(1100)).await;
        }
        Phase::Takes(seconds) | Phase::StatusTakes(seconds) => {
            tokio::time::sleep(Duration::from_secs(seconds)).await
        }
        Phase::Refused => return Status::unavailable("the runtime is away").into_http(),
    }
    let reply = runtime
        .oneshot(request.map(|body| Body::new(Full::new(body))))
        .await;
    reply.unwrap_or_else(|error| Status::unavailable(error.to_string()).into_http())
}
