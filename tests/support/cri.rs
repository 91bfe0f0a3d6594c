//! Typed CRI clients, for the calls that a kubelet will not make on demand.

use std::time::Duration;

use engine::cri::{Client, Method};
use hyper_util::rt::TokioIo;
use k8s_cri::v1;
use prost::Message;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Response, Status};

use super::pod::Pod;
use super::{TOKIO, node};

pub fn channel(socket: &'static str) -> Channel {
    let _context = TOKIO.enter();
    let connect =
        tower::service_fn(
            move |_| async move { UnixStream::connect(socket).await.map(TokioIo::new) },
        );
    Endpoint::from_static("http://localhost").connect_with_connector_lazy(connect)
}

pub fn v1(socket: &'static str) -> v1::runtime_service_client::RuntimeServiceClient<Channel> {
    v1::runtime_service_client::RuntimeServiceClient::new(channel(socket))
}

/// The dockershim speaks only v1alpha2, and cri-dockerd only v1.
pub fn call_either_version<Q, R>(socket: &str, method: Method, request: Q) -> Result<R, Status>
where
    Q: Message + Clone + Default + 'static,
    R: Message + Clone + Default + 'static,
{
    TOKIO.block_on(Client::new(socket.as_ref()).call(method, request, Duration::from_secs(120)))
}

#[track_caller]
pub fn stop_sandbox(socket: &'static str, id: &str) {
    try_stop_sandbox(socket, id).unwrap();
}

pub fn try_stop_sandbox(socket: &'static str, id: &str) -> Result<(), Status> {
    call(v1(socket).stop_pod_sandbox(v1::StopPodSandboxRequest {
        pod_sandbox_id: id.into(),
    }))
    .map(drop)
}

/// Enough for the proxy to know the pod.
pub fn sandbox_config(pod: &Pod) -> Option<v1::PodSandboxConfig> {
    let name = pod.name.clone();
    let uid = pod.uid.clone();
    let metadata = Some(v1::PodSandboxMetadata {
        name,
        uid,
        namespace: "default".into(),
        attempt: 1,
    });
    Some(v1::PodSandboxConfig {
        metadata,
        ..Default::default()
    })
}

/// Asks for a container in a sandbox that does not exist.
pub fn create_container_fails_with(socket: &'static str, pod: &Pod) -> String {
    let pod_sandbox_id = "missing".into();
    let config = Some(v1::ContainerConfig::default());
    let request = v1::CreateContainerRequest {
        pod_sandbox_id,
        config,
        sandbox_config: sandbox_config(pod),
    };
    call(v1(socket).create_container(request))
        .unwrap_err()
        .message()
        .into()
}

pub fn lists_sandbox(id: &str) -> bool {
    let listed =
        call(v1(node::runtime_socket()).list_pod_sandbox(v1::ListPodSandboxRequest::default()))
            .unwrap();
    listed.items.iter().any(|sandbox| sandbox.id == id)
}

pub fn call<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, Status> {
    TOKIO.block_on(call).map(Response::into_inner)
}
