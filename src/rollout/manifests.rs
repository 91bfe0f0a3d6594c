//! The objects that a rollout makes, from the same YAML that is shipped in `deploy/`.

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use serde_json::{Value, json};

use super::order::INSTALLER;
use super::spec::Spec;

pub const NAMESPACE: &str = "cri-janitor";
/// Marks the DaemonSets that a rollout may delete.
pub const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "cri-janitor-rollout");

const NAMESPACE_YAML: &str = include_str!("../../deploy/namespace.yaml");
const RBAC_YAML: &str = include_str!("../../deploy/rbac.yaml");
const INSTALLER_YAML: &str = include_str!("../../deploy/installer.yaml");
const SHIPPED_IMAGE: &str = concat!("image: cri-janitor:", env!("CARGO_PKG_VERSION"));

/// The namespace and the rollout's rights, and with an image the DaemonSet too.
pub fn yaml(image: Option<&str>) -> String {
    let installer = image.map(|image| INSTALLER_YAML.replace(SHIPPED_IMAGE, &format!("image: {}", json!(image))));
    [NAMESPACE_YAML, RBAC_YAML].into_iter().chain(installer.as_deref()).collect::<Vec<_>>().join("---\n")
}

pub fn namespace() -> Result<Namespace> {
    Ok(serde_saphyr::from_str(NAMESPACE_YAML)?)
}

pub fn daemon_set(spec: &Spec) -> Result<DaemonSet> {
    let mut set: Value = serde_saphyr::from_str(INSTALLER_YAML)?;
    let name = json!(spec.installer());
    set["metadata"]["name"] = name.clone();
    set["metadata"]["labels"][MANAGED_BY.0] = json!(MANAGED_BY.1);
    set["spec"]["selector"]["matchLabels"][INSTALLER] = name.clone();
    let template = &mut set["spec"]["template"];
    template["metadata"]["labels"][INSTALLER] = name.clone();
    template["spec"]["nodeSelector"][INSTALLER] = name;
    let container = &mut template["spec"]["containers"][0];
    container["image"] = json!(spec.image);
    let args = container["args"].as_array_mut().context("the installer has no arguments")?;
    args.push(json!(format!("--timeout={}s", spec.revert_after_seconds)));
    Ok(serde_json::from_value(set)?)
}

/// An ordinary pod, with a network and a mounted volume to tear down. Its image is already on the node.
pub fn test_pod(spec: &Spec, node: &str) -> Result<Pod> {
    Ok(serde_json::from_value(json!({
        "metadata": {
            "name": format!("test-{}", crate::model::fingerprint(node.as_bytes())),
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
    }))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shipped_manifest_names_this_version_and_takes_another_image() {
        assert!(yaml(Some("example.test/a:1")).contains("image: \"example.test/a:1\"\n"));
        assert!(!yaml(None).contains("DaemonSet"));
    }
}
