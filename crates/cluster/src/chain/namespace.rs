//! A namespace, which goes once everything in it has, and once every API has answered that nothing is left.

use serde_json::Value;

use super::storage::uses;
use super::{Chain, Kind, check_name};
use crate::api::Query;
use crate::causes::finalizer;
use crate::client::lenient::LenientJson;
use crate::explanation::{Explanation, Finding};
use crate::object::Object;

/// The namespace controller's own, which it removes when the namespace is empty.
const CONTENT: &str = "kubernetes";

impl Chain<'_> {
    pub async fn namespace(&self, object: &Value) -> Explanation {
        let mut namespace = Explanation::new("namespace", object, self.api.now());
        namespace.blocked_by = self.claims_and_pods(object).await;
        if !object.is_deleted() {
            return namespace;
        }
        let in_spec = object.texts("/spec/finalizers");
        if !in_spec.contains(&CONTENT) {
            let find = |name| {
                finalizer::offer(
                    finalizer::describe(object, name),
                    self.kubectl.finalize(object, name),
                )
            };
            namespace.add(in_spec.into_iter().map(find));
            namespace.add(self.finalizers("namespace", object, &[]));
            return namespace;
        }
        if let Some(failure) = object.true_condition("NamespaceDeletionDiscoveryFailure") {
            namespace.add(self.unavailable_apis(failure.text("/message")).await);
        }
        for kind in [
            "NamespaceDeletionContentFailure",
            "NamespaceDeletionGroupVersionParsingFailure",
        ] {
            let failure = object
                .true_condition(kind)
                .filter(|it| !is_only_about_pods(it.text("/message")));
            namespace.add(failure.map(|failure| {
                Finding::new("content-not-deleted", failure.text("/message"))
                    .advise("Mend what that names, and kube-controller-manager tries again")
            }));
        }
        let remaining = object.true_condition("NamespaceContentRemaining");
        for resource in remaining_resources(remaining.map_or("", |it| it.text("/message"))) {
            match self.leftovers(object.name(), resource).await {
                Some(leftovers) => namespace.blocked_by.extend(leftovers),
                None => namespace.add([self.unseen_leftovers(object, resource)]),
            }
        }
        if namespace.findings.is_empty() && namespace.blocked_by.is_empty() {
            namespace.add([Finding::new("namespace-pending", "kube-controller-manager has not finished with it, and nothing is seen to hold it")
                .advise("Its tries back off to many minutes. If the namespace stays, check that kube-controller-manager runs")]);
        }
        namespace
    }

    /// Each pod is shown below its claims, or else by itself.
    async fn claims_and_pods(&self, namespace: &Value) -> Vec<Explanation> {
        let within = Some(namespace.name());
        let is_leaving = |it: &Value| it.is_deleted() || namespace.is_deleted();
        let claims = self.list(&Kind::Claim.query(within), is_leaving).await;
        let is_a_user = |pod: &Value| claims.iter().any(|claim| uses(pod, claim));
        let is_wanted = |pod: &Value| is_leaving(pod) || is_a_user(pod);
        let listed = self.api.or_unknown(
            self.api
                .list_where(&Kind::Pod.query(within), is_wanted)
                .await,
        );
        let objects = listed.as_ref().map_or(&[][..], |list| &list.items);
        let pods = Vec::from_iter(objects.iter().zip(self.pods(objects).await));
        let explain = |claim| {
            let users = pods.iter().filter(|(pod, _)| uses(pod, claim));
            let users = users.map(|(_, explanation)| explanation.clone());
            self.claim(claim, listed.is_some().then(|| users.collect()))
        };
        let mut all = Vec::from_iter(claims.iter().map(explain));
        all.extend(
            pods.into_iter()
                .filter(|(pod, _)| !is_a_user(pod))
                .map(|(_, explanation)| explanation),
        );
        all
    }

    async fn unavailable_apis(&self, message: &str) -> Vec<Finding> {
        const CAUSE: &str = "unavailable-api";
        let query = Query::of("apiregistration.k8s.io/v1", "apiservices");
        let services = self
            .list(&query, |it| it.true_condition("Available").is_none())
            .await;
        let find = |service: &Value| {
            let name = service.name();
            let why = service
                .condition("Available")
                .map_or("", |it| it.text("/message"));
            let detail = format!(
                "The APIService {name} does not answer, so no namespace can be shown to be empty: {why}"
            );
            Finding::new(CAUSE, detail).about(name).advise_to_run(
                "Bring its server back. If that is gone for good, delete the APIService",
                self.kubectl.on("delete apiservice", "", name),
            )
        };
        match services.is_empty() {
            true => {
                vec![Finding::new(CAUSE, message).advise(
                    "Once that API answers or is gone, kube-controller-manager tries again",
                )]
            }
            false => services.iter().map(find).collect(),
        }
    }

    /// None if they cannot be read. `resource` is PLURAL or PLURAL.GROUP.
    async fn leftovers(&self, namespace: &str, resource: &str) -> Option<Vec<Explanation>> {
        let query = match resource.split_once('.') {
            Some((plural, group)) => self.find_version(plural, group).await?,
            None => Query::core(resource),
        };
        let objects = self
            .api
            .or_unknown(self.api.list(&query.within(namespace)).await)?;
        let explain = |object| {
            let mut leftover = Explanation::new(resource, object, self.api.now());
            leftover.add(self.finalizers(resource, object, &[]));
            leftover
        };
        Some(objects.iter().map(explain).collect())
    }

    async fn find_version(&self, plural: &str, group: &str) -> Option<Query> {
        let discover = async |path: &str| {
            let request = http::Request::get(format!("/apis/{path}")).body(Vec::new());
            let answer = self.api.send(&format!("discover {path}"), request).await;
            self.api
                .or_unknown(answer)
                .map(|LenientJson(answer)| answer)
        };
        for version in discover(group).await?.items("/versions") {
            let version = version.text("/groupVersion");
            if discover(version)
                .await?
                .items("/resources")
                .iter()
                .any(|it| it["name"] == plural)
            {
                return Some(Query::of(version, plural));
            }
        }
        None
    }

    fn unseen_leftovers(&self, namespace: &Value, resource: &str) -> Finding {
        let finalizers = namespace.true_condition("NamespaceFinalizersRemaining");
        let finalizers = finalizers.map(|it| format!(". {}", it.text("/message")));
        let detail = format!(
            "It still has {resource}, which could not be read{}",
            finalizers.unwrap_or_default()
        );
        Finding::new("leftover-objects", detail)
            .about(resource)
            .advise_to_run(
                "Ask again with an account that may list them",
                self.kubectl.explain("namespace", namespace),
            )
    }
}

/// The controller calls it a failure when a pod outstays its grace period. That pod has the cause.
fn is_only_about_pods(failure: &str) -> bool {
    failure.contains(" 1 remaining: unexpected items still remain")
        && failure.ends_with("Resource=pods")
}

/// From "Some resources are remaining: pods. has 1 resource instances, widgets.example.com has 2 resource instances".
/// Pods and claims are left out, since they are always read.
fn remaining_resources(message: &str) -> Vec<&str> {
    let list = message.split_once(": ").map_or("", |(_, list)| list);
    let resources = list
        .split(", ")
        .filter_map(|part| Some(part.split_once(" has ")?.0.trim_end_matches('.')));
    resources
        .filter(|it| check_name(it).is_ok() && !["pods", "persistentvolumeclaims"].contains(it))
        .collect()
}
