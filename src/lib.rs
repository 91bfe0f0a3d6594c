//! A CRI proxy that finishes the teardown that the kubelet and the runtime cannot.
//!
//! The library exists for the binary and its tests; it is no stable API. `docs/contributing/architecture.md` has the map.

pub mod act;
pub mod apiserver;
pub mod cli;
pub mod config;
pub mod cri;
pub mod faults;
pub mod gate;
pub mod hooks;
pub mod host;
#[cfg(test)]
mod imports;
pub mod janitor;
pub mod kernel;
pub mod kubelet;
pub mod model;
pub mod observe;
pub mod parking;
pub mod proxy;
pub mod report;
pub mod rollout;
pub mod service;
pub mod store;
pub mod timer;
