//! Just enough of a gRPC server for the test's own stand-ins.

use bytes::Bytes;
use engine::proxy::{self, Listener, Next, Reply, Unary};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixListener;
use tonic::Status;
use tonic::body::Body;

/// Serves for ever. Each request's body is read whole: neither CRI nor CSI has a client stream.
pub async fn serve<F>(
    listener: UnixListener,
    handle: impl Fn(Request<Bytes>) -> F + Clone + Send + 'static,
) where
    F: Future<Output = Response<Body>> + Send,
{
    loop {
        let (stream, _) = listener.accept().await.unwrap();
        let handle = handle.clone();
        let service = hyper::service::service_fn(move |request: Request<hyper::body::Incoming>| {
            let handle = handle.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = body.collect().await?.to_bytes();
                Ok::<_, hyper::Error>(handle(Request::from_parts(head, body)).await)
            }
        });
        tokio::spawn(
            http2::Builder::new(TokioExecutor::new())
                .serve_connection(TokioIo::new(stream), service),
        );
    }
}

/// Every kubelet registers a plugin with the socket's path as `:authority`, which only the proxy's own server takes.
pub async fn serve_plugin(socket: &str, answer: fn(&str, &[u8]) -> Result<Vec<u8>, Status>) {
    let stack = Next::new(move |mut request| async move {
        let path = request.head.uri.path().to_owned();
        let message = Unary::read(&mut request)
            .await
            .and_then(|unary| unary.message())
            .unwrap_or_default();
        let answer =
            tokio::task::spawn_blocking(move || answer(path.rsplit('/').next().unwrap(), &message));
        answer
            .await
            .unwrap()
            .map_or_else(Reply::error, Reply::ok)
            .into_response()
    });
    let listener = Listener::bind(socket.as_ref(), "/nonexistent".as_ref()).unwrap();
    proxy::serve(listener, stack, std::future::pending())
        .await
        .unwrap();
}

pub fn method<B>(request: &Request<B>) -> &str {
    request.uri().path().rsplit('/').next().unwrap_or_default()
}

/// The message behind gRPC's five bytes of framing.
pub fn message(request: &Request<Bytes>) -> &[u8] {
    request.body().get(5..).unwrap_or_default()
}
