//! The layer that gives the janitor its moments to repair, around the calls that end a pod. It retries a failed call
//! once after a repair, and changes no answer.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, timeout};

use super::{Next, Request, Response, Unary};
use crate::cri::{Method, Status, api};
use crate::hooks::{Answer, Teardown, TeardownHooks};

/// With less time left, a retry would only turn the runtime's error into a timeout.
const TIME_FOR_A_RETRY: Duration = Duration::from_secs(1);

pub fn layer(hooks: Arc<impl TeardownHooks>) -> impl tower::Layer<Next, Service = Next> {
    use Method::{RemoveContainer, RemovePodSandbox, StopContainer, StopPodSandbox};
    super::layer(
        move |request: Request, next: &Next| match request.call.method {
            StopPodSandbox | RemovePodSandbox | StopContainer | RemoveContainer => {
                handle(hooks.clone(), request, next.clone()).boxed()
            }
            _ => next.run(request),
        },
    )
}

async fn handle(hooks: Arc<impl TeardownHooks>, mut request: Request, next: Next) -> Response {
    let Some(unary) = Unary::read(&mut request).await else {
        return next.run(request).await;
    };
    let Some((call, id)) = decode(&unary) else {
        return next.run(unary.into_request()).await;
    };
    hooks.before(call, &id).await;
    let sent = Instant::now();
    let mut reply = unary.send(&next).await;
    if let Err(error) = reply.status()
        && !reply.has_ended()
    {
        let spare = unary
            .remaining()
            .map_or(Duration::MAX, |left| left.saturating_sub(TIME_FOR_A_RETRY));
        if timeout(spare, hooks.repair(&id, error, sent)).await == Ok(true) {
            reply = unary.send(&next).await;
            if let Err(error) = reply.status() {
                hooks.retry_failed(&id, error);
            }
        }
    }
    hooks
        .after(call, &id, reply.status().map_err(Status::code))
        .await;
    reply.into_response()
}

fn decode(unary: &Unary) -> Option<(Teardown, String)> {
    Some(match unary.call.method {
        Method::StopPodSandbox => (
            Teardown::StopSandbox,
            unary.decode::<api::StopPodSandboxRequest>()?.pod_sandbox_id,
        ),
        Method::RemovePodSandbox => (
            Teardown::RemoveSandbox,
            unary
                .decode::<api::RemovePodSandboxRequest>()?
                .pod_sandbox_id,
        ),
        Method::StopContainer => {
            let request = unary.decode::<api::StopContainerRequest>()?;
            let grace = Duration::from_secs(
                u32::try_from(request.timeout.max(0))
                    .unwrap_or(u32::MAX)
                    .into(),
            );
            (Teardown::StopContainer { grace }, request.container_id)
        }
        _ => (
            Teardown::RemoveContainer,
            unary.decode::<api::RemoveContainerRequest>()?.container_id,
        ),
    })
}
