//! What a node publishes in the API, with its kubelet's credentials.
//!
//! A stuck pod's diagnosis is a condition in that pod's status. Whoever may read the pod may read it, a namespace that is
//! terminating still takes it, and a tenant, who can write events and annotations, cannot write it.
//! What has no place there is in an annotation of the node.
//!
//! Causes and stages are strings, so that a plugin can show those of a later release.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::free::Reply;
use crate::object::Object;
use planner::model::{Mode, PodRef};

pub const NODE_CONDITION: &str = "TeardownStuck";
/// Its message is a [`Diagnosis`].
pub const POD_CONDITION: &str = "cri-janitor/TeardownStuck";
/// Its value is a [`NodeReport`].
pub const NODE_ANNOTATION: &str = "cri-janitor/diagnoses";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Diagnosis {
    /// When the node was read.
    pub time: Timestamp,
    /// A node that is well has published another by then.
    pub expires: Timestamp,
    pub stage: String,
    /// The first few, in the order of teardown.
    pub findings: Vec<Finding>,
    pub force_delete_is_safe: bool,
    pub force_delete_reason: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Finding {
    pub cause: String,
    /// What pods with this cause may have in common, such as an NFS server.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
    pub detail: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub holders: Vec<Holder>,
    /// The next step, which leads up to `command` or to `kubectl janitor free`.
    pub advice: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// The mode in which `free` would repair it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub freed_by: Option<Mode>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub pid: i32,
    pub command: String,
    pub pod: Option<PodRef>,
    pub path: String,
}

/// A healthy node has none.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeReport {
    pub pods: Vec<ReportedPod>,
    /// How many pods did not fit.
    pub omitted: usize,
    pub replies: Vec<Reply>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ReportedPod {
    #[serde(flatten)]
    pub id: PodRef,
    pub why_here: WhyHere,
    /// The end of its grace period.
    pub deadline: Timestamp,
    pub diagnosis: Diagnosis,
}

/// Why a diagnosis is on the node, and not only on its pod.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WhyHere {
    ForceDeleted,
    Static,
    /// It names a pod of another namespace, which the pod's own condition leaves out.
    NamesAnotherTenant,
    /// The API server refuses to change the pod's status, in these words.
    StatusRefused(String),
}

impl Diagnosis {
    pub fn as_condition(&self) -> Value {
        json!({
            "type": POD_CONDITION,
            "status": "True",
            "reason": "Diagnosed",
            "message": json!(self).to_string(),
            "lastProbeTime": format!("{:.0}", self.time),
        })
    }

    pub fn of(pod: &Value) -> Option<serde_json::Result<Self>> {
        let condition = pod.true_condition(POD_CONDITION)?;
        Some(serde_json::from_str(condition.text("/message")))
    }
}

impl NodeReport {
    pub fn of(node: &Value) -> serde_json::Result<Self> {
        let text = node["metadata"]["annotations"][NODE_ANNOTATION].as_str();
        text.map_or_else(|| Ok(Self::default()), serde_json::from_str)
    }
}
