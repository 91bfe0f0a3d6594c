//! The formats of `--output`.

use std::ops::ControlFlow;

use serde::Serialize;

use cluster::terminal::{FAINT, print, styled, try_print};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Output {
    Text,
    /// For `status`, a line for each pod
    Wide,
    Json,
    Yaml,
}

#[derive(Serialize)]
struct Versioned<R> {
    format: u32,
    #[serde(flatten)]
    report: R,
}

impl Output {
    pub fn show<R: Serialize>(self, report: &R, text: impl FnOnce(&R) -> String) {
        print(&self.render(report, text));
    }

    /// For a program that reads the output. A person has the standard error.
    pub fn show_error(self, message: &str) {
        if matches!(self, Self::Json | Self::Yaml) {
            self.show(&serde_json::json!({"error": message}), |_| String::new());
        }
    }

    fn render<R: Serialize>(self, report: &R, text: impl FnOnce(&R) -> String) -> String {
        const IS_PLAIN: &str = "a report has only strings, numbers, lists and structs";
        let versioned = Versioned { format: 1, report };
        match self {
            Self::Text | Self::Wide => text(report),
            Self::Json => serde_json::to_string_pretty(&versioned).expect(IS_PLAIN),
            Self::Yaml => serde_saphyr::to_string(&versioned)
                .expect(IS_PLAIN)
                .trim_end()
                .into(),
        }
    }
}

/// Prints the reports of a watch.
pub struct Changes {
    output: Output,
    last_outline: Option<String>,
}

impl Changes {
    pub fn new(output: Output) -> Self {
        Self {
            output,
            last_outline: None,
        }
    }

    /// Prints the report if its outline has changed. It breaks once nobody reads.
    pub fn show<R: Serialize>(
        &mut self,
        outline: String,
        report: &R,
        text: impl FnOnce(&R) -> String,
    ) -> ControlFlow<()> {
        if self.last_outline.as_ref() == Some(&outline) {
            return ControlFlow::Continue(());
        }
        self.last_outline = Some(outline);
        let now = humantime::format_rfc3339_seconds(std::time::SystemTime::now());
        let head = match self.output {
            Output::Text | Output::Wide => styled(FAINT, format!("--- {now}")) + "\n",
            Output::Yaml => "---\n".into(),
            Output::Json => String::new(),
        };
        match try_print(&(head + &self.output.render(report, text))) {
            Ok(()) => ControlFlow::Continue(()),
            Err(_) => ControlFlow::Break(()),
        }
    }
}
