//! `status` for this node.

use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use super::views::{FindingView, NodeView, PodView, abridged};
use super::{Common, as_served};
use crate::cli::output::{BAD, BOLD, GOOD, WARN, count, exit_code, styled, table};
use engine::janitor::{Command, Plan};
use planner::faults::diagnosis::stuck_since;
use planner::model::{Finding, STUCK_AFTER};

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    node: NodeView,
    /// The deleted pods that are past their grace period, and the force-deleted ones that still run or have a disk.
    pods: Vec<PodView>,
    /// Everything else that was found.
    leftovers: Vec<FindingView>,
}

pub async fn run(common: &Common) -> Result<ExitCode> {
    let settings = as_served(&common.node)?;
    let Plan { snapshot, findings } = Command::connect(&settings).await?.plan(None).await?;
    let overdue: Vec<_> = snapshot
        .pods
        .iter()
        .filter(|pod| pod.overdue(snapshot.now).is_some() || stuck_since(&snapshot, pod).is_some())
        .collect();
    let is_of =
        |finding: &Finding, pod: &planner::model::Pod| finding.pod.as_ref() == Some(&pod.id);
    let view = |pod| {
        PodView::new(
            &snapshot,
            pod,
            findings.iter().filter(|finding| is_of(finding, pod)),
        )
    };
    let mut pods: Vec<_> = overdue.iter().copied().map(view).collect();
    pods.sort_by_key(|pod| std::cmp::Reverse(pod.overdue_seconds));
    let leftovers = findings
        .iter()
        .filter(|finding| !overdue.iter().any(|pod| is_of(finding, pod)))
        .map(Into::into)
        .collect();
    let node = NodeView::new(&settings, &snapshot);
    let report = Report {
        node,
        pods,
        leftovers,
    };
    common.output.show(&report, text)?;
    if let Some(error) = &report.node.api_error {
        anyhow::bail!("cannot tell which pods are stuck: {error}");
    }
    Ok(exit_code(report.pods.iter().any(|pod| pod.stuck)))
}

fn text(report: &Report) -> String {
    let mut parts = vec![format!("Node {}", report.node.text())];
    let row = |pod: &PodView| {
        let cause = pod
            .cause
            .map_or_else(|| "-".into(), |cause| cause.to_string());
        vec![
            pod.id.to_string(),
            pod.overdue().unwrap_or_else(|| "-".into()),
            cause,
            pod.stage.description().into(),
        ]
    };
    if !report.pods.is_empty() {
        parts.push(table(
            "",
            &["POD", "OVERDUE", "CAUSE", "STAGE"],
            &report.pods.iter().map(row).collect::<Vec<_>>(),
        ));
        let first: Vec<_> = report
            .pods
            .iter()
            .filter_map(|pod| pod.findings.first())
            .collect();
        parts.push(abridged(
            &first,
            |finding| finding.cause,
            |finding| finding.text(true),
        ));
    }
    if !report.leftovers.is_empty() {
        let list = abridged(
            &report.leftovers,
            |finding| finding.cause,
            |finding| finding.text(true),
        );
        parts.push(format!("{}\n{list}", styled(BOLD, "Also on this node")));
    }
    parts.extend(report.node.api_error.is_none().then(|| summary(report)));
    parts.join("\n\n")
}

fn summary(
    Report {
        pods, leftovers, ..
    }: &Report,
) -> String {
    let stuck = pods.iter().filter(|pod| pod.stuck).count();
    let more = "`cri-janitor explain POD` tells more.";
    if stuck > 0 {
        format!(
            "{} {more}",
            styled(BAD, format!("{} stuck.", count(stuck, "pod")))
        )
    } else if !pods.is_empty() {
        let overdue = styled(WARN, format!("{} overdue.", count(pods.len(), "pod")));
        format!(
            "{overdue} A pod counts as stuck {} s after its grace period. {more}",
            STUCK_AFTER.as_secs()
        )
    } else if !leftovers.is_empty() {
        styled(
            WARN,
            format!(
                "No pod is past its grace period, but the node has {}.",
                count(leftovers.len(), "other finding")
            ),
        )
    } else {
        styled(GOOD, "No pod is stuck.")
    }
}
