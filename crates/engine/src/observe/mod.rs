//! Reads the node and makes a [`Snapshot`]: first an `inventory` of all pods in scope, then an inspection of those that
//! are overdue. Nothing here changes a pod.

mod api;
pub mod changes;
mod first_reads;
mod inspector;
mod inventory;
mod kubelet;
mod node;
mod runtime;
mod scope;
mod signs;
mod state;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::config::Settings;
use crate::cri;
use crate::kernel::Workers;
use crate::store::{ProxyStatus, home, notes::Notes};
pub use api::Cluster;
use first_reads::Sources;
use inspector::Inspector;
use kubelet::reports::KubeletWord;
pub use node::inspect;
use node::prober::Prober;
use node::reader::Reader;
use planner::model::{HANDED_BACK, Pod, Policy, Snapshot};
pub use runtime::client::RuntimeClient;
pub use scope::{Depth, Scope, Selection};
use signs::SignReader;
pub use signs::Signs;
pub use state::Cache;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Caller {
    /// It sees the kubelet's calls.
    Proxy,
    Agent,
    /// It soon ends, and must work out since when things are so, where the others have watched them.
    Command,
}

pub struct Observer {
    settings: Arc<Settings>,
    caller: Caller,
    kubelet: KubeletWord,
    cache: Arc<Cache>,
    runtime: RuntimeClient,
    prober: Prober,
    workers: Workers,
    reader: Reader,
    signs: SignReader,
}

impl Observer {
    pub fn new(settings: Arc<Settings>, workers: Workers, caller: Caller) -> Self {
        let socket = &settings.runtime_socket;
        let is_command = caller == Caller::Command;
        let client = if is_command {
            cri::Client::new(socket)
        } else {
            cri::Client::patient(socket)
        };
        let cache = Cache::new(
            Cluster::new(&settings),
            Notes::load(&settings.run_dir(), !is_command),
        );
        cache.memory().rules = settings.policy.rules.clone();
        Self {
            caller,
            kubelet: KubeletWord::default(),
            cache: Arc::new(cache),
            runtime: RuntimeClient::new(socket, client),
            prober: Prober::new(workers.clone()),
            workers,
            reader: Reader::new(),
            signs: SignReader::default(),
            settings,
        }
    }

    pub fn cache(&self) -> &Arc<Cache> {
        &self.cache
    }

    pub fn cluster(&self) -> &Cluster {
        &self.cache.cluster
    }

    pub fn runtime(&self) -> &RuntimeClient {
        &self.runtime
    }

    pub async fn observe(&self, scope: &Scope, policy: Policy) -> Result<Snapshot> {
        let mut snapshot = self.inventory(scope, policy).await?;
        if scope.pods == Selection::Node {
            self.runtime.prune();
            self.prober.prune();
        }
        if self.caller == Caller::Command {
            self.backdate(&mut snapshot).await;
        }
        if scope.depth != Depth::Inventory {
            self.add_calls(&mut snapshot);
            let sees_stops = self.caller == Caller::Proxy;
            self.kubelet
                .add(
                    &self.settings,
                    self.cluster(),
                    &self.reader,
                    sees_stops,
                    &mut snapshot,
                )
                .await;
            let Self {
                cache,
                runtime,
                prober,
                workers,
                reader,
                ..
            } = self;
            Inspector {
                cache,
                runtime,
                prober,
                workers,
                reader,
            }
            .inspect(&mut snapshot, scope)
            .await;
        }
        Ok(snapshot)
    }

    /// None if they cannot be read, or for a caller that does not hear of the kubelet's calls.
    pub async fn signs(&self) -> Option<Signs> {
        (self.caller == Caller::Proxy).then_some(())?;
        let signs = self.signs.clone();
        let root = self.settings.kubelet_root.clone();
        let has_api = self.cluster().error().is_none();
        let blocked = self.workers.blocked();
        let calls = self.cache.calls.lasting(SystemTime::now());
        self.reader
            .run(move || signs.read(&root, has_api, blocked, calls))
            .await
            .ok()
    }

