//! The `rollout` commands.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::NonEmptyStringValueParser;
use serde_json::{Map, Value, json};

use super::progress::{self, Progress};
use super::until_terminated;
use crate::cli::output::{Output, exit_code, one_line, print};
use crate::cli::{block_on, cluster_client};
use deploy::rollout::controller::Wanted;
use deploy::rollout::manifests::{self, Extras};
use deploy::rollout::{Ending, Pace, Pool, Rollout, Spec, State, Step, Update, seconds};
use engine::store::files;
use planner::model::Mode;

#[derive(clap::Args)]
pub struct Args {
    /// The cluster's kubeconfig [default: as kubectl finds it]
    #[arg(long, value_name = "FILE", global = true)]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, value_name = "NAME", global = true)]
    context: Option<String>,
    /// Where the installers and the rollout's state are
    #[arg(short, long, global = true, default_value = manifests::NAMESPACE)]
    namespace: String,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Begin a rollout, and drive it to its end
    ///
    /// Exits with 3 if it was rolled back, or left a node out. If this command is interrupted, `resume` carries on from
    /// any machine. A lower mode than the pool has is applied to every node at once.
    Start(Start),
    /// Keep the pool at this rollout, and cover the nodes that join it
    Control {
        #[command(flatten)]
        start: Start,
        #[command(flatten)]
        serving: Serving,
    },
    /// What the Helm chart's controller runs
    #[command(hide = true)]
    Follow {
        #[arg(long)]
        replica_set: String,
        /// The account that the chart has made for it
        #[arg(long)]
        own_account: Option<String>,
        #[command(flatten)]
        serving: Serving,
    },
    /// Show the rollout and each node
    ///
    /// Exits with 3 if the rollout was rolled back or stands still, or a node is not as desired.
    Status {
        #[arg(short, long, default_value = "text")]
        output: Output,
    },
    /// Change no further node until `resume`
    Pause,
    /// Drive a paused or interrupted rollout to its end
    Resume,
    /// Put every node that the rollout has touched back as it was
    Abort,
    /// Take cri-janitor off the nodes that have an installer
    Uninstall {
        /// Only the nodes with these labels
        #[arg(
            short = 'l',
            long,
            value_name = "LABELS",
            default_value = "",
            hide_default_value = true
        )]
        selector: Pool,
        #[command(flatten)]
        batching: BatchArgs,
    },
    /// Print the namespace and the rollout's RBAC as YAML
    Manifests {
        /// Add a DaemonSet with this image, for labelling nodes by hand or through GitOps
        #[arg(long, value_parser = NonEmptyStringValueParser::new())]
        image: Option<String>,
        /// Add an admission policy that limits what the account may change on a node (Kubernetes 1.30 or later)
        #[arg(long)]
        node_policy: bool,
    },
}

#[derive(clap::Args)]
struct Serving {
    /// Where to serve /metrics, /healthz and /readyz
    #[arg(long, value_name = "ADDRESS", value_parser = engine::config::socket_address)]
    metrics_address: Option<SocketAddr>,
}

#[derive(clap::Args)]
struct Start {
    /// The pool, as a label selector; '' is every Linux node
    #[arg(short = 'l', long, value_name = "LABELS")]
    selector: Pool,
    /// The image of the version to install, by a tag that never moves or by digest
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    image: String,
    /// How much of the pool has the version after each step
    #[arg(long, value_delimiter = ',', default_value = "1,10%,50%,100%")]
    steps: Vec<Step>,
    /// The modes to go through, each with all the steps
    #[arg(long, value_delimiter = ',', default_value = "observe,repair")]
    modes: Vec<Mode>,
    /// How long each step is watched
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = seconds)]
    soak: Duration,
    /// How many more workloads may restart, or have stuck pods, on the canaries than chance accounts for
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    tolerance: u64,
    /// How long a node may be unhealthy before its host reverts by itself
    #[arg(long, value_name = "DURATION", default_value = "90s", value_parser = seconds)]
    revert_after: Duration,
    /// A config file that replaces each node's own. Its mode gives way to --modes
    #[arg(long, value_name = "FILE")]
    proxy_config: Option<PathBuf>,
    /// Fields for the spec of the pods that the rollout makes, such as imagePullSecrets
    #[arg(long, value_name = "JSON", default_value = "{}", hide_default_value = true, value_parser = object)]
    pod_spec: Map<String, Value>,
    #[command(flatten)]
    batching: BatchArgs,
}

