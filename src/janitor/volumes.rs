//! Connects the proxy's volume hooks to `parking`.

use std::sync::Arc;

use anyhow::Result;

use super::engine::Engine;
use crate::hooks::{Answer, Listing, VolumeHooks};
use crate::model::PodRef;
use crate::observe::{Depth, Scope};
use crate::parking::{KubeletStarts, Parking, Stops, start};

#[derive(derive_new::new)]
pub struct VolumeGuard {
    parking: Arc<Parking>,
    #[new(default)]
    stops: Stops,
    #[new(default)]
    kubelet_starts: KubeletStarts,
    /// None in a proxy that has fallen back to relaying.
    engine: Option<Arc<Engine>>,
}

impl VolumeHooks for VolumeGuard {
    async fn kubelet_connected(&self, peer: Option<i32>) {
        let engine = self.engine.clone();
        let scope =
            Scope { depth: Depth::Inventory, api_wait: KubeletStarts::API_WAIT, reconnect: true, ..Scope::default() };
        let pass = async move {
            if let Some(engine) = engine {
                let _ = engine.pass(scope).await;
            }
        };
        self.kubelet_starts.connected(&self.parking, peer, Box::pin(pass)).await;
    }

    async fn run_sandbox<A: Answer>(&self, pod: PodRef, call: impl Future<Output = A> + Send) -> Result<A> {
        start::run_sandbox(&self.parking, pod, call).await
    }

    async fn before_create_container(&self, pod: PodRef) -> Result<()> {
        start::before_create_container(&self.parking, pod).await
    }

    async fn stop_sandbox<A: Answer>(&self, id: &str, call: impl Future<Output = A> + Send) -> Result<A> {
        self.stops.stop_sandbox(&self.parking, id, call).await
    }

    async fn after_pod_list(&self, uid: String, listing: Listing) -> Result<()> {
        self.stops.after_pod_list(&self.parking, uid, listing).await
    }
}
