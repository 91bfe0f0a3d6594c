//! The request and response types that the layers pass to each other.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt};
use tokio::time::Instant;

use super::body::{Body, Watcher};
use super::grpc;
use super::link::{Delivery, Link};
use crate::cri::{Method, Status};

/// What is known of a call before its body is read.
#[derive(Clone)]
pub struct Call {
    pub method: Method,
    pub received: Instant,
    /// When the caller gives up, if it has said so.
    pub deadline: Option<Instant>,
    pub link: Arc<Link>,
    pub delivery: Delivery,
}

pub struct Request {
    pub call: Call,
    pub head: http::request::Parts,
    pub body: Body,
}

pub struct Response {
    pub head: http::response::Parts,
    pub body: Body,
    /// How long the runtime took over this answer; zero for one that the proxy made.
    pub runtime_time: Duration,
}

impl Response {
    pub fn error(status: Status) -> Self {
        let mut head = grpc::response_head();
        head.headers.extend(grpc::trailers(&status));
        Self {
            head,
            body: Body::empty(),
            runtime_time: Duration::ZERO,
        }
    }

    /// Shows `watcher` the body as it is relayed, without holding any of it back.
    pub fn watch(&mut self, mut watcher: impl Watcher) {
        match grpc::code(&self.head.headers) {
            Some(code) => watcher.end(code),
            None => self.body.watch(Box::new(watcher)),
        }
    }
}

/// The layers below. It cannot fail: an error is a response with a gRPC status. Clones are cheap.
#[derive(Clone)]
pub struct Next(Arc<dyn Fn(Request) -> BoxFuture<'static, Response> + Send + Sync>);

impl Next {
    pub fn new<F>(handle: impl Fn(Request) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Response> + Send + 'static,
    {
        Self(Arc::new(move |request| handle(request).boxed()))
    }

    /// Dropping the future, or the response before its end, cancels the call in the runtime.
    pub fn run(&self, request: Request) -> BoxFuture<'static, Response> {
        (self.0)(request)
    }
}

/// Makes a layer of a function. Its future is dropped wherever it waits if the caller gives up. For a call that only
/// passes by it can return that of `next`, at no cost.
pub fn layer<H>(handle: H) -> impl tower::Layer<Next, Service = Next>
where
    H: Fn(Request, &Next) -> BoxFuture<'static, Response> + Clone + Send + Sync + 'static,
{
    tower::layer::layer_fn(move |next: Next| {
        let handle = handle.clone();
        Next(Arc::new(move |request| handle(request, &next)))
    })
}
