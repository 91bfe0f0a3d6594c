//! One step of a rollout: install on more nodes, run a test pod on each, then soak and compare.

use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::future::try_join_all;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use tokio::time::{Instant, sleep};

use super::cluster::{is_pod_ready, pending_reason};
use super::compare::Comparison;
use super::order::{Order, Report, is_done};
use super::run::{Halt, Run, Update, pause_for};
use super::sample::Sample;
use super::spec::Spec;
use super::test_pod::run_test_pod;
use engine::apiserver::is_ready;

/// The nodes that the rollout is for, in the order in which they are taken: control plane last.
fn queue<'a>(pool: &'a [Node], spec: &Spec, order: &Order) -> Vec<&'a Node> {
    let finished = spec.last_order();
    let is_finished = |node: &Node| {
        Report::current(node).is_some_and(|told| told.order == finished && !told.failed())
    };
    let on_trial = |node: &Node| Order::of(node).is_some_and(|order| order.trial);
    let mut queue: Vec<_> = pool
        .iter()
        .filter(|node| on_trial(node) || is_ready(node) && !is_finished(node))
        .collect();
    queue.sort_by_key(|node| {
        let controls = node
            .labels()
            .contains_key("node-role.kubernetes.io/control-plane");
        (
            Order::of(node).as_ref() != Some(order),
            !on_trial(node),
            controls,
        )
    });
    queue
}

/// Returns nothing if the step is no larger than the one before it.
pub(super) async fn run_stage(run: &Run<'_>, index: usize) -> Result<Option<Comparison>> {
    let spec = &run.spec;
    let stages = run.spec.stages();
    let (mode, step) = stages[index];
    let order = Order {
        installer: spec.installer(),
        mode: mode.to_string(),
        trial: true,
    };
    let pool = run.cluster.pool(spec).await?;
    let queue = queue(&pool, spec, &order);
    let earlier = spec.steps[..index % spec.steps.len()]
        .iter()
        .map(|step| step.of(queue.len()))
        .max();
    let ordered = queue
        .iter()
        .filter(|node| Order::of(node).as_ref() == Some(&order))
        .count();
    let passed = earlier.unwrap_or(0).min(ordered);
    let size = step.of(queue.len()).max(ordered);
    if size <= passed {
        return Ok(None);
    }
    let (canaries, others) = queue.split_at(size);
    run.tell(Update::Stage {
        number: index + 1,
        of: stages.len(),
        mode,
        nodes: size,
        pool: queue.len(),
    });

    // After an interruption the order of the queue no longer tells which nodes are new, so all are tested.
    let new = if ordered > passed {
        canaries
    } else {
        &canaries[passed..]
    };
    let newest_first: Vec<_> = canaries.iter().rev().copied().collect();
    let mut canaries = Sample::take(&run.cluster, &newest_first).await?;
    let mut others = Sample::take(&run.cluster, others).await?;
    let usual_error_share = canaries.error_share();
    for batch in new.chunks(spec.batch) {
        watch_canaries(run).await?;
        try_join_all(
            batch
                .iter()
                .map(|node| run.cluster.order(node, Some(&order))),
        )
        .await?;
        let names: Vec<_> = batch.iter().map(|node| node.name_any()).collect();
        await_installed(run, &names).await?;
        run_test_pods(run, &names).await?;
    }

    tokio::join!(
        canaries.restart_call_count(&run.cluster),
        others.restart_call_count(&run.cluster)
    );
    let soak = Duration::from_secs(spec.soak_seconds);
    let began = Instant::now();
    loop {
        let interval = (soak / 20).clamp(Duration::from_secs(1), Duration::from_secs(30));
        sleep(
            interval
                .max(pause_for(pool.len()))
                .min(soak.saturating_sub(began.elapsed())),
        )
        .await;
        let is_last = began.elapsed() >= soak;
        let pool = watch_canaries(run).await?;
        let (canaries, others) = tokio::try_join!(
            canaries.measure(&run.cluster, &pool),
            others.measure(&run.cluster, &pool)
        )?;
        let comparison = Comparison {
            canaries,
            others,
            usual_error_share,
        };
        let regression = comparison.regression(spec.tolerance);
        run.tell(Update::Soaking {
            elapsed: began.elapsed(),
            of: soak,
            comparison: &comparison,
        });
        if is_last || regression.is_some() {
            run.tell(Update::Compared(&comparison));
            return match regression {
                Some(reason) => Err(Halt::Regression(reason, Some(comparison.into())).into()),
                None => Ok(Some(comparison)),
            };
        }
    }
}

/// Lists the pool, and halts if a node has given up on its order.
async fn watch_canaries(run: &Run<'_>) -> Result<Vec<Node>> {
    run.check_in().await?;
    let pool = run.cluster.pool(&run.spec).await?;
    for node in &pool {
        if let Some(report) =
            Report::of(node).filter(|report| report.order.trial && report.failed())
        {
            bail!(Halt::regression(format!(
                "{}: {}",
                node.name_any(),
                report.message
            )));
        }
    }
    Ok(pool)
}

async fn await_installed(run: &Run<'_>, names: &[String]) -> Result<()> {
    let deadline = Instant::now() + run.node_timeout();
    let mut waiting = names.to_vec();
    loop {
        let pool = watch_canaries(run).await?;
        let pods = run.cluster.installer_pods(&run.spec.installer()).await?;
        let pod_on = |name: &str| {
            pods.iter().find(|pod| {
                pod.spec
                    .iter()
                    .any(|spec| spec.node_name.as_deref() == Some(name))
            })
        };
        waiting.retain(|name| {
            let Some(node) = pool.iter().find(|node| node.name_any() == *name) else {
                return false;
            };
            let installed =
                is_done(node) && is_ready(node) && pod_on(name).is_some_and(is_pod_ready);
            if installed {
                run.tell(Update::Node(name, "installed"));
            }
            !installed
        });
        let Some(name) = waiting.first() else {
            return Ok(());
        };
        if Instant::now() >= deadline {
            let why = pod_on(name).map_or_else(|| "it has no installer pod".into(), pending_reason);
            bail!(Halt::regression(format!(
                "{name} was not installed in time: {why}"
            )));
        }
        sleep(pause_for(pool.len())).await;
    }
}

async fn run_test_pods(run: &Run<'_>, nodes: &[String]) -> Result<()> {
    let watch = async {
        loop {
            let pool = watch_canaries(run).await?;
            sleep(2 * pause_for(pool.len())).await;
        }
    };
    tokio::select! {
        tested = try_join_all(nodes.iter().map(|node| run_test_pod(run, node))) => tested.map(drop),
        halted = watch => halted,
    }
}
