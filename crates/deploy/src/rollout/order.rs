//! How a rollout and the installer on a node talk: the order is in the node's labels, and the answer in an annotation.

use clap::ValueEnum;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use planner::model::Mode;

/// The name of the DaemonSet whose pod is in charge of the node.
pub const INSTALLER: &str = "cri-janitor/installer";
/// A mode, `revert` or `uninstall`.
pub const MODE: &str = "cri-janitor/mode";
/// While it is there, the host keeps its way back and its revert timer.
pub const TRIAL: &str = "cri-janitor/trial";
pub const REPORT: &str = "cri-janitor/report";
/// The node's order from before the trial.
pub const BEFORE: &str = "cri-janitor/before";

pub const REVERT: &str = "revert";
pub const UNINSTALL: &str = "uninstall";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    pub installer: String,
    pub mode: String,
    pub trial: bool,
}

impl Order {
    pub fn of(node: &Node) -> Option<Self> {
        let labels = node.labels();
        Some(Self {
            installer: labels.get(INSTALLER)?.clone(),
            mode: labels
                .get(MODE)
                .cloned()
                .unwrap_or_else(|| Mode::Observe.to_string()),
            trial: labels.contains_key(TRIAL),
        })
    }

    pub fn before(node: &Node) -> Option<Self> {
        serde_json::from_str(node.annotations().get(BEFORE)?).ok()
    }

    pub fn install_mode(&self) -> Option<Mode> {
        Mode::from_str(&self.mode, false).ok()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Progress {
    Working,
    Done,
    /// The order was not carried out, and whatever was unconfirmed is reverted.
    Failed,
    /// Not even the revert worked.
    Stranded,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub format: u32,
    pub order: Order,
    /// The binary's fingerprint, so that a new image gets its own attempt.
    pub binary: String,
    pub progress: Progress,
    pub message: String,
}

pub fn is_done(node: &Node) -> bool {
    Report::current(node).is_some_and(|report| report.progress == Progress::Done)
}

impl Report {
    pub fn of(node: &Node) -> Option<Self> {
        serde_json::from_str(node.annotations().get(REPORT)?).ok()
    }

    /// The report, if it answers the order that the node has now.
    pub fn current(node: &Node) -> Option<Self> {
        Self::of(node).filter(|report| Some(&report.order) == Order::of(node).as_ref())
    }

    pub fn failed(&self) -> bool {
        matches!(self.progress, Progress::Failed | Progress::Stranded)
    }
}
