//! The janitor out of the kubelet's path: the same engine and sweeper, with no hooks. It stands by while a proxy runs
//! on the node, so that the two never both act.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Parts;
use crate::config::{DEFAULT_METRICS_ADDRESS, Settings};
use crate::kernel::blocking;
use crate::observe::{Caller, changes};
use crate::parking::{deletion, offline};
use crate::report::{Metrics, condition};
use crate::store::{ProxyStatus, agent};

const POLL: Duration = Duration::from_millis(500);
/// For a rename that is under way. Workers are killed, which they can be at any step.
const LAST_STEPS: Duration = Duration::from_secs(5);
/// Lets the changes of one stop come together.
const AFTER_A_CHANGE: Duration = Duration::from_millis(150);

/// Returns after `stop`. While a proxy runs, `proxy` has the address of its metrics.
pub async fn run(
    settings: &Settings,
    metrics: &Metrics,
    proxy: &watch::Sender<Option<SocketAddr>>,
    stop: &CancellationToken,
) -> Result<()> {
    metrics.agent.set(1);
    let Some(_alive) = stop.run_until_cancelled(lock(settings, agent::ALIVE)).await.transpose()? else { return Ok(()) };
    while let Some(turn) = stop.run_until_cancelled(await_turn(settings, proxy)).await.transpose()? {
        tracing::info!(mode = %settings.policy.mode, version = env!("CARGO_PKG_VERSION"), "looking after this node");
        let (over, own, metrics) = (stop.child_token(), settings.clone(), metrics.clone());
        let until = over.clone();
        let mut acting = std::pin::pin!(blocking(move || act(&own, &metrics, &until)));
        tokio::select! {
            ended = &mut acting => ended?,
            () = async { while find_proxy(settings).await.is_none() { sleep(POLL).await } } => {
                over.cancel();
                acting.await?;
            }
        }
        if stop.is_cancelled() {
            leave(settings).await;
        }
        agent::AgentStatus::clear(&settings.run_dir());
        drop(turn);
    }
    Ok(())
}

async fn lock(settings: &Settings, name: &str) -> io::Result<File> {
    loop {
        match agent::try_lock(&settings.run_dir(), name)? {
            Some(lock) => return Ok(lock),
            None => sleep(POLL).await,
        }
    }
}

async fn await_turn(settings: &Settings, proxy: &watch::Sender<Option<SocketAddr>>) -> io::Result<File> {
    loop {
        // The lock comes first, or a proxy could start between the look and the lock.
        let turn = lock(settings, agent::ACTING).await?;
        let found = find_proxy(settings).await;
        if proxy.send_replace(found).is_none() && found.is_some() {
            tracing::info!("a proxy runs on this node, so the agent stands by");
        }
        if found.is_none() {
            return Ok(turn);
        }
        drop(turn);
        sleep(POLL * 4).await;
    }
}

/// Where the proxy serves its metrics, if there may be one. systemd keeps the socket open across its restarts.
async fn find_proxy(settings: &Settings) -> Option<SocketAddr> {
    let last = ProxyStatus::last(&settings.run_dir());
    for socket in last.iter().map(|last| &last.listen).chain([&settings.listen]) {
        let is_absent = |error: io::Error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused);
        if !tokio::net::UnixStream::connect(socket).await.is_err_and(is_absent) {
            return Some(last.as_ref().and_then(|last| last.metrics_address).unwrap_or(DEFAULT_METRICS_ADDRESS));
        }
    }
    None
}

/// On a tokio runtime of its own, so that all of its tasks and workers end with it.
fn act(settings: &Settings, metrics: &Metrics, until: &CancellationToken) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let parts = Parts::new(settings, metrics, Caller::Agent);
        let (timer, changed) = (parts.timer.clone(), Arc::new(Notify::new()));
        let look_within = |wait| {
            changed.notify_one();
            timer.sweep_within(wait);
        };
        metrics.set_mode(settings.policy.mode);
        tokio::spawn(deletion::park_for_ever(parts.parking.clone(), changed.clone()));
        tokio::spawn(parts.parking.clone().release_sealed_for_ever());
        let mounts = async {
            if let Err(error) = changes::on_each_mount_change(|| look_within(AFTER_A_CHANGE)).await {
                tracing::warn!(%error, "the mount table is only polled");
            }
        };
        let pods = parts.observer.cluster().clone().watch(|| look_within(Duration::ZERO));
        let exits = changes::on_each_exit(&settings.runtime_socket, || look_within(AFTER_A_CHANGE));
        until.run_until_cancelled(async { tokio::join!(pods, mounts, exits, parts.sweeper(metrics).run()) }).await;
    });
    runtime.shutdown_timeout(LAST_STEPS);
    Ok(())
}

/// An agent that has stopped vouches for nothing. What is parked or quarantined stays.
async fn leave(settings: &Settings) {
    let own = settings.clone();
    let retired = blocking(move || offline::retire(&own).map_err(io::Error::other));
    let removed = condition::remove(&settings.kubeconfig, &settings.node_name);
    if !matches!(timeout(LAST_STEPS, async { tokio::join!(retired, removed) }).await, Ok((Ok(()), Ok(())))) {
        tracing::warn!("the node may keep its last TeardownStuck condition, or an empty folder beside the pods");
    }
}
