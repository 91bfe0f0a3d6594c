//! Reads the kernel's side of a pod: its folder, mounts, cgroups and processes.

pub(super) mod block_devices;
pub(super) mod cgroups;
pub(super) mod folder;
pub mod host_binds;
pub mod inspect;
pub(super) mod prober;
pub(super) mod reader;
pub mod trace;
