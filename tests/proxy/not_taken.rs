//! The errors after which the kubelet's gRPC library sends a call again and tells nobody. tonic leaves that to its caller.

use std::error::Error;

/// The call was still in the client's queue when a GOAWAY came, or that GOAWAY left it out.
pub fn says(status: &tonic::Status) -> bool {
    let is_goodbye = |error: &h2::Error| {
        error.is_go_away() && error.is_remote() && error.reason() == Some(h2::Reason::NO_ERROR)
    };
    std::iter::successors(status.source(), |&error| error.source()).any(|cause| {
        cause.downcast_ref().is_some_and(hyper::Error::is_canceled)
            || cause.downcast_ref().is_some_and(is_goodbye)
    })
}
