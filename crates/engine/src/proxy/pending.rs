//! The layer that tells the janitor which calls about a pod the runtime has yet to answer. It changes nothing.

use std::sync::Arc;

use futures_util::FutureExt;
use prost::Message;

use super::{Next, Request, Response, Unary};
use crate::cri::{Method, api};
use crate::hooks::TeardownHooks;

/// Each of these requests begins with the ID of its container or sandbox. Nothing else of it is read.
#[derive(Message)]
struct AboutATask {
    #[prost(string, tag = "1")]
    id: String,
}

pub fn layer(hooks: Arc<impl TeardownHooks>) -> impl tower::Layer<Next, Service = Next> {
    use Method::*;
    super::layer(
        move |request: Request, next: &Next| match request.call.method {
            RunPodSandbox
            | StopPodSandbox
            | RemovePodSandbox
            | CreateContainer
            | StartContainer
            | StopContainer
            | RemoveContainer
            | UpdateContainerResources
            | CheckpointContainer
            | ExecSync
            | PullImage => handle(hooks.clone(), request, next.clone()).boxed(),
            _ => next.run(request),
        },
    )
}

async fn handle(hooks: Arc<impl TeardownHooks>, mut request: Request, next: Next) -> Response {
    let Some(unary) = Unary::read(&mut request).await else {
        return next.run(request).await;
    };
    let _pending = subject(&unary).map(|subject| hooks.pending(unary.call.method, subject));
    next.run(unary.into_request()).await
}

fn subject(unary: &Unary) -> Option<String> {
    let config = match unary.call.method {
        Method::RunPodSandbox => unary.decode::<api::RunPodSandboxRequest>()?.config,
        // It has the pod's config in the same field.
        Method::PullImage => {
            unary
                .decode::<api::CreateContainerRequest>()?
                .sandbox_config
        }
        _ => return Some(unary.decode::<AboutATask>()?.id),
    };
    Some(config?.metadata?.uid)
}
