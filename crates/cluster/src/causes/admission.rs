//! The webhooks and policies that can refuse a kubelet's last status or its delete of a pod. A reader cannot try either,
//! so only a webhook that is down is sure to refuse.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;
use serde_json::Value;

use crate::api::{Api, Failure, Query};
use crate::explanation::Finding;
use crate::kubectl::Kubectl;
use crate::object::Object;

pub const CAUSE: &str = "api-refusal";
const GROUP: &str = "admissionregistration.k8s.io/v1";

#[derive(Default)]
pub struct Admission {
    checks: Vec<Check>,
    /// Each namespace's labels.
    namespaces: BTreeMap<String, BTreeMap<String, String>>,
}

/// A webhook, or a policy with one of its bindings.
pub struct Check {
    kind: &'static str,
    name: String,
    /// Each has a `namespaceSelector` and an `objectSelector` that a pod must pass.
    scopes: Vec<Value>,
    /// The Service of a webhook that fails closed, if it has no ready endpoint.
    dead_service: Option<String>,
}

impl Admission {
    pub async fn load(api: &Api) -> Self {
        api.or_unknown(Self::read(api).await).unwrap_or_default()
    }

    async fn read(api: &Api) -> Result<Self, Failure> {
        let mut checks = policies(api).await?;
        for kind in [
            "validatingwebhookconfiguration",
            "mutatingwebhookconfiguration",
        ] {
            for configuration in api.list(&Query::of(GROUP, &format!("{kind}s"))).await? {
                let webhooks = configuration.items("/webhooks").iter();
                for webhook in webhooks.filter(|it| it.items("/rules").iter().any(covers_teardown))
                {
                    checks.push(Check {
                        kind,
                        name: configuration.name().into(),
                        scopes: vec![webhook.clone()],
                        dead_service: dead_service(api, webhook).await,
                    });
                }
            }
        }
        let namespaces = match checks.is_empty() {
            true => Vec::new(),
            false => api.list(&Query::core("namespaces")).await?,
        };
        let namespaces = namespaces
            .iter()
            .map(|it| (it.name().into(), it.labels()))
            .collect();
        checks.sort_by_key(|check| !check.is_sure());
        Ok(Self { checks, namespaces })
    }

    /// Those that are sure to refuse come first.
    pub fn over(&self, pod: &Value) -> Vec<&Check> {
        let namespace = self.namespaces.get(pod.namespace());
        let applies = |scope: &Value| {
            selects(&scope["objectSelector"], &pod.labels())
                && namespace.is_none_or(|labels| selects(&scope["namespaceSelector"], labels))
        };
        let checks = self.checks.iter();
        checks
            .filter(|check| check.scopes.iter().all(applies))
            .collect()
    }
}

impl Check {
    pub fn is_sure(&self) -> bool {
        self.dead_service.is_some()
    }

    pub fn finding(&self, kubectl: &Kubectl) -> Finding {
        let Self { kind, name, .. } = self;
        let finding = match &self.dead_service {
            Some(service) => {
                let detail = format!(
                    "The API server refuses the kubelet's last status or delete: the {kind} {name} must approve it, and \
                     its Service {service} has no ready endpoint"
                );
                Finding::new(CAUSE, detail).advise_to_run(
                    "Bring that webhook back. If it is gone for good, delete its configuration, which ends all of its checks",
                    kubectl.on(&format!("delete {kind}"), "", name),
                )
            }
            None => {
                let detail = format!(
                    "The {kind} {name} may be refusing the kubelet's last status or delete"
                );
                Finding::new("possible-api-refusal", detail).advise_to_run(
                    "Check that it lets the group system:nodes through",
                    kubectl.on(&format!("get -o yaml {kind}"), "", name),
                )
            }
        };
        finding.about(name)
    }
}

async fn policies(api: &Api) -> Result<Vec<Check>, Failure> {
    let policies = match api
        .list(&Query::of(GROUP, "validatingadmissionpolicies"))
        .await
    {
        // Kubernetes has them from 1.30 on.
        Err(failure) if failure.is_not_found() => return Ok(Vec::new()),
        policies => policies?,
    };
    let bindings = api
        .list(&Query::of(GROUP, "validatingadmissionpolicybindings"))
        .await?;
    let check = |binding: &Value| {
        let policy = policies
            .iter()
            .find(|it| it.name() == binding.text("/spec/policyName"))?;
        let constraints = &policy["spec"]["matchConstraints"];
        let can_refuse = binding.texts("/spec/validationActions").contains(&"Deny")
            && constraints
                .items("/resourceRules")
                .iter()
                .any(covers_teardown);
        can_refuse.then(|| Check {
            kind: "validatingadmissionpolicy",
            name: policy.name().into(),
            scopes: vec![
                constraints.clone(),
                binding["spec"]["matchResources"].clone(),
            ],
            dead_service: None,
        })
    };
    Ok(bindings.iter().filter_map(check).collect())
}

fn covers_teardown(rule: &Value) -> bool {
    let has = |pointer, wanted: &[&str]| rule.texts(pointer).iter().any(|it| wanted.contains(it));
    let delete = has("/operations", &["DELETE", "*"]) && has("/resources", &["pods", "*", "*/*"]);
    let status = has("/operations", &["UPDATE", "*"])
        && has("/resources", &["pods/status", "pods/*", "*/status", "*/*"]);
    has("/apiGroups", &["", "*"]) && (delete || status)
}

fn selects(selector: &Value, labels: &BTreeMap<String, String>) -> bool {
    let selector = LabelSelector::deserialize(selector).ok();
    let selector = selector.and_then(|it| Selector::try_from(it).ok());
    selector.is_none_or(|selector| selector.matches(labels))
}

async fn dead_service(api: &Api, webhook: &Value) -> Option<String> {
    // A match condition may exempt the kubelet.
    if webhook["failurePolicy"] == "Ignore" || !webhook.items("/matchConditions").is_empty() {
        return None;
    }
    let service = webhook["clientConfig"].get("service")?;
    let namespace = service.text("/namespace");
    let name = service.text("/name");
    let object = api.or_unknown(
        api.get(&Query::core("services").within(namespace), name)
            .await,
    )?;
    if object.is_some_and(|it| it["spec"]["type"] == "ExternalName") {
        return None;
    }
    let query = Query::of("discovery.k8s.io/v1", "endpointslices")
        .within(namespace)
        .labels(Some(format!("kubernetes.io/service-name={name}")));
    let slices = api.or_unknown(api.list(&query).await)?;
    let mut endpoints = slices.iter().flat_map(|slice| slice.items("/endpoints"));
    endpoints
        .all(|it| it["conditions"]["ready"] == false)
        .then(|| format!("{namespace}/{name}"))
}
