//! What one node's pods and kubelet show at one moment. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const STUCK_AFTER: SignedDuration = SignedDuration::from_secs(10);
/// Twice the kubelet's longest back-off, so a container in a crash loop always shows.
pub const RECENT: SignedDuration = SignedDuration::from_mins(10);
/// Why a container waits when the runtime could not create or start it.
const RUNTIME_ERRORS: [&str; 3] = [
    "CreateContainerError",
    "RunContainerError",
    "ContainerStatusUnknown",
];

/// The kubelet's own count of its calls, which means the same with the proxy and without.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Calls {
    pub total: u64,
    pub failed: u64,
    pub kubelet_started: i64,
}

impl Calls {
    pub fn from_metrics(metrics: &str) -> Self {
        // A failed pull is the registry's doing.
        let sum = |name: &str| -> f64 {
            let lines = metrics.lines().filter_map(|line| line.strip_prefix(name));
            let lines = lines
                .filter(|rest| rest.starts_with(['{', ' ']) && !rest.contains("\"pull_image\""));
            lines
                .filter_map(|rest| rest.rsplit(' ').next()?.parse::<f64>().ok())
                .sum()
        };
        Self {
            total: sum("kubelet_runtime_operations_total") as u64,
            failed: sum("kubelet_runtime_operations_errors_total") as u64,
            kubelet_started: sum("process_start_time_seconds") as i64,
        }
    }

    /// A kubelet that restarted counts from zero.
    pub fn since(self, earlier: Self) -> Self {
        if self.kubelet_started.abs_diff(earlier.kubelet_started) > 1 || self.total < earlier.total
        {
            return self;
        }
        Self {
            total: self.total - earlier.total,
            failed: self.failed.saturating_sub(earlier.failed),
            ..self
        }
    }
}

/// The workloads in trouble. One bad application counts once, however many pods it has and however often they crash.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Troubles {
    /// A container has restarted lately, or the runtime cannot start it.
    pub restarting: BTreeSet<String>,
    /// A pod has outlived its grace period.
    pub stuck: BTreeSet<String>,
}

impl Troubles {
    /// It takes plain JSON, so that an odd field of one pod costs only that field.
    pub fn add(&mut self, pod: &Value, now: Timestamp) {
        let age = |time: &Value| Some(now.duration_since(time.as_str()?.parse().ok()?));
        let metadata = &pod["metadata"];
        // The timestamp is the end of the grace period. A finalizer is no fault of the node.
        if age(&metadata["deletionTimestamp"]).is_some_and(|age| age > STUCK_AFTER)
            && metadata["finalizers"][0].is_null()
        {
            self.stuck.insert(workload(metadata));
        }
        let is_restarting = |container: &Value| {
            let last = &container["lastState"]["terminated"];
            let waits_for = container["state"]["waiting"]["reason"].as_str();
            age(&last["finishedAt"]).is_some_and(|age| age < RECENT)
                && last["reason"] != "OOMKilled"
                || waits_for.is_some_and(|reason| RUNTIME_ERRORS.contains(&reason))
        };
        let containers = pod["status"]["containerStatuses"].as_array();
        if containers.into_iter().flatten().any(is_restarting) {
            self.restarting.insert(workload(metadata));
        }
    }
}

/// A fingerprint, since the rollout's state is no place for the names of tenants' pods.
fn workload(metadata: &Value) -> String {
    let owner = metadata["ownerReferences"][0]["uid"].as_str();
    let uid = owner.or(metadata["uid"].as_str()).unwrap_or_default();
    planner::model::fingerprint(uid.as_bytes())
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reading {
    pub troubles: Troubles,
    /// None if the account may not read kubelets' metrics.
    pub calls: Option<Calls>,
}

/// One round of measuring, with the reason for each node that could not be read.
#[derive(Clone, Debug, Default)]
pub struct Readings {
    pub began: Timestamp,
    pub nodes: BTreeMap<String, Result<Reading, String>>,
}

impl Readings {
    pub fn of(&self, node: &str) -> Option<&Reading> {
        self.nodes.get(node)?.as_ref().ok()
    }

    pub fn first_error(&self) -> Option<&String> {
        self.nodes.values().find_map(|each| each.as_ref().err())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn calls_are_counted_across_a_kubelet_restart() {
        let calls = |started, total| {
            Calls::from_metrics(&format!(
                "# HELP kubelet_runtime_operations_total 7\nprocess_start_time_seconds {started}\n\
                 kubelet_runtime_operations_total{{operation_type=\"status\"}} {total}\n\
                 kubelet_runtime_operations_errors_total{{operation_type=\"status\"}} 2\n\
                 kubelet_runtime_operations_errors_total{{operation_type=\"pull_image\"}} 9\n"
            ))
        };
        let counts = |calls: Calls| (calls.total, calls.failed);
        assert_eq!(
            counts(calls("1.7e+09", "1e+06").since(calls("1.7e+09", "10"))),
            (999_990, 0)
        );
        assert_eq!(
            counts(calls("1.8e+09", "30").since(calls("1.7e+09", "10"))),
            (30, 2)
        );
    }

    #[test]
    fn a_workload_counts_once_and_an_odd_pod_hides_no_other() {
        let at = |time: &str| format!("2030-01-01T{time}:00Z");
        let crashed = |owner: &str, time, reason: &str| {
            let last = json!({"terminated": {"finishedAt": at(time), "reason": reason}});
            json!({"metadata": {"ownerReferences": [{"uid": owner}]}, "status": {"containerStatuses": [{"lastState": last}]}})
        };
        let pods = [
            json!({"metadata": {"deletionTimestamp": "10000-01-01T00:00:00Z"}, "status": {"containerStatuses": 7}}),
            crashed("web", "11:59", "Error"),
            crashed("web", "11:58", "Error"),
            crashed("calm", "01:00", "Error"),
            crashed("greedy", "11:59", "OOMKilled"),
            json!({"metadata": {"uid": "stuck", "deletionTimestamp": at("11:59")}}),
            json!({"metadata": {"uid": "in-grace", "deletionTimestamp": at("12:01")}}),
            json!({"metadata": {"uid": "held", "deletionTimestamp": at("11:00"), "finalizers": ["a"]}}),
        ];
        let mut troubles = Troubles::default();
        for pod in &pods {
            troubles.add(pod, at("12:00").parse().unwrap());
        }
        let only = |uid: &str| [planner::model::fingerprint(uid.as_bytes())].into();
        assert_eq!(troubles.restarting, only("web"));
        assert_eq!(troubles.stuck, only("stuck"));
    }
}
