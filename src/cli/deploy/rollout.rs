//! The `rollout` commands.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use serde_json::{Map, Value, json};

use super::progress::{self, Progress};
use super::{seconds, until_terminated};
use crate::cli::output::{Output, exit_code, one_line, print};
use crate::cli::{block_on, cluster_client};
use deploy::rollout::{Phase, Rollout, Spec, State, Step, manifests};
use engine::config::Config;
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
    /// Exits with 3 if it was rolled back. If this command is interrupted, `resume` carries on from any machine.
    Start(Start),
    /// Keep the pool at this rollout, and cover the nodes that join it. The Helm chart runs this in the cluster
    Control(Start),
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
        #[arg(
            short = 'l',
            long,
            value_name = "LABELS",
            default_value = "",
            hide_default_value = true
        )]
        selector: String,
        /// First delete this Deployment of `rollout control`, and end its rollout
        #[arg(long, value_name = "NAME")]
        controller: Option<String>,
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
    /// How long to wait for a node to carry out an order, and for its test pod
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = seconds)]
    node_timeout: Duration,
}

impl Start {
    fn spec(self) -> Result<Spec> {
        ensure!(
            self.modes.is_sorted_by(|one, next| one < next),
            "--modes must rise: observe, repair, force"
        );
        let rises = |one: &Step, next: &Step| match (one, next) {
            (Step::Nodes(one), Step::Nodes(next)) | (Step::Percent(one), Step::Percent(next)) => {
                one < next
            }
            _ => true,
        };
        ensure!(
            self.steps.is_sorted_by(rises),
            "--steps must rise: each counts the nodes of the steps before it"
        );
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
            config: self
                .proxy_config
                .as_deref()
                .map(checked_config)
                .transpose()?,
            pod_spec: self.pod_spec,
        })
    }
}

fn object(text: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str::<k8s_openapi::api::core::v1::PodSpec>(text)?;
    serde_json::from_str(text)
}

fn checked_config(path: &Path) -> Result<String> {
    let text =
        files::read_text(path)?.with_context(|| format!("{} does not exist", path.display()))?;
    let config = Config::parse(text.as_bytes())
        .with_context(|| format!("config file {}", path.display()))?;
    ensure!(
        config != Config::default(),
        "config file {} holds no settings",
        path.display()
    );
    Ok(text)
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
    let show = |update: deploy::rollout::Update| progress.show(update);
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
                conclude(&connect.await?.start(spec).await?)
            }
            Command::Control(start) => {
                let spec = start.spec()?;
                let rollout = connect.await?;
                until_terminated(async { match rollout.control(&spec).await {} }).await?;
                false
            }
            Command::Resume => conclude(&connect.await?.resume().await?),
            Command::Pause => conclude(&connect.await?.pause().await?),
            Command::Abort => {
                conclude(&connect.await?.abort().await?);
                false
            }
            Command::Status { output } => status(&connect.await?, output).await?,
            Command::Uninstall {
                selector,
                controller,
                batching,
            } => {
                let rollout = connect.await?;
                if let Some(controller) = controller {
                    rollout
                        .stop_controller(&controller, batching.node_timeout)
                        .await?;
                    rollout.end().await?;
                }
                let nodes = rollout
                    .uninstall(&selector, batching.batch.get(), batching.node_timeout)
                    .await?;
                print(&format!("Nodes uninstalled: {nodes}"));
                false
            }
            Command::Manifests { image } => {
                print(manifests::yaml(&namespace, image.as_deref()).trim_end());
                false
            }
        })
    })?;
    Ok(exit_code(problems))
}

/// Prints the outcome, and returns whether it is a bad one.
fn conclude(state: &State) -> bool {
    print(&one_line(&state.summary()));
    went_wrong(state)
}

fn went_wrong(state: &State) -> bool {
    matches!(state.phase, Phase::RollingBack | Phase::RolledBack)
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
    let failed = nodes
        .iter()
        .any(|node| matches!(node.progress, Some("failed" | "stranded")));
    Ok(failed || state.as_ref().is_some_and(went_wrong))
}
