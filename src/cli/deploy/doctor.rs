//! The `doctor` command.

use std::io::Write;
use std::process::ExitCode;

use anstyle::AnsiColor;
use anyhow::Result;
use serde_json::json;

use crate::cli::block_on;
use crate::cli::output::{Output, exit_code, one_line};
use crate::config::NodeArgs;
use crate::host::doctor::{self, Check, Verdict};

pub fn run(args: &NodeArgs, output: Output) -> Result<ExitCode> {
    let checks = block_on(async { Ok(doctor::examine(args).await) })?;
    let healthy = !checks.iter().any(Check::failed);
    let mut out = anstream::stdout().lock();
    match output {
        Output::Json => writeln!(out, "{:#}", json!({"format": 1, "healthy": healthy, "checks": checks}))?,
        Output::Text => write_text(&mut out, &checks)?,
    }
    Ok(exit_code(!healthy))
}

fn write_text(out: &mut impl Write, checks: &[Check]) -> std::io::Result<()> {
    let width = checks.iter().map(|check| check.name.len()).max().unwrap_or(0);
    for Check { name, outcome } in checks {
        let (word, colour) = match outcome.status {
            Verdict::Ok => ("ok", AnsiColor::Green),
            Verdict::Warn => ("warn", AnsiColor::Yellow),
            Verdict::Fail => ("FAIL", AnsiColor::Red),
            Verdict::Skip => ("skip", AnsiColor::BrightBlack),
        };
        let style = colour.on_default();
        writeln!(out, "{style}{word:4}{style:#}  {name:width$}  {}", one_line(&outcome.detail))?;
        if let Some(fix) = &outcome.fix {
            writeln!(out, "      {:width$}  Fix: {}", "", one_line(fix))?;
        }
    }
    Ok(())
}
