//! The call path between the kubelet and the runtime.
//!
//! `server` takes calls from a [`Listener`] and hands each to the layers in `stack`, the last of which is
//! `upstream`. Bodies pass as bytes; a layer that needs to look inside one uses [`Unary`] and [`Reply`].

pub mod authority;
mod batched;
mod body;
mod call;
mod connection_limit;
pub mod grpc;
mod guard;
mod listener;
pub mod metered;
mod pending;
mod ping_acks;
mod server;
mod stack;
pub mod status;
mod teardown;
mod unary;
mod upstream;

pub use body::{Body, Watcher};
pub use call::{Call, Next, Request, Response, layer};
pub use listener::Listener;
pub use server::{Drain, serve};
pub use stack::{fallback, relay_only, stack};
pub use unary::{Reply, Unary};

/// The most that a request's headers may add up to, as HTTP/2 counts them. A larger one gets status 431.
pub const MAX_HEADER_LIST: u32 = 256 << 10;

/// How far a sender may run ahead of a slow reader on one call, which bounds that call's memory.
const STREAM_WINDOW: u32 = 1 << 20;
/// The most that HTTP/2 allows, so that calls that nobody reads cannot stall the others.
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
