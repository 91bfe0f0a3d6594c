//! Which pods a reconcile is about, and how closely it inspects them.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use planner::model::Pod;

#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub pods: Selection,
    pub depth: Depth,
    /// Also the netns files, leases and shims that belong to no sandbox.
    pub orphans: bool,
    /// How long to wait for the API server's answer about pods that it has not mentioned.
    pub api_wait: Duration,
    /// The UIDs of pods that are in the inventory, since the node's own faults depend on them, but get no plan.
    pub except: HashSet<String>,
}

impl Scope {
    pub fn covers(&self, pod: &Pod) -> bool {
        !self.except.contains(&pod.id.uid)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Selection {
    #[default]
    Node,
    /// By its UID. It is inspected even if it is healthy.
    Pod(String),
    /// By their UIDs. They are treated as in a reconcile of the node.
    Pods(Arc<[String]>),
    /// By the ID of one of its sandboxes or containers, during a call about that one.
    PodOfTask(String),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Depth {
    /// No worker searches for holders or probes a mount. That is enough to find a pod by its name.
    Inventory,
    /// Pods are inspected once the kubelet and the runtime have had time to clean up.
    #[default]
    Overdue,
    /// Every pod with anything dead or terminating is inspected at once, which also finds copies in other namespaces.
    Thorough,
}
