//! The `doctor` command.

use std::process::ExitCode;

use anyhow::Result;

use crate::cli::block_on;
use crate::cli::output::{BAD, FAINT, GOOD, Output, WARN, exit_code, one_line, styled};
use deploy::host::doctor::{self, Check, Verdict};
use engine::config::Config;

#[derive(serde::Serialize)]
struct Report {
    healthy: bool,
    checks: Vec<Check>,
}

pub fn run(args: &Config, output: Output) -> Result<ExitCode> {
    let checks = block_on(async { Ok(doctor::examine(args).await) })?;
    let healthy = !checks.iter().any(Check::failed);
    output.show(&Report { healthy, checks }, text)?;
    Ok(exit_code(!healthy))
}

fn text(Report { checks, .. }: &Report) -> String {
    let width = checks
        .iter()
        .map(|check| check.name.len())
        .max()
        .unwrap_or(0);
    let mut lines = Vec::new();
    for Check { name, outcome } in checks {
        let word = match outcome.status {
            Verdict::Ok => styled(GOOD, "ok  "),
            Verdict::Warn => styled(WARN, "warn"),
            Verdict::Fail => styled(BAD, "FAIL"),
            Verdict::Skip => styled(FAINT, "skip"),
        };
        lines.push(format!(
            "{word}  {name:width$}  {}",
            one_line(&outcome.detail)
        ));
        lines.extend(
            outcome
                .fix
                .iter()
                .map(|fix| format!("      {:width$}  Fix: {}", "", one_line(fix))),
        );
    }
    lines.join("\n")
}
