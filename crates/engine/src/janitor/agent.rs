//! The janitor out of the kubelet's path: the same engine and controller, with no hooks. It stands by while the kubelet
//! uses a proxy, so that the two never both act.

use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Parts;
use super::kubelet_starts::{KubeletStarts, next_settings};
use crate::config::{DEFAULT_METRICS_ADDRESS, Settings};
use crate::kernel::blocking;
use crate::kubelet::follow::follow;
use crate::observe::Caller;
use crate::parking::offline;
use crate::report::{Metrics, condition};
use crate::store::{ProxyStatus, agent};

const POLL: Duration = Duration::from_millis(500);
/// For a rename that is under way. Workers are killed, which they can be at any step.
const LAST_STEPS: Duration = Duration::from_secs(5);

/// Returns after `stop`. While the kubelet uses a proxy, `proxy` has the address of its metrics.
pub async fn run(
    settings: &Settings,
    metrics: &Metrics,
    proxy: &watch::Sender<Option<SocketAddr>>,
    stop: &CancellationToken,
) -> Result<()> {
    metrics.agent.set(1);
    let Some(_alive) = stop
        .run_until_cancelled(lock(settings, agent::ALIVE))
        .await
        .transpose()?
    else {
        return Ok(());
    };
    let starts = follow();
    let mut settings = settings.clone();
    while let Some(acting) = stop
        .run_until_cancelled(stand_by(&settings, &starts, proxy))
        .await
        .transpose()?
    {
        tracing::info!(mode = %settings.policy.mode, version = env!("CARGO_PKG_VERSION"), "looking after this node");
        let next = act_until_a_change(&settings, metrics, &starts, stop).await?;
        if stop.is_cancelled() {
            leave(&settings).await;
        }
        agent::AgentStatus::clear(&settings.run_dir());
        drop(acting);
        settings = next.unwrap_or(settings);
    }
    Ok(())
}

/// Returns the settings of a new kubelet, if that is what has changed.
async fn act_until_a_change(
    settings: &Settings,
    metrics: &Metrics,
    starts: &KubeletStarts,
    stop: &CancellationToken,
) -> io::Result<Option<Settings>> {
    let over = stop.child_token();
    let mut engine = std::pin::pin!(blocking({
        let settings = settings.clone();
        let metrics = metrics.clone();
        let starts = starts.clone();
        let over = over.clone();
        move || act(&settings, &metrics, starts, &over)
    }));
    let until_a_proxy = async {
        while proxy_in_use(settings, starts).await.is_none() {
            sleep(POLL).await;
        }
    };
    let next = tokio::select! {
        ended = &mut engine => return ended.map(|()| None),
        () = until_a_proxy => None,
        next = next_settings(settings, starts.clone()) => Some(next),
    };
    over.cancel();
    engine.await.map(|()| next)
}

async fn lock(settings: &Settings, name: &str) -> io::Result<File> {
    loop {
        match agent::try_lock(&settings.run_dir(), name)? {
            Some(lock) => return Ok(lock),
            None => sleep(POLL).await,
        }
    }
}

/// Returns with the lock to act, once the kubelet uses no proxy.
async fn stand_by(
    settings: &Settings,
    starts: &KubeletStarts,
    proxy: &watch::Sender<Option<SocketAddr>>,
) -> io::Result<File> {
    loop {
        // The lock comes first, or a proxy could start between the check and the lock.
        let acting = lock(settings, agent::ACTING).await?;
        let found = proxy_in_use(settings, starts).await;
        if proxy.send_replace(found).is_none() && found.is_some() {
            tracing::info!("the kubelet uses a proxy, so the agent stands by");
        }
        if found.is_none() {
            return Ok(acting);
        }
        drop(acting);
        sleep(POLL).await;
    }
}

/// Where that proxy serves its metrics.
async fn proxy_in_use(settings: &Settings, starts: &KubeletStarts) -> Option<SocketAddr> {
    let start = starts
        .borrow()
        .clone()
        .filter(|start| !start.uses(&settings.runtime_socket))?;
    let run_dir = settings.run_dir();
    ProxyStatus::listening(&run_dir, &settings.listen)
        .await
        .filter(|socket| start.uses(socket))?;
    Some(
        ProxyStatus::last(&run_dir)
            .and_then(|last| last.metrics_address)
            .unwrap_or(DEFAULT_METRICS_ADDRESS),
    )
}

/// On a tokio runtime of its own, so that all of its tasks and workers end with it.
fn act(
    settings: &Settings,
    metrics: &Metrics,
    starts: KubeletStarts,
    until: &CancellationToken,
) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let parts = Parts::new(settings, metrics, Caller::Agent);
        until.run_until_cancelled(parts.run(starts)).await;
    });
    runtime.shutdown_timeout(LAST_STEPS);
    Ok(())
}

/// An agent that has stopped vouches for nothing. What is parked or quarantined stays.
async fn leave(settings: &Settings) {
    let own = settings.clone();
    let retired = blocking(move || offline::retire(&own).map_err(io::Error::other));
    let removed = condition::remove(&settings.kubeconfig, &settings.node_name);
    if !matches!(
        timeout(LAST_STEPS, async { tokio::join!(retired, removed) }).await,
        Ok((Ok(()), Ok(())))
    ) {
        tracing::warn!(
            "the node may keep its last TeardownStuck condition, or an empty folder beside the pods"
        );
    }
}
