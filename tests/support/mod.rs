//! The harness of the end-to-end tests. `runner` boots a node for each suite and runs this binary again inside it;
//! every other module is used only there, so a path or a PID always means the node's.

pub mod api;
pub mod cli;
pub mod cri;
pub mod csi;
pub mod dra;
pub mod dying;
pub mod failing;
mod grpc;
pub mod inject;
pub mod janitor;
pub mod nfs;
pub mod node;
pub mod pod;
pub mod runner;
pub mod running;
pub mod shell;
pub mod spec;
pub mod stall;
pub mod wait;

use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};

/// Scenarios are plain threads; this serves their clients.
static TOKIO: LazyLock<Runtime> = LazyLock::new(|| {
    Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()
        .unwrap()
});