#[derive(clap::Args)]
struct BatchArgs {
    /// How many nodes are changed at once
    #[arg(long, value_name = "COUNT", default_value = "10")]
    batch: NonZeroUsize,
    /// How long to wait for a node's installer, and for its test pod
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = seconds)]
    node_timeout: Duration,
}

impl Start {
    fn spec(self) -> Result<Spec> {
        let spec = Spec {
            selector: self.selector,
            image: self.image,
            steps: self.steps,
            modes: self.modes,
            soak_seconds: self.soak.as_secs(),
            revert_after_seconds: self.revert_after.as_secs(),
            node_timeout_seconds: self.batching.node_timeout.as_secs(),
            batch: self.batching.batch.get(),
            tolerance: self.tolerance,
            config: self.proxy_config.as_deref().map(read_config).transpose()?,
            pod_spec: self.pod_spec,
        };
        spec.validate()?;
        Ok(spec)
    }
}

fn object(text: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str::<k8s_openapi::api::core::v1::PodSpec>(text)?;
    serde_json::from_str(text)
}

fn read_config(path: &Path) -> Result<String> {
    files::read_text(path)?.with_context(|| format!("{} does not exist", path.display()))
}

pub fn run(
    Args {
        kubeconfig,
        context,
        namespace,
        command,
    }: Args,
) -> Result<ExitCode> {
    let progress = Progress::default();
    let show = |update: Update| progress.show(update);
    let connect = async {
        anyhow::Ok(Rollout::new(
            cluster_client(kubeconfig, context).await?,
            &namespace,
            &show,
        ))
    };
    let problems = block_on(async {
        Ok(match command {
            Command::Start(start) => {
                let spec = start.spec()?;
                conclude(&progress, &connect.await?.start(spec).await?)
            }
            Command::Control { start, serving } => {
                let wanted = Wanted::Fixed(start.spec()?.into());
                control(&connect.await?, wanted, serving).await?
            }
            Command::Follow {
                replica_set,
                own_account,
                serving,
            } => {
                let wanted = Wanted::ByTheChart {
                    replica_set,
                    own_account,
                };
                control(&connect.await?, wanted, serving).await?
            }
            Command::Resume => conclude(&progress, &connect.await?.resume().await?),
            Command::Pause => {
                print(&one_line(&connect.await?.pause().await?.summary()));
                false
            }
            Command::Abort => {
                conclude(&progress, &connect.await?.abort().await?);
                false
            }
            Command::Status { output } => status(&connect.await?, output).await?,
            Command::Uninstall { selector, batching } => {
                let pace = Pace {
                    batch: batching.batch.get(),
                    node_timeout: batching.node_timeout,
                };
                let nodes = connect.await?.uninstall(selector, pace).await?;
                print(&format!("Nodes uninstalled: {nodes}"));
                false
            }
            Command::Manifests { image, node_policy } => {
                print(manifests::yaml(&namespace, &Extras { image, node_policy }).trim_end());
                false
            }
        })
    })?;
    Ok(exit_code(problems))
}

/// Runs until SIGTERM, which is no problem.
async fn control(rollout: &Rollout<'_>, wanted: Wanted, serving: Serving) -> Result<bool> {
    let work = async { match rollout.control(wanted, serving.metrics_address).await {} };
    until_terminated(work).await.map(|()| false)
}

/// Prints the outcome, and returns whether it is a bad one.
fn conclude(progress: &Progress, Ending { state, unfinished }: &Ending) -> bool {
    for node in unfinished {
        print(&one_line(&format!("Not as desired: {}", node.line())));
    }
    progress.show(Update::Note(&state.summary()));
    went_wrong(state) || !unfinished.is_empty()
}

fn went_wrong(state: &State) -> bool {
    state.phase.has_failed() || state.stalled.is_some()
}

async fn status(rollout: &Rollout<'_>, output: Output) -> Result<bool> {
    let (state, nodes) = rollout.status().await?;
    print(&match output {
        Output::Text => progress::status(state.as_ref(), &nodes),
        Output::Json => format!(
            "{:#}",
            json!({"format": 1, "rollout": state, "nodes": nodes})
        ),
    });
    let failed = nodes.iter().any(|node| node.needs_attention());
    Ok(failed || state.as_ref().is_some_and(went_wrong))
}
