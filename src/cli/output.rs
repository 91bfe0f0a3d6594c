//! What every command's output shares. A closed terminal or pipe stops no work, so failures to write are ignored.

use std::io::Write;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use serde::Serialize;

use engine::store::Versioned;

pub const BOLD: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARN: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();
pub const FAINT: Style = Style::new().dimmed();

const PROBLEMS_FOUND: u8 = 3;

static HAS_REPORTED: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Output {
    Text,
    Json,
}

impl Output {
    /// Prints the report: as JSON with its format version, or as `text` renders it.
    pub fn show<R: Serialize>(
        self,
        report: &R,
        text: impl FnOnce(&R) -> String,
    ) -> anyhow::Result<()> {
        HAS_REPORTED.store(true, Relaxed);
        print(&match self {
            Self::Text => text(report),
            Self::Json => serde_json::to_string_pretty(&Versioned {
                format: 1,
                record: report,
            })?,
        });
        Ok(())
    }
}

/// With `-o json` an error is a JSON object too, unless a report was printed. The arguments need not have parsed.
pub fn report_error(message: &str) {
    let arguments: Vec<_> = std::env::args_os()
        .map(|argument| argument.to_string_lossy().into_owned())
        .collect();
    let wants_json = arguments.windows(2).any(|pair| {
        matches!(
            (pair[0].as_str(), pair[1].as_str()),
            ("-o" | "--output", "json") | (_, "-ojson" | "-o=json" | "--output=json")
        )
    });
    if wants_json && !HAS_REPORTED.load(Relaxed) {
        print(&format!(
            "{:#}",
            serde_json::json!({"format": 1, "error": message})
        ));
    }
}

pub fn exit_code(problems_found: bool) -> ExitCode {
    if problems_found {
        PROBLEMS_FOUND.into()
    } else {
        ExitCode::SUCCESS
    }
}

/// Colours are dropped unless it goes to a terminal.
pub fn print(text: &str) {
    let _ = writeln!(anstream::stdout(), "{text}");
}

pub fn styled(style: Style, text: impl std::fmt::Display) -> String {
    format!("{style}{text}{style:#}")
}

/// Text from a node or a pod, with nothing left in it that a terminal would obey.
pub fn one_line(text: &str) -> String {
    text.chars()
        .map(|each| if each.is_control() { ' ' } else { each })
        .collect()
}

pub fn table(indent: &str, head: &[&str], rows: &[Vec<String>]) -> String {
    let head: Vec<_> = head.iter().map(ToString::to_string).collect();
    let width = |column: usize| {
        rows.iter()
            .chain([&head])
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    };
    let widths: Vec<_> = (0..head.len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells: Vec<_> = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{:width$}", one_line(cell)))
            .collect();
        format!("{indent}{}", cells.join("  ").trim_end())
    };
    [styled(BOLD, line(&head))]
        .into_iter()
        .chain(rows.iter().map(line))
        .collect::<Vec<_>>()
        .join("\n")
}

/// As short as kubectl's ages.
pub fn age(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
