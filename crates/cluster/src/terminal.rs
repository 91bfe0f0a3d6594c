//! Text for a terminal. A closed terminal or pipe stops no work, so failures to write are ignored.

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anstyle::{AnsiColor, Style};

use planner::model::steers_a_terminal;

pub const BOLD: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARN: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();
pub const FAINT: Style = Style::new().dimmed();

const PROBLEMS_FOUND: u8 = 3;

pub fn exit_code(problems_found: bool) -> ExitCode {
    if problems_found {
        PROBLEMS_FOUND.into()
    } else {
        ExitCode::SUCCESS
    }
}

/// Colours are dropped unless it goes to a terminal.
pub fn print(text: &str) {
    let _ = try_print(text);
}

pub fn try_print(text: &str) -> std::io::Result<()> {
    writeln!(anstream::stdout(), "{text}")
}

pub fn styled(style: Style, text: impl std::fmt::Display) -> String {
    format!("{style}{text}{style:#}")
}

/// Text from a node or a pod, with nothing left in it that a terminal would obey.
pub fn one_line(text: &str) -> String {
    text.replace(steers_a_terminal, " ")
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

/// The part of an answer that says what could not be found out.
pub fn unknown_text(unknown: &[String]) -> Option<String> {
    const SHOWN: usize = 10;
    let mut lines = vec![styled(WARN, "Not known")];
    lines.extend(unknown.iter().take(SHOWN).map(|what| format!("  {what}")));
    if let Some(more @ 1..) = unknown.len().checked_sub(SHOWN) {
        lines.push(format!("  … and {more} more; -o json lists all"));
    }
    (!unknown.is_empty()).then(|| lines.join("\n"))
}
