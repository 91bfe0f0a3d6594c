//! Watches the cluster, asks for a plan and carries it out. The controller and the commands share it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::stream::{self, StreamExt};
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod};
use kube::runtime::watcher;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::cluster::{Cluster, in_time, unless_overtaken};
use super::manifests::{self, MANAGED_BY};
use super::measure::measure;
use super::mirror::Mirror;
use super::narrator::{Listener, Narrator};
use super::node::NodeView;
use super::plan::{self, Intent, NodeWrite, Plan, TestPod, World};
use super::reading::Readings;
use super::spec::Spec;
use super::state::State;
use super::store;
use engine::apiserver::brief;
use planner::model::Mode;

/// Changes that come within this time share one reconcile.
const GATHER: Duration = Duration::from_millis(100);
const WRITES_AT_ONCE: usize = 32;
const EVENT_LIMIT: Duration = Duration::from_secs(3);

/// Only whether the DaemonSet exists is of interest.
#[derive(PartialEq)]
struct Exists;

impl From<DaemonSet> for Exists {
    fn from(_: DaemonSet) -> Self {
        Self
    }
}

pub struct Reconciler<'a> {
    pub cluster: Cluster,
    /// This process's number as the rollout's driver.
    pub id: u32,
    pub narrator: Narrator<'a>,
    nodes: Mirror<Node, NodeView>,
    test_pods: Mirror<Pod, TestPod>,
    installers: Mirror<DaemonSet, Exists>,
    stored: Mirror<ConfigMap, ConfigMap>,
    measuring: JoinSet<Readings>,
    readings: Option<Readings>,
}

impl<'a> Reconciler<'a> {
    pub fn new(cluster: Cluster, id: u32, listener: Listener<'a>) -> Self {
        let ours = watcher::Config::default().labels(&format!("{}={}", MANAGED_BY.0, MANAGED_BY.1));
        Self {
            nodes: Mirror::new(cluster.nodes(), watcher::Config::default()),
            test_pods: Mirror::new(cluster.own_pods(), ours.clone()),
            installers: Mirror::new(cluster.installers(), ours),
            stored: Mirror::named(cluster.store().0, store::NAME),
            narrator: Narrator::new(listener),
            measuring: JoinSet::new(),
            readings: None,
            cluster,
            id,
        }
    }

    pub fn nodes(&self) -> impl Iterator<Item = &NodeView> {
        self.nodes.iter().map(|(_, node)| node)
    }

    pub fn state(&self) -> Result<Option<State>> {
        self.stored.get(store::NAME).map(store::parse).transpose()
    }

    pub fn has_installers(&self) -> bool {
        self.installers.iter().next().is_some()
    }

    /// False until everything has been listed. An error while a watch is broken.
    pub fn is_current(&self) -> Result<bool> {
        Ok(self.nodes.is_current()?
            & self.test_pods.is_current()?
            & self.installers.is_current()?
            & self.stored.is_current()?)
    }

    /// Returns soon after a change, and at the latest after `limit`. It can be cancelled.
    pub async fn wait(&mut self, limit: Duration) {
        let mut deadline = Instant::now() + limit;
        loop {
            tokio::select! {
                () = sleep_until(deadline) => return,
                () = self.nodes.changed() => {}
                () = self.test_pods.changed() => {}
                () = self.installers.changed() => {}
                () = self.stored.changed() => {}
                Some(readings) = self.measuring.join_next() => self.readings = readings.ok(),
            }
            deadline = deadline.min(Instant::now() + GATHER);
        }
    }

    /// The off switch. It needs the nodes, and nothing else of the rollout.
    pub async fn lower(&mut self, max: Mode) -> Result<()> {
        if !self.nodes.is_current()? {
            return Ok(());
        }
        let writes = plan::lower(&self.nodes().collect::<Vec<_>>(), max);
        in_time(self.write_nodes(&writes)).await
    }

    /// Returns None if another process has changed the state meanwhile.
    pub async fn reconcile(&mut self, intent: &Intent) -> Result<Option<Plan>> {
        let stored = self.state()?;
        let driven = stored.clone().map(|state| match state.driver == self.id {
            true => state,
            false => state.driven_by(self.id),
        });
        let test_pods = self.test_pods.iter();
        let test_pods = test_pods
            .map(|(name, pod)| (name.clone(), pod.clone()))
            .collect();
        let readings = self.readings.take();
        let world = World {
            now: Timestamp::now(),
            state: driven.as_ref(),
            nodes: self.nodes().collect(),
            test_pods: &test_pods,
            readings: readings.as_ref(),
        };
        let mut plan = plan::plan(intent, &world);
        if let Some(state) = &mut plan.state {
            state.driver = self.id;
        }
        if let Some(state) = plan.state.as_ref().filter(|_| plan.state != stored) {
            let store = self.cluster.store();
            let Some(map) = in_time(store.write(self.stored.get(store::NAME), state)).await? else {
                return Ok(None);
            };
            self.stored.put(map);
        }
        self.narrator.planned(stored.as_ref(), &plan);
        if !plan.measure.is_empty() && self.measuring.is_empty() {
            let client = self.cluster.client.clone();
            self.measuring.spawn(measure(client, plan.measure.clone()));
        }
        // One failure does not hold back the rest.
        let outcomes = async {
            let nodes = self.write_nodes(&plan.writes).await;
            let installers = self.keep_installers(plan.state.as_ref()).await;
            let pods = self.keep_test_pods(&plan, &test_pods).await;
            nodes.and(installers).and(pods)
        };
        in_time(outcomes).await?;
        self.narrator
            .name_nodes(self.nodes.iter().map(|(_, node)| node));
        Ok(Some(plan))
    }

