//! Keeps what the API server says about this node's pods, using the kubelet's credentials. It only reads. While the
//! server is out of reach, every pod is unknown.

mod identity;
mod pods;
mod spec;
#[cfg(test)]
mod tests;
mod watch;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use k8s_openapi::api::storage::v1::CSINode;
use kube::api::ListParams;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::{Instant, timeout};

use crate::apiserver::{brief, client};
use crate::config::Settings;
use planner::model::ApiPresence;
pub use pods::Listed;
use pods::{PodList, Pods};
pub use watch::Change;

/// The API server's own limit. Nobody waits this long: the link is made, and a list ends, in the background.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a command waits for a credential plugin, and for each answer.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
/// The least time between two consistent lists, which cost the API server the most.
const LIST_INTERVAL: Duration = Duration::from_secs(2);
const DRIVERS_LAST: Duration = Duration::from_secs(10);

/// A client, for as long as the API server answers and the node's name is proven.
pub type Link = Result<kube::Client, String>;

#[derive(Clone)]
pub struct Cluster(Arc<Shared>);

struct Shared {
    kubeconfig: PathBuf,
    node_name: String,
    pod_folders: PathBuf,
    link: tokio::sync::watch::Sender<Link>,
    pods: Mutex<Pods>,
    /// When the last consistent list began.
    listed: Arc<tokio::sync::Mutex<Option<Instant>>>,
    drivers: Mutex<Option<(Instant, BTreeSet<String>)>>,
}

impl Cluster {
    pub fn new(settings: &Settings) -> Self {
        Self(Arc::new(Shared {
            kubeconfig: settings.kubeconfig.clone(),
            node_name: settings.node_name.clone(),
            pod_folders: settings.kubelet_root.join("pods"),
            link: tokio::sync::watch::Sender::new(
                Err("the API server has not answered yet".into()),
            ),
            pods: Mutex::default(),
            listed: Arc::default(),
            drivers: Mutex::default(),
        }))
    }

    pub fn link(&self) -> tokio::sync::watch::Receiver<Link> {
        self.0.link.subscribe()
    }

    pub fn error(&self) -> Option<String> {
        self.0.link.borrow().as_ref().err().cloned()
    }

    /// One list in place of a watch, for a command that soon ends.
    pub async fn connect_once(&self) {
        let connected = async {
            let client = client::node_client(&self.0.kubeconfig, COMMAND_TIMEOUT).await?;
            self.connect(&client, ListParams::default(), COMMAND_TIMEOUT)
                .await
                .map(|_| client)
        };
        self.set_link(connected.await);
    }

    /// With no API server nothing is known, whatever it said before.
    pub fn presence(&self, uid: &str) -> (ApiPresence, Option<Listed>) {
        if self.0.link.borrow().is_err() {
            (ApiPresence::Unknown, None)
        } else {
            self.pods().presence(uid)
        }
    }

    /// The deleted pods, some of which may have left no trace on the node.
    pub fn deleted(&self) -> Vec<String> {
        self.pods().deleted_uids()
    }

    pub fn listed(&self) -> Vec<String> {
        self.pods().uids()
    }

    /// Asks about those of `seen` that the watch has not mentioned. They must have been seen before this call.
    pub async fn settle(&self, seen: &BTreeSet<String>, since: SystemTime, wait: Duration) {
        let is_unmentioned = |uid: &&String| {
            let is_unknown = self.presence(uid).0 == ApiPresence::Unknown;
            is_unknown && !self.pods().is_unreadable(uid)
        };
        let unknown = || {
            seen.iter()
                .filter(is_unmentioned)
                .cloned()
                .collect::<Vec<_>>()
        };
        let Ok(client) = self.0.link.borrow().clone() else {
            return;
        };
        let asked = Instant::now();
        let list = async {
            let mut listed = self.0.listed.clone().lock_owned().await;
            let cluster = self.clone();
            let unknown = unknown();
            if unknown.is_empty() {
                return;
            }
            // A task of its own, or an API server that is slower than `wait` would never be heard.
            let list = tokio::spawn(async move {
                if let Some(last) = *listed {
                    tokio::time::sleep_until(last + LIST_INTERVAL).await;
                }
                *listed = Some(Instant::now());
                match cluster
                    .list(&client, ListParams::default(), REQUEST_TIMEOUT)
                    .await
                {
                    // A pod may have gone only just before the answer.
                    Ok(list) => cluster
                        .pods()
                        .mark_absent(unknown, &list, since + asked.elapsed()),
                    Err(error) => {
                        tracing::debug!(error = format!("{error:#}"), "no consistent list")
                    }
                }
            });
            let _ = list.await;
        };
        if !unknown().is_empty() {
            let _ = timeout(wait, list).await;
        }
    }

    /// Forgets the absent pods of which the node has no trace.
    pub fn prune(&self, seen: &BTreeSet<String>) {
        self.pods().prune(seen);
    }

    pub async fn csi_drivers(&self) -> Option<BTreeSet<String>> {
        let cached = || self.0.drivers.lock();
        if let Some((_, drivers)) = cached()
            .clone()
            .filter(|(asked, _)| asked.elapsed() < DRIVERS_LAST)
        {
            return Some(drivers);
        }
        let nodes = kube::Api::<CSINode>::all(self.0.link.borrow().clone().ok()?);
        // Typed decoding fails on the null that stands for no drivers.
        let request = kube::core::Request::new(nodes.resource_url())
            .get(&self.0.node_name, &Default::default())
            .ok()?;
        let node: serde_json::Value = timeout(LIST_INTERVAL, nodes.into_client().request(request))
            .await
            .ok()?
            .ok()?;
        let drivers = node["spec"]["drivers"].as_array().into_iter().flatten();
        let drivers: BTreeSet<_> = drivers
            .filter_map(|driver| Some(driver["name"].as_str()?.to_owned()))
            .collect();
        *cached() = Some((Instant::now(), drivers.clone()));
        Some(drivers)
    }

    /// Returns the list's resource version.
    async fn connect(
        &self,
        client: &kube::Client,
        params: ListParams,
        limit: Duration,
    ) -> Result<String> {
        let list = self.list(client, params, limit).await?;
        in_time(
            limit,
            identity::check(client, &self.0.node_name, &self.0.pod_folders, &list),
        )
        .await??;
        let version = list.metadata.resource_version.clone();
        self.pods().replace(list);
        Ok(version)
    }

    async fn list(
        &self,
        client: &kube::Client,
        params: ListParams,
        limit: Duration,
    ) -> Result<PodList> {
        let request = kube::core::Request::new(pods::URL).list(&params.fields(&self.selector()))?;
        let list = in_time(limit, client.request::<PodList>(request)).await?;
        let list = list.with_context(|| format!("list the pods of node {:?}", self.0.node_name))?;
        ensure!(
            list.is_whole(),
            "the API server's answer is no whole list of pods"
        );
        Ok(list)
    }

    fn set_link(&self, link: Result<kube::Client>) {
        self.0
            .link
            .send_modify(|current| *current = link.map_err(|error| brief(&error)));
    }

    fn selector(&self) -> String {
        format!("spec.nodeName={}", self.0.node_name)
    }

    fn pods(&self) -> MutexGuard<'_, Pods> {
        self.0.pods.lock()
    }
}

async fn in_time<T>(limit: Duration, request: impl Future<Output = T>) -> Result<T> {
    timeout(limit, request)
        .await
        .map_err(|_| anyhow!("the API server does not answer in {limit:?}"))
}
