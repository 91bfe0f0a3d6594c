//! Answers from the Kubernetes API alone: why a pod, claim, volume or namespace is stuck, and what is safe to do.
//!
//! `kubectl janitor` and `cri-janitor status --all-nodes` are built on it. It also defines what a node publishes for them.

pub mod api;
mod causes;
pub mod chain;
pub mod client;
pub mod explanation;
pub mod free;
pub mod kubectl;
pub mod object;
pub mod published;
pub mod status;
pub mod terminal;
