//! Just enough of a gRPC server for the test's own stand-ins.

use std::convert::Infallible;

use bytes::{BufMut, Bytes};
use cri_janitor::proxy::authority::Adapter;
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixListener;
use tonic::Status;
use tonic::body::Body;

/// Serves for ever. Each request's body is read whole: neither CRI nor CSI has a client stream.
pub async fn serve<F>(listener: UnixListener, handle: impl Fn(Request<Bytes>) -> F + Clone + Send + 'static)
where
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
        // Every kubelet registers a plugin with the socket's path as `:authority`.
        let stream = TokioIo::new(Adapter::new(stream));
        tokio::spawn(http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service));
    }
}

pub fn method<B>(request: &Request<B>) -> &str {
    request.uri().path().rsplit('/').next().unwrap_or_default()
}

/// The message behind gRPC's five bytes of framing.
pub fn message(request: &Request<Bytes>) -> &[u8] {
    request.body().get(5..).unwrap_or_default()
}

pub fn reply(result: Result<Vec<u8>, Status>) -> Response<Body> {
    let message = match result {
        Ok(message) => message,
        Err(status) => return status.into_http(),
    };
    let mut framed = vec![0];
    framed.put_u32(message.len().try_into().unwrap());
    framed.extend(message);
    let trailers = HeaderMap::from_iter([(Status::GRPC_STATUS, HeaderValue::from(0))]);
    let frames = [Frame::data(Bytes::from(framed)), Frame::trailers(trailers)].map(Ok::<_, Infallible>);
    let body = Body::new(StreamBody::new(tokio_stream::iter(frames)));
    Response::builder().header("content-type", "application/grpc").body(body).unwrap()
}
