//! The little that a rollout keeps of a Node.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Taint};

use super::marks::Marks;
use engine::apiserver::{condition, is_ready};

/// A node that registers with this taint takes no workloads until its kubelet needs no further restart.
pub const STARTUP_TAINT: &str = "cri-janitor/not-ready";

/// What autoscalers, termination handlers and cloud controllers put on a node that is about to go.
const LEAVING_TAINTS: [&str; 7] = [
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupted",
    "karpenter.sh/disruption",
    "aws-node-termination-handler/spot-itn",
    "cloud.google.com/impending-node-termination",
    "node.cloudprovider.kubernetes.io/shutdown",
    "node.kubernetes.io/out-of-service",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeView {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub ready: bool,
    /// When `ready` last changed.
    pub ready_changed: Timestamp,
    pub leaving: bool,
    pub marks: Marks,
}

impl NodeView {
    pub fn has_startup_taint(&self) -> bool {
        self.taints.iter().any(|taint| taint.key == STARTUP_TAINT)
    }

    pub fn is_control_plane(&self) -> bool {
        self.labels
            .contains_key("node-role.kubernetes.io/control-plane")
    }
}

impl From<Node> for NodeView {
    fn from(node: Node) -> Self {
        let ready = is_ready(&node);
        let ready_changed = condition(&node, "Ready")
            .and_then(|ready| ready.last_transition_time.as_ref())
            .or(node.metadata.creation_timestamp.as_ref())
            .map(|time| time.0)
            .unwrap_or_default();
        let taints = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
        let is_leaving = |taint: &Taint| LEAVING_TAINTS.contains(&taint.key.as_str());
        Self {
            ready,
            ready_changed,
            leaving: node.metadata.deletion_timestamp.is_some() || taints.iter().any(is_leaving),
            taints,
            marks: Marks::of(&node.metadata),
            name: node.metadata.name.unwrap_or_default(),
            labels: node.metadata.labels.unwrap_or_default(),
        }
    }
}
