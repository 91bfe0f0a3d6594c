//! `status`: all that is stuck in a cluster, or in a part of it.

mod snapshot;
mod text;

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use crate::causes::node::Node;
use crate::causes::{Surroundings, diagnosed, pod};
use crate::explanation::{Explanation, Finding};
use crate::kubectl::Kubectl;
use crate::object::Object;
use crate::terminal::one_line;
pub use snapshot::{Snapshot, watch};

/// A namespace, a claim or a volume waits for pods, whose usual grace period is half of this.
const OTHERS_STUCK_AFTER: Duration = Duration::from_secs(60);

/// By default, the whole cluster.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub namespace: Option<String>,
    pub node: Option<String>,
    pub labels: Option<String>,
    /// Where to look instead if the account may not list the whole cluster's pods.
    pub fallback_namespace: Option<String>,
}

#[derive(Serialize)]
pub struct Report {
    pub nodes: Vec<NodeRow>,
    /// Those that have waited longest come first.
    pub pods: Vec<Explanation>,
    /// Namespaces, claims and volumes.
    pub objects: Vec<Explanation>,
    pub unknown: Vec<String>,
}

#[derive(Serialize)]
pub struct NodeRow {
    name: String,
    ready: bool,
    /// The status of its `TeardownStuck` condition; None where cri-janitor has not run.
    condition: Option<String>,
    message: Option<String>,
    /// Why it is not Ready.
    finding: Option<Finding>,
}

impl Report {
    pub fn new(snapshot: &Snapshot, kubectl: &Kubectl, now: Timestamp) -> Self {
        let around = Surroundings {
            nodes: &snapshot.nodes,
            admission: &snapshot.admission,
            kubectl,
            now,
        };
        let stuck = snapshot.pods.values().filter(|it| pod::is_stuck(it, now));
        let mut pods = Vec::from_iter(stuck.map(|it| pod::explain(it, &around)));
        let nodes = || snapshot.nodes.found.values();
        // A node reports no labels, so a selector hides none of these.
        let unlisted = nodes().flat_map(|node| diagnosed::unlisted_pods(node, kubectl, now));
        let namespace = &snapshot.scope.namespace;
        pods.extend(unlisted.filter(|it| {
            namespace.is_none() || it.namespace.is_none() || it.namespace == *namespace
        }));
        pods.sort_by_key(|pod| std::cmp::Reverse(pod.overdue_seconds));

        let mut unknown = snapshot.unknown.clone();
        unknown.extend(
            nodes()
                .filter(|node| node.is_ready())
                .filter_map(|node| node.doubt(now)),
        );
        if namespace.is_none() && snapshot.scope.labels.is_none() {
            unknown.extend(unmatched_conditions(snapshot, &pods));
        }
        Self {
            nodes: nodes()
                .map(|node| NodeRow::new(node, kubectl, now))
                .collect(),
            pods,
            objects: objects(snapshot, kubectl, now),
            unknown,
        }
    }

    pub fn is_all_well(&self) -> bool {
        self.pods.is_empty()
            && self.objects.is_empty()
            && self.unknown.is_empty()
            && self.nodes.iter().all(|node| node.ready)
    }

    /// What a watch prints again for.
    pub fn outline(&self) -> String {
        let objects = self
            .pods
            .iter()
            .chain(&self.objects)
            .map(Explanation::outline);
        let nodes = self
            .nodes
            .iter()
            .filter_map(|node| Some(format!("{} {}", node.name, node.finding.as_ref()?.cause)));
        let mut lines = Vec::from_iter(objects.chain(nodes));
        lines.sort();
        // The digits are ages.
        lines.extend(
            self.unknown
                .iter()
                .map(|it| it.replace(char::is_numeric, "")),
        );
        lines.join("\n")
    }

    /// The pods by cause and subject, the largest group first.
    fn groups(&self) -> Vec<Vec<&Explanation>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for pod in &self.pods {
            let subject = pod.findings.first().map(|it| &it.subject);
            groups
                .entry((&pod.cause, subject, pod.force_deleted, pod.is_stale()))
                .or_default()
                .push(pod);
        }
        let mut groups = Vec::from_iter(groups.into_values());
        groups.sort_by_key(|group| std::cmp::Reverse(group.len()));
        groups
    }
}

/// A node may count a pod as stuck that the API does not show as such: by another clock, or in an older release.
fn unmatched_conditions(snapshot: &Snapshot, pods: &[Explanation]) -> Vec<String> {
    let explained: HashSet<_> = pods.iter().filter_map(|pod| pod.node.as_ref()).collect();
    let unmatched = |(name, node): (&String, &Node)| {
        let condition = node
            .janitor()
            .filter(|it| it["status"] == "True" && !explained.contains(name))?;
        Some(one_line(&format!(
            "node {name} reports what the API does not show: {}",
            condition.text("/message")
        )))
    };
    snapshot.nodes.found.iter().filter_map(unmatched).collect()
}

fn objects(snapshot: &Snapshot, kubectl: &Kubectl, now: Timestamp) -> Vec<Explanation> {
    let mut objects = Vec::new();
    for (kind, object) in snapshot.others.values() {
        let mut explanation = Explanation::new(kind.word(), object, now);
        if explanation.overdue_seconds >= Some(OTHERS_STUCK_AFTER.as_secs()) {
            let finding = Finding::new("terminating", format!("It has been {}", explanation.state));
            explanation.add([
                finding.advise_to_run("Follow the chain", kubectl.explain(kind.word(), object))
            ]);
            objects.push(explanation);
        }
    }
    objects.sort_by_key(|it| {
        (
            it.kind != "namespace",
            std::cmp::Reverse(it.overdue_seconds),
        )
    });
    objects
}

impl NodeRow {
    fn new(node: &Node, kubectl: &Kubectl, now: Timestamp) -> Self {
        let field = |pointer| node.janitor().map(|it| one_line(it.text(pointer)));
        Self {
            name: one_line(node.object.name()),
            ready: node.is_ready(),
            condition: field("/status"),
            message: field("/message"),
            finding: node.trouble(None, kubectl, now),
        }
    }
}
