//! The objects that `status` needs, listed once and then kept current by watches.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use serde_json::Value;

use super::{Report, Scope};
use crate::api::{Api, Change, Failure, Query};
use crate::causes::admission::Admission;
use crate::causes::node::{Node, Nodes};
use crate::causes::pod::may_be_refused;
use crate::chain::Kind;
use crate::kubectl::Kubectl;
use crate::object::Object;

/// A pod becomes stuck, and a diagnosis stale, with no event.
const TICK: Duration = Duration::from_secs(1);
const RELIST_AFTER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Snapshot {
    pub(super) scope: Scope,
    pub(super) nodes: Nodes,
    /// The deleted ones, by UID.
    pub(super) pods: BTreeMap<String, Value>,
    pub(super) others: BTreeMap<String, (Kind, Value)>,
    pub(super) admission: Admission,
    pub(super) unknown: Vec<String>,
    /// What was listed, each with its resource version.
    lists: Vec<(Kind, Query, String)>,
}

impl Snapshot {
    /// It fails if the pods cannot be listed. Whatever else cannot is noted as unknown.
    pub async fn load(api: &Api, scope: &Scope) -> Result<Self> {
        let mut snapshot = match (Self::list(api, scope).await, &scope.fallback_namespace) {
            (Err(failure), Some(namespace)) if failure.is_forbidden() => {
                api.note_unknown(format!("only namespace {namespace} was read: {failure}"));
                let namespace = Some(namespace.clone());
                Self::list(
                    api,
                    &Scope {
                        namespace,
                        ..scope.clone()
                    },
                )
                .await?
            }
            (listed, _) => listed?,
        };
        if let Some(node) = &scope.node {
            ensure!(
                !snapshot.nodes.is_deleted(node) || !snapshot.pods.is_empty(),
                "node {node} does not exist"
            );
        }
        if snapshot.needs_admission(api) {
            snapshot.admission = Admission::load(api).await;
        }
        snapshot.unknown = api.take_unknown();
        Ok(snapshot)
    }

    async fn list(api: &Api, scope: &Scope) -> Result<Self, Failure> {
        let list = async |(kind, query): (Kind, Query)| {
            let list = match kind {
                Kind::Node => api.list_where(&query, |_| true).await,
                _ => api.deleted(&query).await,
            };
            (kind, query, list)
        };
        let mut snapshot = Self {
            scope: scope.clone(),
            ..Self::default()
        };
        for (kind, query, list) in join_all(queries(scope).into_iter().map(list)).await {
            let list = match kind {
                Kind::Pod => Some(list?),
                _ => api.or_unknown(list),
            };
            if let Some(list) = list {
                snapshot.nodes.is_complete |= kind == Kind::Node;
                for object in list.items {
                    snapshot.apply(
                        kind,
                        Change {
                            object,
                            exists: true,
                        },
                    );
                }
                snapshot.lists.push((kind, query, list.version));
            }
        }
        Ok(snapshot)
    }

    fn apply(&mut self, kind: Kind, Change { object, exists }: Change) {
        let uid = object.uid().to_owned();
        match (kind, exists && (kind == Kind::Node || object.is_deleted())) {
            (Kind::Node, true) => drop(
                self.nodes
                    .found
                    .insert(object.name().into(), Node::new(object)),
            ),
            (Kind::Node, false) => drop(self.nodes.found.remove(object.name())),
            (Kind::Pod, true) => drop(self.pods.insert(uid, object)),
            (Kind::Pod, false) => drop(self.pods.remove(&uid)),
            (_, true) => drop(self.others.insert(uid, (kind, object))),
            (_, false) => drop(self.others.remove(&uid)),
        }
    }

    fn needs_admission(&self, api: &Api) -> bool {
        let now = api.now();
        self.pods
            .values()
            .any(|pod| may_be_refused(pod, &self.nodes, now))
    }
}

/// The pods come first.
fn queries(scope: &Scope) -> Vec<(Kind, Query)> {
    let namespace = scope.namespace.as_deref();
    let named =
        |field: &str, name: &Option<String>| name.as_ref().map(|name| format!("{field}={name}"));
    let selected = |kind: Kind| kind.query(namespace).labels(scope.labels.clone());
    let mut queries = vec![
        (
            Kind::Pod,
            selected(Kind::Pod).fields(named("spec.nodeName", &scope.node)),
        ),
        (
            Kind::Node,
            Query::core("nodes").fields(named("metadata.name", &scope.node)),
        ),
    ];
    if scope.node.is_none() {
        let namespaces = selected(Kind::Namespace).fields(named("metadata.name", &scope.namespace));
        queries.extend([
            (Kind::Namespace, namespaces),
            (Kind::Claim, selected(Kind::Claim)),
        ]);
        queries.extend(
            namespace
                .is_none()
                .then(|| (Kind::Volume, selected(Kind::Volume))),
        );
    }
    queries
}

/// Shows a report every second, until `show` breaks. While a watch is lost, the report says so.
pub async fn watch(
    api: &Api,
    scope: &Scope,
    kubectl: &Kubectl,
    mut show: impl FnMut(&Report) -> ControlFlow<()>,
) -> Result<()> {
    let snapshot = RefCell::new(Snapshot::load(api, scope).await?);
    let mut show = || show(&Report::new(&snapshot.borrow(), kubectl, api.now()));
    loop {
        let lists = std::mem::take(&mut snapshot.borrow_mut().lists);
        let follow = async |(kind, query, version): (Kind, Query, String)| {
            api.watch(&query, version, |change| {
                snapshot.borrow_mut().apply(kind, change)
            })
            .await
        };
        let mut watches = FuturesUnordered::from_iter(lists.into_iter().map(follow));
        let mut has_admission = snapshot.borrow().needs_admission(api);
        let failure = loop {
            if show().is_break() {
                return Ok(());
            }
            if let Ok(failure) = tokio::time::timeout(TICK, watches.next()).await {
                break failure;
            }
            let needs_admission = snapshot.borrow().needs_admission(api);
            if needs_admission && !has_admission {
                let admission = Admission::load(api).await;
                let mut snapshot = snapshot.borrow_mut();
                snapshot.admission = admission;
                snapshot.unknown.extend(api.take_unknown());
            }
            has_admission = needs_admission;
        };
        drop(watches);
        let mut problem = failure.map(|failure| failure.to_string());
        while let Some(why) = problem {
            snapshot.borrow_mut().unknown = vec![format!("this may be out of date: {why}")];
            if show().is_break() {
                return Ok(());
            }
            tokio::time::sleep(RELIST_AFTER).await;
            let loaded = Snapshot::load(api, scope).await;
            problem = loaded
                .map(|loaded| snapshot.replace(loaded))
                .err()
                .map(|error| error.to_string());
        }
    }
}
