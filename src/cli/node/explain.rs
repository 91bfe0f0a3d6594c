//! `explain`: all that is known about one pod's teardown.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use serde::Serialize;

use super::views::{HolderView, NodeView, PodView};
use super::{Common, as_served, bundle, log};
use crate::cli::output::{BAD, BOLD, FAINT, GOOD, WARN, exit_code, styled};
use engine::janitor::{Command, Plan};
use engine::store::action_log::Logged;
use planner::faults::chain::Chain;
use planner::faults::diagnosis::{ForceDelete, Stage};
use planner::model::{Cause, Inspected, Mount, NodePath, Pod, PodRef, Snapshot, printable};

/// A table that has doubled holds thousands. The JSON has them all.
const MOUNTS_SHOWN: usize = 60;
const ACTIONS_SHOWN: usize = 20;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    #[serde(flatten)]
    node: NodeView,
    #[serde(flatten)]
    pod: PodView,
    folder: NodePath,
    /// None if nothing is seen to hold the pod.
    chain: Option<ChainView>,
    /// Each mount comes before those that hang from it.
    mounts: Vec<MountView>,
    force_delete: ForceDelete,
    /// What was done for it, oldest first.
    history: Vec<Logged>,
    bundle: Option<NodePath>,
}

#[derive(Serialize)]
struct ChainView {
    step: String,
    /// Each waits for the next.
    processes: Vec<LinkView>,
}

#[derive(Serialize)]
struct LinkView {
    pid: i32,
    command: String,
    pod: Option<PodRef>,
    wait: String,
    #[serde(skip)]
    name: String,
}

