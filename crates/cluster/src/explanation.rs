//! The answer about one object. The field names are the JSON format, which `docs/commands.md` lists.

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use crate::object::{Object, elapsed};
use crate::published::Holder;
use crate::terminal::{FAINT, age, one_line, styled};

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    /// As kubectl takes it.
    pub kind: String,
    pub uid: String,
    pub namespace: Option<String>,
    pub name: String,
    pub node: Option<String>,
    /// In a few words, such as "Terminating for 5m".
    pub state: String,
    pub stuck: bool,
    /// Since its deletion, or for a pod since the end of its grace period.
    pub overdue_seconds: Option<u64>,
    pub stage: Option<String>,
    /// These two are the first finding's.
    pub cause: Option<String>,
    pub detail: Option<String>,
    pub findings: Vec<Finding>,
    pub force_deleted: bool,
    pub force_delete: Option<ForceDelete>,
    pub diagnosis: Option<DiagnosisAge>,
    /// The objects that must go first.
    pub blocked_by: Vec<Explanation>,
}

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Finding {
    pub cause: String,
    /// What objects with this cause may have in common: a node, a finalizer or a server.
    pub subject: Option<String>,
    pub detail: String,
    pub holders: Vec<Holder>,
    /// It ends with `command`, if there is one.
    pub next_step: String,
    pub command: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct ForceDelete {
    pub safe: bool,
    pub reason: String,
    /// Only if it is safe and would help.
    pub command: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DiagnosisAge {
    pub time: Timestamp,
    pub age_seconds: u64,
    pub stale: bool,
}

impl Explanation {
    pub fn new(kind: &str, object: &Value, now: Timestamp) -> Self {
        let deleted = object.time("/metadata/deletionTimestamp");
        let overdue = deleted.map(|time| elapsed(time, now).unwrap_or_default());
        let given = |text: &str| (!text.is_empty()).then(|| one_line(text));
        Self {
            kind: one_line(kind),
            uid: one_line(object.uid()),
            namespace: given(object.namespace()),
            name: one_line(object.name()),
            node: given(object.node_name()),
            state: overdue.map_or_else(
                || "not deleted".into(),
                |overdue| format!("Terminating for {}", age(overdue)),
            ),
            stuck: overdue.is_some(),
            overdue_seconds: overdue.map(|overdue| overdue.as_secs()),
            ..Self::default()
        }
    }

    pub fn add(&mut self, findings: impl IntoIterator<Item = Finding>) {
        self.findings.extend(findings);
        self.cause = self.findings.first().map(|first| first.cause.clone());
        self.detail = self.findings.first().map(|first| first.detail.clone());
    }

    pub fn full_name(&self) -> String {
        match &self.namespace {
            Some(namespace) => format!("{namespace}/{}", self.name),
            None => self.name.clone(),
        }
    }

    pub fn overdue(&self) -> String {
        self.overdue_seconds
            .map_or_else(|| "-".into(), |seconds| age(Duration::from_secs(seconds)))
    }

    pub fn is_stale(&self) -> bool {
        self.diagnosis.as_ref().is_some_and(|it| it.stale)
    }

    /// Itself, and everything below it.
    pub fn all(&self) -> Vec<&Self> {
        let below = self.blocked_by.iter().flat_map(Self::all);
        [self].into_iter().chain(below).collect()
    }

    /// What a watch prints again for. Ages are left out, since they always change.
    pub fn outline(&self) -> String {
        let findings = self.findings.iter().map(|it| (&it.cause, &it.command));
        let below = self.blocked_by.iter().map(Self::outline);
        let outline = (
            (&self.uid, self.stuck, self.force_deleted, &self.stage),
            self.force_delete.as_ref().map(|it| it.safe),
            self.is_stale(),
            Vec::from_iter(findings),
            Vec::from_iter(below),
        );
        format!("{outline:?}")
    }
}

impl Finding {
    /// `detail` is a sentence without its full stop.
    pub fn new(cause: &str, detail: impl AsRef<str>) -> Self {
        Self {
            cause: one_line(cause),
            detail: one_line(detail.as_ref()),
            ..Self::default()
        }
    }

    pub fn about(self, subject: &str) -> Self {
        Self {
            subject: Some(one_line(subject)),
            ..self
        }
    }

    pub fn advise(self, advice: &str) -> Self {
        Self {
            next_step: format!("{}.", one_line(advice)),
            command: None,
            ..self
        }
    }

    /// `advice` leads up to the command, and is whole without it.
    pub fn advise_to_run(self, advice: &str, command: Option<String>) -> Self {
        match &command {
            Some(text) => Self {
                next_step: format!("{}: {text}", one_line(advice)),
                command,
                ..self
            },
            None => self.advise(advice),
        }
    }

    /// The command gets a line of its own, to be copied.
    pub fn lines(&self) -> Vec<String> {
        let command = self.command.as_deref().unwrap_or_default();
        let advice = self.next_step.strip_suffix(command).unwrap_or_default();
        let mut lines = vec![
            format!("{}.", self.detail.trim_end_matches('.')),
            format!("{} {}", styled(FAINT, "Next:"), advice.trim_end()),
        ];
        lines.extend(self.command.iter().map(|command| format!("  {command}")));
        lines
    }
}
