//! `quarantine list`, `restore` and `drop`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use indicatif::HumanBytes;
use serde::Serialize;

use super::{Common, despite_a_typo};
use crate::cli::output::{count, table};
use engine::janitor::quarantine::{self, Item, Kind};
use planner::model::NodePath;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show what was moved aside, and where it came from
    List {
        #[command(flatten)]
        common: Common,
    },
    /// Move an item back to where it came from, or to another place. Nothing is ever overwritten
    Restore {
        /// As `quarantine list` shows it
        id: String,
        /// A new name or an empty folder, on any filesystem; needed once the item's pod is over
        #[arg(long, value_name = "PATH")]
        to: Option<PathBuf>,
        #[command(flatten)]
        common: Common,
    },
    /// Hand an item to the kubelet, which deletes it within seconds. This cannot be undone
    Drop {
        /// As `quarantine list` shows it
        id: String,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(Serialize)]
struct List {
    items: Vec<Item>,
}

#[derive(Serialize)]
struct Restored {
    id: String,
    to: NodePath,
}

#[derive(Serialize)]
struct Dropped {
    id: String,
}

pub fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::List { common } => common.output.show(
            &List {
                items: quarantine::list(&despite_a_typo(&common.node)?)?,
            },
            text,
        )?,
        Command::Restore { id, to, common } => {
            let to = quarantine::restore(&despite_a_typo(&common.node)?, &id, to.as_deref())?;
            common.output.show(&Restored { id, to }, |restored| {
                format!("Restored to {}", restored.to)
            })?;
        }
        Command::Drop { id, common } => {
            quarantine::discard(&despite_a_typo(&common.node)?, &id)?;
            common.output.show(&Dropped { id }, |it| {
                format!("Dropped {}. The kubelet deletes it within seconds.", it.id)
            })?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn text(List { items }: &List) -> String {
    if items.is_empty() {
        return "Nothing is parked or in quarantine.".into();
    }
    let or_unknown = |text: Option<String>| text.unwrap_or_else(|| "unknown".into());
    let row = |item: &Item| {
        let kind = if item.kind == Kind::Parked {
            "parked"
        } else {
            "quarantined"
        };
        let pod = item.pod.as_ref().map(ToString::to_string);
        let origin = item.origin.as_ref().map(ToString::to_string);
        vec![
            item.id.clone(),
            kind.into(),
            HumanBytes(item.bytes).to_string(),
            or_unknown(pod),
            or_unknown(origin),
        ]
    };
    let table = table(
        "",
        &["ID", "KIND", "SIZE", "POD", "ORIGIN"],
        &items.iter().map(row).collect::<Vec<_>>(),
    );
    format!(
        "{table}\n\n{}. `cri-janitor quarantine restore ID [--to PATH]` moves one out, and `drop ID` deletes it.",
        count(items.len(), "item")
    )
}