impl From<Chain<'_>> for ChainView {
    fn from(chain: Chain) -> Self {
        let links = chain.links().map(|(waiter, wait)| LinkView {
            pid: waiter.process.pid,
            command: waiter.process.command.clone(),
            pod: waiter.pod.clone(),
            wait,
            name: waiter.to_string(),
        });
        Self {
            processes: links.collect(),
            step: chain.step,
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct MountView {
    path: NodePath,
    fs_type: String,
    depth: usize,
    health: Option<&'static str>,
    holders: Vec<HolderView>,
}

pub async fn run(
    wanted: &str,
    bundle: Option<Option<PathBuf>>,
    common: &Common,
) -> Result<ExitCode> {
    let settings = as_served(&common.node)?;
    let janitor = Command::connect(&settings).await?;
    let uid = janitor.find_pod(wanted).await?;
    let Plan { snapshot, findings } = janitor.plan(Some(&uid)).await?;
    let pod = snapshot.pod(&uid).context("the pod has just gone")?;
    let is_its = |action: &Logged| action.pod.as_ref().is_some_and(|pod| pod.uid == uid);
    let mut report = Report {
        node: NodeView::new(&settings, &snapshot),
        pod: PodView::new(&snapshot, pod, &findings),
        folder: snapshot.layout.pod(&uid),
        chain: Chain::of(&snapshot, pod)
            .filter(|_| !findings.is_empty())
            .map(Into::into),
        mounts: mounts(&snapshot, pod),
        force_delete: ForceDelete::of(&snapshot, pod, &findings),
        history: log::named(janitor.history.into_iter().filter(is_its).collect()),
        bundle: None,
    };
    if let Some(logged) = report
        .history
        .first()
        .and_then(|action| action.pod.clone())
        .filter(|_| pod.id.name.is_empty())
    {
        report.pod.id = logged;
    }
    let written = bundle
        .map(|to| bundle::write(to, &report, &snapshot, pod))
        .transpose()?;
    if written != Some(None) {
        report.bundle = written.flatten().map(Into::into);
        common.output.show(&report, text)?;
    }
    Ok(exit_code(!findings.is_empty()))
}

fn mounts(snapshot: &Snapshot, pod: &Pod) -> Vec<MountView> {
    let bases = snapshot
        .volume_trees(pod)
        .into_iter()
        .chain(snapshot.block_device_trees(pod))
        .chain(snapshot.runtime_trees(pod));
    let mut pending: Vec<(usize, &Mount)> = bases.rev().map(|base| (0, base)).collect();
    let mut views = Vec::new();
    let seen = Inspected::check(snapshot, pod);
    while let Some((depth, mount)) = pending
        .pop()
        .filter(|_| views.len() <= snapshot.mounts.all().len())
    {
        pending.extend(
            snapshot
                .mounts
                .children(mount.id)
                .rev()
                .map(|child| (depth + 1, child)),
        );
        let holders = seen
            .iter()
            .flat_map(|seen| seen.holders(mount))
            .map(Into::into)
            .collect();
        let path = mount.point.clone();
        let fs_type = mount.fs_type.clone();
        views.push(MountView {
            path,
            fs_type,
            depth,
            health: snapshot.health(mount).map(Into::into),
            holders,
        });
    }
    views
}

fn text(report: &Report) -> String {
    let pod = &report.pod;
    let field =
        |name: &str, value: String| format!("{} {value}", styled(BOLD, format!("{name:13}")));
    let overdue = pod
        .overdue()
        .map(|overdue| format!(", {overdue} past its grace period"))
        .unwrap_or_default();
    let safe = if report.force_delete.safe {
        styled(GOOD, "safe")
    } else {
        styled(BAD, "NOT SAFE")
    };
    let mut lines = vec![
        field("Pod", pod.id.to_string()),
        field("Node", report.node.text()),
        field("Folder", format!("$POD = {}", report.folder)),
        field("Stage", format!("{}{overdue}", pod.stage.description())),
    ];
    if pod.stage != Stage::Gone {
        lines.extend([
            field(
                "Force delete",
                format!("{safe}: {}", report.force_delete.reason),
            ),
            String::new(),
        ]);
        lines.push(match pod.cause {
            None => styled(GOOD, "Nothing blocks this pod."),
            Some(Cause::AwaitingRetry) => styled(GOOD, "It is repaired."),
            Some(_) => styled(BOLD, "Blocked by"),
        });
    }
    lines.extend(pod.findings.iter().map(|finding| finding.text(false)));
    // A chain without processes is no more than its finding.
    if let Some(chain) = report.chain.as_ref().filter(|it| !it.processes.is_empty()) {
        lines.extend([
            String::new(),
            styled(BOLD, "Chain"),
            format!("  {}", chain.step),
        ]);
        let link = |(depth, link): (usize, &LinkView)| {
            format!("{}└ {} {}", "  ".repeat(depth + 1), link.name, link.wait)
        };
        lines.extend(chain.processes.iter().enumerate().map(link));
    }
    if !report.mounts.is_empty() {
        lines.extend([String::new(), styled(BOLD, "Mounts")]);
        lines.extend(report.mounts.iter().take(MOUNTS_SHOWN).map(mount_text));
    }
    if report.mounts.len() > MOUNTS_SHOWN {
        lines.push(styled(
            FAINT,
            format!(
                "  … and {} more; -o json lists all",
                report.mounts.len() - MOUNTS_SHOWN
            ),
        ));
    }
    if !report.history.is_empty() {
        let latest = report
            .history
            .iter()
            .skip(report.history.len().saturating_sub(ACTIONS_SHOWN));
        lines.extend(
            [String::new(), styled(BOLD, "What was done")]
                .into_iter()
                .chain(latest.map(log::action_text)),
        );
    }
    lines.extend(
        report
            .bundle
            .iter()
            .map(|file| format!("\nThe bundle for a bug report is in {file}")),
    );
    // A command keeps its whole paths, since it is there to be pasted.
    let inside = format!("{}/", printable(report.folder.bytes()));
    let shortened = |line: &str| {
        if line.contains("Next:") {
            line.into()
        } else {
            line.replace(&inside, "$POD/")
        }
    };
    Vec::from_iter(lines.join("\n").lines().map(shortened)).join("\n")
}

fn mount_text(mount: &MountView) -> String {
    let indent = "  ".repeat(1 + mount.depth.min(12));
    let branch = if mount.depth == 0 { "" } else { "└ " };
    let health = mount
        .health
        .filter(|health| *health != "answers")
        .map(|health| styled(BAD, format!("  {health}")))
        .unwrap_or_default();
    let held_by = |holder: &HolderView| {
        styled(
            WARN,
            format!("\n{indent}  held by {}: {}", holder.text, holder.path),
        )
    };
    let holders = mount.holders.iter().map(held_by);
    format!(
        "{indent}{branch}{}  {}{health}{}",
        mount.path,
        styled(FAINT, &mount.fs_type),
        String::from_iter(holders)
    )
}
