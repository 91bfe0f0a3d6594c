//! Parses the command line, builds what each command needs, and prints its result. Only `serve` and the commands that
//! say so change anything.

mod agent;
mod deploy;
mod generate;
mod layers;
mod node;
mod output;
mod serve;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use engine::apiserver::operator_client as cluster_client;
use engine::config::Config;
use engine::kernel::worker::{self, Role};
use engine::{act, gate, observe};

const EXIT_CODES: &str =
    "Exit codes: 0 all is well, 1 the command failed, 2 bad usage, 3 it found problems.";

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
    Serve(Config),
    /// Free stuck pods from outside the kubelet's path, with no change to the kubelet
    ///
    /// It stands by while a proxy runs on the node. In a privileged pod with hostPID it works on the host.
    Agent(Config),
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
    /// What the janitor runs to hold the kubelet's deletes
    #[command(hide = true)]
    Gate,
}

pub fn run() -> ExitCode {
    engine::kernel::network::resolve_without_modules();
    let cli = Cli::try_parse().unwrap_or_else(|usage| {
        if usage.use_stderr() {
            output::report_error(
                usage
                    .to_string()
                    .split("\n\n")
                    .next()
                    .unwrap_or_default()
                    .trim_start_matches("error: "),
            );
        }
        usage.exit()
    });
    let result = match cli.command {
        Command::Serve(args) => serve::run(&args),
        Command::Agent(args) => agent::run(args),
        Command::Node(command) => block_on(node::run(command)),
        Command::Deploy(command) => deploy::run(command),
        Command::Generate(command) => generate::run(command).map(|()| ExitCode::SUCCESS),
        Command::Worker { role } => work(role),
        Command::Gate => block_on(gate::run()).map(|()| ExitCode::SUCCESS),
    };
    result.unwrap_or_else(|error| {
        eprintln!("cri-janitor: {error:#}");
        output::report_error(&format!("{error:#}"));
        ExitCode::FAILURE
    })
}

fn work(role: Role) -> Result<ExitCode> {
    match role {
        Role::Inspect => worker::serve(observe::inspect::inspect)?,
        Role::Trace => worker::serve(observe::trace::trace)?,
        Role::Probe => worker::serve(observe::inspect::probe)?,
        Role::Disk => worker::serve(observe::inspect::try_a_write)?,
        Role::DiskUsers => worker::serve(observe::inspect::find_disk_users)?,
        Role::Act | Role::Rescue => worker::serve(act::work)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// On one thread, so that a relayed call never waits for a wake-up on another core.
fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    engine::kernel::heap::share_between_threads();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(work);
    // A thread may be blocked on a hung mount or a name server, and must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
