//! Takes a rollout from its stored state to its end. Every action can be repeated, so it can stop anywhere.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::future::try_join_all;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use tokio::time::{Instant, sleep};

use super::cluster::Cluster;
use super::compare::Comparison;
use super::errors::is_refusal;
use super::order::{INSTALLER, Order, Progress, REVERT, Report, TRIAL};
use super::state::{Phase, Spec, State, Store};
use crate::deploy::health::is_ready;
use crate::model::Mode;

/// How often in a row the API server may fail before the driver gives up. The state stays, for `resume`.
const ATTEMPTS: u32 = 12;

/// What the operator is told along the way.
pub enum Update<'a> {
    Stage { number: usize, of: usize, mode: Mode, nodes: usize, pool: usize },
    Node(&'a str, &'a str),
    Soaking { elapsed: Duration, of: Duration, comparison: &'a Comparison },
    Compared(&'a Comparison),
    Note(&'a str),
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Halt {
    #[error("{0}")]
    Regression(String, Option<Box<Comparison>>),
    #[error("the rollout was paused")]
    Paused,
    #[error("another command has taken the rollout over")]
    TakenOver,
}

impl Halt {
    pub fn regression(reason: String) -> Self {
        Self::Regression(reason, None)
    }
}

/// The time between two lists of a pool of this size.
pub(super) fn pause_for(nodes: usize) -> Duration {
    Duration::from_millis(500 + 5 * nodes as u64)
}

pub(super) struct Driver<'a> {
    pub cluster: Cluster,
    pub store: Store,
    pub spec: Spec,
    pub id: u32,
    pub listener: &'a dyn Fn(Update),
}

impl Driver<'_> {
    pub fn tell(&self, update: Update) {
        (self.listener)(update);
    }

    pub fn node_timeout(&self) -> Duration {
        Duration::from_secs(self.spec.node_timeout_seconds)
    }

    /// Returns when the rollout is over or paused.
    pub async fn drive(&self) -> Result<State> {
        let mut failures = 0;
        loop {
            let error = match self.advance().await {
                Ok(state) if state.phase.is_over() || state.phase == Phase::Paused => return Ok(state),
                Ok(_) => {
                    failures = 0;
                    continue;
                }
                Err(error) => error,
            };
            failures += 1;
            if failures == ATTEMPTS || error.downcast_ref().is_none_or(is_refusal) {
                return Err(error);
            }
            self.tell(Update::Note(&format!("Trying again in 5 s: {error:#}")));
            sleep(Duration::from_secs(5)).await;
        }
    }

    async fn advance(&self) -> Result<State> {
        let state = self.own(self.store.load().await?)?;
        match state.phase {
            Phase::Running if state.stage >= self.spec.stages().len() => {
                // A pause or an abort that came first wins.
                self.update(|state| {
                    state.phase = if state.phase == Phase::Running { Phase::Confirming } else { state.phase }
                })
                .await
            }
            Phase::Running => {
                self.cluster.ensure_installer(&self.spec).await?;
                self.after_stage(self.run_stage(state.stage).await).await
            }
            Phase::Confirming => {
                self.confirm().await?;
                self.update(|state| state.phase = Phase::Done).await
            }
            Phase::RollingBack => {
                self.tell(Update::Note(&format!("Rolling back: {}", state.reason.unwrap_or_default())));
                self.roll_back().await?;
                self.update(|state| state.phase = Phase::RolledBack).await
            }
            Phase::Paused | Phase::Done | Phase::RolledBack => Ok(state),
        }
    }

    async fn after_stage(&self, outcome: Result<Option<Comparison>>) -> Result<State> {
        match outcome.map_err(anyhow::Error::downcast) {
            Ok(comparison) => {
                let passed = |state: &mut State| {
                    state.stage += 1;
                    state.comparison = comparison.clone().or(state.comparison.take());
                };
                self.update(passed).await
            }
            Err(Ok(Halt::Regression(reason, comparison))) => {
                let failed = |state: &mut State| {
                    (state.phase, state.reason) = (Phase::RollingBack, Some(reason.clone()));
                    state.comparison = comparison.as_deref().cloned();
                };
                self.update(failed).await
            }
            Err(Ok(Halt::Paused)) => self.own(self.store.load().await?),
            Err(Ok(halt)) => Err(halt.into()),
            Err(Err(error)) => Err(error),
        }
    }

    fn own(&self, state: Option<State>) -> Result<State> {
        Ok(state.filter(|state| state.driver == self.id).ok_or(Halt::TakenOver)?)
    }

    async fn update(&self, change: impl Fn(&mut State)) -> Result<State> {
        let changed = |state| {
            let mut state = self.own(state)?;
            change(&mut state);
            Ok(state)
        };
        self.store.update(changed).await
    }

    /// Fails if the rollout was paused or taken over.
    pub async fn check_in(&self) -> Result<()> {
        if self.own(self.store.load().await?)?.phase == Phase::Paused {
            bail!(Halt::Paused);
        }
        Ok(())
    }

    async fn confirm(&self) -> Result<()> {
        self.tell(Update::Note("Confirming on every node, which ends its revert timer"));
        let installer = self.spec.installer();
        self.reorder(|node| Some(Order { trial: false, ..Order::of(node)? })).await?;
        // One that is down cannot answer, and will find its order when it returns.
        let confirmed = |node: &Node| !is_ready(node) || is_done(node);
        let ours = format!("{INSTALLER}={installer}");
        await_nodes(&self.cluster, &ours, self.node_timeout(), confirmed).await.context("cannot confirm")?;
        self.cluster.remove_unused_installers().await
    }

    /// The installer that already runs on a node reverts it, or the host's timer does: neither needs a new pod.
    async fn roll_back(&self) -> Result<()> {
        let installer = self.spec.installer();
        self.reorder(|node| Some(Order { mode: REVERT.into(), ..Order::of(node)? })).await?;
        let reverted = |node: &Node| match Report::of(node).filter(|report| report.order.installer == installer) {
            None => true,
            Some(report) => (report.progress == Progress::Failed || is_done(node)) && is_ready(node),
        };
        await_nodes(&self.cluster, TRIAL, self.node_timeout(), reverted).await.context("cannot finish the rollback")?;
        for node in self.cluster.nodes(TRIAL).await? {
            self.tell(Update::Node(&node.name_any(), "as it was before"));
        }
        self.reorder(Order::before).await?;
        self.cluster.remove_test_pods().await?;
        self.cluster.remove_unused_installers().await
    }

    /// Gives every node on trial a new order.
    async fn reorder(&self, new_order: impl Fn(&Node) -> Option<Order>) -> Result<()> {
        for batch in self.cluster.nodes(TRIAL).await?.chunks(self.spec.batch) {
            self.check_in().await?;
            try_join_all(batch.iter().map(|node| async { self.cluster.order(node, new_order(node).as_ref()).await }))
                .await?;
        }
        Ok(())
    }
}

pub(super) fn is_done(node: &Node) -> bool {
    Report::current(node).is_some_and(|report| report.progress == Progress::Done)
}

/// Waits until every chosen node is `settled`, or one has failed its order without settling.
pub(super) async fn await_nodes(
    cluster: &Cluster,
    selector: &str,
    limit: Duration,
    settled: impl Fn(&Node) -> bool,
) -> Result<()> {
    let deadline = Instant::now() + limit;
    loop {
        let nodes = cluster.nodes(selector).await?;
        let late: Vec<_> = nodes.iter().filter(|node| !settled(node)).collect();
        if late.is_empty() {
            return Ok(());
        }
        if Instant::now() >= deadline || late.iter().all(|node| Report::current(node).is_some_and(|it| it.failed())) {
            let why = |node: &&Node| {
                let message = Report::current(node).map(|report| report.message).filter(|text| !text.is_empty());
                let silent = if is_ready(node) { "its installer has not answered" } else { "it is not Ready" };
                format!("{}: {}", node.name_any(), message.as_deref().unwrap_or(silent))
            };
            bail!(
                "these nodes keep their order; mend or delete them, and try again:\n{}",
                late.iter().map(why).collect::<Vec<_>>().join("\n")
            );
        }
        sleep(pause_for(nodes.len())).await;
    }
}
