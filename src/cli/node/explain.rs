//! `explain`: all that is known about one pod's teardown.

use std::process::ExitCode;

use anyhow::{Context, Result};
use serde::Serialize;

use super::views::{HolderView, NodeView, PodView};
use super::{Common, as_served};
use crate::cli::output::{BAD, BOLD, FAINT, GOOD, WARN, exit_code, styled};
use crate::faults::diagnosis::ForceDelete;
use crate::janitor::{Command, Plan};
use crate::model::{Health, Inspected, Mount, NodePath, Pod, Snapshot, printable};

/// A table that has doubled holds thousands. The JSON has them all.
const MOUNTS_SHOWN: usize = 60;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    #[serde(flatten)]
    node: NodeView,
    #[serde(flatten)]
    pod: PodView,
    folder: NodePath,
    /// Each mount comes before those that hang from it.
    mounts: Vec<MountView>,
    force_delete: ForceDelete,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct MountView {
    path: NodePath,
    fs_type: String,
    depth: usize,
    health: Option<Health>,
    holders: Vec<HolderView>,
}

pub async fn run(wanted: &str, common: &Common) -> Result<ExitCode> {
    let settings = as_served(&common.node)?;
    let janitor = Command::connect(&settings).await?;
    let uid = janitor.find_pod(wanted).await?;
    let Plan { snapshot, findings } = janitor.plan(Some(&uid)).await?;
    let pod = snapshot.pod(&uid).context("the pod has just gone")?;
    let report = Report {
        node: NodeView::new(&settings, &snapshot),
        pod: PodView::new(&snapshot, pod, &findings),
        folder: snapshot.layout.pod(&uid),
        mounts: mounts(&snapshot, pod),
        force_delete: ForceDelete::of(&snapshot, pod, &findings),
    };
    common.output.show(&report, text)?;
    Ok(exit_code(!findings.is_empty()))
}

fn mounts(snapshot: &Snapshot, pod: &Pod) -> Vec<MountView> {
    let bases = snapshot.volume_trees(pod).into_iter().chain(snapshot.runtime_trees(pod));
    let mut pending: Vec<(usize, &Mount)> = bases.rev().map(|base| (0, base)).collect();
    let (mut views, seen) = (Vec::new(), Inspected::check(snapshot, pod));
    while let Some((depth, mount)) = pending.pop().filter(|_| views.len() <= snapshot.mounts.all().len()) {
        pending.extend(snapshot.mounts.children(mount.id).rev().map(|child| (depth + 1, child)));
        let holders = seen.iter().flat_map(|seen| seen.holders(mount)).map(Into::into).collect();
        let (path, fs_type) = (mount.point.clone(), mount.fs_type.clone());
        views.push(MountView { path, fs_type, depth, health: snapshot.health(mount), holders });
    }
    views
}

fn text(report: &Report) -> String {
    let pod = &report.pod;
    let field = |name: &str, value: String| format!("{} {value}", styled(BOLD, format!("{name:13}")));
    let overdue = pod.overdue().map(|overdue| format!(", {overdue} past its grace period")).unwrap_or_default();
    let safe = if report.force_delete.safe { styled(GOOD, "safe") } else { styled(BAD, "NOT SAFE") };
    let mut lines = vec![
        field("Pod", pod.id.to_string()),
        field("Node", report.node.text()),
        field("Folder", format!("$POD = {}", report.folder)),
        field("Stage", format!("{}{overdue}", pod.stage.description())),
        field("Force delete", format!("{safe}: {}", report.force_delete.reason)),
        String::new(),
        if pod.findings.is_empty() { styled(GOOD, "Nothing blocks this pod.") } else { styled(BOLD, "Blocked by") },
    ];
    lines.extend(pod.findings.iter().map(|finding| finding.text(false)));
    if !report.mounts.is_empty() {
        lines.extend([String::new(), styled(BOLD, "Mounts")]);
        lines.extend(report.mounts.iter().take(MOUNTS_SHOWN).map(mount_text));
    }
    if report.mounts.len() > MOUNTS_SHOWN {
        lines.push(styled(FAINT, format!("  … and {} more; -o json lists all", report.mounts.len() - MOUNTS_SHOWN)));
    }
    let inside = format!("{}/", printable(report.folder.bytes()));
    lines.join("\n").replace(&inside, "$POD/")
}

fn mount_text(mount: &MountView) -> String {
    let indent = "  ".repeat(1 + mount.depth.min(12));
    let branch = if mount.depth == 0 { "" } else { "└ " };
    let health = match mount.health {
        Some(Health::Dead) => styled(BAD, "  dead"),
        Some(Health::Hung) => styled(BAD, "  hung"),
        _ => String::new(),
    };
    let held_by = |holder: &HolderView| styled(WARN, format!("\n{indent}  held by {}: {}", holder.text, holder.path));
    let holders = mount.holders.iter().map(held_by);
    format!("{indent}{branch}{}  {}{health}{}", mount.path, styled(FAINT, &mount.fs_type), String::from_iter(holders))
}
