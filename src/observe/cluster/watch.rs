//! The one watch on this node's pods.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use futures_util::TryStreamExt;
use kube::api::{ListParams, WatchEvent, WatchParams};

use super::pods::{self, SlimPod};
use super::{Cluster, kube_client};

const FIRST_BACK_OFF: Duration = Duration::from_millis(500);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(30);
const SHORTEST_WATCH: Duration = Duration::from_secs(1);
/// Each watch is ended within this range, so that nodes do not reconnect in step. It stays below the client's
/// read timeout, which notices a dead connection.
const WATCH_SECONDS: std::ops::Range<u32> = 200..290;

impl Cluster {
    /// Calls `news` whenever a pod's end comes nearer, or the API server is back.
    pub async fn watch(self, news: impl Fn() + Sync) {
        let (mut back_off, mut reported) = (FIRST_BACK_OFF, None);
        loop {
            let began = Instant::now();
            let Err(error) = self.list_and_follow(&news).await;
            let was_up = self.error().is_none();
            self.set_link(Err(error));
            if was_up || self.error() != reported {
                reported = self.error();
                tracing::warn!(error = reported, "no word from the API server: volumes are guarded, but not repaired");
            }
            if was_up && began.elapsed() > LONGEST_BACK_OFF {
                back_off = FIRST_BACK_OFF;
            }
            let _ = tokio::time::timeout(back_off.mul_f32(0.5 + fastrand::f32()), self.0.hurry.notified()).await;
            back_off = (back_off * 2).min(LONGEST_BACK_OFF);
        }
    }

    async fn list_and_follow(&self, news: &(impl Fn() + Sync)) -> Result<std::convert::Infallible> {
        // From the API server's cache: a stale list can only make a pod look more alive than it is.
        let (mut client, mut version) = self.connect(ListParams::default().match_any()).await?;
        tracing::info!(node = self.0.node_name, "watching this node's pods");
        loop {
            let began = Instant::now();
            let params = WatchParams::default().fields(&self.selector()).timeout(fastrand::u32(WATCH_SECONDS));
            let request = kube::core::Request::new(pods::URL).watch(&params, &version)?;
            self.set_link(Ok(client.clone()));
            news();
            let mut events = std::pin::pin!(client.request_events::<SlimPod>(request).await.context("watch pods")?);
            while let Some(event) = events.try_next().await.context("watch pods")? {
                match event {
                    WatchEvent::Added(pod) | WatchEvent::Modified(pod) => {
                        version.clone_from(&pod.metadata.resource_version);
                        if self.pods().update(pod, SystemTime::now()) {
                            news();
                        }
                    }
                    WatchEvent::Deleted(pod) => {
                        version.clone_from(&pod.metadata.resource_version);
                        self.pods().delete(pod, SystemTime::now());
                        news();
                    }
                    WatchEvent::Bookmark(mark) => version = mark.metadata.resource_version,
                    WatchEvent::Error(status) => bail!("watch pods: {}", status.message),
                }
            }
            // A busy server may end a watch early. Resuming it misses nothing, and costs less than a list.
            ensure!(began.elapsed() >= SHORTEST_WATCH, "the API server ends the watch at once");
            client = kube_client(&self.0.kubeconfig).await?;
        }
    }
}
