//! Installs the proxy on a node, and rolls it out on a pool of nodes. It also checks the chart's agents.

pub mod agents;
pub mod host;
pub mod rollout;
