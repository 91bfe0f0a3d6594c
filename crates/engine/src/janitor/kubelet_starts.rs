//! What each start of the kubelet means for a janitor that runs: other settings, or a proxy that is bypassed.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::config::Settings;
use crate::kernel::blocking;
use crate::kubelet::follow::Start;
use crate::observe::Caller;
use crate::report::{Metrics, Reporter};
use crate::store::ProxyStatus;

pub type KubeletStarts = watch::Receiver<Option<Start>>;

const POLL: Duration = Duration::from_secs(2);
/// `install` starts the proxy a few seconds before it restarts the kubelet.
const BYPASSED_FOR_LONG: Duration = Duration::from_secs(20);

/// Returns once a kubelet runs with another node name, kubeconfig, root folder or runtime than these settings have.
pub async fn next_settings(settings: &Settings, mut starts: KubeletStarts) -> Settings {
    loop {
        let start = starts.borrow_and_update().clone();
        let current = settings.clone();
        let rediscover = move || {
            Ok(start.and_then(|start| current.after_kubelet_start(start.endpoint.as_deref())))
        };
        if let Ok(Some(next)) = blocking(rediscover).await {
            tracing::info!(node = next.node_name, root = %next.kubelet_root.display(), "following the kubelet's settings");
            return next;
        }
        if starts.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

pub struct Bypass {
    pub settings: Arc<Settings>,
    pub caller: Caller,
    pub starts: KubeletStarts,
    pub metrics: Metrics,
    pub reporter: Arc<Reporter>,
}

impl Bypass {
    pub async fn report_for_ever(self) -> Infallible {
        let mut since = None;
        loop {
            self.metrics.health.lock().lacks_a_kubelet = self.starts.borrow().is_none();
            let endpoint = self.other_endpoint().await;
            self.metrics.proxy_bypassed.set(endpoint.is_some().into());
            match endpoint {
                Some(endpoint)
                    if since.get_or_insert_with(Instant::now).elapsed() >= BYPASSED_FOR_LONG =>
                {
                    self.reporter.proxy_bypassed(&endpoint);
                }
                Some(_) => {}
                None => since = None,
            }
            sleep(POLL).await;
        }
    }

    /// What the kubelet calls in place of a proxy that runs.
    async fn other_endpoint(&self) -> Option<std::path::PathBuf> {
        let proxy = match self.caller {
            Caller::Proxy => self.settings.listen.clone(),
            _ => ProxyStatus::listening(&self.settings.run_dir(), &self.settings.listen).await?,
        };
        let start = self.starts.borrow().clone()?;
        if start.bypasses(&proxy) {
            start.endpoint
        } else {
            None
        }
    }
}
