//! Reads the kubelet's checkpoint of the ResourceClaims that it has prepared. A claim stays there until its driver has
//! unprepared it.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::kernel::read_file;
use planner::model::DeviceClaim;

/// Up to Kubernetes 1.31 it has `entries`. Since then `Data` is JSON within JSON, and has the list.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Checkpoint {
    #[serde(rename = "Data")]
    data: Option<String>,
    #[serde(alias = "ClaimInfoStateList")]
    entries: Option<Vec<Entry>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Entry {
    claim_name: String,
    #[serde(rename = "PodUIDs")]
    pods: Option<BTreeMap<String, IgnoredAny>>,
    /// Up to Kubernetes 1.30.
    driver_name: Option<String>,
    driver_state: Option<BTreeMap<String, DriverState>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DriverState {
    /// Since Kubernetes 1.37, a driver that needs no call need not run on the node.
    skip_node_operations: Vec<String>,
}

impl DriverState {
    fn is_awaited(&self) -> bool {
        let mut skipped = self.skip_node_operations.iter();
        !skipped.any(|call| call == "*" || call == "NodeUnprepareResources")
    }
}

/// Each with the UID of a pod that uses it.
pub fn claims(kubelet_root: &Path) -> io::Result<Vec<(String, DeviceClaim)>> {
    read_file(kubelet_root.join("dra_manager_state"))?.map_or(Ok(Vec::new()), |bytes| parse(&bytes))
}

fn parse(bytes: &[u8]) -> io::Result<Vec<(String, DeviceClaim)>> {
    let checkpoint: Checkpoint = serde_json::from_slice(bytes)?;
    if let Some(data) = checkpoint.data {
        return parse(data.as_bytes());
    }
    let mut claims = Vec::new();
    for entry in checkpoint.entries.unwrap_or_default() {
        let mut drivers = entry.driver_state.unwrap_or_default();
        drivers.retain(|_, state| state.is_awaited());
        for driver in drivers.into_keys().chain(entry.driver_name) {
            let claim = DeviceClaim {
                name: entry.claim_name.clone(),
                driver,
                driver_runs: None,
            };
            claims.extend(
                entry
                    .pods
                    .iter()
                    .flatten()
                    .map(|(uid, _)| (uid.clone(), claim.clone())),
            );
        }
    }
    Ok(claims)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_driver_that_the_kubelet_does_not_call_is_left_out() {
        let list = r#"{"entries": [{"PodUIDs": {"u": {}}, "DriverState": {"d": {"skipNodeOperations": ["*"]}}}]}"#;
        assert_eq!(parse(list.as_bytes()).unwrap(), []);
    }

    #[test]
    fn both_forms_name_the_pod_the_claim_and_the_driver() {
        let list = r#"{"ClaimInfoStateList": [{"ClaimName": "c", "PodUIDs": {"u": {}}, "DriverState": {"d": {}}}]}"#;
        let old = r#"{"entries": [{"ClaimName": "c", "PodUIDs": {"u": {}}, "DriverName": "d"}]}"#;
        for text in [serde_json::json!({"Data": list}).to_string(), old.into()] {
            let claim = DeviceClaim {
                name: "c".into(),
                driver: "d".into(),
                driver_runs: None,
            };
            assert_eq!(parse(text.as_bytes()).unwrap(), [("u".into(), claim)]);
        }
    }
}
