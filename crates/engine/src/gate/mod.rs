//! Safety rule 3, at the delete itself. The gate has the kernel hold the kubelet when it opens a scratch volume to
//! delete it, and parks the volume if there is a mount in it.
//!
//! It is a process of its own, outside its janitor's cgroup. So it gets the processor when the agent's pod does not,
//! and it stays while that pod is replaced.
//!
//! | File | Job |
//! |---|---|
//! | `owner` | In the agent or the proxy: keeps a gate running, and reports what it says |
//! | `process` | The gate's life, and the loop that answers the kernel |
//! | `marks` | Keeps a mark on each pod's `volumes` and `plugins` |
//! | `judge` | Tells a delete from any other open, and decides it |
//! | `aside` | Takes a volume's path away while the kubelet deletes it |
//! | `binds` | Records whose tmpfs the host has bound, before the kubelet unmounts it |

mod aside;
mod binds;
mod judge;
mod marks;
mod owner;
mod process;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::report::Attempt;
pub use owner::Owner;
pub use process::run;

/// The one line of the gate's input, which ends when its janitor does.
#[derive(Serialize, Deserialize)]
struct GateConfig {
    kubelet_root: PathBuf,
    run_dir: PathBuf,
    state_dir: PathBuf,
    listen: PathBuf,
    kubeconfig: PathBuf,
    node_name: String,
    owner: crate::observe::Caller,
}

/// A line of the gate's output.
#[derive(Serialize, Deserialize)]
enum Message {
    Armed,
    /// Why some pod is not guarded.
    Off(String),
    Parked(Box<Attempt>),
    /// Why the host's binds are not on record.
    Unrecorded(String),
}
