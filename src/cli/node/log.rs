//! `log`: what was done on this node, from the action log.

use std::collections::HashMap;
use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use super::{Common, despite_a_typo};
use crate::cli::output::{BAD, BOLD, FAINT, GOOD, one_line, styled};
use engine::store::action_log::Logged;

#[derive(clap::Args)]
pub struct Filter {
    /// Only for this pod: NAME, NAMESPACE/NAME or UID
    #[arg(long)]
    pod: Option<String>,
    /// Only from this time on: an age such as 2h, or a time such as 2026-01-31T03:00Z
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<Timestamp>,
    /// Only up to this time
    #[arg(long, value_name = "TIME", value_parser = moment)]
    until: Option<Timestamp>,
    /// How many of the latest actions to show
    #[arg(long, value_name = "COUNT", default_value_t = 50)]
    tail: usize,
}

#[derive(Serialize)]
struct Report {
    /// Oldest first.
    actions: Vec<Logged>,
    /// How many earlier ones `--tail` has left out.
    omitted: usize,
}

pub fn run(filter: &Filter, common: &Common) -> Result<ExitCode> {
    let mut actions = named(despite_a_typo(&common.node)?.action_log().read()?);
    let is_its = |action: &Logged, wanted: &str| {
        action.pod.as_ref().is_some_and(|pod| pod.is_called(wanted))
    };
    let period = filter.since.unwrap_or(Timestamp::MIN)..=filter.until.unwrap_or(Timestamp::MAX);
    actions.retain(|action| {
        period.contains(&action.time) && filter.pod.as_ref().is_none_or(|pod| is_its(action, pod))
    });
    let omitted = actions
        .drain(..actions.len().saturating_sub(filter.tail))
        .count();
    common.output.show(&Report { actions, omitted }, text)?;
    Ok(ExitCode::SUCCESS)
}

/// Some lines have only their pod's UID, and take its name from another.
pub fn named(mut actions: Vec<Logged>) -> Vec<Logged> {
    let with_names = actions
        .iter()
        .filter_map(|action| action.pod.clone())
        .filter(|pod| !pod.name.is_empty());
    let by_uid: HashMap<_, _> = with_names.map(|pod| (pod.uid.clone(), pod)).collect();
    for pod in actions.iter_mut().filter_map(|action| action.pod.as_mut()) {
        by_uid
            .get(&pod.uid)
            .into_iter()
            .for_each(|named| pod.clone_from(named));
    }
    actions
}

/// A time without an offset is in the node's own zone.
fn moment(text: &str) -> Result<Timestamp, String> {
    let ago = humantime::parse_duration(text)
        .ok()
        .and_then(|age| SystemTime::now().checked_sub(age)?.try_into().ok());
    let local = || {
        Some(
            text.parse::<jiff::civil::DateTime>()
                .ok()?
                .to_zoned(jiff::tz::TimeZone::system())
                .ok()?
                .timestamp(),
        )
    };
    let time = ago.or_else(|| text.parse().ok()).or_else(local);
    time.ok_or_else(|| "write an age such as 2h, or a time such as 2026-01-31T03:00Z".into())
}

fn text(Report { actions, omitted }: &Report) -> String {
    let mut lines = Vec::from_iter(
        (*omitted > 0).then(|| styled(FAINT, format!("… {omitted} earlier; --tail shows more"))),
    );
    lines.extend(actions.iter().map(action_text));
    if lines.is_empty() {
        "Nothing was done.".into()
    } else {
        lines.join("\n")
    }
}

pub fn action_text(action: &Logged) -> String {
    let field = |text: &Option<String>| one_line(text.as_deref().unwrap_or_default());
    let pod = action
        .pod
        .as_ref()
        .map(|pod| format!("  {}", styled(BOLD, pod)))
        .unwrap_or_default();
    let by = action
        .by
        .as_ref()
        .map(|by| format!("  by the {}", one_line(by)))
        .unwrap_or_default();
    let outcome = match action.outcome.as_deref() {
        Some("done") => styled(GOOD, "Done:"),
        Some("unneeded") => "Changed nothing:".into(),
        Some(other) => styled(
            BAD,
            format!(
                "Failed ({}):",
                one_line(action.reason.as_deref().unwrap_or(other))
            ),
        ),
        None => "Under way, or cut short:".into(),
    };
    let item = action
        .item
        .as_ref()
        .map(|id| format!(" (item {})", one_line(id)))
        .unwrap_or_default();
    let cause = one_line(&action.cause);
    let why = field(&action.detail);
    let what = field(&action.action);
    format!(
        "{:.0}  {cause}{pod}{by}\n    {why}.\n    {outcome} {what}{item}",
        action.time
    )
}
