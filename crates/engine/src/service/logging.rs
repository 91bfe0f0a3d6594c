//! Sends the log to the journal under systemd, and to standard error otherwise.

use std::io::{IsTerminal, stderr};

use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt};

/// The API client logs each failed request, which the janitor reports once and with its cause.
const LEVELS: &str = "info,kube_client=off";

/// Logs to standard error or, where that is the journal, in the journal's own format, which keeps the fields.
pub fn start() {
    let journal = stderr_is_the_journal()
        .then(tracing_journald::layer)
        .and_then(Result::ok);
    let text = fmt::layer()
        .with_writer(stderr)
        .with_ansi(stderr().is_terminal())
        .with_target(false);
    tracing_subscriber::registry()
        .with(EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(LEVELS)))
        .with(journal.is_none().then_some(text))
        .with(journal.map(|journal| {
            journal
                .with_field_prefix(None)
                .with_syslog_identifier("cri-janitor".into())
        }))
        .init();
}

/// The variable alone does not tell: it is inherited by processes whose output goes elsewhere.
fn stderr_is_the_journal() -> bool {
    let stream =
        nix::sys::stat::fstat(stderr()).map(|file| format!("{}:{}", file.st_dev, file.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}