    /// An event that cannot be written is dropped, since the log has it.
    pub async fn publish_events(&mut self) {
        for notice in std::mem::take(&mut self.narrator.notices) {
            if let Ok(Err(error)) = timeout(EVENT_LIMIT, self.cluster.publish(&notice)).await {
                self.narrator.note(&brief(&error));
            }
        }
    }

    pub async fn write_nodes(&mut self, writes: &[NodeWrite]) -> Result<()> {
        let known = writes.iter().filter_map(|write| {
            let node = self.nodes.get(&write.name)?.clone();
            Some((node, self.nodes.version_of(&write.name)?, write))
        });
        let cluster = &self.cluster;
        let mut replies = stream::iter(known.collect::<Vec<_>>())
            .map(|(node, version, write)| async move {
                let reply = cluster.write_node(&node, version, write).await;
                (node, write, reply)
            })
            .buffer_unordered(WRITES_AT_ONCE);
        let mut outcome = Ok(());
        let mut lowered = 0;
        while let Some((old, write, reply)) = replies.next().await {
            match reply {
                Ok(Some(node)) => {
                    self.nodes.put(node);
                    self.narrator.wrote(&old, &write.marks);
                    let max = write.marks.change.max_mode;
                    lowered += usize::from(max.is_some() && old.marks.mode() > max);
                }
                Ok(None) => {}
                Err(error) => outcome = Err(error),
            }
        }
        self.narrator.lowered(lowered);
        outcome
    }

    /// A DaemonSet exists for as long as a node names it, or would after a rollback.
    async fn keep_installers(&mut self, state: Option<&State>) -> Result<()> {
        let marks = self.nodes().map(|node| &node.marks);
        let used: BTreeSet<_> = marks
            .flat_map(|marks| marks.desired.iter().chain(&marks.before))
            .map(|desired| desired.installer.as_str())
            .collect();
        let specs = state
            .iter()
            .flat_map(|it| [&it.spec].into_iter().chain(&it.previous));
        let is_missing = |spec: &&Spec| {
            let name = spec.installer();
            used.contains(name.as_str()) && self.installers.get(&name).is_none()
        };
        let missing: Vec<_> = specs.filter(is_missing).collect();
        let names = self.installers.iter().map(|(name, _)| name.clone());
        let unused: Vec<_> = names.filter(|name| !used.contains(name.as_str())).collect();
        let api = self.cluster.installers();
        for spec in missing {
            let created = api
                .create(&Default::default(), &manifests::daemon_set(spec)?)
                .await;
            let created = unless_overtaken(created);
            if let Some(set) = created.context("cannot create the installer's DaemonSet")? {
                self.installers.put(set);
            }
        }
        for name in unused {
            unless_overtaken(api.delete(&name, &Default::default()).await)
                .with_context(|| format!("cannot delete DaemonSet {name}"))?;
        }
        Ok(())
    }

    async fn keep_test_pods(
        &mut self,
        plan: &Plan,
        pods: &BTreeMap<String, TestPod>,
    ) -> Result<()> {
        let api = self.cluster.own_pods();
        for (name, _) in pods.iter().filter(|(_, pod)| pod.deleted.is_none()) {
            if !plan.test_pods.contains_key(name) {
                let deleted = unless_overtaken(api.delete(name, &Default::default()).await);
                let deleted = deleted.context("cannot delete a test pod")?;
                if let Some(pod) = deleted.and_then(|reply| reply.left()) {
                    self.test_pods.put(pod);
                }
            }
        }
        let Some(state) = &plan.state else {
            return Ok(());
        };
        for (name, node) in plan
            .test_pods
            .iter()
            .filter(|(name, _)| !pods.contains_key(*name))
        {
            let pod = manifests::test_pod(&state.spec, name, node)?;
            let created = unless_overtaken(api.create(&Default::default(), &pod).await);
            if let Some(pod) = created.context("cannot create a test pod")? {
                self.test_pods.put(pod);
                self.narrator.node(node, "installed");
            }
        }
        Ok(())
    }
}
