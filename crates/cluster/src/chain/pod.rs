//! A pod that was asked for by name: it may be new and wait for an old one, or be gone from the API.

use anyhow::{Context, Result};
use serde_json::Value;

use super::storage::{attachments, claims_of, volume_of};
use super::{Chain, Kind};
use crate::api::Query;
use crate::causes::node::Nodes;
use crate::causes::pod::has_ended;
use crate::explanation::{Explanation, Finding};
use crate::object::Object;

impl Chain<'_> {
    pub async fn pod(&self, object: Value) -> Explanation {
        let mut pod = self.pods(std::slice::from_ref(&object)).await.remove(0);
        if object.is_deleted() {
            return pod;
        }
        if pod.node.is_some() && object["status"]["phase"] == "Pending" {
            for claim in claims_of(&object) {
                pod.blocked_by
                    .extend(self.claim_used_elsewhere(&object, &claim).await);
            }
        }
        if !pod.blocked_by.is_empty() {
            pod.state = "Pending, and waits for a disk that another node has".into();
        }
        // A StatefulSet starts the replacement of a force-deleted pod at once.
        match self.unlisted_pod(object.namespace(), object.name()).await {
            Ok(old) => {
                let is_new = |old: &Explanation| pod.all().iter().all(|it| it.uid != old.uid);
                let old = old.filter(is_new);
                pod.blocked_by.extend(old);
            }
            Err(error) => self.api.note_unknown(format!("{error:#}")),
        }
        pod
    }

    pub async fn unlisted_pod(&self, namespace: &str, name: &str) -> Result<Option<Explanation>> {
        let nodes = self.api.list(&Query::core("nodes")).await;
        let nodes = nodes.with_context(|| {
            format!("only a node can tell of a force-deleted pod {namespace}/{name}")
        })?;
        let is_it = |pod: &Explanation| {
            pod.uid == name || (pod.name == name && pod.namespace.as_deref() == Some(namespace))
        };
        Ok(self
            .unlisted_pods(&Nodes::new(Some(nodes)))
            .into_iter()
            .find(is_it))
    }

    /// The cause of a Multi-Attach error.
    async fn claim_used_elsewhere(&self, pod: &Value, name: &str) -> Option<Explanation> {
        let namespace = Some(pod.namespace());
        let claim = self
            .api
            .or_unknown(self.api.get(&Kind::Claim.query(namespace), name).await)??;
        let modes = claim.texts("/spec/accessModes");
        if modes.iter().any(|mode| mode.ends_with("Many")) {
            return None;
        }
        let volume = claim.text("/spec/volumeName");
        let is_elsewhere = |it: &Value| !["", pod.node_name()].contains(&it.node_name());
        let attached = self
            .list(&attachments(), |it| {
                is_elsewhere(it) && volume_of(it) == volume
            })
            .await;
        let holds_it = |it: &Value| {
            is_elsewhere(it)
                && (it.is_deleted() || !has_ended(it))
                && claims_of(it).iter().any(|used| used == name)
        };
        let users = self.list(&Kind::Pod.query(namespace), holds_it).await;
        let mut explanation = Explanation::new("pvc", &claim, self.api.now());
        explanation.state = format!(
            "in use on node {}",
            attached.iter().chain(&users).next()?.node_name()
        );
        for mut user in self.pods(&users).await {
            self.blame_if_live(
                &mut user,
                "It uses the claim, and only one node at a time can",
            );
            explanation.blocked_by.push(user);
        }
        if users.is_empty() {
            let nodes = Nodes::under(self.api, &attached).await;
            let mut unlisted = self.unlisted_pods(&nodes);
            unlisted.retain(|it| it.namespace.as_deref() == namespace);
            for object in &attached {
                let mut attachment = self.attachment(object, &nodes);
                attachment.blocked_by.extend(
                    unlisted
                        .iter()
                        .filter(|it| it.node == attachment.node)
                        .cloned(),
                );
                if attachment.findings.is_empty() && attachment.blocked_by.is_empty() {
                    let detail =
                        "No pod uses the disk there, but Kubernetes has not begun to detach it";
                    attachment.add([Finding::new("still-attached", detail).advise(
                        "It does once that node's kubelet has unmounted the disk. If that lasts, read the kubelet's log",
                    )]);
                }
                explanation.blocked_by.push(attachment);
            }
        }
        Some(explanation)
    }

    /// For a pod that holds something up, and that nobody has deleted.
    pub fn blame_if_live(&self, pod: &mut Explanation, detail: &str) {
        if pod.force_delete.is_none() {
            let namespace = pod.namespace.as_deref().unwrap_or_default();
            let command = self.kubectl.on("delete pod", namespace, &pod.name);
            pod.add([Finding::new("in-use", detail)
                .advise_to_run("If the pod may go, delete it or its owner", command)]);
        }
    }
}
