//! The commands that put the proxy on nodes: `install`, `uninstall`, `doctor` and `rollout`. The work is done in `host`
//! and `rollout`.

mod doctor;
mod progress;
mod rollout;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

use super::output::Output;
use super::{block_on, cluster_client};
use deploy::host::install::{self, Effect, Options};
use deploy::host::installer::{self, Installer};
use deploy::rollout::seconds;
use engine::config::Config;
use engine::service::{handover, pod};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check this node's set-up, and say how to fix what is wrong
    ///
    /// Exits with 3 if a check fails. Warnings do not count.
    Doctor {
        #[arg(short, long, default_value = "text")]
        output: Output,
        #[command(flatten)]
        node: Config,
    },
    /// Start the proxy as a service and point this node's kubelet at it
    ///
    /// The node flags are written to /etc/cri-janitor/config.toml. The mode is `observe` unless a flag or that file
    /// names another. If the node is not healthy in time, a timer on the host reverts everything.
    Install {
        #[command(flatten)]
        install: InstallArgs,
        /// Leave the kubelet alone, to point it at the proxy yourself
        #[arg(long)]
        service_only: bool,
        /// Say what would be done, and change nothing
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        node: Config,
    },
    /// Point this node's kubelet back at its runtime, and put back parked volumes
    Uninstall {
        /// Say what would be done, and change nothing
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        node: Config,
    },
    /// Install on a node pool in steps, and roll back on a regression
    Rollout(rollout::Args),

    /// What `systemctl reload cri-janitor` runs
    #[command(hide = true)]
    Reload {
        #[arg(long)]
        binary: PathBuf,
    },
    /// The revert timer's check
    #[command(hide = true)]
    AwaitHealthy {
        #[arg(long, value_parser = humantime::parse_duration)]
        timeout: Duration,
    },
    /// The revert timer's last call to this binary
    #[command(hide = true)]
    RestoreParked,
    /// What `helm test` runs
    #[command(hide = true)]
    AwaitAgents { daemon_set: String },
    /// What a rollout's pods run
    #[command(hide = true, subcommand)]
    Installer(InstallerCommand),
}

#[derive(clap::Args)]
pub struct InstallArgs {
    /// How long the node may be unhealthy before the host reverts
    #[arg(long, value_name = "DURATION", default_value = "90s", value_parser = seconds)]
    timeout: Duration,
    /// The binary to install [default: this one]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// Where the binary is copied, unless it is the package's [default: /usr/local/bin; if that is read-only,
    /// /home/kubernetes/bin or /opt/bin]
    #[arg(long, value_name = "DIR")]
    bin_dir: Option<PathBuf>,
}

impl InstallArgs {
    fn options(self) -> Result<Options> {
        let binary = self
            .binary
            .map_or_else(std::env::current_exe, std::path::absolute)?;
        Ok(Options {
            binary,
            bin_dir: self.bin_dir,
            timeout: self.timeout,
            service_only: false,
            effect: Effect::Apply,
            trial: false,
        })
    }
}

#[derive(clap::Subcommand)]
pub enum InstallerCommand {
    /// Bring the host to the desired state in this node's labels
    Run {
        /// The value of the node's cri-janitor/installer label that this pod obeys
        #[arg(long)]
        name: String,
        #[arg(long)]
        node_name: String,
        #[command(flatten)]
        install: InstallArgs,
    },
    /// The readiness probe
    Ready,
    /// Wait to be stopped, as a test pod
    Idle,
}

fn effect(dry_run: bool) -> Effect {
    if dry_run {
        Effect::DryRun
    } else {
        Effect::Apply
    }
}

pub fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Doctor { output, node } => {
            return doctor::run(&super::node::on_the_host(&node)?, output);
        }
        Command::Rollout(args) => return rollout::run(args),
        Command::Install {
            install,
            service_only,
            dry_run,
            node,
        } => {
            let options = Options {
                service_only,
                effect: effect(dry_run),
                ..install.options()?
            };
            block_on(install::install(&node, &options))?;
        }
        Command::Uninstall { dry_run, node } => {
            block_on(install::uninstall(&node, effect(dry_run)))?
        }
        Command::Reload { binary } => {
            println!("Process {} has taken over", handover::request(&binary)?)
        }
        Command::AwaitHealthy { timeout } => block_on(install::await_healthy(timeout))?,
        Command::AwaitAgents { daemon_set } => {
            let nodes = block_on(async {
                deploy::agents::await_ready(cluster_client(None, None).await?, &daemon_set).await
            })?;
            println!("Nodes with a ready agent: all {nodes}");
        }
        Command::RestoreParked => block_on(install::restore_parked())?,
        Command::Installer(InstallerCommand::Run { .. }) if !pod::is_supervised() => {
            return block_on(pod::supervise());
        }
        Command::Installer(InstallerCommand::Run {
            name,
            node_name,
            install,
        }) => {
            let installer = Installer::enter(name, node_name, install.options()?)?;
            block_on(installer.run())?;
        }
        Command::Installer(InstallerCommand::Ready) => block_on(installer::readiness()?)?,
        Command::Installer(InstallerCommand::Idle) => {
            block_on(until_terminated(std::future::pending()))?
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// A container's first process ignores SIGTERM unless it asks for it.
async fn until_terminated(work: impl Future<Output = Result<()>>) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        _ = terminate.recv() => Ok(()),
        outcome = work => outcome,
    }
}
