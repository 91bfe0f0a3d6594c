//! `explain`: follows what an object waits for, down to the root cause.

mod namespace;
mod pod;
mod storage;
mod text;

use anyhow::{Result, bail, ensure};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::api::{Api, Query};
use crate::causes::admission::Admission;
use crate::causes::finalizer::{self, Removal};
use crate::causes::node::Nodes;
use crate::causes::{self, Surroundings, diagnosed};
use crate::explanation::{Explanation, Finding};
use crate::kubectl::Kubectl;
use crate::object::Object;
use crate::published::Diagnosis;
use planner::model::is_plain_word;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Pod,
    Namespace,
    Claim,
    Volume,
    Node,
}

impl Kind {
    /// By any of kubectl's names for it.
    pub fn named(word: &str) -> Option<Self> {
        Some(match word {
            "pod" | "pods" | "po" => Self::Pod,
            "namespace" | "namespaces" | "ns" => Self::Namespace,
            "pvc" | "persistentvolumeclaim" | "persistentvolumeclaims" => Self::Claim,
            "pv" | "persistentvolume" | "persistentvolumes" => Self::Volume,
            "node" | "nodes" | "no" => Self::Node,
            _ => return None,
        })
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::Pod => "pod",
            Self::Namespace => "namespace",
            Self::Claim => "pvc",
            Self::Volume => "pv",
            Self::Node => "node",
        }
    }

    pub fn query(self, namespace: Option<&str>) -> Query {
        match self {
            Self::Pod => Query::core("pods").within(namespace),
            Self::Claim => Query::core("persistentvolumeclaims").within(namespace),
            Self::Namespace => Query::core("namespaces"),
            Self::Volume => Query::core("persistentvolumes"),
            Self::Node => Query::core("nodes"),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
}

impl Target {
    /// From POD, NAMESPACE/POD or KIND/NAME.
    pub fn parse(text: &str, namespace: &str) -> Result<Self> {
        let (first, name) = text.split_once('/').unwrap_or(("pod", text));
        let (kind, namespace) =
            Kind::named(first).map_or((Kind::Pod, first), |kind| (kind, namespace));
        check_name(namespace)?;
        check_name(name)?;
        Ok(Self {
            kind,
            namespace: namespace.into(),
            name: name.into(),
        })
    }
}

/// A name becomes a part of a URL.
pub fn check_name(name: &str) -> Result<()> {
    let begins_well = name.starts_with(|first: char| first.is_ascii_alphanumeric());
    ensure!(
        begins_well && is_plain_word(name) && !name.contains('/'),
        "{name:?} is not a Kubernetes name"
    );
    Ok(())
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    #[serde(flatten)]
    pub object: Explanation,
    /// Of the objects at the ends of the chain.
    pub root_causes: Vec<RootCause>,
    pub unknown: Vec<String>,
}

#[derive(Serialize)]
pub struct RootCause {
    kind: String,
    namespace: Option<String>,
    name: String,
    #[serde(flatten)]
    finding: Finding,
}

impl Report {
    pub fn new(object: Explanation, unknown: Vec<String>) -> Self {
        let root_cause = |it: &Explanation| {
            Some(RootCause {
                kind: it.kind.clone(),
                namespace: it.namespace.clone(),
                name: it.name.clone(),
                finding: it.findings.first()?.clone(),
            })
        };
        Self {
            root_causes: object.all().into_iter().filter_map(root_cause).collect(),
            object,
            unknown,
        }
    }

    pub fn is_all_well(&self) -> bool {
        !self.object.stuck && self.root_causes.is_empty() && self.unknown.is_empty()
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotFound(String);

pub async fn explain(api: &Api, kubectl: &Kubectl, target: &Target) -> Result<Report> {
    let chain = Chain::new(api, kubectl);
    let Target {
        kind,
        namespace,
        name,
    } = target;
    let object = api.get(&kind.query(Some(namespace)), name).await?;
    let explanation = match (kind, object) {
        (Kind::Pod, Some(pod)) => chain.pod(pod).await,
        (Kind::Namespace, Some(namespace)) => chain.namespace(&namespace).await,
        (Kind::Claim, Some(claim)) => chain.lone_claim(&claim).await,
        (Kind::Volume, Some(volume)) => chain.volume(&volume).await,
        (Kind::Node, Some(node)) => chain.node(node).await,
        (Kind::Pod, None) => chain.unlisted_pod(namespace, name).await?.ok_or_else(|| {
            NotFound(format!(
                "pod {namespace}/{name} is not in the API, and no node reports it. For what was done before it went, \
                 name its node with --node"
            ))
        })?,
        (Kind::Claim, None) => bail!(NotFound(format!("pvc {namespace}/{name} does not exist"))),
        (_, None) => bail!(NotFound(format!("{} {name} does not exist", kind.word()))),
    };
    Ok(Report::new(explanation, api.take_unknown()))
}

/// Explains a pod again, with a diagnosis that its node has just sent.
pub async fn explain_with(
    api: &Api,
    kubectl: &Kubectl,
    pod: &Explanation,
    diagnosis: &Diagnosis,
) -> Result<Report> {
    let object = api
        .get(&Kind::Pod.query(pod.namespace.as_deref()), &pod.name)
        .await?;
    let explanation = match object.filter(|object| object.uid() == pod.uid) {
        Some(mut object) => {
            object["status"]["conditions"] = json!([diagnosis.as_condition()]);
            Chain::new(api, kubectl).pod(object).await
        }
        None => {
            let mut pod = Explanation {
                findings: Vec::new(),
                ..pod.clone()
            };
            diagnosed::apply(
                &mut pod,
                diagnosis,
                diagnosed::age_of(diagnosis, None, api.now()),
                kubectl,
            );
            pod
        }
    };
    Ok(Report::new(explanation, api.take_unknown()))
}

struct Chain<'a> {
    api: &'a Api,
    kubectl: &'a Kubectl,
    admission: OnceCell<Admission>,
}

impl<'a> Chain<'a> {
    fn new(api: &'a Api, kubectl: &'a Kubectl) -> Self {
        Self {
            api,
            kubectl,
            admission: OnceCell::new(),
        }
    }

    async fn list(&self, query: &Query, is_wanted: impl Fn(&Value) -> bool) -> Vec<Value> {
        let list = self
            .api
            .or_unknown(self.api.list_where(query, is_wanted).await);
        list.map(|list| list.items).unwrap_or_default()
    }

    /// In the order of `pods`.
    async fn pods(&self, pods: &[Value]) -> Vec<Explanation> {
        self.pods_on(pods, &Nodes::under(self.api, pods).await)
            .await
    }

    async fn pods_on(&self, pods: &[Value], nodes: &Nodes) -> Vec<Explanation> {
        let now = self.api.now();
        let unread = Admission::default();
        let admission = match pods
            .iter()
            .any(|pod| causes::pod::may_be_refused(pod, nodes, now))
        {
            true => {
                self.admission
                    .get_or_init(|| Admission::load(self.api))
                    .await
            }
            false => &unread,
        };
        let around = Surroundings {
            nodes,
            admission,
            kubectl: self.kubectl,
            now,
        };
        pods.iter()
            .map(|pod| causes::pod::explain(pod, &around))
            .collect()
    }

    fn unlisted_pods(&self, nodes: &Nodes) -> Vec<Explanation> {
        let nodes = nodes.found.values();
        nodes
            .flat_map(|node| diagnosed::unlisted_pods(node, self.kubectl, self.api.now()))
            .collect()
    }

    async fn node(&self, object: Value) -> Explanation {
        let now = self.api.now();
        let name = object.name().to_owned();
        let mut explanation = Explanation::new("node", &object, now);
        explanation.add(self.finalizers("node", &object, &[]));
        let nodes = Nodes::new(Some(vec![object]));
        let node = &nodes.found[&name];
        if !explanation.stuck {
            explanation.state = if node.is_ready() {
                "Ready"
            } else {
                "not Ready"
            }
            .into();
        }
        if node.janitor().is_none() {
            explanation.state += ", without cri-janitor";
        }
        explanation.add(node.trouble(None, self.kubectl, now));
        if let Some(doubt) = node.doubt(now) {
            self.api.note_unknown(doubt);
        }
        let query = Query::core("pods").fields(format!("spec.nodeName={name}"));
        let pods = self
            .list(&query, |pod| causes::pod::is_stuck(pod, now))
            .await;
        explanation.blocked_by = self.pods_on(&pods, &nodes).await;
        explanation.blocked_by.extend(self.unlisted_pods(&nodes));
        let is_wanted =
            |it: &Value| it.node_name() == name && (it.is_deleted() || !node.is_ready());
        let attachments = self.list(&storage::attachments(), is_wanted).await;
        explanation
            .blocked_by
            .extend(attachments.iter().map(|it| self.attachment(it, &nodes)));
        explanation
    }

    /// `awaited` are the starts of those whose wait the chain explains.
    fn finalizers(&self, kind: &str, object: &Value, awaited: &[&str]) -> Vec<Finding> {
        let mut names = object.finalizers();
        names.retain(|name| {
            object.is_deleted() && !awaited.iter().any(|start| name.starts_with(start))
        });
        let find = |name| finalizer::find(kind, object, name, Removal::of(name), self.kubectl);
        names.into_iter().map(find).collect()
    }
}
