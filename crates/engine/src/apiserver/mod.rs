//! Clients of the Kubernetes API server, for a node and for an operator's workstation.
//!
//! It reads kubeconfig files and runs their credential plugins. It needs nothing of a node.

pub mod client;
pub mod plugin;

use k8s_openapi::api::core::v1::{Node, NodeCondition};

pub use client::kube_client;
pub use cluster::client::{
    brief, is_conflict, is_refusal, lenient, operator_client, route, unless_gone,
};

pub fn condition<'a>(node: &'a Node, kind: &str) -> Option<&'a NodeCondition> {
    node.status
        .as_ref()?
        .conditions
        .as_ref()?
        .iter()
        .find(|condition| condition.type_ == kind)
}

pub fn is_ready(node: &Node) -> bool {
    condition(node, "Ready").is_some_and(|condition| condition.status == "True")
}
