//! The Prometheus metrics. Every label value is a `&'static str`, so no pod can add a series.

mod endpoint;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};
use strum::VariantArray;

use super::{Guard, Health};
use crate::cri::{Code, Method};
use planner::faults::diagnosis::Need;
use planner::model::{Mode, Outcome, Repair};

pub use endpoint::{Page, serve, serve_or_forward, serve_pages};

type Labels<const N: usize> = [(&'static str, &'static str); N];

/// From a bare relay to a repair that holds a stop.
const LATENCY_BUCKETS: [f64; 10] = [
    0.000_05, 0.000_25, 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0,
];

/// Clones share the same series.
#[derive(Clone, Debug, derive_more::Deref)]
pub struct Metrics(Arc<Series>);

/// The plain gauges are set by whoever knows their value.
#[derive(Debug)]
pub struct Series {
    registry: Registry,
    mode: Family<Labels<1>, Gauge>,
    pub health: Mutex<Health>,
    guard_off: Family<Labels<1>, Gauge>,
    possible_losses: Counter,
    last_possible_loss: Gauge<f64, AtomicU64>,
    pub proxy_bypassed: Gauge,
    pub agent: Gauge,
    pub relay_only: Gauge,
    pub config_unusable: Gauge,
    calls: Family<Labels<1>, Counter>,
    call_errors: Family<Labels<2>, Counter>,
    calls_in_flight: Gauge,
    added_latency: Family<Labels<1>, Histogram>,
    amended: Family<Labels<2>, Counter>,
    pub hung_statuses: Gauge,
    stuck_pods: Family<Labels<1>, Gauge>,
    oldest_stuck: Family<Labels<1>, Gauge>,
    /// Every cause seen so far, so that one that has cleared reads 0.
    causes: Mutex<BTreeMap<&'static str, (i64, Duration)>>,
    needs: Family<Labels<1>, Gauge>,
    observed_repairs: Family<Labels<1>, Counter>,
    sweeps: Counter,
    last_sweep: Gauge<f64, AtomicU64>,
    repairs: Family<Labels<2>, Counter>,
    pub repairs_paused: Gauge,
    pub blocked_workers: Gauge,
    pub api_server_reachable: Gauge,
    pub parked_volumes: Gauge,
    pub parked_bytes: Gauge,
    pub quarantined_items: Gauge,
    pub quarantined_bytes: Gauge,
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("cri_janitor");
        let to = &mut registry;
        let build: Family<Labels<1>, Gauge> =
            add(to, "build_info", "Always 1, with the version as a label");
        build
            .get_or_create(&[("version", env!("CARGO_PKG_VERSION"))])
            .set(1);
        add::<Gauge<f64, AtomicU64>>(to, "start_time_seconds", "When this process started")
            .set(now());
        let added_latency: Family<_, _> =
            Family::new_with_constructor(|| Histogram::new(LATENCY_BUCKETS));
        to.register(
            "added_latency_seconds",
            "Time that a call spent in the proxy's layers",
            added_latency.clone(),
        );
        Self(Arc::new(Series {
            added_latency,
            mode: add(to, "mode", "1 for the mode in force"),
            health: Mutex::default(),
            guard_off: add(
                to,
                "guard_off",
                "1 while no gate holds the kubelet's deletes, for this reason",
            ),
            possible_losses: add(
                to,
                "possible_losses",
                "Volumes whose mounts the kubelet may have deleted through",
            ),
            last_possible_loss: add(
                to,
                "last_possible_loss_time_seconds",
                "When the last of them was found",
            ),
            proxy_bypassed: add(
                to,
                "proxy_bypassed",
                "1 while a proxy runs and the kubelet calls another socket",
            ),
            agent: add(
                to,
                "agent",
                "1 if these are the agent's metrics, 0 if a proxy's",
            ),
            relay_only: add(
                to,
                "relay_only",
                "1 if the proxy has fallen back to relaying, and repairs nothing",
            ),
            config_unusable: add(
                to,
                "config_unusable",
                "1 while the config file is lost, broken or half written",
            ),
            calls: add(to, "calls", "Calls received"),
            call_errors: add(
                to,
                "call_errors",
                "Calls that did not end with OK, as the caller saw them",
            ),
            calls_in_flight: add(
                to,
                "calls_in_flight",
                "Calls and streams that have not ended",
            ),
            amended: add(
                to,
                "amended_statuses",
                "Answers that the status layer gave in the runtime's place",
            ),
            hung_statuses: add(
                to,
                "hung_statuses",
                "Sandboxes and containers whose status call hangs",
            ),
            stuck_pods: add(to, "stuck_pods", "Pods that outstay their grace period"),
            oldest_stuck: add(
                to,
                "oldest_stuck_pod_age_seconds",
                "How long the oldest of them has been stuck",
            ),
            causes: Mutex::default(),
            needs: add(
                to,
                "stuck_pods_needing",
                "Stuck pods, by the least that would free them",
            ),
            observed_repairs: add(
                to,
                "observed_repairs",
                "Repairs that were due, and not made for observe mode",
            ),
            sweeps: add(to, "sweeps", "Resyncs of the whole node"),
            last_sweep: add(
                to,
                "last_sweep_time_seconds",
                "When the node was last resynced",
            ),
            repairs: add(to, "repairs", "Repairs tried"),
            repairs_paused: add(
                to,
                "repairs_paused",
                "1 while the limit on the rate of repairs holds them back",
            ),
            blocked_workers: add(
                to,
                "blocked_workers",
                "Repair processes that are blocked past their deadline",
            ),
            api_server_reachable: add(
                to,
                "api_server_reachable",
                "1 while the watch on this node's pods works",
            ),
            parked_volumes: add(
                to,
                "parked_volumes",
                "Volumes moved out of reach of the kubelet's delete",
            ),
            parked_bytes: add(to, "parked_bytes", "Size of the parked volumes"),
            quarantined_items: add(to, "quarantined_items", "Entries in the quarantine"),
            quarantined_bytes: add(to, "quarantined_bytes", "Size of the quarantine"),
            registry,
        }))
    }
}

