//! `log`: what was done on this node, from the action log.

use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use super::Common;
use crate::cli::output::table;
use crate::config::Settings;
use crate::model::PodRef;
use crate::store::action_log::Logged;

#[derive(Serialize)]
struct Report {
    /// Oldest first.
    actions: Vec<Logged>,
}

pub fn run(wanted: Option<&str>, tail: usize, common: &Common) -> Result<ExitCode> {
    let mut actions = Settings::resolve(&common.node)?.action_log().read()?;
    let is_it = |pod: &PodRef, wanted: &str| pod.uid == wanted || pod.name == wanted || pod.to_string() == wanted;
    actions.retain(|action| wanted.is_none_or(|wanted| action.pod.as_ref().is_some_and(|pod| is_it(pod, wanted))));
    actions.drain(..actions.len().saturating_sub(tail));
    common.output.show(&Report { actions }, text)?;
    Ok(ExitCode::SUCCESS)
}

fn text(Report { actions }: &Report) -> String {
    let row = |it: &Logged| {
        let pod = it.pod.as_ref().map_or("-".into(), ToString::to_string);
        let action = it.action.iter().chain(&it.reason).cloned().collect::<Vec<_>>().join(": ");
        vec![format!("{:.0}", it.time), pod, it.cause.clone(), it.outcome.clone().unwrap_or("-".into()), action]
    };
    match actions.is_empty() {
        true => "Nothing was done.".into(),
        false => table("", &["TIME", "POD", "CAUSE", "OUTCOME", "ACTION"], &Vec::from_iter(actions.iter().map(row))),
    }
}
