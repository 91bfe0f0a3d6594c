//! The call path over real sockets, against a scripted runtime. None of this needs root.

mod client;
mod connection_limit;
mod drain;
mod listener;
mod malformed;
mod metrics;
mod not_taken;
mod old_kubelets;
mod relay;
mod stalled_client;
mod status;
mod subset;
mod support;
