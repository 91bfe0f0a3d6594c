//! What every command's output shares.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde::Serialize;

pub use cluster::terminal::*;
use engine::store::Versioned;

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
