//! The installer's pod: it carries out its node's orders on the host. Its own end changes nothing there.

use std::fs::File;
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, WatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::time::sleep;

use super::health;
use crate::host::install::{self, Options, undo};
use crate::rollout::manifests::CONFIG_VARIABLE;
use crate::rollout::order::{Order, Progress, REPORT, REVERT, Report, UNINSTALL};
use engine::apiserver;
use engine::apiserver::is_conflict;
use engine::config::{Config, Settings};
use engine::service::pod::{enter_host, keep_in_reach};
use engine::store::files;

/// In the pod's own filesystem, where the probes look. It is empty unless the node is installed.
const READY_FILE: &str = "/dev/shm/installed";
const CONFIG_FILE: &str = "/dev/shm/config.toml";

/// The readiness probe: the order is carried out, and the proxy relays.
pub fn readiness() -> Result<impl Future<Output = Result<()>>> {
    ensure!(
        files::read(READY_FILE)?.is_some_and(|mark| !mark.is_empty()),
        "not installed; see this pod's log"
    );
    enter_host()?;
    Ok(async {
        health::probe(&Settings::despite_errors(&Config::default()).listen)
            .await
            .map(drop)
    })
}

pub struct Installer {
    name: String,
    node: String,
    options: Options,
    fingerprint: String,
    ready: File,
    /// The config file that the rollout brings, if it has one.
    config: Option<PathBuf>,
}

impl Installer {
    /// Leaves the container's filesystem for the host's.
    pub fn enter(name: String, node: String, mut options: Options) -> Result<Self> {
        options.binary = keep_in_reach(&options.binary)
            .with_context(|| format!("cannot open {}", options.binary.display()))?;
        let fingerprint = planner::model::fingerprint(&std::fs::read(&options.binary)?);
        let ready = File::create(READY_FILE).context(READY_FILE)?;
        let keep = |text| {
            std::fs::write(CONFIG_FILE, text).and_then(|()| keep_in_reach(CONFIG_FILE.as_ref()))
        };
        let config = std::env::var(CONFIG_VARIABLE)
            .ok()
            .map(keep)
            .transpose()
            .context(CONFIG_FILE)?;
        enter_host()?;
        Ok(Self {
            name,
            node,
            options,
            fingerprint,
            ready,
            config,
        })
    }

    /// Never returns.
    pub async fn run(&self) -> Result<()> {
        let mut carried_out = None;
        loop {
            if let Err(error) = self.turn(&mut carried_out).await {
                eprintln!("Trying again soon: {error:#}");
                sleep(Duration::from_millis(fastrand::u64(2_000..6_000))).await;
            }
        }
    }

    /// Does what the node's labels ask, if that is new, and waits for a change.
    async fn turn(&self, carried_out: &mut Option<Report>) -> Result<()> {
        let guess = Config::default();
        let kubeconfig =
            Settings::despite_errors(&install::complete_args(&guess).unwrap_or(guess)).kubeconfig;
        // A new client each time, because the kubelet's certificate rotates.
        let nodes = Api::<Node>::all(apiserver::kube_client(&kubeconfig).await?);
        let node = nodes.get(&self.node).await?;
        let reverted = undo::reverted();
        if let Some(order) = Order::of(&node).filter(|order| order.installer == self.name) {
            let told = Report::of(&node);
            let told = told.filter(|told| {
                told.order.installer == self.name && told.binary == self.fingerprint
            });
            let installs = |report: &Report| report.order.install_mode().is_some();
            match (told, &reverted) {
                // The host reverted by itself. Another attempt would break the node again.
                (Some(told), Some(reason)) if installs(&told) && !told.failed() => {
                    let message = format!("the host reverted the installation: {reason}");
                    return self
                        .tell(
                            &nodes,
                            &node,
                            &self.report(told.order, Progress::Failed, message),
                        )
                        .await;
                }
                (Some(told), _) if told.order == order && told.failed() => self.ready.set_len(0)?,
                (Some(told), _) if told.order == order && carried_out.as_ref() == Some(&told) => {}
                // The outcome could not be told at the first attempt.
                (Some(told), _)
                    if told.order == order
                        && carried_out.as_ref().is_some_and(|it| it.order == order) =>
                {
                    return self
                        .tell(&nodes, &node, carried_out.as_ref().unwrap_or(&told))
                        .await;
                }
                _ => {
                    *carried_out = None;
                    undo::forget_revert()?;
                    // This fails if the node has changed, so an order that was withdrawn is never begun.
                    self.tell(
                        &nodes,
                        &node,
                        &self.report(order.clone(), Progress::Working, String::new()),
                    )
                    .await?;
                    *carried_out = Some(self.carry_out(order).await?);
                    return Ok(());
                }
            }
        }
        self.await_change(&nodes, &node, reverted).await
    }

