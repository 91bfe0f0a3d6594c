//! The one watch on this node's pods.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use futures_util::StreamExt;
use kube::api::{ListParams, WatchEvent, WatchParams};
use tokio::time::{Instant, timeout};

use super::pods::{self, SlimPod};
use super::{Cluster, REQUEST_TIMEOUT, in_time};
use crate::apiserver::client::PluginIsLate;
use crate::apiserver::kube_client;

const FIRST_BACK_OFF: Duration = Duration::from_millis(500);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(30);
const SHORTEST_WATCH: Duration = Duration::from_secs(1);
/// Each watch is ended within this range, so that nodes do not reconnect in step.
const WATCH_SECONDS: std::ops::Range<u32> = 200..290;
/// The API server sends a bookmark every minute, so a watch that is silent for longer may have a dead connection.
const LONGEST_SILENCE: Duration = Duration::from_secs(75);

pub enum Change {
    /// The pod with this UID has come nearer to its end, or has other containers, labels or annotations that matter.
    Pod(String),
    /// After a gap, in which any pod may have changed.
    Connected,
}

impl Cluster {
    pub async fn watch(self, news: impl Fn(Change) + Sync) {
        let mut back_off = FIRST_BACK_OFF;
        let mut reported = None;
        loop {
            let began = Instant::now();
            let Err(error) = self.list_and_follow(&news).await;
            let was_up = self.error().is_none();
            // Waiting on for a plugin's run costs nobody anything.
            let awaits_plugin = error.is::<PluginIsLate>();
            self.set_link(Err(error));
            if was_up || self.error() != reported {
                reported = self.error();
                tracing::warn!(
                    error = reported,
                    "no answer from the API server: volumes are guarded, but not repaired"
                );
            }
            if awaits_plugin || was_up && began.elapsed() > LONGEST_BACK_OFF {
                back_off = FIRST_BACK_OFF;
            }
            tokio::time::sleep(back_off.mul_f32(0.5 + fastrand::f32())).await;
            back_off = (back_off * 2).min(LONGEST_BACK_OFF);
        }
    }

    async fn list_and_follow(
        &self,
        news: &(impl Fn(Change) + Sync),
    ) -> Result<std::convert::Infallible> {
        let mut client = kube_client(&self.0.kubeconfig).await?;
        // From the API server's cache: a stale list can only make a pod look more alive than it is.
        let mut version = self
            .connect(&client, ListParams::default().match_any(), REQUEST_TIMEOUT)
            .await?;
        tracing::info!(node = self.0.node_name, "watching this node's pods");
        loop {
            let began = Instant::now();
            let params = WatchParams::default()
                .fields(&self.selector())
                .timeout(fastrand::u32(WATCH_SECONDS));
            let request = kube::core::Request::new(pods::URL).watch(&params, &version)?;
            let was_down = self.error().is_some();
            self.set_link(Ok(client.clone()));
            if was_down {
                news(Change::Connected);
            }
            let events =
                in_time(REQUEST_TIMEOUT, client.request_events::<SlimPod>(request)).await?;
            let mut events = Box::pin(events.context("watch pods")?);
            while let Some(event) = timeout(LONGEST_SILENCE, events.next())
                .await
                .unwrap_or(None)
            {
                match event.context("watch pods")? {
                    WatchEvent::Added(pod) | WatchEvent::Modified(pod) => {
                        version = pod.resource_version.clone().unwrap_or(version);
                        let uid = pod.local_uid().to_owned();
                        if self.pods().update(pod, SystemTime::now()) {
                            news(Change::Pod(uid));
                        }
                    }
                    WatchEvent::Deleted(pod) => {
                        version = pod.resource_version.clone().unwrap_or(version);
                        let uid = pod.local_uid().to_owned();
                        self.pods().delete(pod, SystemTime::now());
                        news(Change::Pod(uid));
                    }
                    WatchEvent::Bookmark(mark) => version = mark.metadata.resource_version,
                    WatchEvent::Error(status) => bail!("watch pods: {}", status.message),
                }
            }
            drop(events);
            // A busy server may end a watch early. Resuming it misses nothing, and costs less than a list.
            ensure!(
                began.elapsed() >= SHORTEST_WATCH,
                "the API server ends the watch at once"
            );
            client = kube_client(&self.0.kubeconfig).await?;
        }
    }
}
