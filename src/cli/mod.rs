//! Arguments, wiring and output.

mod deploy;
mod generate;
mod node;
mod output;
mod serve;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use kube::config::{KubeConfigOptions, Kubeconfig};

use crate::config::NodeArgs;
use crate::kernel::worker::{self, Role};
use crate::{act, observe};

const EXIT_CODES: &str = "Exit codes: 0 all is well, 1 the command failed, 2 bad usage, 3 it found problems.";

/// Frees Kubernetes pods that stick in Terminating, without losing data
#[derive(Parser)]
#[command(name = "cri-janitor", version, after_help = EXIT_CODES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Relay the kubelet's calls to the runtime, and free stuck pods
    Serve(NodeArgs),
    #[command(flatten)]
    Node(node::Command),
    #[command(flatten)]
    Deploy(deploy::Command),
    /// Write man pages or shell completions
    #[command(subcommand)]
    Generate(generate::Command),
    /// What the janitor runs for anything that can block
    #[command(hide = true)]
    Worker { role: Role },
}

pub fn run() -> ExitCode {
    crate::kernel::network::resolve_without_modules();
    let result = match Cli::parse().command {
        Command::Serve(args) => serve::run(&args),
        Command::Node(command) => block_on(node::run(command)),
        Command::Deploy(command) => deploy::run(command),
        Command::Generate(command) => generate::run(command).map(|()| ExitCode::SUCCESS),
        Command::Worker { role } => work(role),
    };
    result.unwrap_or_else(|error| {
        eprintln!("cri-janitor: {error:#}");
        ExitCode::FAILURE
    })
}

fn work(role: Role) -> Result<ExitCode> {
    match role {
        Role::Inspect => worker::serve(observe::inspect::inspect)?,
        Role::Probe => worker::serve(observe::inspect::probe)?,
        Role::Act | Role::Rescue => worker::serve(act::work)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// On one thread, so that a relayed call never waits for a wake-up on another core.
fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A thread may be blocked on a hung mount or a name server, and must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

/// An operator's own access to the cluster, found as kubectl finds it.
async fn cluster_client(kubeconfig: Option<PathBuf>, context: Option<String>) -> Result<kube::Client> {
    let options = KubeConfigOptions { context, ..KubeConfigOptions::default() };
    let mut config = match kubeconfig {
        Some(file) => kube::Config::from_custom_kubeconfig(Kubeconfig::read_from(file)?, &options).await?,
        None if options.context.is_some() => kube::Config::from_kubeconfig(&options).await?,
        None => kube::Config::infer().await.context("no cluster is known; pass --kubeconfig")?,
    };
    // No command makes a watch, and none may hang on a connection that died.
    config.read_timeout = Some(Duration::from_secs(60));
    Ok(config.try_into()?)
}
