//! A rollout as text.

use std::cell::RefCell;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use crate::cli::output::{BOLD, one_line, print, styled, table};
use deploy::rollout::{Comparison, NodeStatus, Side, State, StepStatus, Update};

#[derive(Default)]
pub struct Progress {
    bar: RefCell<Option<ProgressBar>>,
    last_line: RefCell<String>,
}

impl Progress {
    pub fn show(&self, update: Update) {
        let mut bar = self.bar.borrow_mut();
        let text = match update {
            Update::Soaking {
                elapsed,
                of,
                comparison,
            } => {
                let bar = bar.get_or_insert_with(|| soak_bar(of));
                bar.set_position(elapsed.as_secs());
                return bar.set_message(comparison_table(comparison));
            }
            Update::Stage(StepStatus {
                number,
                of,
                mode,
                nodes,
                pool,
            }) => styled(
                BOLD,
                format!("Step {number} of {of}: {mode} on {nodes} of {pool} nodes"),
            ),
            Update::Node(node, news) => format!("  {node}: {news}"),
            Update::Compared(comparison) => comparison_table(comparison),
            Update::Note(note) => one_line(note),
        };
        if let Some(bar) = bar.take() {
            bar.finish_and_clear();
        }
        // A command ends with the rollout's summary, which the reconciler may just have given.
        if self.last_line.replace(text.clone()) != text {
            print(&text);
        }
    }
}

fn soak_bar(soak: Duration) -> ProgressBar {
    let style = ProgressStyle::with_template("  soaking {bar:30} {pos}/{len} s\n{msg}");
    ProgressBar::new(soak.as_secs())
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}

fn comparison_table(comparison: &Comparison) -> String {
    let row = |name: &str, side: &Side| {
        let ready = format!("{}/{}", side.nodes - side.not_ready, side.nodes);
        // Without the right to read kubelets' metrics, no call is counted.
        let errors = match side.calls {
            0 => "-".into(),
            calls => format!("{}/{calls}", side.errors),
        };
        vec![
            name.into(),
            ready,
            side.sampled.to_string(),
            errors,
            side.restarts.to_string(),
            side.stuck.to_string(),
        ]
    };
    let rows = [
        row("canaries", &comparison.canaries),
        row("others", &comparison.others),
    ];
    table(
        "  ",
        &["", "READY", "SAMPLED", "CRI ERRORS", "RESTARTING", "STUCK"],
        &rows,
    )
}

pub fn status(state: Option<&State>, nodes: &[NodeStatus]) -> String {
    let mut parts = vec![state.map_or_else(
        || "There is no rollout".into(),
        |state| one_line(&state.summary()),
    )];
    parts.extend(
        state
            .and_then(|state| state.comparison.as_ref())
            .map(comparison_table),
    );
    let row = |node: &NodeStatus| {
        let or_dash = |text: Option<&str>| text.unwrap_or("-").to_owned();
        let yes_no = |holds| if holds { "yes" } else { "no" }.to_owned();
        vec![
            node.name.clone(),
            yes_no(node.ready),
            or_dash(node.installer.as_deref()),
            or_dash(node.mode.as_deref()),
            yes_no(node.trial),
            or_dash(node.progress),
            node.message.clone().unwrap_or_default(),
        ]
    };
    if !nodes.is_empty() {
        let rows: Vec<_> = nodes.iter().map(row).collect();
        parts.push(table(
            "",
            &[
                "NODE",
                "READY",
                "INSTALLER",
                "MODE",
                "TRIAL",
                "PROGRESS",
                "MESSAGE",
            ],
            &rows,
        ));
    }
    parts.join("\n\n")
}
