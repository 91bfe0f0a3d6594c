//! A restarted kubelet empties the volumes of pods that were deleted meanwhile, before it sends any stop. So its first
//! call waits until they are parked.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::{Locked, Parking, exposed_pods};
use crate::kernel::{blocking, process};
use crate::model::{Layout, ParkProof, PodRef, Unconfirmed};

/// A kubelet exits if its first call takes ten seconds, so these add up to less.
const PASS_TIME: Duration = Duration::from_secs(4);
const HOLD: Duration = Duration::from_secs(8);
/// One that is older only connects again, and has long been through its start.
const YOUNG: Duration = Duration::from_secs(120);
const KUBELETS: [&str; 3] = ["kubelet", "hyperkube", "k3s"];

/// The PID of the last kubelet that was seen to start.
#[derive(Clone, Default)]
pub struct KubeletStarts(Arc<Mutex<Option<i32>>>);

impl KubeletStarts {
    pub const API_WAIT: Duration = Duration::from_secs(2);

    /// `pass` parks for the pods that are known to be gone. It runs only if a volume is exposed.
    pub async fn connected(&self, parking: &Arc<Parking>, peer: Option<i32>, pass: BoxFuture<'static, ()>) {
        let parked = timeout(HOLD, parking.detached(|parking| self.clone().park(parking, peer, pass))).await;
        if let Ok(Err(error)) = parked {
            tracing::warn!("volumes that a restarted kubelet may empty are not parked: {error:#}");
        }
    }

    async fn park(self, parking: Arc<Parking>, peer: Option<i32>, pass: BoxFuture<'static, ()>) -> Result<()> {
        let Some(layout) = parking.layout().await? else { return Ok(()) };
        let is_new = self.note_if_new(peer).await;
        if exposed_pods(&layout, None).await?.is_empty() {
            return Ok(());
        }
        // As a task of its own, since it must not be dropped between a rename and its record.
        let _ = timeout(PASS_TIME, tokio::spawn(pass)).await;
        if is_new && parking.policy().parks() {
            let uids = exposed_pods(&layout, None).await?;
            let parked = join_all(uids.into_iter().map(|uid| park_if_unconfirmed(&parking, &layout, uid))).await;
            parked.into_iter().collect::<Result<()>>()?;
        }
        Ok(())
    }

    async fn note_if_new(&self, peer: Option<i32>) -> bool {
        let Some(pid) = peer else { return false };
        let is_a_young_kubelet = move || match process::stat(pid)? {
            Some(stat) if KUBELETS.iter().any(|name| stat.process.command.starts_with(name)) => {
                Ok(!process::start_time(&stat.process)?.elapsed().is_ok_and(|age| age > YOUNG))
            }
            _ => Ok(false),
        };
        blocking(is_a_young_kubelet).await.unwrap_or(true) && self.0.lock().replace(pid) != Some(pid)
    }
}

/// A pod that does live on loses nothing by it, and gets the volume back when the API server says so.
async fn park_if_unconfirmed(parking: &Parking, layout: &Layout, uid: String) -> Result<()> {
    let pod = parking.observer.cache().cached_pod(PodRef::unnamed(uid));
    let is_kept = timeout(KubeletStarts::API_WAIT, parking.observer.is_kept_by_kubelet(layout, &pod)).await;
    let Some(proof) = Unconfirmed::check(&pod, &is_kept.unwrap_or_default()) else { return Ok(()) };
    let mut lock = parking.lock(&pod.id.uid).await;
    parking.park(Locked { layout, pod: &pod, lock: &mut lock }, ParkProof::Unconfirmed(proof)).await
}
