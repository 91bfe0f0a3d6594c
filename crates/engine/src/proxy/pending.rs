//! The layer that tells the janitor which calls about a pod the runtime has yet to answer, and which show a change on
//! the node. It changes nothing.

use std::sync::Arc;

use futures_util::FutureExt;
use prost::Message;

use super::{Next, Request, Response, Unary, grpc};
use crate::cri::{Code, Method, api};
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
            // The kubelet asks for it whenever it has seen any container of the pod change.
            PodSandboxStatus => {
                hooks.noticed_a_change();
                next.run(request)
            }
            ListPodSandbox | ListContainers | StreamPodSandboxes | StreamContainers => {
                let hooks = hooks.clone();
                let note_a_failure = move |response: &Response| {
                    if grpc::code(&response.head.headers).is_some_and(|code| code != Code::Ok) {
                        hooks.noticed_a_change();
                    }
                };
                next.run(request).inspect(note_a_failure).boxed()
            }
            _ => next.run(request),
        },
    )
}

async fn handle(hooks: Arc<impl TeardownHooks>, mut request: Request, next: Next) -> Response {
    let Some(unary) = Unary::read(&mut request).await else {
        return next.run(request).await;
    };
    let _pending = subject(&unary).map(|subject| hooks.pending(unary.call.method, subject));
    // Probes run all the time.
    let is_a_change = unary.call.method != Method::ExecSync;
    let _ended = is_a_change.then(|| scopeguard::guard((), |()| hooks.noticed_a_change()));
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
