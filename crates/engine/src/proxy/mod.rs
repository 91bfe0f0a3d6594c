//! The call path between the kubelet and the runtime.
//!
//! `server` takes calls from a [`Listener`] and hands each to the layers in `stack`, the last of which is
//! `upstream`. HTTP/2 is the `h2` crate's. Bodies pass as bytes; a layer that inspects one uses [`Unary`] and [`Reply`].

pub mod authority;
mod body;
mod call;
mod connection_limit;
pub mod grpc;
mod guard;
pub mod limits;
mod link;
mod listener;
pub mod metered;
mod pending;
mod server;
mod socket;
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
