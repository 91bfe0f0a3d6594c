//! How far a node is, for `rollout status`, the metrics and the events.

use serde::Serialize;

use super::marks::Progress;
use super::node::NodeView;

#[derive(Serialize)]
pub struct NodeStatus {
    pub name: String,
    pub ready: bool,
    pub installer: Option<String>,
    pub mode: Option<String>,
    pub trial: bool,
    /// One of `PROGRESS`, for a node that has a desired state.
    pub progress: Option<&'static str>,
    pub message: Option<String>,
}

/// Each value of `progress`. From `unreachable` on, the node needs attention.
pub const PROGRESS: [&str; 7] = [
    "pending",
    "working",
    "done",
    "unreachable",
    "drifted",
    "failed",
    "stranded",
];

pub fn progress(node: &NodeView) -> Option<&'static str> {
    let marks = &node.marks;
    let desired = marks.desired.as_ref()?;
    let has_heard = marks
        .answer()
        .is_some_and(|report| report.desired == *desired);
    Some(match marks.progress() {
        Some(bad @ (Progress::Drifted | Progress::Failed | Progress::Stranded)) => bad.into(),
        Some(Progress::Done) if has_heard && (node.ready || !marks.is_in_the_batch()) => "done",
        _ if !node.ready => "unreachable",
        Some(Progress::Waiting) => "pending",
        _ if marks.change.held => "unreachable",
        Some(Progress::Working) => "working",
        _ => "pending",
    })
}

pub fn needs_attention(progress: Option<&str>) -> bool {
    progress.is_some_and(|progress| PROGRESS[3..].contains(&progress))
}

impl NodeStatus {
    pub(super) fn of(node: &NodeView) -> Self {
        let desired = node.marks.desired.clone();
        let progress = progress(node);
        let message = match progress {
            Some("unreachable") if node.ready => Some("its installer has not answered".into()),
            Some("unreachable") => Some("it is not Ready".into()),
            _ => node.marks.answer().map(|report| report.message.clone()),
        };
        Self {
            name: node.name.clone(),
            ready: node.ready,
            trial: node.marks.is_on_trial(),
            installer: desired.as_ref().map(|desired| desired.installer.clone()),
            mode: desired.map(|desired| desired.goal.into()),
            progress,
            message: message.filter(|message| !message.is_empty()),
        }
    }

    pub fn needs_attention(&self) -> bool {
        needs_attention(self.progress)
    }

    pub fn line(&self) -> String {
        let message = self.message.as_deref().or(self.progress);
        format!("{}: {}", self.name, message.unwrap_or_default())
    }
}
