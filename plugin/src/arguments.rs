//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};

use crate::output::Output;

/// Tells why a pod, a claim or a namespace is stuck in Terminating, and what is safe to do
///
/// `status` and `explain` need only the right to read, and work before cri-janitor is installed.
#[derive(Parser)]
#[command(name = "kubectl-janitor", bin_name = "kubectl janitor", version)]
#[command(
    after_help = "Exit codes: 0 all is well, 1 the command failed, 2 bad usage, 3 something is stuck or not known."
)]
pub struct Cli {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args)]
pub struct Global {
    /// The format of the report
    #[arg(short, long, global = true, default_value = "text")]
    pub output: Output,
    /// The namespace [default: all for `status`, else the context's]
    #[arg(short, long, global = true, value_name = "NAME")]
    pub namespace: Option<String>,
    /// As for kubectl
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// As for kubectl
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,
    /// How long to wait for each answer of the API server
    #[arg(long, global = true, value_name = "TIME", default_value = "60s", value_parser = humantime::parse_duration)]
    pub request_timeout: Duration,
    /// The namespace of the Helm release, for what runs in an agent's pod
    #[arg(
        long,
        global = true,
        value_name = "NAME",
        default_value = "cri-janitor"
    )]
    pub agent_namespace: String,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show all that is stuck, by cause
    Status(Status),
    /// Follow what an object waits for, down to the root cause
    Explain(Explain),
    /// Have a stuck pod's node make the repairs that `cri-janitor sweep --apply` would
    ///
    /// It needs the role cri-janitor-free. It never removes a finalizer, and never force-deletes.
    Free(Free),
    /// Show what was done on a node; needs the right to exec in its agent's pod
    Log(Log),
    /// Write shell completions for `kubectl-janitor`
    ///
    /// For `kubectl janitor`, put a link to this program named kubectl_complete-janitor on the PATH instead.
    Completion { shell: clap_complete::Shell },
    #[command(name = "__complete", hide = true)]
    Complete {
        #[arg(last = true)]
        words: Vec<String>,
    },
}

#[derive(Args)]
pub struct Status {
    /// Only this node and its pods
    pub node: Option<String>,
    /// Fail if not every namespace can be read; without this, it then reads the context's
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
    /// Only objects with these labels, as for kubectl
    #[arg(short = 'l', long)]
    pub selector: Option<String>,
    /// Print the report again whenever it changes
    #[arg(short, long)]
    pub watch: bool,
    /// Run `cri-janitor status` in the node's agent pod, which also lists other leftovers
    #[arg(long, requires = "node", conflicts_with_all = ["selector", "watch"])]
    pub exec: bool,
}

#[derive(Args)]
pub struct Explain {
    /// POD, NAMESPACE/POD, namespace/NAME, pvc/NAME, pv/NAME or node/NAME
    pub target: String,
    /// The name, if the first word is only a kind
    pub name: Option<String>,
    /// Print the answer again whenever it changes, until the object is gone
    #[arg(short, long, conflicts_with_all = ["exec", "node", "bundle"])]
    pub watch: bool,
    /// Run `cri-janitor explain` in the agent's pod, which also shows the mounts and what was done
    #[arg(long)]
    pub exec: bool,
    /// The same on this node, for a pod that has gone
    #[arg(long)]
    pub node: Option<String>,
    /// The same, but print all that is known as JSON for a bug report, with no secret in it
    #[arg(long)]
    pub bundle: bool,
}

#[derive(Args)]
pub struct Free {
    /// NAME or NAMESPACE/NAME
    pub pod: String,
    /// Only show what would be done
    #[arg(long)]
    pub dry_run: bool,
    /// Also kill a hung shim and abort a hung mount; needs the role cri-janitor-free-force
    #[arg(long)]
    pub force: bool,
    /// How long to wait for the node
    #[arg(long, value_name = "TIME", default_value = "3m", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
}

#[derive(Args)]
pub struct Log {
    pub node: String,
    /// Only for this pod: NAME, NAMESPACE/NAME or UID
    #[arg(long)]
    pub pod: Option<String>,
    /// Only from this time on: an age such as 2h, or a time such as 2026-01-31T03:00Z
    #[arg(long, value_name = "TIME")]
    pub since: Option<String>,
    /// Only up to this time
    #[arg(long, value_name = "TIME")]
    pub until: Option<String>,
    /// How many of the latest actions to show
    #[arg(long, value_name = "COUNT", default_value_t = 50)]
    pub tail: usize,
}
