//! What one client may make the proxy hold. No limit is shared, so a client that stops reading holds up only itself.

use super::grpc;

/// Calls at once. It is high because the kubelet has one connection, and hung calls must not starve Status.
pub const MAX_STREAMS: u32 = 2048;

/// The most that a request's headers may add up to, as HTTP/2 counts them. A larger one gets status 431.
pub const MAX_HEADER_LIST: u32 = 256 << 10;

/// How far a sender may run ahead of the reader on one call.
pub const STREAM_WINDOW: u32 = 1 << 20;

/// The same for all calls of a connection together.
pub const CONNECTION_WINDOW: u32 = 16 << 20;

/// What waits in each call's send queue. It no longer counts against the windows.
pub const SEND_BUFFER: usize = 32 << 10;

/// The most that is buffered of one request or reply, which is also the kubelet's limit. More passes unread.
pub const MAX_BUFFERED_BODY: usize = (16 << 20) + grpc::PREFIX;

/// The same for all of a client's calls together. It has room for the largest request beside the largest reply.
pub const BUFFER_BUDGET: usize = 40 << 20;
