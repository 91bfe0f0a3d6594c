//! Arguments, wiring and output.

mod deploy;
mod serve;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::config::NodeArgs;

/// Frees Kubernetes pods that stick in Terminating, without losing data
#[derive(Parser)]
#[command(name = "cri-janitor", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Relay the kubelet's calls to the runtime, and free stuck pods
    Serve(NodeArgs),
    #[command(flatten)]
    Deploy(deploy::Command),
}

pub fn run() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Serve(args) => serve::run(&args),
        Command::Deploy(command) => deploy::run(command),
    };
    result.unwrap_or_else(|error| {
        eprintln!("cri-janitor: {error:#}");
        ExitCode::FAILURE
    })
}

/// One thread serves the relay: a call then never waits for a wake-up on another core.
fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}
