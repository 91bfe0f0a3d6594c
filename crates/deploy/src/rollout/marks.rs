//! What a rollout and a node's installer write on the Node: the desired state in labels, the rest in annotations.

use std::collections::BTreeMap;

use jiff::Timestamp;
use kube::api::ObjectMeta;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use planner::model::Mode;

/// The name of the DaemonSet whose pod is in charge of the node.
pub const INSTALLER: &str = "cri-janitor/installer";
pub const MODE: &str = "cri-janitor/mode";
/// While it is there, the host keeps its way back and its revert timer.
pub const TRIAL: &str = "cri-janitor/trial";
pub const REPORT: &str = "cri-janitor/report";
pub const BEFORE: &str = "cri-janitor/before";
pub const CHANGE: &str = "cri-janitor/change";
/// The DaemonSets that a rollout makes have names that begin so.
pub const INSTALLER_PREFIX: &str = "installer-";

/// The value of the mode label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum Goal {
    Install(Mode),
    Revert,
    Uninstall,
    Invalid(String),
}

impl From<String> for Goal {
    fn from(text: String) -> Self {
        match text.as_str() {
            "observe" => Self::Install(Mode::Observe),
            "repair" => Self::Install(Mode::Repair),
            "force" => Self::Install(Mode::Force),
            "revert" => Self::Revert,
            "uninstall" => Self::Uninstall,
            _ => Self::Invalid(text),
        }
    }
}

