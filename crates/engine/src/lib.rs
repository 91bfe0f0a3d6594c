//! What runs on a node: the relay, and everything that observes, repairs and reports for the planner.

pub mod act;
pub mod apiserver;
pub mod config;
pub mod cri;
pub mod gate;
pub mod hooks;
pub mod janitor;
pub mod kernel;
pub mod kubelet;
pub mod observe;
pub mod parking;
pub mod proxy;
pub mod queue;
pub mod report;
pub mod service;
pub mod store;
