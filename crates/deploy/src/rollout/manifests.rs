//! The objects that a rollout makes, from the same YAML that is shipped in `deploy/`.

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use serde_json::{Value, json};

use super::marks::INSTALLER;
use super::spec::Spec;

pub const NAMESPACE: &str = "cri-janitor";
/// The installer's pod has the proxy's config file in this.
pub const CONFIG_VARIABLE: &str = "CRI_JANITOR_CONFIG_TEXT";
/// Marks the DaemonSets that a rollout may delete.
pub const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "cri-janitor-rollout");

const NAMESPACE_YAML: &str = include_str!("../../../../deploy/namespace.yaml");
const RBAC_YAML: &str = include_str!("../../../../deploy/rbac.yaml");
const POLICY_YAML: &str = include_str!("../../../../deploy/node-policy.yaml");
const INSTALLER_YAML: &str = include_str!("../../../../deploy/installer.yaml");
const SHIPPED_IMAGE: &str = concat!("image: localhost/cri-janitor:", env!("CARGO_PKG_VERSION"));

/// What to print beside the namespace and the rollout's rights.
#[derive(Default)]
pub struct Extras {
    /// A DaemonSet with this image.
    pub image: Option<String>,
    pub node_policy: bool,
}

pub fn yaml(namespace: &str, extras: &Extras) -> String {
    let installer = (extras.image.as_ref())
        .map(|image| INSTALLER_YAML.replace(SHIPPED_IMAGE, &format!("image: {}", json!(image))));
    let own = NAMESPACE_YAML.replace(NAMESPACE, namespace);
    let all = [&own, RBAC_YAML]
        .into_iter()
        .chain(extras.node_policy.then_some(POLICY_YAML))
        .chain(installer.as_deref())
        .collect::<Vec<_>>()
        .join("---\n");
    (all.replace(
        &format!("namespace: {NAMESPACE}"),
        &format!("namespace: {namespace}"),
    ))
    .replace(&format!(":{NAMESPACE}:"), &format!(":{namespace}:"))
}

pub fn namespace(name: &str) -> Result<Namespace> {
    let mut namespace: Namespace = serde_saphyr::from_str(NAMESPACE_YAML)?;
    namespace.metadata.name = Some(name.into());
    Ok(namespace)
}

pub fn daemon_set(spec: &Spec) -> Result<DaemonSet> {
    let mut set: Value = serde_saphyr::from_str(INSTALLER_YAML)?;
    let name = json!(spec.installer());
    set["metadata"]["name"] = name.clone();
    set["metadata"]["namespace"] = Value::Null;
    set["metadata"]["labels"][MANAGED_BY.0] = json!(MANAGED_BY.1);
    set["spec"]["selector"]["matchLabels"][INSTALLER] = name.clone();
    let template = &mut set["spec"]["template"];
    template["metadata"]["labels"][INSTALLER] = name.clone();
    template["spec"]["nodeSelector"][INSTALLER] = name;
    let container = &mut template["spec"]["containers"][0];
    container["image"] = json!(spec.image);
    let args = container["args"]
        .as_array_mut()
        .context("the installer has no arguments")?;
    args.push(json!(format!("--timeout={}s", spec.revert_after_seconds)));
    // The kubelet reads `$$` as `$`, and would replace a `$(NAME)`.
    let config = spec
        .config
        .iter()
        .map(|text| json!({"name": CONFIG_VARIABLE, "value": text.replace('$', "$$")}));
    container["env"]
        .as_array_mut()
        .context("the installer has no variables")?
        .extend(config);
    add_fields(&mut template["spec"], spec);
    Ok(serde_json::from_value(set)?)
}

fn add_fields(pod_spec: &mut Value, spec: &Spec) {
    spec.pod_spec
        .iter()
        .for_each(|(field, value)| pod_spec[field] = value.clone());
}

/// An ordinary pod, with a network and a mounted volume to tear down. Its image is already on the node.
pub fn test_pod(spec: &Spec, name: &str, node: &str) -> Result<Pod> {
    let mut pod = json!({
        "metadata": {
            "name": name,
            "labels": {MANAGED_BY.0: MANAGED_BY.1},
        },
        "spec": {
            "nodeName": node,
            "tolerations": [{"operator": "Exists"}],
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": 5,
            "volumes": [{"name": "scratch", "emptyDir": {"medium": "Memory"}}],
            "containers": [{
                "name": "test",
                "image": spec.image,
                "args": ["installer", "idle"],
                "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
                "securityContext": {
                    "runAsUser": 65534,
                    "allowPrivilegeEscalation": false,
                    "capabilities": {"drop": ["ALL"]},
                },
            }],
        },
    });
    add_fields(&mut pod["spec"], spec);
    Ok(serde_json::from_value(pod)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shipped_manifest_names_this_version_and_takes_another_image() {
        let all = Extras {
            image: Some("example.test/a:1".into()),
            node_policy: true,
        };
        assert!(yaml(NAMESPACE, &all).contains("image: \"example.test/a:1\"\n"));
        assert!(!yaml(NAMESPACE, &Extras::default()).contains("kind: DaemonSet"));
        let moved = yaml("other", &all);
        assert!(!moved.contains("namespace: cri-janitor"));
        assert!(moved.contains("system:serviceaccount:other:rollout"));
    }
}
