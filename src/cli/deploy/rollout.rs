//! The `rollout` commands.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use serde_json::json;

use super::progress::{self, Progress};
use super::seconds;
use crate::cli::output::{Output, exit_code, print};
use crate::cli::{block_on, cluster_client};
use crate::model::Mode;
use crate::rollout::{Phase, Rollout, Spec, State, Step, manifests};

#[derive(clap::Args)]
pub struct Args {
    /// The cluster's kubeconfig [default: as kubectl finds it]
    #[arg(long, value_name = "FILE", global = true)]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, value_name = "NAME", global = true)]
    context: Option<String>,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Begin a rollout, and drive it to its end
    ///
    /// Exits with 3 if it was rolled back. If this command is interrupted, `resume` carries on from any machine.
    Start(Start),
    /// Show the rollout and each node
    ///
    /// Exits with 3 if the rollout was rolled back or a node has failed its order.
    Status {
        #[arg(short, long, default_value = "text")]
        output: Output,
    },
    /// Give no further node an order until `resume`
    Pause,
    /// Drive a paused or interrupted rollout to its end
    Resume,
    /// Put every node that the rollout has touched back as it was
    Abort,
    /// Take cri-janitor off the nodes that have an installer
    Uninstall {
        /// Only the nodes with these labels
        #[arg(short = 'l', long, value_name = "LABELS", default_value = "", hide_default_value = true)]
        selector: String,
        #[command(flatten)]
        batching: BatchArgs,
    },
    /// Print the namespace and the rollout's RBAC as YAML
    Manifests {
        /// Add a DaemonSet with this image, for labelling nodes by hand or through GitOps
        #[arg(long, value_parser = NonEmptyStringValueParser::new())]
        image: Option<String>,
    },
}

#[derive(clap::Args)]
struct Start {
    /// The pool, as a label selector; '' is every Linux node
    #[arg(short = 'l', long, value_name = "LABELS")]
    selector: String,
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
    /// How many more container restarts, or stuck pods, the canaries may have than the other nodes account for
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    tolerance: u64,
    /// How long a node may be unhealthy before its host reverts by itself
    #[arg(long, value_name = "DURATION", default_value = "90s", value_parser = seconds)]
    revert_after: Duration,
    #[command(flatten)]
    batching: BatchArgs,
}

#[derive(clap::Args)]
struct BatchArgs {
    /// How many nodes are changed at once
    #[arg(long, value_name = "COUNT", default_value = "10")]
    batch: NonZeroUsize,
    /// How long to wait for a node to carry out an order, and for its test pod
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = seconds)]
    node_timeout: Duration,
}

impl Start {
    fn spec(self) -> Result<Spec> {
        ensure!(self.modes.is_sorted_by(|one, next| one < next), "--modes must rise: observe, repair, force");
        let rises = |one: &Step, next: &Step| match (one, next) {
            (Step::Nodes(one), Step::Nodes(next)) | (Step::Percent(one), Step::Percent(next)) => one < next,
            _ => true,
        };
        ensure!(self.steps.is_sorted_by(rises), "--steps must rise: each counts the nodes of the steps before it");
        Ok(Spec {
            selector: self.selector,
            image: self.image,
            steps: self.steps,
            modes: self.modes,
            soak_seconds: self.soak.as_secs(),
            revert_after_seconds: self.revert_after.as_secs(),
            node_timeout_seconds: self.batching.node_timeout.as_secs(),
            batch: self.batching.batch.get(),
            tolerance: self.tolerance,
        })
    }
}

pub fn run(Args { kubeconfig, context, command }: Args) -> Result<ExitCode> {
    let progress = Progress::default();
    let show = |update: crate::rollout::Update| progress.show(update);
    let connect = async { anyhow::Ok(Rollout::new(cluster_client(kubeconfig, context).await?, &show)) };
    let problems = block_on(async {
        Ok(match command {
            Command::Start(start) => {
                let spec = start.spec()?;
                conclude(&connect.await?.start(spec).await?)
            }
            Command::Resume => conclude(&connect.await?.resume().await?),
            Command::Pause => conclude(&connect.await?.pause().await?),
            Command::Abort => {
                conclude(&connect.await?.abort().await?);
                false
            }
            Command::Status { output } => status(&connect.await?, output).await?,
            Command::Uninstall { selector, batching } => {
                let nodes = connect.await?.uninstall(&selector, batching.batch.get(), batching.node_timeout).await?;
                print(&format!("Nodes uninstalled: {nodes}"));
                false
            }
            Command::Manifests { image } => {
                print(manifests::yaml(image.as_deref()).trim_end());
                false
            }
        })
    })?;
    Ok(exit_code(problems))
}

/// Prints the outcome, and returns whether it is a bad one.
fn conclude(state: &State) -> bool {
    print(&progress::summary(state));
    went_wrong(state)
}

fn went_wrong(state: &State) -> bool {
    matches!(state.phase, Phase::RollingBack | Phase::RolledBack)
}

async fn status(rollout: &Rollout<'_>, output: Output) -> Result<bool> {
    let (state, nodes) = rollout.status().await?;
    print(&match output {
        Output::Text => progress::status(state.as_ref(), &nodes),
        Output::Json => format!("{:#}", json!({"format": 1, "rollout": state, "nodes": nodes})),
    });
    let failed = nodes.iter().any(|node| matches!(node.progress, Some("failed" | "stranded")));
    Ok(failed || state.as_ref().is_some_and(went_wrong))
}
