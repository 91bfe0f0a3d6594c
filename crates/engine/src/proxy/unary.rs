//! Whole requests and replies, for the layers that inspect a call or make it twice.

use std::time::Duration;

use bytes::Bytes;
use http::Uri;
use prost::Message;
use tokio::time::Instant;

use super::body::End;
use super::link::Delivery;
use super::{Body, Call, Next, Request, Response, grpc};
use crate::cri::{Code, Method, Status};
use crate::hooks::Answer;

/// A request that is held for less keeps its deadline's header, as it would in a socket.
const NO_DELAY: Duration = Duration::from_millis(1);

/// A request that has arrived whole, and can be sent any number of times.
#[derive(Clone)]
pub struct Unary {
    pub call: Call,
    head: http::request::Parts,
    body: Bytes,
}

impl Unary {
    /// None if it is too large or did not end as a unary request does. Only then is `request` still fit to relay.
    pub async fn read(request: &mut Request) -> Option<Self> {
        let (body, End::Plain) = request.body.read_ahead().await? else {
            return None;
        };
        let head = std::mem::replace(&mut request.head, http::Request::new(()).into_parts().0);
        Some(Self {
            call: request.call.clone(),
            head,
            body,
        })
    }

    /// A copy of the message; `None` if it is compressed or does not decode.
    pub fn decode<M: Message + Default>(&self) -> Option<M> {
        M::decode(self.message()?).ok()
    }

    /// The encoded message, unless it is compressed.
    pub fn message(&self) -> Option<Bytes> {
        grpc::only_message(&self.body)
    }

    /// The time until the caller gives up, if it has said so.
    pub fn remaining(&self) -> Option<Duration> {
        self.call
            .deadline
            .map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// The same request with a deadline of the proxy's own.
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.head
            .headers
            .insert(grpc::TIMEOUT, grpc::timeout_value(timeout));
        self.call.deadline = Some(Instant::now() + timeout);
        self
    }

    /// A call of another method, with this one's service, CRI version, metadata and deadline.
    pub fn sibling(&self, method: Method, message: &impl Message) -> Self {
        let mut head = self.head.clone();
        let (service, _) = head.uri.path().rsplit_once('/').unwrap_or_default();
        head.uri = Uri::try_from(format!("http://localhost{service}/{}", method.name()))
            .unwrap_or_default();
        head.headers.remove(http::header::CONTENT_LENGTH);
        let call = Call {
            method,
            ..self.call.clone()
        };
        Self {
            call,
            head,
            body: grpc::frame(&message.encode_to_vec()),
        }
    }

    /// The request as it came, with what is left of its deadline.
    fn request(&self) -> Request {
        let mut head = self.head.clone();
        if let Some(remaining) = self
            .remaining()
            .filter(|_| self.call.received.elapsed() >= NO_DELAY)
        {
            head.headers
                .insert(grpc::TIMEOUT, grpc::timeout_value(remaining));
        }
        let call = Call {
            delivery: Delivery::Buffered,
            ..self.call.clone()
        };
        Request {
            call,
            head,
            body: Body::whole(self.body.clone(), End::Plain),
        }
    }

    /// The request exactly as it came, for a layer that has not held it up.
    pub fn into_request(self) -> Request {
        Request {
            call: self.call,
            head: self.head,
            body: Body::whole(self.body, End::Plain),
        }
    }

    /// The future borrows nothing, so it can be spawned to outlive the caller.
    pub fn send(&self, next: &Next) -> impl Future<Output = Reply> + Send + use<> {
        let response = next.run(self.request());
        async { Reply::read(response.await).await }
    }
}

/// A response that has been read to its end, and can still be relayed as it came.
pub struct Reply {
    response: Response,
    outcome: Result<Option<Bytes>, Status>,
}

impl Answer for Reply {
    fn status(&self) -> Result<(), &Status> {
        self.outcome.as_ref().map(drop)
    }
}

impl Reply {
    pub async fn read(mut response: Response) -> Self {
        let started = Instant::now();
        let outcome = match response.body.read_ahead().await {
            Some((body, end))
                if grpc::code(&response.head.headers).unwrap_or_else(|| end.code()) == Code::Ok =>
            {
                Ok(grpc::only_message(&body))
            }
            Some((_, end)) => {
                Err(grpc::status(&response.head.headers).unwrap_or_else(|| end.status()))
            }
            None => Err(Status::resource_exhausted(
                "the reply is too large to inspect",
            )),
        };
        response.runtime_time += started.elapsed();
        Self { response, outcome }
    }

    /// A success with this encoded message. That of a stop or a removal is empty.
    pub fn ok(message: impl Into<Bytes>) -> Self {
        let head = grpc::response_head();
        let message = message.into();
        let body = Body::whole(
            grpc::frame(&message),
            End::Trailers(grpc::trailers(&Status::ok(""))),
        );
        Self {
            response: Response {
                head,
                body,
                runtime_time: Duration::ZERO,
            },
            outcome: Ok(Some(message)),
        }
    }

    pub fn error(status: Status) -> Self {
        Self {
            response: Response::error(status.clone()),
            outcome: Err(status),
        }
    }

    /// The encoded message of a success, unless it is compressed.
    pub fn message(&self) -> Option<&Bytes> {
        self.outcome.as_ref().ok()?.as_ref()
    }

    pub fn decode<M: Message + Default>(&self) -> Option<M> {
        M::decode(self.message()?.clone()).ok()
    }

    pub fn into_response(self) -> Response {
        self.response
    }
}
