//! The layer that gives the janitor its moments to repair, around the calls that end a pod.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::Instant;

use super::{Next, Reply, Request, Response, Unary};
use crate::cri::{Method, api};
use crate::janitor::Janitor;

/// With less time left, a retry would only turn the runtime's error into a timeout.
const TIME_FOR_A_RETRY: Duration = Duration::from_secs(1);

pub fn layer(janitor: Janitor) -> impl tower::Layer<Next, Service = Next> {
    use Method::{RemoveContainer, RemovePodSandbox, StopContainer, StopPodSandbox};
    super::layer(move |request: Request, next: &Next| match request.call.method {
        StopPodSandbox | RemovePodSandbox | StopContainer | RemoveContainer => {
            handle(janitor.clone(), request, next.clone()).boxed()
        }
        _ => next.run(request),
    })
}

async fn handle(janitor: Janitor, request: Request, next: Next) -> Response {
    let unary = match Unary::read(request).await {
        Ok(unary) => unary,
        Err(request) => return next.run(request).await,
    };
    let call = Intercepted { janitor, unary, next };
    let reply = match call.unary.call.method {
        Method::StopPodSandbox => call.stop_sandbox().await,
        Method::RemovePodSandbox => call.remove_sandbox().await,
        Method::StopContainer => call.stop_container().await,
        _ => call.remove_container().await,
    };
    match reply {
        Some(reply) => reply.into_response(),
        None => call.next.run(call.unary.into_request()).await,
    }
}

/// Each method returns None for a request that it cannot decode, which is then relayed as it came.
struct Intercepted {
    janitor: Janitor,
    unary: Unary,
    next: Next,
}

impl Intercepted {
    async fn stop_sandbox(&self) -> Option<Reply> {
        let id = self.unary.decode::<api::StopPodSandboxRequest>()?.pod_sandbox_id;
        self.janitor.before_sandbox_stop(&id).await;
        let reply = self.send_with_repair(&id).await;
        if reply.has_ended() {
            self.janitor.after_sandbox_stop(&id, reply.status().is_ok()).await;
        }
        Some(reply)
    }

    async fn remove_sandbox(&self) -> Option<Reply> {
        let id = self.unary.decode::<api::RemovePodSandboxRequest>()?.pod_sandbox_id;
        self.janitor.before_sandbox_removal(&id).await;
        let reply = self.end(&id).await;
        self.janitor.sandbox_removed();
        Some(reply)
    }

    async fn stop_container(&self) -> Option<Reply> {
        let request = self.unary.decode::<api::StopContainerRequest>()?;
        let grace = u32::try_from(request.timeout.max(0)).unwrap_or(u32::MAX);
        self.janitor.stop_asked(&request.container_id, Duration::from_secs(grace.into()));
        Some(self.end(&request.container_id).await)
    }

    async fn remove_container(&self) -> Option<Reply> {
        Some(self.end(&self.unary.decode::<api::RemoveContainerRequest>()?.container_id).await)
    }

    async fn end(&self, task: &str) -> Reply {
        let reply = self.send_with_repair(task).await;
        if reply.has_ended() {
            self.janitor.call_ended(task);
        }
        reply
    }

    /// Tries once more after a repair. Without one, the runtime's error is the answer.
    async fn send_with_repair(&self, task: &str) -> Reply {
        let sent = Instant::now();
        let mut reply = self.unary.send(&self.next).await;
        if let Err(status) = reply.status()
            && !reply.has_ended()
        {
            let spare = self.unary.remaining().map_or(Duration::MAX, |left| left.saturating_sub(TIME_FOR_A_RETRY));
            if tokio::time::timeout(spare, self.janitor.call_failed(task, status, sent)).await == Ok(true) {
                reply = self.unary.send(&self.next).await;
                reply.status().err().inspect(|status| _ = self.janitor.note_error(task, status));
            }
        }
        reply
    }
}
