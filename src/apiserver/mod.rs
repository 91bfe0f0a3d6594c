//! Clients of the Kubernetes API server, for a node and for an operator's workstation.
//!
//! It reads kubeconfig files and runs their credential plugins. It needs nothing of a node.

pub mod client;
pub mod errors;
pub mod plugin;
pub mod route;

use k8s_openapi::api::core::v1::{Node, NodeCondition};

pub use client::{kube_client, operator_client};

pub fn ready_condition(node: &Node) -> Option<&NodeCondition> {
    node.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == "Ready")
}

pub fn is_ready(node: &Node) -> bool {
    ready_condition(node).is_some_and(|condition| condition.status == "True")
}
