//! The messages of `kubectl janitor free`.
//!
//! A request is an entry in one of two ConfigMaps, so the right to patch that ConfigMap is the right to ask. A node
//! watches them only while it has a stuck pod, and replies in its [`NodeReport`](crate::published::NodeReport).

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::published::Diagnosis;
use planner::model::Mode;

/// Every cluster has it, so no tenant can create it and put a ConfigMap there.
pub const NAMESPACE: &str = "kube-system";
/// A request that its sender could not withdraw must not be carried out much later.
const REQUEST_LASTS: SignedDuration = SignedDuration::from_mins(2);

/// The mode follows from where a request is, and never from what it says.
pub fn config_map(mode: Mode) -> &'static str {
    match mode {
        Mode::Force => "cri-janitor-free-force",
        Mode::Observe | Mode::Repair => "cri-janitor-free",
    }
}

/// Its key in the ConfigMap is its ID.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Request {
    pub node: String,
    pub uid: String,
    pub dry_run: bool,
    /// As the sender states it. The API server's audit log has the proof.
    pub user: String,
    pub time: Timestamp,
}

impl Request {
    pub fn is_current(&self, now: Timestamp) -> bool {
        now.duration_since(self.time).abs() < REQUEST_LASTS
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    pub id: String,
    pub state: State,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Working,
    Failed(String),
    Done(Outcome),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    /// The first few that were made, or in a dry run would be.
    pub repairs: Vec<Repair>,
    pub omitted: usize,
    /// None if nothing is left but the kubelet's next try.
    pub left: Option<Diagnosis>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Repair {
    pub cause: String,
    pub action: String,
    pub error: Option<String>,
}
