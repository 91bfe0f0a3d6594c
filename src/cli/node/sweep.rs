//! `sweep`: one pass over the node or one pod.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use super::Common;
use super::views::{FindingView, NodeView, abridged};
use crate::cli::output::{BAD, BOLD, GOOD, count, exit_code, styled};
use crate::config::Settings;
use crate::janitor::{Command, Plan, Progress, Sweep};
use crate::model::{Action, Actor, Cause, Finding, Mode, Outcome};
use crate::report::{Attempt, any_done};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    #[serde(flatten)]
    node: NodeView,
    applied: bool,
    repairs: Vec<RepairView>,
    /// What is left.
    findings: Vec<FindingView>,
    /// The pods that are repaired, and wait only for the kubelet's next try.
    awaiting_kubelet: Vec<FindingView>,
    result: Verdict,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Clean,
    Repaired,
    Left,
}

#[derive(Serialize)]
struct RepairView {
    #[serde(flatten)]
    finding: FindingView,
    #[serde(flatten)]
    outcome: Outcome,
    /// Its ID in the quarantine.
    item: Option<String>,
}

impl RepairView {
    fn new(finding: &Finding, outcome: Outcome) -> Self {
        let item =
            finding.action().and_then(Action::item).filter(|_| outcome == Outcome::Done).map(ToString::to_string);
        Self { finding: finding.into(), outcome, item }
    }
}

pub async fn run(apply: bool, wanted: Option<&str>, common: &Common) -> Result<ExitCode> {
    let mut settings = Settings::resolve(&common.node)?;
    ensure!(!apply || common.node.mode != Some(Mode::Observe), "--mode observe changes nothing: leave out --apply");
    // A config file in `observe` mode speaks for the proxy, not for an operator who has typed --apply.
    settings.policy.mode = if apply { settings.policy.mode.max(Mode::Repair) } else { Mode::Observe };
    (settings.policy.parks_while_observing, settings.policy.actor) = (false, Actor::Operator);
    let janitor = Command::connect(&settings).await?;
    let uid = if let Some(wanted) = wanted { Some(janitor.find_pod(wanted).await?) } else { None };
    let bar = progress_bar();
    let swept = match apply {
        true => janitor.apply(uid.as_deref(), |progress| advance(&bar, progress)).await,
        false => janitor.plan(uid.as_deref()).await.map(|left| Sweep { attempts: Vec::new(), left }),
    };
    bar.finish_and_clear();
    let Sweep { attempts, left: Plan { snapshot, findings } } = swept?;
    let (awaited, left): (Vec<_>, Vec<_>) = findings.iter().partition(|finding| finding.cause == Cause::AwaitingRetry);
    let result = match (left.is_empty() && snapshot.api_error.is_none(), any_done(&attempts) || !awaited.is_empty()) {
        (false, _) => Verdict::Left,
        (true, true) => Verdict::Repaired,
        (true, false) => Verdict::Clean,
    };
    let tried = attempts.into_iter().filter(|attempt| attempt.outcome != Outcome::Unneeded);
    let report = Report {
        node: NodeView::new(&settings, &snapshot),
        applied: apply,
        repairs: tried.map(|Attempt { finding, outcome }| RepairView::new(&finding, outcome)).collect(),
        findings: left.into_iter().map(Into::into).collect(),
        awaiting_kubelet: awaited.into_iter().map(Into::into).collect(),
        result,
    };
    common.output.show(&report, text)?;
    Ok(exit_code(result == Verdict::Left))
}

/// Drawn on standard error, and only on a terminal.
fn progress_bar() -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {msg:22} {bar:30} {pos}/{len} repairs");
    let bar =
        ProgressBar::new(0).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar())).with_message("Looking");
    bar.enable_steady_tick(Duration::from_millis(200));
    bar
}

fn advance(bar: &ProgressBar, progress: Progress) {
    match progress {
        Progress::Begun(due) => {
            bar.set_message("Repairing");
            bar.set_length(bar.position() + due as u64);
        }
        Progress::Ended(ended) => bar.inc(ended as u64),
        Progress::Waiting => bar.set_message("Giving others a turn"),
    }
}

fn text(report: &Report) -> String {
    let mut parts = vec![format!("Node {}", report.node.text())];
    if !report.repairs.is_empty() {
        let list = abridged(&report.repairs, |repair| repair.finding.cause, repair_text);
        parts.push(format!("{}\n{list}", styled(BOLD, "Repairs")));
    }
    if !report.findings.is_empty() {
        let list = abridged(&report.findings, |finding| finding.cause, |finding| finding.text(true));
        parts.push(format!("{}\n{list}", styled(BOLD, if report.applied { "Left" } else { "Found" })));
    }
    let next = |finding: &FindingView| {
        let pod = finding.pod.as_ref().map(|pod| styled(BOLD, pod)).unwrap_or_default();
        format!("{pod} is repaired. {}", finding.next_step)
    };
    parts
        .extend((!report.awaiting_kubelet.is_empty()).then(|| abridged(&report.awaiting_kubelet, |it| it.cause, next)));
    let made = count(report.repairs.iter().filter(|repair| repair.outcome == Outcome::Done).count(), "repair");
    let found = count(report.findings.len(), "finding");
    let can_repair = report.findings.iter().any(|finding| finding.action.is_some());
    parts.push(match (report.result, report.applied) {
        (Verdict::Clean, _) => styled(GOOD, "Nothing was found."),
        (Verdict::Repaired, _) => styled(GOOD, format!("Repaired: {made} made, and nothing is left to do.")),
        (Verdict::Left, true) => format!("{made} made, {found} left."),
        (Verdict::Left, false) if can_repair => format!("{found}. Nothing was changed: --apply makes the repairs."),
        (Verdict::Left, false) => format!("{found}. Nothing was changed."),
    });
    parts.join("\n\n")
}

fn repair_text(RepairView { finding, outcome, item }: &RepairView) -> String {
    let (word, error) = match outcome {
        Outcome::Failed(error) | Outcome::TimedOut(error) => (styled(BAD, "Failed:"), format!(": {error}")),
        Outcome::Done | Outcome::Unneeded => {
            (styled(GOOD, "Done:"), item.as_ref().map(|id| format!(", as item {id}")).unwrap_or_default())
        }
    };
    let pod = finding.pod.as_ref().map(|pod| format!("  {}", styled(BOLD, pod))).unwrap_or_default();
    let action = finding.action.as_deref().unwrap_or_default();
    format!("  {}{pod}\n    {}.\n    {word} {action}{error}", finding.cause, finding.detail)
}
