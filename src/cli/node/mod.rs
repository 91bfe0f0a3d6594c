//! The commands that look at a node and clean it. They need no proxy, and are safe beside one.

mod all_nodes;
mod explain;
mod quarantine;
mod status;
mod sweep;
mod views;

use std::process::ExitCode;

use anyhow::Result;

use super::output::Output;
use crate::config::{Config, Settings};
use crate::model::Mode;
use crate::store::ProxyStatus;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show what is stuck on this node, and why
    ///
    /// Exits with 3 if a pod is stuck.
    Status {
        /// Answer for the whole cluster, through the API alone and with kubectl's kubeconfig
        #[arg(short = 'A', long)]
        all_nodes: bool,
        /// The kubeconfig's context to use
        #[arg(long, value_name = "NAME", requires = "all_nodes")]
        context: Option<String>,
        #[command(flatten)]
        common: Common,
    },
    /// Show what blocks one pod, who holds it, what will be done, and whether a force delete is safe
    ///
    /// Exits with 3 if something blocks the pod.
    Explain {
        /// NAME, NAMESPACE/NAME or UID
        pod: String,
        #[command(flatten)]
        common: Common,
    },
    /// Look for leftovers on the whole node, and with --apply repair them
    ///
    /// Exits with 3 if anything is left to do.
    Sweep {
        /// Make the repairs; without this nothing is changed
        #[arg(long)]
        apply: bool,
        /// Only this pod: NAME, NAMESPACE/NAME or UID
        #[arg(long)]
        pod: Option<String>,
        #[command(flatten)]
        common: Common,
    },
    /// List or restore quarantined files and parked volumes
    #[command(subcommand)]
    Quarantine(quarantine::Command),
}

#[derive(clap::Args)]
pub struct Common {
    /// The format of the report
    #[arg(short, long, default_value = "text")]
    output: Output,
    #[command(flatten, next_help_heading = "Node")]
    node: Config,
}

pub async fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Status { all_nodes: true, context, common } => {
            all_nodes::run(super::cluster_client(common.node.kubeconfig, context).await?, common.output).await
        }
        Command::Status { common, .. } => status::run(&common).await,
        Command::Explain { pod, common } => explain::run(&pod, &common).await,
        Command::Sweep { apply, pod, common } => sweep::run(apply, pod.as_deref(), &common).await,
        Command::Quarantine(command) => quarantine::run(command),
    }
}

/// The settings under which a report tells what will really happen, and the mode of the running proxy, if any.
fn as_served(args: &Config) -> Result<(Settings, Option<Mode>)> {
    let mut settings = Settings::resolve(args)?;
    let proxy = ProxyStatus::current(&settings.run_dir());
    let mode = proxy.as_ref().map(|proxy| proxy.mode);
    settings.policy.mode = args.mode.or(mode).unwrap_or(Mode::Observe);
    settings.policy.parks_while_observing &= proxy.is_some();
    settings.policy.patience = args.patience.or(proxy.map(|proxy| proxy.patience)).unwrap_or(settings.policy.patience);
    Ok((settings, mode))
}
