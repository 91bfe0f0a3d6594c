//! What a Node object tells: whether the node is alive, and what cri-janitor reports from it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;

use crate::api::{Api, Query};
use crate::explanation::Finding;
use crate::kubectl::Kubectl;
use crate::object::{Object, elapsed};
use crate::published::{NODE_CONDITION, NodeReport};
use crate::terminal::{age, one_line};
use planner::faults::first_few;

const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";
/// The condition is written every five minutes.
const CONDITION_LASTS: Duration = Duration::from_secs(12 * 60);
/// A node that cri-janitor has written to within this is taken to be on.
const SIGN_OF_LIFE_LASTS: Duration = Duration::from_secs(6 * 60);
/// For more nodes than this, a list costs less.
const MOST_GETS: usize = 10;

pub struct Node {
    pub object: Value,
    pub report: serde_json::Result<NodeReport>,
}

#[derive(Default)]
pub struct Nodes {
    pub found: BTreeMap<String, Node>,
    /// Whether a node that was asked for and is not among `found` does not exist.
    pub is_complete: bool,
}

impl Nodes {
    /// `objects` is None if they could not be read.
    pub fn new(objects: Option<Vec<Value>>) -> Self {
        let is_complete = objects.is_some();
        let named = |object: Value| (object.name().into(), Node::new(object));
        Self {
            found: objects.into_iter().flatten().map(named).collect(),
            is_complete,
        }
    }

    /// Those that these pods or attachments are on.
    pub async fn under(api: &Api, objects: &[Value]) -> Self {
        let mut names: BTreeSet<_> = objects.iter().map(Object::node_name).collect();
        names.remove("");
        let query = Query::core("nodes");
        if names.len() > MOST_GETS {
            return Self::new(api.or_unknown(api.list(&query).await));
        }
        let gets = names.into_iter().map(|name| api.get(&query, name));
        let got = api.or_unknown(futures_util::future::try_join_all(gets).await);
        Self::new(got.map(|nodes| nodes.into_iter().flatten().collect()))
    }

    pub fn is_deleted(&self, name: &str) -> bool {
        self.is_complete && !self.found.contains_key(name)
    }
}

impl Node {
    pub fn new(object: Value) -> Self {
        Self {
            report: NodeReport::of(&object),
            object,
        }
    }

    pub fn is_ready(&self) -> bool {
        self.object.true_condition("Ready").is_some()
    }

    pub fn janitor(&self) -> Option<&Value> {
        self.object.condition(NODE_CONDITION)
    }

    /// When the control plane gave up waiting for its kubelet.
    pub fn unreachable_since(&self) -> Option<Timestamp> {
        let ready = self.object.condition("Ready")?;
        (ready["status"] == "Unknown")
            .then(|| ready.time("/lastTransitionTime").unwrap_or_default())
    }

    /// Why it is not Ready. `last_diagnosis` is a further sign of life.
    pub fn trouble(
        &self,
        last_diagnosis: Option<Timestamp>,
        kubectl: &Kubectl,
        now: Timestamp,
    ) -> Option<Finding> {
        let name = self.object.name();
        if self.is_ready() {
            return None;
        }
        let Some(since) = self.unreachable_since() else {
            let ready = self.object.condition("Ready");
            let why = ready.map_or("it has never reported", |ready| ready.text("/message"));
            let finding =
                Finding::new("node-not-ready", format!("Node {name} is not Ready: {why}"));
            return Some(finding.about(name).advise("Mend that on the node"));
        };
        let silence = format!(
            "for {}, since {since}",
            age(elapsed(since, now).unwrap_or_default())
        );
        let heartbeat = self.janitor().and_then(|it| it.time("/lastHeartbeatTime"));
        let is_on = heartbeat.max(last_diagnosis).is_some_and(|time| {
            time > since && elapsed(time, now).unwrap_or_default() < SIGN_OF_LIFE_LASTS
        });
        let finding = if is_on {
            let detail = format!(
                "The kubelet on node {name} has not reported {silence}. cri-janitor has, so the machine is on"
            );
            Finding::new("kubelet-down", detail)
                .advise("Start the kubelet on that node, or read its log")
        } else {
            self.unreachable(&silence, kubectl)
        };
        Some(finding.about(name))
    }

    fn unreachable(&self, silence: &str, kubectl: &Kubectl) -> Finding {
        let name = self.object.name();
        let volumes = self.object.items("/status/volumesAttached").iter();
        let volumes =
            first_few(volumes.map(|it| it.text("/name").trim_start_matches("kubernetes.io/csi/")));
        let attached = match volumes.as_str() {
            "" => "No volume is attached to it".into(),
            _ => format!("Attached to it: {volumes}"),
        };
        let detail = format!(
            "Node {name} has not reported {silence}. Its pods may still be running. {attached}"
        );
        let finding = Finding::new("node-unreachable", detail);
        let mut taints = self.object.items("/spec/taints").iter();
        if taints.any(|taint| taint["key"] == OUT_OF_SERVICE) {
            return finding.advise(
                "It has the out-of-service taint, so kube-controller-manager deletes its pods and detaches its volumes. \
                 Remove the taint once the machine is back",
            );
        }
        finding.advise_to_run(
            "Bring the node back, or make sure that the machine is off. Only once it is off, have Kubernetes delete its \
             pods and detach its volumes",
            kubectl.taint_out_of_service(name),
        )
    }

    /// Why cri-janitor, though it has run there, does not vouch for the node now.
    pub fn doubt(&self, now: Timestamp) -> Option<String> {
        let condition = self.janitor()?;
        let heartbeat = condition.time("/lastHeartbeatTime").unwrap_or_default();
        let silence = elapsed(heartbeat, now).unwrap_or_default();
        let why = match &self.report {
            _ if silence > CONDITION_LASTS => {
                format!("cri-janitor has not reported for {}", age(silence))
            }
            _ if condition["status"] == "Unknown" => {
                format!(
                    "cri-janitor cannot tell what is stuck: {}",
                    condition.text("/message")
                )
            }
            Err(error) => format!("cri-janitor's report cannot be read: {error}"),
            Ok(NodeReport {
                omitted: omitted @ 1..,
                ..
            }) => {
                format!("cri-janitor's report has no room for {omitted} more of its stuck pods")
            }
            Ok(_) => return None,
        };
        Some(one_line(&format!("node {}: {why}", self.object.name())))
    }
}

pub fn deleted(name: &str) -> Finding {
    let detail = format!(
        "Node {name} was deleted, so no kubelet will report on it. If the machine is still on, its pods may be running"
    );
    Finding::new("node-deleted", detail).about(name).advise(
        "Make sure that the machine is off. kube-controller-manager removes the pods of a deleted node within two \
         minutes: if it does not, check that it runs",
    )
}