impl From<Goal> for String {
    fn from(goal: Goal) -> Self {
        match goal {
            Goal::Install(mode) => mode.to_string(),
            Goal::Revert => "revert".into(),
            Goal::Uninstall => "uninstall".into(),
            Goal::Invalid(text) => text,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DesiredState {
    pub installer: String,
    #[serde(rename = "mode")]
    pub goal: Goal,
    pub trial: bool,
}

impl DesiredState {
    fn from_labels(labels: &BTreeMap<String, String>) -> Option<Self> {
        Some(Self {
            installer: labels.get(INSTALLER)?.clone(),
            goal: (labels.get(MODE).cloned()).map_or(Goal::Install(Mode::Observe), Goal::from),
            trial: labels.contains_key(TRIAL),
        })
    }

    pub fn mode(&self) -> Option<Mode> {
        match self.goal {
            Goal::Install(mode) => Some(mode),
            _ => None,
        }
    }

    /// Otherwise an operator has labelled the node.
    pub fn is_from_a_rollout(&self) -> bool {
        self.installer.starts_with(INSTALLER_PREFIX)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Progress {
    /// The installer runs, and waits for a place in the batch.
    Waiting,
    Working,
    Done,
    /// It was done, and something else has since pointed the kubelet away from the proxy.
    Drifted,
    /// The desired state was not reached, and whatever was unconfirmed is reverted.
    Failed,
    /// Not even the revert worked.
    Stranded,
}

/// What a failure is evidence against.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Blame {
    #[default]
    Version,
    /// The node was unhealthy while the proxy relayed, or while the runtime itself was down.
    Unclear,
    /// The node cannot take any version.
    Node,
}

/// The installer's answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub format: u32,
    #[serde(rename = "order")]
    pub desired: DesiredState,
    #[serde(default)]
    pub attempt: u32,
    /// The binary's fingerprint, so that a new image gets its own attempt.
    pub binary: String,
    pub progress: Progress,
    #[serde(default)]
    pub blame: Blame,
    pub message: String,
}

impl Report {
    pub fn failed(&self) -> bool {
        matches!(self.progress, Progress::Failed | Progress::Stranded)
    }
}

/// How far a canary's test pod is.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Test {
    Due,
    Started,
    Passed,
    /// The kubelet had no room for the pod.
    Rejected,
}

/// The rollout's notes on the node's latest change. They are on the Node so that any process can carry on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Change {
    /// Since when the node has had a place in the batch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Timestamp>,
    /// The node was Ready when it got that place.
    #[serde(skip_serializing_if = "is_default")]
    pub was_ready: bool,
    /// The node lost its place by not answering, so its installer must not begin.
    #[serde(skip_serializing_if = "is_default")]
    pub held: bool,
    /// A higher number asks for the same desired state again.
    #[serde(skip_serializing_if = "is_default")]
    pub attempt: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retried_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test: Option<Test>,
    /// The off switch. The installer applies it at once, whatever else it is doing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_mode: Option<Mode>,
    /// The rollout asked for the uninstall, and takes the labels off after it.
    #[serde(skip_serializing_if = "is_default")]
    pub removing: bool,
    /// The change confirms or undoes a trial, so the rollout is not over before it is.
    #[serde(skip_serializing_if = "is_default")]
    pub ends_a_trial: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Marks {
    pub desired: Option<DesiredState>,
    /// The desired state from before the trial.
    pub before: Option<DesiredState>,
    pub change: Change,
    pub report: Option<Report>,
}

impl Marks {
    pub fn of(node: &ObjectMeta) -> Self {
        fn annotation<T: DeserializeOwned>(node: &ObjectMeta, key: &str) -> Option<T> {
            serde_json::from_str(node.annotations.as_ref()?.get(key)?).ok()
        }
        Self {
            desired: node.labels.as_ref().and_then(DesiredState::from_labels),
            before: annotation(node, BEFORE),
            change: annotation(node, CHANGE).unwrap_or_default(),
            report: annotation(node, REPORT),
        }
    }

    /// The `metadata` of a merge patch that writes these marks. Only the installer writes a report.
    pub fn as_patch(&self) -> Value {
        fn text(value: Option<&impl Serialize>) -> Option<String> {
            value.map(|value| json!(value).to_string())
        }
        let desired = self.desired.as_ref();
        let mut patch = json!({
            "labels": {
                INSTALLER: desired.map(|desired| &desired.installer),
                MODE: desired.map(|desired| &desired.goal),
                TRIAL: self.is_on_trial().then_some("true"),
            },
            "annotations": {
                BEFORE: text(self.before.as_ref()),
                CHANGE: text(Some(&self.change).filter(|change| !is_default(*change))),
            },
        });
        if self.report.is_none() {
            patch["annotations"][REPORT] = Value::Null;
        }
        patch
    }

    pub fn goal(&self) -> Option<&Goal> {
        self.desired.as_ref().map(|desired| &desired.goal)
    }

    pub fn mode(&self) -> Option<Mode> {
        self.desired.as_ref()?.mode()
    }

    pub fn is_on_trial(&self) -> bool {
        self.desired.as_ref().is_some_and(|desired| desired.trial)
    }

    pub fn is_from_a_rollout(&self) -> bool {
        (self.desired.as_ref()).is_some_and(DesiredState::is_from_a_rollout)
    }

    /// The most that the proxy may do, if the off switch was used. A higher label is an operator's, and wins.
    pub fn max_mode(&self) -> Option<Mode> {
        Some(self.change.max_mode?).max(self.mode())
    }

    /// The report, if it is about the desired state. The off switch asks for no new installation, so a report from
    /// before it still counts.
    pub fn answer(&self) -> Option<&Report> {
        let desired = self.desired.as_ref()?;
        self.report.as_ref().filter(|report| {
            let reported = &report.desired;
            let was_lowered = desired.mode().is_some()
                && desired.mode() == self.change.max_mode
                && reported.mode() > desired.mode();
            report.attempt == self.change.attempt
                && reported.trial == desired.trial
                && (reported.goal == desired.goal || was_lowered)
                && reported.installer == desired.installer
        })
    }

    pub fn progress(&self) -> Option<Progress> {
        self.answer().map(|report| report.progress)
    }

    pub fn has_failed(&self) -> bool {
        self.answer().is_some_and(Report::failed)
    }

    /// Whether the installer has come to an end, good or bad.
    pub fn is_answered(&self) -> bool {
        !matches!(
            self.progress(),
            None | Some(Progress::Waiting | Progress::Working)
        )
    }

    pub fn is_in_the_batch(&self) -> bool {
        self.change.since.is_some()
    }

    /// Sets the desired state. When a trial begins, the one before it is kept.
    pub fn desire(&mut self, new: Option<DesiredState>) {
        let Some(new) = new else {
            *self = Self::default();
            return;
        };
        let begins_a_trial = new.trial && !self.is_on_trial();
        let ends_a_trial = !new.trial && self.is_on_trial();
        let old = self.desired.take();
        // An old failure must not be taken for the answer.
        if begins_a_trial
            || old
                .as_ref()
                .is_none_or(|old| old.installer != new.installer)
        {
            self.report = None;
        }
        if begins_a_trial {
            self.before = old;
        } else if !new.trial {
            self.before = None;
        }
        self.change = Change {
            since: self.change.since,
            was_ready: self.change.was_ready,
            ends_a_trial,
            max_mode: (self.change.max_mode).filter(|max| new.mode() <= Some(*max)),
            ..Change::default()
        };
        self.desired = Some(new);
    }

    pub fn exceeds(&self, max: Mode) -> bool {
        let mut states = self.desired.iter().chain(&self.before);
        states.any(|state| state.mode() > Some(max))
    }

    /// The off switch. It also lowers what a rollback would restore.
    pub fn lower_to(&mut self, max: Mode) {
        for state in self.desired.iter_mut().chain(&mut self.before) {
            if state.mode() > Some(max) {
                state.goal = Goal::Install(max);
                self.change.max_mode = Some(max);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_marks_of_release_0e5bbf3_open() {
        let report = r#"{"format":1,"order":{"installer":"installer-b","mode":"force","trial":true},
            "binary":"1f","progress":"failed","message":"no"}"#;
        let node = json!({
            "labels": {INSTALLER: "installer-b", MODE: "force", TRIAL: "true"},
            "annotations": {REPORT: report, BEFORE: r#"{"installer":"installer-a","mode":"repair","trial":false}"#},
        });
        let marks = Marks::of(&serde_json::from_value(node.clone()).unwrap());
        assert!(marks.has_failed());
        assert_eq!(marks.answer().unwrap().blame, Blame::Version);
        assert_eq!(marks.before.as_ref().unwrap().mode(), Some(Mode::Repair));
        assert_eq!(marks.as_patch()["labels"], node["labels"]);
    }
}
