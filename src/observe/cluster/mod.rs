//! The API server's word on this node's pods, through the kubelet's own credentials.

mod identity;
mod pods;
mod watch;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use k8s_openapi::api::storage::v1::CSINode;
use kube::api::ListParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::config::Settings;
use crate::model::{Standing, printable};
pub use pods::Listed;
use pods::{PodList, Pods};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// The least time between two consistent lists, which cost the API server the most.
const LIST_INTERVAL: Duration = Duration::from_secs(2);
const DRIVERS_LAST: Duration = Duration::from_secs(10);

/// A new client each time, because a client keeps the certificate that it was built with and the kubelet's rotates.
pub async fn kube_client(kubeconfig: &Path) -> Result<kube::Client> {
    let build = async {
        let options = KubeConfigOptions::default();
        let mut config = kube::Config::from_custom_kubeconfig(Kubeconfig::read_from(kubeconfig)?, &options).await?;
        config.connect_timeout = Some(Duration::from_secs(5));
        anyhow::Ok(kube::Client::try_from(config)?)
    };
    build.await.with_context(|| format!("kubeconfig {}", kubeconfig.display()))
}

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
    listed: tokio::sync::Mutex<Option<Instant>>,
    drivers: Mutex<Option<(Instant, BTreeSet<String>)>>,
    hurry: Notify,
}

impl Cluster {
    pub fn new(settings: &Settings) -> Self {
        Self(Arc::new(Shared {
            kubeconfig: settings.kubeconfig.clone(),
            node_name: settings.node_name.clone(),
            pod_folders: settings.kubelet_root.join("pods"),
            link: tokio::sync::watch::Sender::new(Err("the API server has not answered yet".into())),
            pods: Mutex::default(),
            listed: tokio::sync::Mutex::default(),
            drivers: Mutex::default(),
            hurry: Notify::new(),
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
        let connected = self.connect(ListParams::default()).await;
        self.set_link(connected.map(|(client, _)| client));
    }

    /// Cuts the back-off short, and waits a moment for the API server.
    pub async fn hurry(&self, wait: Duration) {
        if self.error().is_some() {
            self.0.hurry.notify_one();
            let _ = timeout(wait, self.link().wait_for(Result::is_ok)).await;
        }
    }

    /// With no API server nothing is known, whatever it said before.
    pub fn standing(&self, uid: &str) -> (Standing, Option<Listed>) {
        if self.0.link.borrow().is_err() { (Standing::Unknown, None) } else { self.pods().standing(uid) }
    }

    /// The deleted pods, some of which may have left no trace on the node.
    pub fn deleted(&self) -> Vec<String> {
        self.pods().uids(true)
    }

    pub fn listed(&self) -> Vec<String> {
        self.pods().uids(false)
    }

    /// Asks about those of `seen` that the watch has not mentioned. They must have been seen before this call.
    pub async fn settle(&self, seen: &BTreeSet<String>, since: SystemTime, wait: Duration) {
        let unknown =
            || seen.iter().filter(|uid| self.standing(uid).0 == Standing::Unknown).cloned().collect::<Vec<_>>();
        let Ok(client) = self.0.link.borrow().clone() else { return };
        let list = async {
            let mut listed = self.0.listed.lock().await;
            let unknown = unknown();
            if unknown.is_empty() {
                return;
            }
            if let Some(last) = *listed {
                tokio::time::sleep_until((last + LIST_INTERVAL).into()).await;
            }
            *listed = Some(Instant::now());
            match self.list(&client, ListParams::default()).await {
                Ok(list) => self.pods().mark_absent(unknown, &list, since),
                Err(error) => tracing::debug!(error = format!("{error:#}"), "no consistent list"),
            }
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
        if let Some((_, drivers)) = cached().clone().filter(|(asked, _)| asked.elapsed() < DRIVERS_LAST) {
            return Some(drivers);
        }
        let nodes = kube::Api::<CSINode>::all(self.0.link.borrow().clone().ok()?);
        // Typed decoding fails on the null that stands for no drivers.
        let request =
            kube::core::Request::new(nodes.resource_url()).get(&self.0.node_name, &Default::default()).ok()?;
        let node: serde_json::Value = timeout(LIST_INTERVAL, nodes.into_client().request(request)).await.ok()?.ok()?;
        let drivers = node["spec"]["drivers"].as_array().into_iter().flatten();
        let drivers: BTreeSet<_> = drivers.filter_map(|driver| Some(driver["name"].as_str()?.to_owned())).collect();
        *cached() = Some((Instant::now(), drivers.clone()));
        Some(drivers)
    }

    /// Returns the list's resource version too.
    async fn connect(&self, params: ListParams) -> Result<(kube::Client, String)> {
        let client = kube_client(&self.0.kubeconfig).await?;
        let list = self.list(&client, params).await?;
        let check = identity::check(&client, &self.0.node_name, &self.0.pod_folders, &list);
        timeout(REQUEST_TIMEOUT, check).await.context("the API server does not answer")??;
        let version = list.metadata.resource_version.clone();
        self.pods().replace(list);
        Ok((client, version))
    }

    async fn list(&self, client: &kube::Client, params: ListParams) -> Result<PodList> {
        let request = kube::core::Request::new(pods::URL).list(&params.fields(&self.selector()))?;
        let list = timeout(REQUEST_TIMEOUT, client.request(request)).await.context("the API server does not answer")?;
        list.with_context(|| format!("list the pods of node {:?}", self.0.node_name))
    }

    fn set_link(&self, link: Result<kube::Client>) {
        self.0.link.send_modify(|current| *current = link.map_err(|error| brief(&error)));
    }

    fn selector(&self) -> String {
        format!("spec.nodeName={}", self.0.node_name)
    }

    fn pods(&self) -> MutexGuard<'_, Pods> {
        self.0.pods.lock()
    }
}

/// What failed and the root cause. kube's errors repeat their sources.
pub fn brief(error: &anyhow::Error) -> String {
    let cause = match error.downcast_ref() {
        Some(kube::Error::Api(status)) => status.message.clone(),
        _ => error.root_cause().to_string(),
    };
    printable(if error.chain().count() > 1 { format!("{error}: {cause}") } else { cause })
}
