//! Canary nodes against the pool's other nodes. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

/// Deleting one pod can cost the kubelet a few NotFound errors.
const NOISE_ERRORS: u64 = 10;
const STUCK_AFTER: SignedDuration = SignedDuration::from_secs(10);
/// Twice the kubelet's longest back-off.
const FLAPPING_WITHIN: SignedDuration = SignedDuration::from_mins(10);

/// The kubelet's own count of its calls, which means the same with the proxy and without.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Calls {
    pub total: u64,
    pub failed: u64,
    kubelet_started: f64,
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
            kubelet_started: sum("process_start_time_seconds"),
        }
    }

    /// A kubelet that restarted counts from zero.
    pub fn since(self, earlier: Self) -> Self {
        if (self.kubelet_started - earlier.kubelet_started).abs() > 1.0
            || self.total < earlier.total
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

/// What a node's pods look like at one moment.
#[derive(Clone, Debug, Default)]
pub struct Pods {
    /// The restarts of each container, by pod UID and name, and whether it has restarted lately.
    containers: BTreeMap<(String, String), (u64, bool)>,
    deleted: BTreeSet<String>,
    stuck: BTreeSet<String>,
}

impl Pods {
    pub fn new(pods: &[Pod], now: Timestamp) -> Self {
        let mut seen = Self::default();
        for pod in pods {
            let uid = pod.uid().unwrap_or_default();
            // The timestamp is the end of the grace period. A finalizer is no fault of the node.
            if let Some(deadline) = pod
                .metadata
                .deletion_timestamp
                .as_ref()
                .filter(|_| pod.finalizers().is_empty())
            {
                seen.deleted.insert(uid.clone());
                seen.stuck
                    .extend((now.duration_since(deadline.0) > STUCK_AFTER).then(|| uid.clone()));
            }
            for container in pod
                .status
                .iter()
                .flat_map(|status| status.container_statuses.iter().flatten())
            {
                let restarts = container.restart_count.unsigned_abs().into();
                seen.containers.insert(
                    (uid.clone(), container.name.clone()),
                    (restarts, is_flapping(container, now)),
                );
            }
        }
        seen
    }

    /// Leaves out containers that were already crashing.
    pub fn restarts_since(&self, earlier: &Self) -> u64 {
        let added = |(key, (restarts, _)): (_, &(u64, bool))| match earlier.containers.get(key) {
            Some((_, true)) => 0,
            before => restarts.saturating_sub(before.map_or(0, |(restarts, _)| *restarts)),
        };
        self.containers.iter().map(added).sum()
    }

    pub fn stuck_since(&self, earlier: &Self) -> u64 {
        self.stuck.difference(&earlier.deleted).count() as u64
    }
}

fn is_flapping(container: &ContainerStatus, now: Timestamp) -> bool {
    let ended = container
        .last_state
        .as_ref()
        .and_then(|state| state.terminated.as_ref()?.finished_at.as_ref());
    ended.is_some_and(|ended| now.duration_since(ended.0) < FLAPPING_WITHIN)
}

/// One side of the comparison, since the step began.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Side {
    pub nodes: u64,
    pub not_ready: u64,
    /// How many of the nodes the figures below are from.
    pub sampled: u64,
    pub calls: u64,
    pub errors: u64,
    pub restarts: u64,
    pub stuck: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Comparison {
    pub canaries: Side,
    pub others: Side,
    /// The share of the canaries' calls that failed before the step.
    pub usual_error_share: f64,
}

pub fn share(part: u64, whole: u64) -> f64 {
    if whole == 0 {
        0.0
    } else {
        part as f64 / whole as f64
    }
}

impl Comparison {
    /// In what the canaries are worse. Twice the others' rate passes, and `tolerance` restarts or stuck pods more.
    pub fn regression(&self, tolerance: u64) -> Option<String> {
        let canaries = &self.canaries;
        let others = &self.others;
        let allowed = |theirs| {
            2.0 * share(theirs, others.sampled) * canaries.sampled as f64 + tolerance as f64
        };
        let usual = share(others.errors, others.calls).max(self.usual_error_share);
        if share(canaries.not_ready, canaries.nodes) > share(others.not_ready, others.nodes) {
            Some(format!(
                "{} of {} canary nodes are not Ready",
                canaries.not_ready, canaries.nodes
            ))
        } else if canaries.errors >= NOISE_ERRORS
            && share(canaries.errors, canaries.calls) > 2.0 * usual + 0.01
        {
            Some(format!(
                "{} of {} CRI calls failed on the canary nodes",
                canaries.errors, canaries.calls
            ))
        } else if canaries.restarts as f64 > allowed(others.restarts) {
            Some(format!(
                "the canary nodes had {} container restarts",
                canaries.restarts
            ))
        } else if canaries.stuck as f64 > allowed(others.stuck) {
            Some(format!(
                "the canary nodes have {} newly stuck pods",
                canaries.stuck
            ))
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn judge(canaries: Side, others: Side) -> Option<String> {
        Comparison {
            canaries,
            others,
            usual_error_share: 0.0,
        }
        .regression(1)
    }

    fn side(nodes: u64) -> Side {
        Side {
            nodes,
            sampled: nodes,
            calls: 1000 * nodes,
            ..Side::default()
        }
    }

    #[test]
    fn each_signal_counts_against_the_canaries_unless_the_others_share_it() {
        type Troubled = fn(u64) -> Side;
        let troubles: [(Troubled, &str); 4] = [
            (
                |nodes| Side {
                    not_ready: nodes,
                    ..side(nodes)
                },
                "not Ready",
            ),
            (
                |nodes| Side {
                    errors: 50 * nodes,
                    ..side(nodes)
                },
                "CRI calls failed",
            ),
            (
                |nodes| Side {
                    restarts: 2 * nodes,
                    ..side(nodes)
                },
                "restarts",
            ),
            (
                |nodes| Side {
                    stuck: 2 * nodes,
                    ..side(nodes)
                },
                "stuck",
            ),
        ];
        for (troubled, words) in troubles {
            assert!(judge(troubled(1), side(9)).unwrap().contains(words));
            assert!(
                judge(troubled(1), Side::default()).unwrap().contains(words),
                "with no other node left"
            );
            assert_eq!(judge(troubled(1), troubled(9)), None);
        }
    }

    #[test]
    fn noise_and_old_errors_are_no_regression() {
        assert_eq!(
            judge(
                Side {
                    calls: 20,
                    errors: 4,
                    restarts: 1,
                    stuck: 1,
                    ..side(1)
                },
                side(9)
            ),
            None
        );
        let canaries = Side {
            errors: 50,
            ..side(1)
        };
        assert_eq!(
            Comparison {
                canaries,
                others: side(9),
                usual_error_share: 0.04
            }
            .regression(1),
            None
        );
    }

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
    fn pods_that_were_already_in_trouble_do_not_count() {
        let now: Timestamp = "2030-01-01T12:00:00Z".parse().unwrap();
        let pod = |uid: &str, restarts: u32, crashed: &str, deleted: Option<&str>| -> Pod {
            let last = json!({"terminated": {"exitCode": 1, "finishedAt": format!("2030-01-01T{crashed}:00Z")}});
            let container = json!({"name": "c", "restartCount": restarts, "lastState": last});
            let deleted = deleted.map(|time| format!("2030-01-01T{time}:00Z"));
            let metadata = json!({"uid": uid, "deletionTimestamp": deleted});
            serde_json::from_value(
                json!({"metadata": metadata, "status": {"containerStatuses": [container]}}),
            )
            .unwrap()
        };
        let before = [
            pod("calm", 1, "01:00", None),
            pod("flapping", 9, "11:58", Some("11:00")),
        ];
        let after = [
            pod("calm", 3, "11:59", Some("11:59")),
            pod("flapping", 12, "11:59", Some("11:00")),
            pod("in-grace", 0, "01:00", Some("12:01")),
        ];
        let before = Pods::new(&before, now);
        let after = Pods::new(&after, now);
        assert_eq!(
            (after.restarts_since(&before), after.stuck_since(&before)),
            (2, 1)
        );
    }
}
