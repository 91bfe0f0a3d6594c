//! Findings and pods as the commands show them. The field names are the JSON format, which `docs/commands.md` lists.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use crate::cli::output::{BAD, BOLD, FAINT, WARN, age, count, styled};
use engine::config::Settings;
use engine::store::{AgentStatus, ProxyStatus};
use planner::faults::diagnosis::{Stage, first_cause, stuck_since};
use planner::model::{
    Cause, Finding, Holder, Mode, NodePath, Pod, PodRef, Repair, Snapshot, Verdict,
};

/// Of each cause in a list of the whole node. The JSON has them all.
pub const SHOWN_OF_A_CAUSE: usize = 10;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeView {
    pub node: String,
    /// None if no proxy runs.
    pub proxy_mode: Option<Mode>,
    /// None if no agent runs, or it stands by.
    pub agent_mode: Option<Mode>,
    pub api_error: Option<String>,
}

impl NodeView {
    pub fn new(settings: &Settings, snapshot: &Snapshot) -> Self {
        Self {
            node: settings.node_name.clone(),
            proxy_mode: ProxyStatus::current(&settings.run_dir()).map(|proxy| proxy.mode),
            agent_mode: AgentStatus::current(&settings.run_dir()).map(|agent| agent.mode),
            api_error: snapshot.api_error.clone(),
        }
    }

    pub fn text(&self) -> String {
        let proxy = match (self.proxy_mode, self.agent_mode) {
            (Some(mode), _) => format!("the proxy is in {mode} mode"),
            (None, Some(mode)) => format!("the agent is in {mode} mode"),
            (None, None) => "no proxy runs".into(),
        };
        let warning = (self.api_error.iter()).map(|error| {
            styled(
                WARN,
                format!("\nWithout the API server no pod counts as finished: {error}"),
            )
        });
        format!("{}, {proxy}{}", self.node, String::from_iter(warning))
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FindingView {
    pub pod: Option<PodRef>,
    pub cause: Cause,
    path: Option<NodePath>,
    pub detail: String,
    holders: Vec<HolderView>,
    repair: Option<Repair>,
    pub action: Option<String>,
    pub verdict: Verdict,
    pub next_step: String,
    /// The one with which `next_step` ends.
    command: Option<String>,
}

#[derive(Serialize)]
pub struct HolderView {
    pid: i32,
    command: String,
    pod: Option<PodRef>,
    pub path: NodePath,
    #[serde(skip)]
    pub text: String,
}

impl From<&Holder> for HolderView {
    fn from(holder: &Holder) -> Self {
        let text = holder.to_string();
        let Holder {
            pid,
            command,
            pod,
            path,
            ..
        } = holder.clone();
        Self {
            pid,
            command,
            pod,
            path,
            text,
        }
    }
}

impl From<&Finding> for FindingView {
    fn from(finding: &Finding) -> Self {
        Self {
            pod: finding.pod.clone(),
            cause: finding.cause,
            path: finding.path.clone(),
            detail: finding.detail.clone(),
            holders: finding.holders.iter().map(Into::into).collect(),
            repair: finding.action().map(|action| action.repair()),
            action: finding.action().map(|action| action.summary()),
            verdict: finding.verdict,
            next_step: finding.next_step(),
            command: finding.command(),
        }
    }
}

impl FindingView {
    pub fn text(&self, with_pod: bool) -> String {
        let pod = self
            .pod
            .as_ref()
            .filter(|_| with_pod)
            .map(|pod| format!("  {}", styled(BOLD, pod)));
        let style = if matches!(
            self.verdict,
            Verdict::Due | Verdict::Waiting | Verdict::Observed
        ) || self.cause == Cause::AwaitingRetry
        {
            WARN
        } else {
            BAD
        };
        let cause = styled(style, self.cause);
        let next = styled(FAINT, "Next:");
        format!(
            "  {cause}{}\n    {}.\n    {next} {}",
            pod.unwrap_or_default(),
            self.detail,
            self.next_step
        )
    }
}

/// The first few of each cause, in the order of teardown.
pub fn abridged<T>(
    items: &[T],
    cause: impl Fn(&T) -> Cause,
    text: impl Fn(&T) -> String,
) -> String {
    abridged_from(items, cause, |_, count| count, text)
}

/// `total` says how many of a cause there were, given how many are among `items`.
pub fn abridged_from<T>(
    items: &[T],
    cause: impl Fn(&T) -> Cause,
    total: impl Fn(Cause, usize) -> usize,
    text: impl Fn(&T) -> String,
) -> String {
    let mut by_cause = BTreeMap::<_, Vec<_>>::new();
    for item in items.iter() {
        by_cause.entry(cause(item)).or_default().push(item);
    }
    let mut lines = Vec::new();
    for (cause, items) in by_cause {
        lines.extend(items.iter().take(SHOWN_OF_A_CAUSE).map(|item| text(item)));
        if let Some(more @ 1..) = total(cause, items.len()).checked_sub(SHOWN_OF_A_CAUSE) {
            lines.push(styled(
                FAINT,
                format!(
                    "  … and {} ({cause}); -o json lists all",
                    count(more, "other")
                ),
            ));
        }
    }
    lines.join("\n")
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodView {
    #[serde(flatten)]
    pub id: PodRef,
    pub stage: Stage,
    pub stuck: bool,
    /// Since the end of its grace period.
    pub overdue_seconds: Option<u64>,
    pub cause: Option<Cause>,
    pub findings: Vec<FindingView>,
}

impl PodView {
    pub fn new<'a>(
        snapshot: &Snapshot,
        pod: &Pod,
        findings: impl IntoIterator<Item = &'a Finding>,
    ) -> Self {
        let mut findings: Vec<_> = findings.into_iter().collect();
        findings.sort_by_key(|finding| finding.cause);
        Self {
            id: pod.id.clone(),
            stage: Stage::of(snapshot, pod),
            stuck: stuck_since(snapshot, pod).is_some(),
            overdue_seconds: pod.overdue(snapshot.now).map(|overdue| overdue.as_secs()),
            cause: first_cause(findings.iter().copied()),
            findings: findings.into_iter().map(Into::into).collect(),
        }
    }

    pub fn overdue(&self) -> Option<String> {
        self.overdue_seconds
            .map(|seconds| age(Duration::from_secs(seconds)))
    }
}
