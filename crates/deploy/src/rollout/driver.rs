//! Takes a rollout from its stored state to its end. Every action can be repeated, so it can stop anywhere.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use backon::{ConstantBuilder, Retryable};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use tokio::time::{Instant, sleep};

use super::cluster::Cluster;
use super::compare::Comparison;
use super::order::{INSTALLER, Order, Progress, REVERT, Report, TRIAL, is_done};
use super::run::{Halt, Run, Update, pause_for};
use super::stage;
use super::state::{Phase, State};
use engine::apiserver::{is_ready, is_refusal};

/// After this many in a row the driver gives up. The state stays, for `resume`.
const RETRIES: usize = 11;

/// Returns when the rollout is over or paused.
pub async fn drive(run: &Run<'_>) -> Result<State> {
    let back_off = ConstantBuilder::new()
        .with_delay(Duration::from_secs(5))
        .with_max_times(RETRIES);
    let may_pass = |error: &anyhow::Error| !error.downcast_ref().is_none_or(is_refusal);
    let tell = |error: &anyhow::Error, _| {
        run.tell(Update::Note(&format!("Trying again in 5 s: {error:#}")))
    };
    loop {
        let state = (|| advance(run))
            .retry(back_off)
            .when(may_pass)
            .notify(tell)
            .await?;
        if state.phase.is_over() || state.phase == Phase::Paused {
            return Ok(state);
        }
    }
}

async fn advance(run: &Run<'_>) -> Result<State> {
    let state = run.own(run.store.load().await?)?;
    match state.phase {
        Phase::Running if state.stage >= run.spec.stages().len() => {
            // A pause or an abort that came first wins.
            let confirm = |phase| {
                if phase == Phase::Running {
                    Phase::Confirming
                } else {
                    phase
                }
            };
            run.update(|state| state.phase = confirm(state.phase)).await
        }
        Phase::Running => {
            run.cluster.ensure_installer(&run.spec).await?;
            after_stage(run, stage::run_stage(run, state.stage).await).await
        }
        Phase::Confirming => {
            confirm(run).await?;
            run.update(|state| state.phase = Phase::Done).await
        }
        Phase::RollingBack => {
            run.tell(Update::Note(&format!(
                "Rolling back: {}",
                state.reason.unwrap_or_default()
            )));
            roll_back(run).await?;
            run.update(|state| state.phase = Phase::RolledBack).await
        }
        Phase::Paused | Phase::Done | Phase::RolledBack => Ok(state),
    }
}

async fn after_stage(run: &Run<'_>, outcome: Result<Option<Comparison>>) -> Result<State> {
    match outcome.map_err(anyhow::Error::downcast) {
        Ok(comparison) => {
            let passed = |state: &mut State| {
                state.stage += 1;
                state.comparison = comparison.clone().or(state.comparison.take());
            };
            run.update(passed).await
        }
        Err(Ok(Halt::Regression(reason, comparison))) => {
            let failed = |state: &mut State| {
                state.phase = Phase::RollingBack;
                state.reason = Some(reason.clone());
                state.comparison = comparison.as_deref().cloned();
            };
            run.update(failed).await
        }
        Err(Ok(Halt::Paused)) => run.own(run.store.load().await?),
        Err(Ok(halt)) => Err(halt.into()),
        Err(Err(error)) => Err(error),
    }
}

async fn confirm(run: &Run<'_>) -> Result<()> {
    run.tell(Update::Note(
        "Confirming on every node, which ends its revert timer",
    ));
    let installer = run.spec.installer();
    reorder(run, |node| {
        Some(Order {
            trial: false,
            ..Order::of(node)?
        })
    })
    .await?;
    // One that is down cannot answer, and will find its order when it returns.
    let confirmed = |node: &Node| !is_ready(node) || is_done(node);
    let ours = format!("{INSTALLER}={installer}");
    await_nodes(&run.cluster, &ours, run.node_timeout(), confirmed)
        .await
        .context("cannot confirm")?;
    run.cluster.remove_unused_installers().await
}

/// The installer that already runs on a node reverts it, or the host's timer does: neither needs a new pod.
async fn roll_back(run: &Run<'_>) -> Result<()> {
    let installer = run.spec.installer();
    reorder(run, |node| {
        Some(Order {
            mode: REVERT.into(),
            ..Order::of(node)?
        })
    })
    .await?;
    let reverted = |node: &Node| match Report::of(node)
        .filter(|report| report.order.installer == installer)
    {
        None => true,
        Some(report) => (report.progress == Progress::Failed || is_done(node)) && is_ready(node),
    };
    await_nodes(&run.cluster, TRIAL, run.node_timeout(), reverted)
        .await
        .context("cannot finish the rollback")?;
    for node in run.cluster.nodes(TRIAL).await? {
        run.tell(Update::Node(&node.name_any(), "as it was before"));
    }
    reorder(run, Order::before).await?;
    run.cluster.remove_test_pods().await?;
    run.cluster.remove_unused_installers().await
}

/// Gives every node on trial a new order.
async fn reorder(run: &Run<'_>, new_order: impl Fn(&Node) -> Option<Order>) -> Result<()> {
    for batch in run.cluster.nodes(TRIAL).await?.chunks(run.spec.batch) {
        run.check_in().await?;
        run.cluster.order_all(batch, &new_order).await?;
    }
    Ok(())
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
        if Instant::now() >= deadline
            || late
                .iter()
                .all(|node| Report::current(node).is_some_and(|it| it.failed()))
        {
            let why = |node: &&Node| {
                let message = Report::current(node)
                    .map(|report| report.message)
                    .filter(|text| !text.is_empty());
                let silent = if is_ready(node) {
                    "its installer has not answered"
                } else {
                    "it is not Ready"
                };
                format!(
                    "{}: {}",
                    node.name_any(),
                    message.as_deref().unwrap_or(silent)
                )
            };
            bail!(
                "these nodes keep their order; mend or delete them, and try again:\n{}",
                late.iter().map(why).collect::<Vec<_>>().join("\n")
            );
        }
        sleep(pause_for(nodes.len())).await;
    }
}
