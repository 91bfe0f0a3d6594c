//! Checks of the API server, and of what the kubelet's credentials may do there.

use std::time::Duration;

use anyhow::{Result, anyhow};
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client};
use serde_json::{Value, json};

use super::{Outcome, fail, ok, skip};
use engine::apiserver::{self, brief};
use engine::config::Settings;

const LIMIT: Duration = Duration::from_secs(10);

async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(LIMIT, work)
        .await
        .unwrap_or_else(|_| Err(anyhow!("no answer in {LIMIT:?}")))
}

/// Returns the outcomes for the server and for the rights.
pub async fn examine(settings: &Settings) -> (Outcome, Outcome) {
    let name = &settings.node_name;
    let connect = async {
        let client = apiserver::kube_client(&settings.kubeconfig).await?;
        client.apiserver_version().await?;
        Ok(client)
    };
    let client = match in_time(connect).await {
        Ok(client) => client,
        Err(error) => {
            let fix = "point --kubeconfig at the kubelet's own, or bring the API server back; until then no volume \
                       is repaired";
            let detail = format!(
                "cannot reach it through {}: {}",
                settings.kubeconfig.display(),
                brief(&error)
            );
            return (fail(detail, fix), skip("needs the API server"));
        }
    };
    let server =
        match in_time(async { Ok(Api::<Node>::all(client.clone()).get(name).await?) }).await {
            Ok(node) if apiserver::is_ready(&node) => ok(format!("node {name} is Ready")),
            Ok(_) => fail(
                format!("node {name} is not Ready"),
                format!("see `kubectl describe node {name}`"),
            ),
            Err(error) => fail(
                format!("cannot read node {name}: {}", brief(&error)),
                "set --node-name to this node's name in `kubectl get nodes`",
            ),
        };
    let fix = "use the kubelet's own kubeconfig with this node's name, or grant these rights to the user in it";
    let rights = match in_time(missing_rights(client, name)).await {
        Ok(missing) if missing.is_empty() => {
            ok("may watch this node's pods, write events and set its condition")
        }
        Ok(missing) => fail(format!("may not {}", missing.join(", ")), fix),
        Err(error) => fail(format!("cannot ask for its rights: {}", brief(&error)), fix),
    };
    (server, rights)
}

async fn missing_rights(client: Client, node: &str) -> Result<Vec<&'static str>> {
    let own_pods = json!({"rawSelector": format!("spec.nodeName={node}")});
    let needed: [(&str, Value); 4] = [
        (
            "list pods",
            json!({"verb": "list", "resource": "pods", "fieldSelector": own_pods}),
        ),
        (
            "watch pods",
            json!({"verb": "watch", "resource": "pods", "fieldSelector": own_pods}),
        ),
        (
            "create events",
            json!({"verb": "create", "resource": "events"}),
        ),
        (
            "patch nodes/status",
            json!({"verb": "patch", "resource": "nodes", "subresource": "status", "name": node}),
        ),
    ];
    let reviews = Api::<SelfSubjectAccessReview>::all(client);
    let mut missing = Vec::new();
    for (right, attributes) in needed {
        let review = serde_json::from_value(json!({"spec": {"resourceAttributes": attributes}}))?;
        if !reviews
            .create(&Default::default(), &review)
            .await?
            .status
            .is_some_and(|status| status.allowed)
        {
            missing.push(right);
        }
    }
    Ok(missing)
}
