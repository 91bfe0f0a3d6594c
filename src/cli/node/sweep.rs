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
use crate::model::{Mode, Outcome};
use crate::report::Attempt;

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    node: NodeView,
    applied: bool,
    repairs: Vec<RepairView>,
    /// What is left.
    findings: Vec<FindingView>,
}

#[derive(Serialize)]
struct RepairView {
    #[serde(flatten)]
    finding: FindingView,
    #[serde(flatten)]
    outcome: Outcome,
}

pub async fn run(apply: bool, wanted: Option<&str>, common: &Common) -> Result<ExitCode> {
    let mut settings = Settings::resolve(&common.node)?;
    ensure!(!apply || common.node.mode != Some(Mode::Observe), "--mode observe changes nothing: leave out --apply");
    // A config file in `observe` mode speaks for the proxy, not for an operator who has typed --apply.
    settings.policy.mode = if apply { settings.policy.mode.max(Mode::Repair) } else { Mode::Observe };
    settings.policy.parks_while_observing = false;
    let janitor = Command::connect(&settings).await?;
    let uid = if let Some(wanted) = wanted { Some(janitor.find_pod(wanted).await?) } else { None };
    let bar = progress_bar();
    let swept = match apply {
        true => janitor.apply(uid.as_deref(), |progress| advance(&bar, progress)).await,
        false => janitor.plan(uid.as_deref()).await.map(|left| Sweep { attempts: Vec::new(), left }),
    };
    bar.finish_and_clear();
    let Sweep { attempts, left: Plan { snapshot, findings } } = swept?;
    let tried = attempts.into_iter().filter(|attempt| attempt.outcome != Outcome::Unneeded);
    let report = Report {
        node: NodeView::new(&settings, &snapshot),
        applied: apply,
        repairs: tried.map(|Attempt { finding, outcome }| RepairView { finding: (&finding).into(), outcome }).collect(),
        findings: findings.iter().map(Into::into).collect(),
    };
    common.output.show(&report, text)?;
    Ok(exit_code(!report.findings.is_empty() || report.node.api_error.is_some()))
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
    let done = report.repairs.iter().filter(|repair| repair.outcome == Outcome::Done).count();
    let found = count(report.findings.len(), "finding");
    parts.push(match (report.applied, report.findings.is_empty()) {
        (true, _) => format!("{} made, {found} left.", count(done, "repair")),
        (false, true) => styled(GOOD, "Nothing was found."),
        (false, false) => format!("{found}. Nothing was changed: --apply makes the repairs."),
    });
    parts.join("\n\n")
}

fn repair_text(RepairView { finding, outcome }: &RepairView) -> String {
    let (word, error) = match outcome {
        Outcome::Failed(error) | Outcome::TimedOut(error) => (styled(BAD, "Failed:"), format!(": {error}")),
        Outcome::Done | Outcome::Unneeded => (styled(GOOD, "Done:"), String::new()),
    };
    let pod = finding.pod.as_ref().map(|pod| format!("  {}", styled(BOLD, pod))).unwrap_or_default();
    let action = finding.action.as_deref().unwrap_or_default();
    format!("  {}{pod}\n    {}.\n    {word} {action}{error}", finding.cause, finding.detail)
}
