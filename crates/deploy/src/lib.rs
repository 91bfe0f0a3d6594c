//! Installs the proxy on a node, and rolls it out on a pool of nodes.

pub mod host;
pub mod rollout;
