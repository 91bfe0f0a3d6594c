//! A canary rollout over a node pool, on a DaemonSet, node labels and readiness.
//!
//! `plan` decides, `reconciler` watches and writes, and `host::installer` does the work on each node. A `command` runs
//! the reconciler until there is nothing left to do, and the `controller` runs it for good. All of it talks only to the
//! API server, so it may import nothing that needs Linux.

mod cluster;
mod command;
mod compare;
pub mod controller;
pub mod manifests;
pub mod marks;
mod measure;
mod mirror;
mod narrator;
mod node;
mod node_status;
mod plan;
mod pool;
mod reading;
mod reconciler;
mod spec;
mod state;
mod store;

pub(crate) use cluster::in_time;
pub use command::{Ending, Rollout};
pub use compare::{Comparison, Side};
pub use narrator::Update;
pub use node_status::NodeStatus;
pub use plan::StepStatus;
pub use pool::{HOSTLESS, Pool};
pub use spec::{Pace, Spec, Step, seconds};
pub use state::{Phase, State};
