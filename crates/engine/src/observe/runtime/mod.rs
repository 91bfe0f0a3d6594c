//! Reads the container runtime: its lists, and the files and processes that it keeps for each sandbox and container.

pub(super) mod bundles;
pub(super) mod calls;
pub(super) mod client;
pub(super) mod cni;
pub(super) mod orphans;
mod shared_read;
pub(super) mod shims;
pub(super) mod tasks;
