//! The proxy's own calls to the runtime.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::uri::PathAndQuery;
use hyper_util::rt::TokioIo;
use prost::Message;
use tokio::net::UnixStream;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Status, Streaming};
use tonic_prost::ProstCodec;

use super::api::*;
use super::{MAX_MESSAGE, Method};

/// A message that can be sent, sent again, or received.
pub trait Proto: Message + Clone + Default + 'static {}
impl<T: Message + Clone + Default + 'static> Proto for T {}

type Result<T> = std::result::Result<T, Status>;

const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
const KUBELETS_TIMEOUT: Duration = Duration::from_secs(120);

/// Only a verbose status has the runtime's own details, for which containerd asks the shim.
#[derive(Clone, Copy, PartialEq)]
pub enum Verbosity {
    Plain,
    Verbose,
}

/// A client that connects at its first call, reconnects by itself, and speaks v1 or v1alpha2. Clones share it.
#[derive(Clone, Debug)]
pub struct Client(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    socket: PathBuf,
    channel: OnceLock<Channel>,
    speaks_v1alpha2: AtomicBool,
    query_timeout: Duration,
}

impl Client {
    pub fn new(socket: &Path) -> Self {
        Self::with_timeout(socket, QUERY_TIMEOUT)
    }

    /// One that waits for a list as long as the kubelet does.
    pub fn patient(socket: &Path) -> Self {
        Self::with_timeout(socket, KUBELETS_TIMEOUT)
    }

    fn with_timeout(socket: &Path, query_timeout: Duration) -> Self {
        let (channel, speaks_v1alpha2) = Default::default();
        Self(Arc::new(Shared {
            socket: socket.into(),
            channel,
            speaks_v1alpha2,
            query_timeout,
        }))
    }

    pub async fn version(&self) -> Result<VersionResponse> {
        self.call(
            Method::Version,
            VersionRequest {
                version: "0.1.0".into(),
            },
            self.0.query_timeout,
        )
        .await
    }

    /// With `verbose`, containerd adds its configuration to `info`.
    pub async fn status(&self, verbose: bool) -> Result<StatusResponse> {
        self.call(
            Method::Status,
            StatusRequest { verbose },
            self.0.query_timeout,
        )
        .await
    }

    pub async fn sandboxes(&self) -> Result<Vec<PodSandbox>> {
        self.sandboxes_in(None).await
    }

    pub async fn sandboxes_in(&self, state: Option<PodSandboxState>) -> Result<Vec<PodSandbox>> {
        let filter = state.map(|it| PodSandboxFilter {
            state: Some(PodSandboxStateValue { state: it.into() }),
            ..<_>::default()
        });
        let reply = self
            .call(
                Method::ListPodSandbox,
                ListPodSandboxRequest { filter },
                self.0.query_timeout,
            )
            .await;
        reply.map(|reply: ListPodSandboxResponse| reply.items)
    }

    pub async fn containers(&self) -> Result<Vec<Container>> {
        self.containers_in(None).await
    }

    pub async fn containers_in(&self, state: Option<ContainerState>) -> Result<Vec<Container>> {
        let filter = state.map(|it| ContainerFilter {
            state: Some(ContainerStateValue { state: it.into() }),
            ..<_>::default()
        });
        let reply = self
            .call(
                Method::ListContainers,
                ListContainersRequest { filter },
                self.0.query_timeout,
            )
            .await;
        reply.map(|reply: ListContainersResponse| reply.containers)
    }

    pub async fn sandbox_status(
        &self,
        id: &str,
        verbosity: Verbosity,
        timeout: Duration,
    ) -> Result<PodSandboxStatusResponse> {
        let request = PodSandboxStatusRequest {
            pod_sandbox_id: id.into(),
            verbose: verbosity == Verbosity::Verbose,
        };
        self.call(Method::PodSandboxStatus, request, timeout).await
    }

    pub async fn container_status(
        &self,
        id: &str,
        verbosity: Verbosity,
        timeout: Duration,
    ) -> Result<ContainerStatusResponse> {
        self.call(
            Method::ContainerStatus,
            ContainerStatusRequest {
                container_id: id.into(),
                verbose: verbosity == Verbosity::Verbose,
            },
            timeout,
        )
        .await
    }

