//! Typed CRI clients, for the calls that a kubelet will not make on demand.

use hyper_util::rt::TokioIo;
use k8s_cri::{v1, v1alpha2};
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Response, Status};

use super::TOKIO;

pub fn channel(socket: &'static str) -> Channel {
    let _context = TOKIO.enter();
    let connect = tower::service_fn(move |_| async move { UnixStream::connect(socket).await.map(TokioIo::new) });
    Endpoint::from_static("http://localhost").connect_with_connector_lazy(connect)
}

pub fn v1(socket: &'static str) -> v1::runtime_service_client::RuntimeServiceClient<Channel> {
    v1::runtime_service_client::RuntimeServiceClient::new(channel(socket))
}

pub fn v1alpha2(socket: &'static str) -> v1alpha2::runtime_service_client::RuntimeServiceClient<Channel> {
    v1alpha2::runtime_service_client::RuntimeServiceClient::new(channel(socket))
}

pub fn stop_sandbox(socket: &'static str, id: &str) {
    call(v1(socket).stop_pod_sandbox(v1::StopPodSandboxRequest { pod_sandbox_id: id.into() })).unwrap();
}

pub fn call<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, Status> {
    TOKIO.block_on(call).map(Response::into_inner)
}
