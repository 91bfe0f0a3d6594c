//! The layer that gives the janitor its moments around the calls that start and end a pod.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::Instant;

use super::{Next, Reply, Request, Response, Unary};
use crate::config::Settings;
use crate::cri::{Code, Method, Status, api};
use crate::janitor::{Janitor, aside};
use crate::model::PodRef;

/// With less time left, a retry would only turn the runtime's error into a timeout.
const TIME_FOR_A_RETRY: Duration = Duration::from_secs(1);
const WITHOUT_A_VOLUME: &str = "the pod would start without one of its volumes";

pub fn layer(janitor: Janitor) -> impl tower::Layer<Next, Service = Next> {
    super::layer(move |request: Request, next: &Next| {
        let is_watched = match request.call.method {
            Method::Version => request.call.first_of_connection,
            Method::RunPodSandbox | Method::StopPodSandbox | Method::RemovePodSandbox => true,
            Method::StopContainer | Method::RemoveContainer => true,
            _ => false,
        };
        if is_watched { handle(janitor.clone(), request, next.clone()).boxed() } else { next.run(request) }
    })
}

pub fn put_back_only(settings: Settings) -> impl tower::Layer<Next, Service = Next> {
    let settings = Arc::new(settings);
    super::layer(move |request: Request, next: &Next| {
        let (settings, next) = (settings.clone(), next.clone());
        Box::pin(async move {
            if request.call.method != Method::RunPodSandbox {
                return next.run(request).await;
            }
            let unary = match Unary::read(request).await {
                Ok(unary) => unary,
                Err(request) => return next.run(request).await,
            };
            if let Some(pod) = starting_pod(&unary) {
                let put_back = tokio::task::spawn_blocking(move || aside::put_back_expected(&settings, Some(&pod.uid)));
                if let Ok(Err(error)) = put_back.await {
                    return refusal(WITHOUT_A_VOLUME, &error).into_response();
                }
            }
            next.run(unary.into_request()).await
        })
    })
}

fn starting_pod(unary: &Unary) -> Option<PodRef> {
    let metadata = unary.decode::<api::RunPodSandboxRequest>()?.config?.metadata?;
    Some(PodRef { uid: metadata.uid, namespace: metadata.namespace, name: metadata.name })
}

async fn handle(janitor: Janitor, request: Request, next: Next) -> Response {
    if request.call.method == Method::Version {
        janitor.kubelet_connected().await;
        return next.run(request).await;
    }
    let unary = match Unary::read(request).await {
        Ok(unary) => unary,
        Err(request) => return next.run(request).await,
    };
    let call = Intercepted { janitor, unary, next };
    let reply = match call.unary.call.method {
        Method::RunPodSandbox => call.run_sandbox().await,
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
    async fn run_sandbox(&self) -> Option<Reply> {
        let mut start = match self.janitor.before_start(starting_pod(&self.unary)?).await {
            Ok(start) => start,
            Err(error) => return Some(refusal(WITHOUT_A_VOLUME, &error)),
        };
        let reply = self.unary.send(&self.next).await;
        if let Some(start) = &mut start {
            start.succeeded = reply.status().is_ok();
        }
        Some(reply)
    }

    async fn stop_sandbox(&self) -> Option<Reply> {
        let id = self.unary.decode::<api::StopPodSandboxRequest>()?.pod_sandbox_id;
        let preview = self.janitor.before_sandbox_stop(&id).await;
        let reply = self.send_with_repair(&id).await;
        if has_ended(&reply)
            && let Err(error) = self.janitor.after_sandbox_stop(&id, reply.status().is_ok(), preview).await
        {
            return Some(refusal("the sandbox is stopped, but the kubelet would now delete through a mount", &error));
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
        if has_ended(&reply) {
            self.janitor.call_ended(task);
        }
        reply
    }

    /// Tries once more after a repair. Without one, the runtime's error is the answer.
    async fn send_with_repair(&self, task: &str) -> Reply {
        let sent = Instant::now();
        let mut reply = self.unary.send(&self.next).await;
        if let Err(status) = reply.status()
            && !has_ended(&reply)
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

/// The kubelet takes NotFound for success.
fn has_ended(reply: &Reply) -> bool {
    reply.status().err().is_none_or(|status| status.code() == Code::NotFound)
}

fn refusal(why: &str, error: &anyhow::Error) -> Reply {
    Reply::error(Status::unavailable(format!("cri-janitor: {why}: {error:#}")))
}