    /// The names in the pods' folder that the API server's last list lacked. That proves nothing about them.
    pub async fn unlisted_folders(&self) -> Result<Vec<String>> {
        let root = self.settings.kubelet_root.clone();
        let listed = HashSet::<String>::from_iter(self.cluster().listed());
        let mut folders = self
            .reader
            .run(move || first_reads::pod_folders(&home::layout(&root)?))
            .await?;
        folders.retain(|uid| !listed.contains(uid));
        Ok(folders)
    }

    /// From now on it is a sign if one of them ends.
    pub fn watch_processes_of(&self, snapshot: &Snapshot) {
        self.signs.watch_processes_of(snapshot);
    }

    async fn inventory(&self, scope: &Scope, policy: Policy) -> Result<Snapshot> {
        let now = SystemTime::now();
        let root = self.settings.kubelet_root.clone();
        self.cache.memory().rules.clone_from(&policy.rules);
        let layout = self.reader.run(move || home::layout(&root)).await?;
        let mut sources =
            Sources::read(scope, &layout, &self.cache, &self.runtime, &self.reader).await?;
        if !scope.api_wait.is_zero() {
            let pods = sources
                .uids
                .iter()
                .filter(|uid| !uid.contains(HANDED_BACK))
                .cloned()
                .collect();
            let since = if self.caller == Caller::Command {
                SystemTime::UNIX_EPOCH
            } else {
                now
            };
            self.cluster().settle(&pods, since, scope.api_wait).await;
        }
        sources
            .recover_netns_paths(&self.cache, &self.runtime, &self.reader)
            .await;
        let mut snapshot = Snapshot {
            api_error: self.cluster().error(),
            node_name: self.settings.node_name.clone(),
            runtime: sources.lists.runtime,
            // A command has not watched the runtime, and one slow list of its own says little.
            runtime_unhealthy_at: self
                .runtime
                .unhealthy_at()
                .filter(|_| self.caller != Caller::Command),
            sees_no_calls: self.caller == Caller::Agent,
            largest_list: sources.lists.largest,
            list_overflow: sources.lists.overflow.clone(),
            ..Snapshot::new(now, policy, layout)
        };
        let cache = self.cache.clone();
        let settings = self.settings.clone();
        self.reader
            .run(move || {
                inventory::take(&cache, &settings, &sources, &mut snapshot).map(|()| snapshot)
            })
            .await
    }

    fn add_calls(&self, snapshot: &mut Snapshot) {
        let calls = match self.caller {
            Caller::Proxy => Some(self.cache.calls.lasting(snapshot.now)),
            Caller::Command => {
                ProxyStatus::current(&self.settings.run_dir()).and_then(|proxy| proxy.calls)
            }
            Caller::Agent => None,
        };
        snapshot.knows_pending_calls = calls.is_some();
        for call in calls.into_iter().flatten() {
            let is_its = |pod: &&mut Pod| {
                pod.id.uid == call.subject || pod.tasks.iter().any(|task| task.id == call.subject)
            };
            let Some(pod) = snapshot.pods.iter_mut().find(is_its) else {
                continue;
            };
            // A command learns of a start in no other way.
            if call.method == cri::Method::RunPodSandbox.name() {
                pod.starting = true;
                pod.finished_since = None;
            }
            pod.calls.push(call);
        }
    }

    /// A command sees a finished pod for the first time, however long ago it finished.
    async fn backdate(&self, snapshot: &mut Snapshot) {
        for pod in snapshot
            .pods
            .iter_mut()
            .filter(|pod| pod.finished_since == Some(snapshot.now))
        {
            pod.finished_since = Some(self.runtime.finished_at(pod, snapshot.now).await);
            if let Some(known) = self.cache.memory().pods.get_mut(&pod.id.uid) {
                known.finished_since = pod.finished_since;
            }
        }
    }

    /// Whether a network volume that the pod had at the last pass does not answer. It makes no call to the runtime.
    pub async fn has_a_hung_network_volume(&self, uid: &str) -> bool {
        self.prober
            .is_any_hung(uid, &self.cache.network_mounts(uid))
            .await
    }
}
