//! The layer that keeps the kubelet from deleting through a mount. It is the only one that can fail a call which the
//! runtime would not.

use std::sync::Arc;

use futures_util::FutureExt;

use super::{Next, Reply, Request, Response, Unary};
use crate::cri::{Method, Status, api};
use crate::hooks::VolumeHooks;
use planner::model::PodRef;

const WITHOUT_A_VOLUME: &str = "the pod would start without one of its volumes";
const WOULD_DELETE: &str =
    "the sandbox is stopped, but the kubelet would now delete through a mount";

pub fn layer(hooks: impl VolumeHooks) -> impl tower::Layer<Next, Service = Next> {
    let hooks = Arc::new(hooks);
    super::layer(
        move |request: Request, next: &Next| match request.call.method {
            Method::RunPodSandbox | Method::CreateContainer | Method::StopPodSandbox => {
                handle(hooks.clone(), request, next.clone()).boxed()
            }
            _ => next.run(request),
        },
    )
}

async fn handle(hooks: Arc<impl VolumeHooks>, mut request: Request, next: Next) -> Response {
    let Some(unary) = Unary::read(&mut request).await else {
        return next.run(request).await;
    };
    // Each gives None for a call that is then relayed as it came.
    let reply = match unary.call.method {
        Method::RunPodSandbox => Box::pin(run_sandbox(&*hooks, &unary, &next)).await,
        Method::CreateContainer => Box::pin(create_container(&*hooks, &unary)).await,
        _ => Box::pin(stop_sandbox(&*hooks, &unary, &next)).await,
    };
    match reply {
        Some(reply) => reply.into_response(),
        None => next.run(unary.into_request()).await,
    }
}

fn pod_of(config: Option<api::PodSandboxConfig>) -> Option<PodRef> {
    let metadata = config?.metadata?;
    Some(PodRef {
        uid: metadata.uid,
        namespace: metadata.namespace,
        name: metadata.name,
    })
}

async fn run_sandbox(hooks: &impl VolumeHooks, unary: &Unary, next: &Next) -> Option<Reply> {
    let pod = pod_of(unary.decode::<api::RunPodSandboxRequest>()?.config)?;
    let reply = hooks
        .run_sandbox(pod, async { unary.send(next).await })
        .await;
    Some(reply.unwrap_or_else(|error| refusal(WITHOUT_A_VOLUME, &error)))
}

async fn create_container(hooks: &impl VolumeHooks, unary: &Unary) -> Option<Reply> {
    let pod = pod_of(
        unary
            .decode::<api::CreateContainerRequest>()?
            .sandbox_config,
    )?;
    hooks
        .before_create_container(pod)
        .await
        .err()
        .map(|error| refusal(WITHOUT_A_VOLUME, &error))
}

async fn stop_sandbox(hooks: &impl VolumeHooks, unary: &Unary, next: &Next) -> Option<Reply> {
    let id = unary.decode::<api::StopPodSandboxRequest>()?.pod_sandbox_id;
    let reply = hooks
        .stop_sandbox(&id, async { unary.send(next).await })
        .await;
    Some(reply.unwrap_or_else(|error| refusal(WOULD_DELETE, &error)))
}

fn refusal(why: &str, error: &anyhow::Error) -> Reply {
    Reply::error(Status::unavailable(format!(
        "cri-janitor: {why}: {error:#}"
    )))
}
