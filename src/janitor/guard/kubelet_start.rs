//! A restarted kubelet empties the volumes of pods that were deleted meanwhile, before it sends any stop. So its first
//! call waits until they are parked.

use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use tokio::time::timeout;

use super::exposed_pods;
use crate::faults::plan;
use crate::janitor::{Janitor, blocking};
use crate::kernel::process;
use crate::model::{Action, Layout, ParkProof, PodRef};
use crate::observe::Look;

/// A kubelet exits if its first call takes ten seconds, so these add up to less.
const LOOK_TIME: Duration = Duration::from_secs(4);
const API_WAIT: Duration = Duration::from_secs(2);
const HOLD: Duration = Duration::from_secs(8);
/// One that is older only connects again, and has long been through its start.
const YOUNG: Duration = Duration::from_secs(120);
const KUBELETS: [&str; 3] = ["kubelet", "hyperkube", "k3s"];

impl Janitor {
    /// `peer` has made a first call such as a kubelet makes.
    pub async fn kubelet_connected(&self, peer: Option<i32>) {
        let parked = timeout(HOLD, self.guarding(|janitor| janitor.park_what_it_may_empty(peer))).await;
        if let Ok(Err(error)) = parked {
            tracing::warn!("volumes that a restarted kubelet may empty are not parked: {error:#}");
        }
    }

    async fn park_what_it_may_empty(self, peer: Option<i32>) -> Result<()> {
        let Some(layout) = self.layout().await? else { return Ok(()) };
        let is_new = self.is_a_new_kubelet(peer).await;
        if exposed_pods(&layout).await?.is_empty() {
            return Ok(());
        }
        // As a task of its own, since it must not be dropped between a rename and its record.
        let _ = timeout(LOOK_TIME, tokio::spawn(self.clone().park_the_gone())).await;
        if is_new && self.guard_policy().parks() {
            let uids = exposed_pods(&layout).await?;
            let parked = join_all(uids.into_iter().map(|uid| self.park_unless_confirmed(&layout, uid))).await;
            parked.into_iter().collect::<Result<()>>()?;
        }
        Ok(())
    }

    async fn park_the_gone(self) -> Result<()> {
        if self.in_runtime_namespaces().await {
            self.observer.cluster.hurry(API_WAIT).await;
            let look = Look { shallow: true, api_wait: API_WAIT, ..Look::default() };
            let snapshot = self.observer.look(look, self.policy()).await?;
            let mut findings = plan(&snapshot);
            findings.retain(|finding| finding.action().is_some_and(Action::is_guard));
            self.dispatch(&snapshot, &findings).await;
        }
        Ok(())
    }

    /// A pod that does live on loses nothing by it, and gets the volume back when the API server says so.
    async fn park_unless_confirmed(&self, layout: &Layout, uid: String) -> Result<()> {
        let pod = self.observer.cached_pod(PodRef { uid, ..PodRef::default() });
        if timeout(API_WAIT, self.observer.is_sure_to_live_on(layout, &pod)).await == Ok(true) {
            return Ok(());
        }
        let mut lock = self.lock_for_parking(&pod.id.uid).await;
        self.park_exposed(layout, &pod, ParkProof::Unconfirmed, &mut lock).await
    }

    async fn is_a_new_kubelet(&self, peer: Option<i32>) -> bool {
        let Some(pid) = peer else { return false };
        let check = move || match process::stat(pid)? {
            Some(stat) if KUBELETS.iter().any(|name| stat.process.command.starts_with(name)) => {
                Ok(!process::start_time(&stat.process)?.elapsed().is_ok_and(|age| age > YOUNG))
            }
            _ => Ok(false),
        };
        blocking(check).await.unwrap_or(true) && self.guard.kubelet.lock().replace(pid) != Some(pid)
    }
}