impl Metrics {
    /// Everything, in the OpenMetrics text format.
    pub fn render(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("a String takes any text");
        text
    }

    pub fn set_mode(&self, mode: Mode) {
        for each in [Mode::Observe, Mode::Repair, Mode::Force] {
            self.mode
                .get_or_create(&[("mode", each.into())])
                .set((each == mode).into());
        }
    }

    pub fn set_guard(&self, guard: &Guard) {
        let has_failed = matches!(guard, Guard::Starting | Guard::Failed(_));
        self.guard_off
            .get_or_create(&[("reason", "failed")])
            .set(has_failed.into());
        self.guard_off
            .get_or_create(&[("reason", "switched-off")])
            .set((*guard == Guard::SwitchedOff).into());
        self.guard_off
            .get_or_create(&[("reason", "stops-only")])
            .set((*guard == Guard::AtStopsOnly).into());
        self.health.lock().guard = guard.clone();
    }

    pub fn possible_loss(&self) {
        self.possible_losses.inc();
        // An alert would miss a counter that rises before its first scrape.
        self.last_possible_loss.set(now());
    }

    pub fn call_began(&self, method: Method) {
        self.calls.get_or_create(&[("method", method.name())]).inc();
        self.calls_in_flight.inc();
    }

    pub fn call_delayed(&self, method: Method, by: Duration) {
        self.added_latency
            .get_or_create(&[("method", method.name())])
            .observe(by.as_secs_f64());
    }

    pub fn call_ended(&self, method: Method, code: Code) {
        self.calls_in_flight.dec();
        if code != Code::Ok {
            self.call_errors
                .get_or_create(&[("method", method.name()), ("code", code_name(code))])
                .inc();
        }
    }

    pub fn status_amended(&self, method: Method, reason: &'static str) {
        self.amended
            .get_or_create(&[("method", method.name()), ("reason", reason)])
            .inc();
    }

    /// Each stuck pod's cause, and how long it has been stuck. Replaces the last result.
    pub fn set_stuck_pods(&self, pods: impl IntoIterator<Item = (&'static str, Duration)>) {
        let mut causes = self.causes.lock();
        for tally in causes.values_mut() {
            *tally = Default::default();
        }
        for (cause, age) in pods {
            let (count, oldest) = causes.entry(cause).or_default();
            *count += 1;
            *oldest = age.max(*oldest);
        }
        for (cause, (count, oldest)) in causes.iter() {
            self.stuck_pods
                .get_or_create(&[("cause", cause)])
                .set(*count);
            self.oldest_stuck
                .get_or_create(&[("cause", cause)])
                .set(oldest.as_secs() as i64);
        }
    }

    pub fn swept(&self) {
        self.sweeps.inc();
        self.last_sweep.set(now());
    }

    /// One for each stuck pod. Replaces the last result.
    pub fn set_needs(&self, needs: &[Need]) {
        for each in Need::VARIANTS {
            self.needs
                .get_or_create(&[("need", each.into())])
                .set(needs.iter().filter(|it| *it == each).count() as i64);
        }
    }

    pub fn repair_observed(&self, kind: Repair) {
        self.observed_repairs
            .get_or_create(&[("kind", kind.into())])
            .inc();
    }

    pub fn repair_tried(&self, kind: Repair, outcome: &Outcome) {
        let outcome = match outcome {
            Outcome::Done => "repaired",
            Outcome::Failed(_) => "failed",
            Outcome::TimedOut(_) => "timed_out",
            Outcome::Unneeded => return,
        };
        self.repairs
            .get_or_create(&[("kind", kind.into()), ("outcome", outcome)])
            .inc();
    }
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs_f64()
}

/// As the kubelet's log spells it.
fn code_name(code: Code) -> &'static str {
    const BY_NUMBER: &str = "OK Canceled Unknown InvalidArgument DeadlineExceeded NotFound AlreadyExists \
        PermissionDenied ResourceExhausted FailedPrecondition Aborted OutOfRange Unimplemented Internal Unavailable \
        DataLoss Unauthenticated";
    BY_NUMBER.split(' ').nth(code as usize).unwrap_or("Unknown")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cause_that_has_cleared_reads_zero() {
        let metrics = Metrics::default();
        let seconds = Duration::from_secs;
        metrics.set_stuck_pods([("a", seconds(7)), ("a", seconds(3)), ("b", seconds(1))]);
        assert!(
            metrics
                .render()
                .contains("cri_janitor_stuck_pods{cause=\"a\"} 2\n")
        );
        assert!(
            metrics
                .render()
                .contains("cri_janitor_oldest_stuck_pod_age_seconds{cause=\"a\"} 7\n")
        );
        metrics.set_stuck_pods([("b", seconds(2))]);
        assert!(
            metrics
                .render()
                .contains("cri_janitor_stuck_pods{cause=\"a\"} 0\n")
        );
        assert!(
            metrics
                .render()
                .contains("cri_janitor_oldest_stuck_pod_age_seconds{cause=\"a\"} 0\n")
        );
    }
}
