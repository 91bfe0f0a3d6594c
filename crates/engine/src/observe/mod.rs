//! Reads the node and makes a [`Snapshot`]: first an `inventory` of all pods in scope, then an inspection of those that
//! are overdue. Nothing here changes a pod.

mod api;
mod first_reads;
mod inspector;
mod inventory;
mod kubelet;
mod node;
mod runtime;
mod scope;
mod state;
mod tracer;
mod volumes;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::config::Settings;
use crate::cri;
use crate::kernel::Workers;
use crate::store::{ProxyStatus, dirs};
pub use api::{Change, Cluster};
use first_reads::FirstReads;
use inspector::Inspector;
use kubelet::reports::KubeletReports;
use node::prober::Prober;
use node::reader::Reader;
pub use node::{host_binds, inspect, trace};
use planner::model::{HANDED_BACK, Pod, Policy, Snapshot};
pub use runtime::client::RuntimeClient;
use runtime::orphans::NetnsSeen;
pub use scope::{Depth, Scope, Selection};
pub use state::PodStates;
use tracer::Tracer;
use volumes::Volumes;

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
    kubelet: KubeletReports,
    states: Arc<PodStates>,
    runtime: RuntimeClient,
    prober: Prober,
    tracer: Tracer,
    volumes: Volumes,
    workers: Workers,
    reader: Reader,
    netns_seen: Arc<NetnsSeen>,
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
        Self {
            caller,
            kubelet: KubeletReports::default(),
            states: Arc::new(PodStates::new(&settings, caller)),
            runtime: RuntimeClient::new(socket, client),
            prober: Prober::new(workers.clone()),
            tracer: Tracer::new(workers.clone()),
            volumes: Volumes::new(workers.clone(), is_command),
            workers,
            reader: Reader::new(),
            netns_seen: Arc::default(),
            settings,
        }
    }

    pub fn states(&self) -> &Arc<PodStates> {
        &self.states
    }

    pub fn cluster(&self) -> &Cluster {
        &self.states.cluster
    }

    pub fn runtime(&self) -> &RuntimeClient {
        &self.runtime
    }

    pub async fn observe(&self, scope: &Scope, policy: Policy) -> Result<Snapshot> {
        let mut snapshot = match self.inventory(scope, policy).await {
            Ok(snapshot) => snapshot,
            Err(error) => return Err(self.with_its_cause(error).await),
        };
        if scope.pods == Selection::Node {
            self.runtime.prune();
            self.prober.prune();
        }
        if self.caller == Caller::Command {
            self.backdate(&mut snapshot).await;
        }
        if scope.depth != Depth::Inventory {
            self.add_calls(&mut snapshot);
            self.kubelet
                .add(
                    &self.settings,
                    self.cluster(),
                    &self.reader,
                    scope,
                    self.caller,
                    &mut snapshot,
                )
                .await;
            let Self {
                states,
                runtime,
                prober,
                workers,
                reader,
                ..
            } = self;
            Inspector {
                states,
                runtime,
                prober,
                workers,
                reader,
            }
            .inspect(&mut snapshot, scope)
            .await;
            self.tracer.add(&mut snapshot, scope, states, runtime).await;
            self.volumes.add(&mut snapshot, scope, states, reader).await;
        }
        Ok(snapshot)
    }

    async fn with_its_cause(&self, error: anyhow::Error) -> anyhow::Error {
        if !self.runtime.is_slow() {
            return error;
        }
        match self
            .tracer
            .why_the_runtime_hangs(&self.states, &self.runtime)
            .await
        {
            Some(chain) => anyhow::anyhow!("{error:#}; {chain}"),
            None => error,
        }
    }

    /// The names in the pods' folder that the API server's last list lacked. That proves nothing about them.
    pub async fn unlisted_folders(&self) -> Result<Vec<String>> {
        let root = self.settings.kubelet_root.clone();
        let listed = HashSet::<String>::from_iter(self.cluster().listed());
        let mut folders = self
            .reader
            .run(move || first_reads::pod_folders(&dirs::layout(&root)?))
            .await?;
        folders.retain(|uid| !listed.contains(uid));
        Ok(folders)
    }

    async fn inventory(&self, scope: &Scope, policy: Policy) -> Result<Snapshot> {
        let now = SystemTime::now();
        let root = self.settings.kubelet_root.clone();
        self.states.set_rules(&policy.rules);
        let layout = self.reader.run(move || dirs::layout(&root)).await?;
        let mut reads = FirstReads::read(
            scope,
            &layout,
            self.settings.run_dir(),
            &self.states,
            &self.runtime,
            &self.reader,
        )
        .await?;
        if !scope.api_wait.is_zero() {
            let pods = reads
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
        reads
            .recover_netns_paths(&self.states, &self.runtime, &self.reader)
            .await;
        let mut snapshot = Snapshot {
            api_error: self.cluster().error(),
            node_name: self.settings.node_name.clone(),
            runtime: reads.lists.runtime,
            // A command has not watched the runtime, and one slow list of its own says little.
            runtime_unhealthy_at: self
                .runtime
                .unhealthy_at()
                .filter(|_| self.caller != Caller::Command),
            sees_no_calls: self.caller == Caller::Agent,
            largest_list: reads.lists.largest,
            list_overflow: reads.lists.overflow.clone(),
            ..Snapshot::new(now, policy, layout)
        };
        let states = self.states.clone();
        let settings = self.settings.clone();
        let netns_seen = self.netns_seen.clone();
        self.reader
            .run(move || {
                inventory::take(&states, &settings, &reads, &netns_seen, &mut snapshot)
                    .map(|()| snapshot)
            })
            .await
    }

    fn add_calls(&self, snapshot: &mut Snapshot) {
        let calls = match self.caller {
            Caller::Proxy => Some(self.states.calls.lasting(snapshot.now)),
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
            let since = self.runtime.finished_at(pod, snapshot.now).await;
            pod.finished_since = Some(since);
            self.states.backdate(&pod.id.uid, since);
        }
    }

    /// Whether a network volume that the pod had at the last reconcile does not answer. It makes no call to the runtime.
    pub async fn has_a_hung_network_volume(&self, uid: &str) -> bool {
        self.prober
            .is_any_hung(uid, &self.states.network_mounts(uid))
            .await
    }
}
