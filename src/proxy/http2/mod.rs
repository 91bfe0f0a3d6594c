//! HTTP/2, as much of it as gRPC uses, for both of the proxy's sides.
//!
//! A general library builds a map of each call's headers and copies each frame, which was two thirds of a relayed
//! call's cost. Here headers stay bytes, a large frame is never copied, and all that is ready leaves in one write.
//! Only `connection` does I/O. There are no priorities and no pushes, and it is for the receiver to judge a header.

mod connection;
mod frame;
mod headers;
mod hpack;
mod outbox;
mod ping_ack;
mod session;
mod stream;
mod streams;
#[cfg(test)]
mod tests;

pub use connection::{Connection, Error, Opener};
pub use frame::{Frame, FrameReader, Side, Violation};
pub use h2::Reason;
pub use headers::Headers;
pub use hpack::Decoder;
pub use session::Session;
pub use stream::{Receiver, Sender};
pub use streams::End;

/// The most that a request's headers may add up to, as HTTP/2 counts them. A larger one gets status 431.
pub const MAX_HEADER_LIST: usize = 256 << 10;
/// The same for a response, whose error message can be long.
const MAX_RESPONSE_HEADER_LIST: usize = 16 << 20;

/// HTTP/2's default, which every peer must take and which the proxy does not raise.
const MAX_FRAME: usize = 16_384;
/// A smaller payload is copied, so that it does not keep a whole buffer alive.
const LARGE_PAYLOAD: usize = MAX_FRAME / 2;

/// What HTTP/2 allows before the peer has said otherwise.
const DEFAULT_WINDOW: u32 = 65_535;
/// How far a sender may run ahead of a slow reader on one call, which bounds that call's memory.
const STREAM_WINDOW: u32 = 1 << 20;
/// Of a window, and of a stream's ID. A connection's window is this large, so that calls which nobody reads cannot
/// stall the others.
const MAX_31_BITS: u32 = (1 << 31) - 1;
