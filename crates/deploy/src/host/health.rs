//! Checks that the proxy relays and that the node stays healthy with it, so that `install` knows when to revert. It
//! only reads.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use tokio::time::{Instant, sleep, timeout};

use engine::apiserver::{self, condition};
use engine::config::Settings;
use engine::cri::{self, Status};
use engine::kubelet::{Kubelet, same_socket};
use engine::service::Record;

/// A proxy or kubelet that crashes in a loop seems well for a moment.
const STEADY: Duration = Duration::from_secs(3);
/// After this a kubelet has reported any trouble, even one that sends no status while nothing changes.
const REPORTED_BY: Duration = Duration::from_secs(45);
const PROBE_LIMIT: Duration = Duration::from_secs(10);
const PROXY_RELAYS: &str = "the proxy relays, but the kubelet is not well";
const RUNTIME_IS_DOWN: &str = "the runtime itself does not answer";

/// Whether the reason for a revert leaves it open that the proxy was at fault. It is text, since it passes through
/// `revert.sh`.
pub fn is_unclear(reason: &str) -> bool {
    reason.contains(PROXY_RELAYS) || reason.contains(RUNTIME_IS_DOWN)
}

/// Makes the calls that keep a node Ready, and returns the runtime's name and version.
pub async fn probe(socket: &Path) -> Result<String> {
    let client = cri::Client::new(socket);
    let calls = async {
        let version = client.version().await?;
        let conditions = client
            .status(false)
            .await?
            .status
            .unwrap_or_default()
            .conditions;
        client.sandboxes().await?;
        client.containers().await?;
        Ok::<_, Status>((version, conditions))
    };
    let (version, conditions) = (timeout(PROBE_LIMIT, calls).await)
        .map_err(|_| anyhow!("no answer in {PROBE_LIMIT:?}"))
        .and_then(|reply| {
            reply.map_err(|status| anyhow!("{:?}: {}", status.code(), status.message()))
        })
        .with_context(|| format!("a call to {} failed", socket.display()))?;
    let ready = conditions
        .iter()
        .any(|condition| condition.r#type == "RuntimeReady" && condition.status);
    ensure!(
        ready,
        "the runtime behind {} does not report RuntimeReady",
        socket.display()
    );
    Ok(format!(
        "{} {}",
        version.runtime_name, version.runtime_version
    ))
}

/// What must be well.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    Service,
    ServiceAndKubelet,
}

/// Waits until the same processes have been well for a while. `go_on` can end the wait early.
pub async fn await_healthy(
    settings: &Settings,
    scope: Scope,
    limit: Duration,
    go_on: impl Fn() -> Result<()>,
) -> Result<()> {
    let deadline = Instant::now() + limit;
    let mut well_since = None;
    let mut trouble = anyhow!("the proxy or the kubelet keeps restarting");
    loop {
        go_on()?;
        match (check(settings, scope).await, well_since) {
            (Ok(pids), Some((same, since))) if pids == same => {
                if Instant::now() >= since + STEADY {
                    return Ok(());
                }
                sleep(Duration::from_millis(500)).await;
                continue;
            }
            (Ok(pids), _) => well_since = Some((pids, Instant::now())),
            (Err(error), _) => (well_since, trouble) = (None, error),
        }
        if Instant::now() >= deadline {
            let limit = humantime::Duration::from(limit);
            return Err(trouble.context(format!("the node was not healthy within {limit}")));
        }
        sleep(Duration::from_millis(500)).await;
    }
}

/// Returns the PIDs of the proxy and the kubelet.
async fn check(settings: &Settings, scope: Scope) -> Result<(u32, Option<u32>)> {
    if let Err(error) = probe(&settings.listen).await {
        probe(&settings.runtime_socket)
            .await
            .context(RUNTIME_IS_DOWN)?;
        return Err(error);
    }
    let service = Record::current().context("cri-janitor.service is not running")?;
    if let Some(reason) = service.relay_only {
        bail!("the service relays only, because {reason}");
    }
    if scope == Scope::Service {
        return Ok((service.pid, None));
    }
    let kubelet = async {
        if let Some(socket) = bypass(settings)? {
            bail!("the kubelet uses {}", socket.display());
        }
        check_kubelet(settings).await
    };
    Ok((service.pid, Some(kubelet.await.context(PROXY_RELAYS)?)))
}

/// The socket that the kubelet's flags and files name, if it is not the proxy's.
pub fn bypass(settings: &Settings) -> Result<Option<PathBuf>> {
    let kubelet = Kubelet::find()?.context("the kubelet is not running")?;
    let (socket, _) = kubelet.endpoint()?;
    Ok(Some(socket).filter(|socket| !same_socket(socket, &settings.listen)))
}

/// Waits for a kubelet that may have restarted to report its node Ready. Until then the Node shows the old one's state.
pub async fn await_kubelet(settings: &Settings, limit: Duration) {
    let deadline = Instant::now() + limit;
    while check_kubelet(settings).await.is_err() && Instant::now() < deadline {
        sleep(Duration::from_secs(1)).await;
    }
}

/// Returns its PID.
async fn check_kubelet(settings: &Settings) -> Result<u32> {
    let kubelet = Kubelet::find()?.context("the kubelet is not running")?;
    let age = kubelet.age().context("the kubelet has exited")?;
    // An API server that cannot be reached says nothing against the proxy.
    if let Ok(Ok(node)) = timeout(Duration::from_secs(5), own_node(settings)).await {
        let ready = condition(&node, "Ready").context("the node has no Ready condition")?;
        ensure!(
            ready.status == "True",
            "the node is not Ready: {}",
            ready.message.as_deref().unwrap_or_default()
        );
        let started = (Timestamp::now() - age).as_second();
        let fresh = ready
            .last_heartbeat_time
            .as_ref()
            .is_some_and(|time| time.0.as_second() >= started);
        ensure!(
            fresh || age > REPORTED_BY,
            "the kubelet has not reported since it started"
        );
    }
    Ok(kubelet.pid)
}

async fn own_node(settings: &Settings) -> Result<Node> {
    Ok(
        Api::all(apiserver::kube_client(&settings.kubeconfig).await?)
            .get(&settings.node_name)
            .await?,
    )
}
