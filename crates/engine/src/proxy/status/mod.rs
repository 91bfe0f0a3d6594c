//! Answers a status call that the runtime fails or hangs on, but only with what the runtime itself has said.
//!
//! One failing status keeps a pod from ever being stopped, and a hanging one stalls every pod. `docs/status.md` has
//! the table that `answer` follows.

mod addresses;
mod answer;
mod listing;
mod memory;
mod probes;
mod query;
mod reason;
mod replay;
#[cfg(test)]
mod tests;
mod timeouts;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use super::{Next, Request, Response, Unary, grpc};
use crate::cri::Method;
use crate::report::Metrics;
pub use listing::IdScanner;
use listing::ListWatcher;
use memory::{Kind, Memory};
use planner::model::Policy;
use probes::Probes;
use query::StatusQuery;

type RepairNetns = Box<dyn Fn(String) -> BoxFuture<'static, ()> + Send + Sync>;

struct StatusLayer {
    timeout: Duration,
    policy: watch::Receiver<Policy>,
    metrics: Metrics,
    repair_netns: RepairNetns,
    memory: Arc<Memory>,
    probes: Arc<Probes>,
    is_docker: OnceLock<bool>,
    /// When it last took too long to find out whether a Docker sandbox need not be asked about.
    shortcut_was_slow: Mutex<Option<Instant>>,
    procfs: PathBuf,
}

/// `repair_netns` gets the ID of a sandbox whose status failed on its network namespace, before the retry.
pub fn layer<F: Future + Send + 'static>(
    timeout: Duration,
    policy: watch::Receiver<Policy>,
    metrics: Metrics,
    repair_netns: impl Fn(String) -> F + Send + Sync + 'static,
) -> impl tower::Layer<Next, Service = Next> {
    let repair_netns = Box::new(move |id| repair_netns(id).map(drop).boxed());
    let layer = Arc::new(StatusLayer::new(timeout, policy, metrics, repair_netns));
    super::layer(move |request, next| layer.handle(request, next))
}

impl StatusLayer {
    fn new(
        timeout: Duration,
        policy: watch::Receiver<Policy>,
        metrics: Metrics,
        repair_netns: RepairNetns,
    ) -> Self {
        let memory = Arc::<Memory>::default();
        let probes = Arc::new(Probes::new(timeout, metrics.clone(), memory.clone()));
        Self {
            timeout,
            policy,
            metrics,
            repair_netns,
            memory,
            probes,
            is_docker: OnceLock::new(),
            shortcut_was_slow: Mutex::default(),
            procfs: "/proc".into(),
        }
    }

    fn handle(self: &Arc<Self>, request: Request, next: &Next) -> BoxFuture<'static, Response> {
        use Method::*;
        let ask = |kind, request| self.clone().ask(kind, request, next.clone()).boxed();
        let list = |kind, request| self.clone().time_list(kind, request, next.clone()).boxed();
        match request.call.method {
            ListPodSandbox | StreamPodSandboxes => list(Kind::Sandbox, request),
            ListContainers | StreamContainers => list(Kind::Container, request),
            PodSandboxStatus | StopPodSandbox | RemovePodSandbox => ask(Kind::Sandbox, request),
            ContainerStatus | StopContainer | RemoveContainer => ask(Kind::Container, request),
            _ => next.run(request),
        }
    }

    async fn ask(self: Arc<Self>, kind: Kind, mut request: Request, next: Next) -> Response {
        let Some(unary) = Unary::read(&mut request).await else {
            return next.run(request).await;
        };
        let Some((subject, verbose)) = StatusQuery::parse(kind, &unary) else {
            return next.run(unary.into_request()).await;
        };
        self.answer(Arc::new(StatusQuery {
            subject,
            verbose,
            unary,
            next,
        }))
        .await
        .into_response()
    }

    async fn time_list(self: Arc<Self>, kind: Kind, request: Request, next: Next) -> Response {
        let asked = Instant::now();
        let response = match self.memory.wants_a_list(kind) {
            true => Box::pin(self.follow_list(kind, request, next)).await,
            false => next.run(request).await,
        };
        if grpc::code(&response.head.headers).is_none() {
            self.memory.listed_in(asked.elapsed());
        }
        response
    }

    async fn follow_list(&self, kind: Kind, mut request: Request, next: Next) -> Response {
        let Some(unary) = Unary::read(&mut request).await else {
            return next.run(request).await;
        };
        // Told from the bytes, since a filter may have fields that this version does not know.
        let unfiltered = matches!(unary.message().as_deref(), Some([] | [0x0a, 0]));
        let watcher = unfiltered.then(|| ListWatcher::new(self.memory.clone(), kind));
        let mut response = next.run(unary.into_request()).await;
        if let Some(watcher) = watcher {
            response.watch(watcher);
        }
        response
    }
}
