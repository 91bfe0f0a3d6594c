//! The commands that look at a node and clean it. They need no proxy, and are safe beside one.

mod all_nodes;
mod bundle;
mod explain;
mod log;
mod quarantine;
mod status;
mod sweep;
mod views;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use super::output::Output;
use engine::config::{Config, Settings};
use engine::service::pod;
use engine::store::{AgentStatus, ProxyStatus};
use planner::model::{Actor, Mode};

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
    /// For a pod that has gone it shows what was done.
    /// Exits with 3 if something blocks the pod.
    Explain {
        /// NAME, NAMESPACE/NAME or UID
        pod: String,
        /// Also write all that is known to a file for a bug report, with no secret in it; - is the standard output
        /// [default: cri-janitor-UID.json]
        #[arg(long, value_name = "FILE", num_args = 0..=1, require_equals = true)]
        bundle: Option<Option<PathBuf>>,
        #[command(flatten)]
        common: Common,
    },
    /// Look for leftovers on the whole node, and with --apply repair them
    ///
    /// Exits with 3 if anything is left to do. A pod that is repaired, and waits only for the kubelet, does not count.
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
    /// Show what was done on this node, oldest first
    Log {
        #[command(flatten)]
        filter: log::Filter,
        #[command(flatten)]
        common: Common,
    },
    /// List, restore or drop quarantined files and parked volumes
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

pub async fn run(mut command: Command) -> Result<ExitCode> {
    use quarantine::Command::{Drop, List, Restore};
    let (Command::Status { common, .. }
    | Command::Explain { common, .. }
    | Command::Sweep { common, .. }
    | Command::Log { common, .. }
    | Command::Quarantine(List { common } | Restore { common, .. } | Drop { common, .. })) =
        &mut command;
    common.node = on_the_host(&common.node)?;
    match command {
        Command::Status {
            all_nodes: true,
            context,
            common,
        } => all_nodes::run(common.node.kubeconfig, context, common.output).await,
        Command::Status { common, .. } => status::run(&common).await,
        Command::Explain {
            pod,
            bundle,
            common,
        } => explain::run(&pod, bundle, &common).await,
        Command::Sweep { apply, pod, common } => sweep::run(apply, pod.as_deref(), &common).await,
        Command::Log { filter, common } => log::run(&filter, &common),
        Command::Quarantine(command) => quarantine::run(command),
    }
}

/// In the agent's pod a command works on the host, with that pod's settings.
pub(super) fn on_the_host(args: &Config) -> Result<Config> {
    if pod::is_the_agents() {
        pod::enter_host_with(args.clone())
    } else {
        Ok(args.clone())
    }
}

/// For a command that repairs nothing, which a typo in the config file must not disable.
fn despite_a_typo(args: &Config) -> Result<Settings> {
    Settings::resolve(args).or_else(|error| {
        if args.pod.is_none() && args.config.as_ref().is_some_and(|file| !file.exists()) {
            return Err(error);
        }
        eprintln!("cri-janitor: {error:#}. Going on without that file");
        Ok(Settings::despite_errors(args))
    })
}

/// The settings under which a report tells what will really happen.
fn as_served(args: &Config) -> Result<Settings> {
    let mut settings = despite_a_typo(args)?;
    let proxy = ProxyStatus::current(&settings.run_dir());
    let agent = AgentStatus::current(&settings.run_dir());
    let served = proxy
        .map(|it| (it.mode, it.patience))
        .or(agent.map(|it| (it.mode, it.patience)));
    let (mode, patience) = served.unwrap_or((Mode::Observe, settings.policy.patience));
    settings.policy.mode = args.mode.unwrap_or(mode);
    settings.policy.patience = args.patience.unwrap_or(patience);
    settings.policy.parks_while_observing &= served.is_some();
    if served.is_none() {
        settings.policy.actor = Actor::Operator;
    }
    Ok(settings)
}
