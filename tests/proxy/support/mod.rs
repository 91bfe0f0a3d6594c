mod binary;
pub mod raw;
mod runtime;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use engine::config::{Config, Settings};
use engine::proxy::{self, Drain, Listener};
use engine::report::metrics::Metrics;
use h2::client::{ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use http::HeaderMap;
use hyper_util::rt::TokioIo;
use planner::model::Policy;
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;
use tonic::transport::{Channel, Endpoint};

pub use binary::Binary;
pub use runtime::{Exchange, Runtime};

pub const RUNTIME: &str = "/runtime.v1.RuntimeService";

/// The proxy's relay, metrics and status layer, in this process, with both sockets in a folder of their own.
pub struct Proxy {
    pub socket: PathBuf,
    pub runtime_socket: PathBuf,
    pub metrics: Metrics,
    pub repaired: Arc<Mutex<Vec<String>>>,
    pub serving: JoinHandle<std::io::Result<()>>,
    shutdown: Option<oneshot::Sender<Drain>>,
    _folder: tempfile::TempDir,
}

impl Proxy {
    /// No status call of a test times out unless the test means it to.
    pub fn start() -> Self {
        Self::with_status_timeout(Duration::from_secs(60))
    }

    pub fn with_status_timeout(timeout: Duration) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("proxy.sock");
        let runtime_socket = folder.path().join("runtime.sock");
        let args = Config {
            listen: Some(socket.clone()),
            runtime_endpoint: Some(runtime_socket.clone()),
            ..Default::default()
        };
        let metrics = Metrics::default();
        let repaired = Arc::<Mutex<Vec<_>>>::default();
        let record = repaired.clone();
        let repair = move |id| {
            record.lock().unwrap().push(id);
            std::future::ready(())
        };
        let stack = tower::ServiceBuilder::new()
            .layer(proxy::metered::layer(metrics.clone()))
            .layer(proxy::status::layer(
                timeout,
                watch::channel(Policy::default()).1,
                metrics.clone(),
                repair,
            ))
            .service(proxy::relay_only(&Settings::without_file(&args)));
        let (shutdown, asked) = oneshot::channel();
        let listener = Listener::bind(&socket, &runtime_socket).unwrap();
        let serving = tokio::spawn(proxy::serve(listener, stack, async {
            asked.await.unwrap_or(Drain::Within(Duration::ZERO))
        }));
        Self {
            socket,
            runtime_socket,
            metrics,
            repaired,
            serving,
            shutdown: Some(shutdown),
            _folder: folder,
        }
    }

    pub fn runtime<F>(&self, script: impl Fn(Exchange) -> F + Send + Sync + 'static) -> Runtime
    where
        F: Future<Output = ()> + Send + 'static,
    {
        Runtime::start(&self.runtime_socket, script)
    }

    pub fn drain(&mut self, drain: Drain) {
        self.shutdown.take().unwrap().send(drain).unwrap();
    }

    /// For the typed clients of `k8s-cri`.
    pub fn channel(&self) -> Channel {
        let socket = self.socket.clone();
        Endpoint::from_static("http://localhost").connect_with_connector_lazy(tower::service_fn(
            move |_| {
                let socket = socket.clone();
                async move { UnixStream::connect(socket).await.map(TokioIo::new) }
            },
        ))
    }
}

/// A runtime that leaves each call to the test.
pub fn manual_runtime(socket: &Path) -> (Runtime, mpsc::UnboundedReceiver<Exchange>) {
    let (sender, calls) = mpsc::unbounded_channel();
    (
        Runtime::start(socket, move |exchange| {
            let _ = sender.send(exchange);
            std::future::ready(())
        }),
        calls,
    )
}

/// One HTTP/2 connection, for calls that a typed client cannot make.
#[derive(Clone)]
pub struct Caller(SendRequest<Bytes>);

/// All that came back.
#[derive(Debug)]
pub struct Answer {
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: Option<HeaderMap>,
}

impl Caller {
    pub async fn connect(socket: &Path) -> Self {
        let mut builder = h2::client::Builder::new();
        builder.initial_connection_window_size(1 << 30);
        let (sender, connection) = builder
            .handshake(UnixStream::connect(socket).await.unwrap())
            .await
            .unwrap();
        tokio::spawn(connection);
        Self(sender)
    }

    pub fn open(
        &self,
        path: &str,
        headers: &[(&str, &str)],
    ) -> (ResponseFuture, SendStream<Bytes>) {
        let head = http::Request::post(format!("http://localhost{path}"))
            .header("content-type", "application/grpc");
        let head = headers
            .iter()
            .fold(head, |head, (name, value)| head.header(*name, *value));
        self.0
            .clone()
            .send_request(head.body(()).unwrap(), false)
            .unwrap()
    }

    pub fn send(&self, path: &str, body: Bytes) -> ResponseFuture {
        let (response, mut stream) = self.open(path, &[]);
        stream.send_data(body, true).unwrap();
        response
    }

    pub async fn call(&self, path: &str, body: Bytes) -> Answer {
        Answer::read(self.send(path, body)).await
    }
}

impl Answer {
    pub async fn read(response: ResponseFuture) -> Self {
        Self::finish(soon(response).await.unwrap()).await
    }

    pub async fn finish(response: http::Response<RecvStream>) -> Self {
        let (head, mut stream) = response.into_parts();
        let body = read_to_end(&mut stream).await;
        Self {
            headers: head.headers,
            body,
            trailers: stream.trailers().await.unwrap(),
        }
    }

    pub fn status(&self) -> tonic::Status {
        tonic::Status::from_header_map(self.trailers.as_ref().unwrap_or(&self.headers)).unwrap()
    }
}

pub fn frame(message: &[u8]) -> Bytes {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message]
        .concat()
        .into()
}

pub async fn read_to_end(stream: &mut RecvStream) -> Bytes {
    let mut bytes = vec![];
    while let Some(chunk) = soon(stream.data()).await {
        let chunk = chunk.unwrap();
        let _ = stream.flow_control().release_capacity(chunk.len());
        bytes.extend_from_slice(&chunk);
    }
    bytes.into()
}

/// Turns a hang into a failure.
pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(30), future)
        .await
        .expect("it did not happen in 30 s")
}

pub async fn until(mut holds: impl AsyncFnMut() -> bool) {
    soon(async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await;
}
