//! The agent can hold no call, so it parks a pod's volumes as soon as the pod is deleted, while its containers are still
//! being stopped. They notice nothing, since their mounts move along. This is a race, which the proxy does not have.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::Notify;

use super::{Locked, Parking, exposed_pods};
use crate::model::{Deleted, ParkProof, PodRef};

/// Looks whenever `changed` tells of a deletion or a mount. It asks neither the runtime nor the API server.
pub async fn park_for_ever(parking: Arc<Parking>, changed: Arc<Notify>) {
    loop {
        changed.notified().await;
        let began = Instant::now();
        if let Err(error) = park_deleted(&parking).await {
            tracing::warn!("a deleted pod's volume is not parked: {error:#}");
        }
        // A burst of mounts must not take a whole core.
        tokio::time::sleep(began.elapsed().clamp(Duration::from_millis(5), Duration::from_millis(50))).await;
    }
}

async fn park_deleted(parking: &Parking) -> Result<()> {
    let Some(layout) = parking.layout().await? else { return Ok(()) };
    let mut outcome = Ok(());
    for uid in exposed_pods(&layout, None).await? {
        let pod = parking.observer.cache().cached_pod(PodRef::unnamed(uid));
        if let Some(deleted) = Deleted::check(&pod) {
            let locked = Locked { layout: &layout, pod: &pod, lock: &mut parking.lock(&pod.id.uid).await };
            outcome = outcome.and(parking.park(locked, ParkProof::Deleted(deleted)).await);
        }
    }
    outcome
}
