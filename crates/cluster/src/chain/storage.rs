//! Claims, volumes and their attachments.

use serde_json::Value;

use super::{Chain, Kind};
use crate::api::Query;
use crate::causes::finalizer::{self, ATTACHER, CLAIM_PROTECTION, VOLUME_PROTECTION};
use crate::causes::node::{self, Nodes};
use crate::explanation::{Explanation, Finding};
use crate::object::Object;
use crate::terminal::one_line;

pub fn attachments() -> Query {
    Query::of("storage.k8s.io/v1", "volumeattachments")
}

pub fn volume_of(attachment: &Value) -> &str {
    attachment.text("/spec/source/persistentVolumeName")
}

/// The names of a pod's claims, also those made for its ephemeral volumes.
pub fn claims_of(pod: &Value) -> Vec<String> {
    let claim = |volume: &Value| match volume.get("ephemeral") {
        Some(_) => Some(format!("{}-{}", pod.name(), volume.text("/name"))),
        None => volume["persistentVolumeClaim"]["claimName"]
            .as_str()
            .map(Into::into),
    };
    pod.items("/spec/volumes")
        .iter()
        .filter_map(claim)
        .collect()
}

/// As the controller that protects claims sees it: a pod with no node does not count.
pub fn uses(pod: &Value, claim: &Value) -> bool {
    !pod.node_name().is_empty() && claims_of(pod).iter().any(|name| name == claim.name())
}

impl Chain<'_> {
    pub async fn lone_claim(&self, claim: &Value) -> Explanation {
        let is_wanted = |pod: &Value| uses(pod, claim) && (claim.is_deleted() || pod.is_deleted());
        let query = Kind::Pod.query(Some(claim.namespace()));
        let users = match self
            .api
            .or_unknown(self.api.list_where(&query, is_wanted).await)
        {
            Some(users) => Some(self.pods(&users.items).await),
            None => None,
        };
        self.claim(claim, users)
    }

    /// `users` is None if the pods could not be read.
    pub fn claim(&self, object: &Value, users: Option<Vec<Explanation>>) -> Explanation {
        let mut claim = Explanation::new("pvc", object, self.api.now());
        claim.add(self.finalizers("pvc", object, &[CLAIM_PROTECTION]));
        if users.as_ref().is_some_and(Vec::is_empty) {
            claim.add(self.unreleased(object, CLAIM_PROTECTION, "No pod uses the claim"));
        }
        for mut user in users.into_iter().flatten() {
            self.blame_if_live(&mut user, "It uses the claim, and has not been deleted");
            claim.blocked_by.push(user);
        }
        claim
    }

    /// For a finalizer of Kubernetes' own that has no reason left to stay.
    fn unreleased(&self, object: &Value, name: &str, why: &str) -> Option<Finding> {
        (object.is_deleted() && object.finalizers().contains(&name)).then(|| {
            finalizer::describe(object, name).advise(&format!(
                "{why}. If the finalizer stays, check that kube-controller-manager runs"
            ))
        })
    }

    pub async fn volume(&self, object: &Value) -> Explanation {
        let mut volume = Explanation::new("pv", object, self.api.now());
        let reference = &object["spec"]["claimRef"];
        let claim = match reference["name"].as_str() {
            Some(name) => {
                self.api
                    .get(&Kind::Claim.query(Some(reference.text("/namespace"))), name)
                    .await
            }
            None => Ok(None),
        };
        let is_bound = |claim: &Value| ["", claim.uid()].contains(&reference.text("/uid"));
        match self
            .api
            .or_unknown(claim)
            .map(|claim| claim.filter(is_bound))
        {
            Some(Some(bound)) => {
                let mut claim = self.lone_claim(&bound).await;
                if object.is_deleted() && !bound.is_deleted() {
                    claim.add([Finding::new("in-use", "It is bound to the volume, and has not been deleted")
                        .advise("The volume goes when this claim is deleted. Its data may go with it, so decide first")]);
                }
                volume.blocked_by.push(claim);
            }
            Some(None) => volume.add(self.unreleased(
                object,
                VOLUME_PROTECTION,
                "No claim is bound to the volume",
            )),
            None => {}
        }
        let is_unclaimed = volume.blocked_by.is_empty();
        let is_wanted =
            |it: &Value| volume_of(it) == object.name() && (it.is_deleted() || is_unclaimed);
        let attached = self.list(&attachments(), is_wanted).await;
        let nodes = Nodes::under(self.api, &attached).await;
        volume
            .blocked_by
            .extend(attached.iter().map(|it| self.attachment(it, &nodes)));
        // The provisioner and the attacher act only after those have gone.
        if volume.blocked_by.is_empty() {
            volume.add(self.finalizers("pv", object, &[VOLUME_PROTECTION]));
        }
        volume
    }

    pub fn attachment(&self, object: &Value, nodes: &Nodes) -> Explanation {
        const KIND: &str = "volumeattachment";
        let now = self.api.now();
        let name = object.node_name();
        let mut attachment = Explanation::new(KIND, object, now);
        attachment.state += &one_line(&format!(", for pv/{}", volume_of(object)));
        let driver = object.text("/spec/attacher");
        if object.is_deleted() {
            let finding = match object["status"]["detachError"]["message"].as_str() {
                Some(error) => Finding::new(
                    "detach-fails",
                    format!("The CSI driver {driver} cannot detach the disk: {error}"),
                )
                .advise("Mend what that names, and the driver tries again"),
                None => Finding::new(
                    "detach-pending",
                    format!(
                        "The CSI driver {driver} has not detached the disk, and reports no error"
                    ),
                )
                .advise(
                    "Check that the driver's controller runs, and read the log of its attacher",
                ),
            };
            attachment.add([finding.about(driver)]);
        }
        attachment.add(match nodes.found.get(name) {
            Some(node) => node.trouble(None, self.kubectl, now),
            None => nodes.is_deleted(name).then(|| node::deleted(name)),
        });
        attachment.add(self.finalizers(KIND, object, &[ATTACHER]));
        attachment
    }
}