    async fn carry_out(&self, order: Order) -> Result<Report> {
        let outcome = self.obey(&order).await;
        self.ready
            .set_len((outcome.is_ok() && order.install_mode().is_some()).into())?;
        let Err(error) = outcome else {
            return Ok(self.report(order, Progress::Done, String::new()));
        };
        let message = format!("{error:#}");
        eprintln!("{message}");
        let reverted = undo::revert(&message).await;
        // The report has the reason now.
        undo::forget_revert()?;
        Ok(match reverted {
            Ok(()) => self.report(order, Progress::Failed, message),
            Err(error) => self.report(
                order,
                Progress::Stranded,
                format!("{message}; and {error:#}"),
            ),
        })
    }

    async fn obey(&self, order: &Order) -> Result<()> {
        println!(
            "Order: {}{}",
            order.mode,
            if order.trial { ", on trial" } else { "" }
        );
        let args = Config {
            node_name: Some(self.node.clone()),
            mode: order.install_mode(),
            ..Config::default()
        };
        match order.mode.as_str() {
            REVERT => undo::revert("the rollout was rolled back").await,
            UNINSTALL => install::uninstall(&args, false).await,
            _ if args.mode.is_none() => bail!(
                "{:?} is not observe, repair, force, revert or uninstall",
                order.mode
            ),
            _ => {
                install::install(
                    &Config {
                        config: self.config.clone(),
                        ..args
                    },
                    &Options {
                        trial: order.trial,
                        ..self.options.clone()
                    },
                )
                .await
            }
        }
    }

    fn report(&self, order: Order, progress: Progress, message: String) -> Report {
        let message = message.chars().take(1000).collect();
        Report {
            format: 1,
            order,
            binary: self.fingerprint.clone(),
            progress,
            message,
        }
    }

    async fn tell(&self, nodes: &Api<Node>, node: &Node, report: &Report) -> Result<()> {
        let annotations = json!({REPORT: serde_json::to_string(report)?});
        let patch = json!({"metadata": {"resourceVersion": node.resource_version(), "annotations": annotations}});
        match nodes
            .patch(&self.node, &Default::default(), &Patch::Merge(patch))
            .await
        {
            // The next turn reads the node again, and tells an outcome at once.
            Err(error) if is_conflict(&error) && report.progress != Progress::Working => Ok(()),
            told => told.map(drop).context("cannot annotate the node"),
        }
    }

    /// Returns when the node has changed or the host has reverted, or after some minutes.
    async fn await_change(
        &self,
        nodes: &Api<Node>,
        node: &Node,
        reverted: Option<String>,
    ) -> Result<()> {
        let own = WatchParams::default()
            .fields(&format!("metadata.name={}", self.node))
            .disable_bookmarks();
        let mut changes = pin!(
            nodes
                .watch(&own, &node.resource_version().unwrap_or_default())
                .await?
        );
        let host_reverts = async {
            while undo::reverted() == reverted {
                sleep(Duration::from_secs(2)).await;
            }
        };
        tokio::select! {
            () = host_reverts => {}
            change = changes.next() => if let Some(Err(_) | Ok(kube::api::WatchEvent::Error(_))) = change {
                // A quiet node's version can be too old to watch from.
                sleep(Duration::from_secs(5)).await;
            },
        }
        Ok(())
    }
}