    /// The process that listens on the socket: systemd if it is socket-activated, and 0 if it is in a PID
    /// namespace that this process cannot see.
    pub async fn runtime_pid(&self) -> io::Result<i32> {
        Ok(UnixStream::connect(&self.0.socket)
            .await?
            .peer_cred()?
            .pid()
            .unwrap_or(0))
    }

    /// Any unary call of CRI. Running out of time is always DeadlineExceeded.
    pub async fn call<R: Proto>(
        &self,
        method: Method,
        request: impl Proto,
        timeout: Duration,
    ) -> Result<R> {
        let either_package = async {
            let v1alpha2 = self.0.speaks_v1alpha2.load(Relaxed);
            match self.send(v1alpha2, method, request.clone(), timeout).await {
                // Both ways, since the runtime may be upgraded under the proxy.
                Err(status) if status.code() == Code::Unimplemented => {
                    let reply = self.send(!v1alpha2, method, request, timeout).await?;
                    self.0.speaks_v1alpha2.store(!v1alpha2, Relaxed);
                    Ok(reply)
                }
                reply => reply,
            }
        };
        let deadline = tokio::time::Instant::now() + timeout;
        match tokio::time::timeout_at(deadline, either_package).await {
            Ok(Ok(reply)) => Ok(reply),
            // tonic and grpc-go each keep the same deadline, and may be the first to end the call, as Cancelled.
            Ok(Err(status))
                if status.code() != Code::Cancelled || tokio::time::Instant::now() < deadline =>
            {
                Err(status)
            }
            _ => Err(Status::deadline_exceeded(format!(
                "the runtime did not answer {} in {timeout:?}",
                method.name()
            ))),
        }
    }

    async fn send<R: Proto>(
        &self,
        v1alpha2: bool,
        method: Method,
        message: impl Proto,
        timeout: Duration,
    ) -> Result<R> {
        let package = if v1alpha2 { "v1alpha2" } else { "v1" };
        self.call_path(
            &format!("/runtime.{package}.{}/{}", method.service(), method.name()),
            message,
            timeout,
        )
        .await
    }

    /// A unary call of any service on the socket.
    pub async fn call_path<R: Proto>(
        &self,
        path: &str,
        message: impl Proto,
        timeout: Duration,
    ) -> Result<R> {
        let mut request = Request::new(message);
        request.set_timeout(timeout);
        let (mut grpc, path) = self.ready(path).await?;
        Ok(grpc
            .unary(request, path, ProstCodec::default())
            .await?
            .into_inner())
    }

    /// The same for a call whose replies go on, with no deadline.
    pub async fn stream<R: Proto>(
        &self,
        path: &str,
        request: Request<impl Proto>,
    ) -> Result<Streaming<R>> {
        let (mut grpc, path) = self.ready(path).await?;
        Ok(grpc
            .server_streaming(request, path, ProstCodec::default())
            .await?
            .into_inner())
    }

    async fn ready(&self, path: &str) -> Result<(Grpc<Channel>, PathAndQuery)> {
        let mut grpc = Grpc::new(self.channel()).max_decoding_message_size(MAX_MESSAGE);
        grpc.ready()
            .await
            .map_err(|error| Status::unavailable(error.to_string()))?;
        Ok((
            grpc,
            PathAndQuery::try_from(path).map_err(|error| Status::internal(error.to_string()))?,
        ))
    }

    /// Made at first use, because making one needs a tokio runtime.
    fn channel(&self) -> Channel {
        let connect = || {
            let socket = self.0.socket.clone();
            Endpoint::from_static("http://localhost").connect_with_connector_lazy(
                tower::service_fn(move |_| {
                    let socket = socket.clone();
                    async move {
                        UnixStream::connect(&socket)
                            .await
                            .map(TokioIo::new)
                            .map_err(|error| {
                                io::Error::new(
                                    error.kind(),
                                    format!("cannot connect to {}: {error}", socket.display()),
                                )
                            })
                    }
                }),
            )
        };
        self.0.channel.get_or_init(connect).clone()
    }
}
