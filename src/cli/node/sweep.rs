//! `sweep`: one reconcile of the node or one pod.

use std::collections::HashMap;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use super::Common;
use super::views::{FindingView, NodeView, SHOWN_OF_A_CAUSE, abridged, abridged_from};
use crate::cli::output::{BAD, BOLD, GOOD, Output, count, exit_code, styled};
use engine::config::Settings;
use engine::janitor::{Command, Plan, Progress};
use engine::report::Attempt;
use planner::model::{Action, Actor, Cause, Finding, Mode, Outcome};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    #[serde(flatten)]
    node: NodeView,
    applied: bool,
    #[serde(flatten)]
    tried: Tried,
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
        let item = finding
            .action()
            .and_then(Action::item)
            .filter(|_| outcome == Outcome::Done)
            .map(ToString::to_string);
        Self {
            finding: finding.into(),
            outcome,
            item,
        }
    }
}

/// For text only those are kept that will be shown, since a node can have tens of thousands.
#[derive(Default, Serialize)]
struct Tried {
    repairs: Vec<RepairView>,
    #[serde(skip)]
    of_each_cause: HashMap<Cause, usize>,
    #[serde(skip)]
    done: usize,
}

impl Tried {
    fn add(&mut self, attempts: Vec<Attempt>, output: Output) {
        for Attempt { finding, outcome } in attempts
            .into_iter()
            .filter(|it| it.outcome != Outcome::Unneeded)
        {
            let count = self.of_each_cause.entry(finding.cause).or_default();
            *count += 1;
            self.done += usize::from(outcome == Outcome::Done);
            if output == Output::Json || *count <= SHOWN_OF_A_CAUSE {
                self.repairs.push(RepairView::new(&finding, outcome));
            }
        }
    }
}

pub async fn run(apply: bool, wanted: Option<&str>, common: &Common) -> Result<ExitCode> {
    let mut settings = Settings::resolve(&common.node)?;
    ensure!(
        !apply || common.node.mode != Some(Mode::Observe),
        "--mode observe changes nothing: leave out --apply"
    );
    if common.node.pod.is_some() {
        // The mode in the agent's pod speaks for the agent alone.
        settings.policy.mode = common.node.mode.unwrap_or_default();
    }
    // A config file in `observe` mode speaks for the proxy, not for an operator who has typed --apply.
    settings.policy.mode = if apply {
        settings.policy.mode.max(Mode::Repair)
    } else {
        Mode::Observe
    };
    settings.policy.parks_while_observing = false;
    settings.policy.actor = Actor::Operator;
    let janitor = Command::connect(&settings).await?;
    let uid = if let Some(wanted) = wanted {
        Some(janitor.find_pod(wanted).await?)
    } else {
        None
    };
    let bar = progress_bar();
    let mut tried = Tried::default();
    let note = |progress| {
        advance(&bar, &progress);
        if let Progress::Ended(attempts) = progress {
            tried.add(attempts, common.output);
        }
    };
    let left = if apply {
        janitor.apply(uid.as_deref(), note).await
    } else {
        janitor.plan(uid.as_deref()).await
    };
    bar.finish_and_clear();
    let Plan { snapshot, findings } = left?;
    let (awaited, left): (Vec<_>, Vec<_>) = findings
        .iter()
        .partition(|finding| finding.cause == Cause::AwaitingRetry);
    let result = match (
        left.is_empty() && snapshot.api_error.is_none(),
        tried.done > 0 || !awaited.is_empty(),
    ) {
        (false, _) => Verdict::Left,
        (true, true) => Verdict::Repaired,
        (true, false) => Verdict::Clean,
    };
    let report = Report {
        node: NodeView::new(&settings, &snapshot),
        applied: apply,
        tried,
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
    let bar = ProgressBar::new(0)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_message("Looking");
    bar.enable_steady_tick(Duration::from_millis(200));
    bar
}

fn advance(bar: &ProgressBar, progress: &Progress) {
    match progress {
        Progress::Begun(due) => {
            bar.set_message("Repairing");
            bar.set_length(bar.position() + *due as u64);
        }
        Progress::Ended(ended) => bar.inc(ended.len() as u64),
        Progress::Waiting => bar.set_message("Waiting for the kubelet or the runtime"),
    }
}

fn text(report: &Report) -> String {
    let mut parts = vec![format!("Node {}", report.node.text())];
    let Tried {
        repairs,
        of_each_cause,
        done,
    } = &report.tried;
    if !repairs.is_empty() {
        let list = abridged_from(
            repairs,
            |repair| repair.finding.cause,
            |cause, _| of_each_cause[&cause],
            repair_text,
        );
        parts.push(format!("{}\n{list}", styled(BOLD, "Repairs")));
    }
    if !report.findings.is_empty() {
        let list = abridged(
            &report.findings,
            |finding| finding.cause,
            |finding| finding.text(true),
        );
        parts.push(format!(
            "{}\n{list}",
            styled(BOLD, if report.applied { "Left" } else { "Found" })
        ));
    }
    let next = |finding: &FindingView| {
        let pod = finding
            .pod
            .as_ref()
            .map(|pod| styled(BOLD, pod))
            .unwrap_or_default();
        format!("{pod} is repaired. {}", finding.next_step)
    };
    parts.extend(
        (!report.awaiting_kubelet.is_empty())
            .then(|| abridged(&report.awaiting_kubelet, |it| it.cause, next)),
    );
    let made = count(*done, "repair");
    let found = count(report.findings.len(), "finding");
    let can_repair = report
        .findings
        .iter()
        .any(|finding| finding.action.is_some());
    parts.push(match (report.result, report.applied) {
        (Verdict::Clean, _) => styled(GOOD, "Nothing was found."),
        (Verdict::Repaired, _) => styled(
            GOOD,
            format!("Repaired: {made} made, and nothing is left to do."),
        ),
        (Verdict::Left, true) => format!("{made} made, {found} left."),
        (Verdict::Left, false) if can_repair => {
            format!("{found}. Nothing was changed: --apply makes the repairs.")
        }
        (Verdict::Left, false) => format!("{found}. Nothing was changed."),
    });
    parts.join("\n\n")
}

fn repair_text(
    RepairView {
        finding,
        outcome,
        item,
    }: &RepairView,
) -> String {
    let (word, error) = match outcome {
        Outcome::Failed(error) | Outcome::TimedOut(error) => {
            (styled(BAD, "Failed:"), format!(": {error}"))
        }
        Outcome::Done | Outcome::Unneeded => (
            styled(GOOD, "Done:"),
            item.as_ref()
                .map(|id| format!(", as item {id}"))
                .unwrap_or_default(),
        ),
    };
    let pod = finding
        .pod
        .as_ref()
        .map(|pod| format!("  {}", styled(BOLD, pod)))
        .unwrap_or_default();
    let action = finding.action.as_deref().unwrap_or_default();
    format!(
        "  {}{pod}\n    {}.\n    {word} {action}{error}",
        finding.cause, finding.detail
    )
}
