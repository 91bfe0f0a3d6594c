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

use crate::cri::{Code, Method};
use crate::model::{Mode, Repair};

pub use endpoint::serve;

type Labels<const N: usize> = [(&'static str, &'static str); N];

/// From a bare relay to a repair that holds a stop.
const LATENCY_BUCKETS: [f64; 10] = [0.000_05, 0.000_25, 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Repaired,
    Failed,
    TimedOut,
}

/// Clones share the same series.
#[derive(Clone, Debug)]
pub struct Metrics(Arc<Series>);

#[derive(Debug)]
struct Series {
    registry: Registry,
    mode: Family<Labels<1>, Gauge>,
    relay_only: Gauge,
    config_unusable: Gauge,
    calls: Family<Labels<1>, Counter>,
    call_errors: Family<Labels<2>, Counter>,
    calls_in_flight: Gauge,
    added_latency: Family<Labels<1>, Histogram>,
    amended: Family<Labels<2>, Counter>,
    hung_statuses: Gauge,
    stuck_pods: Family<Labels<1>, Gauge>,
    oldest_stuck: Family<Labels<1>, Gauge>,
    /// Every cause seen so far, so that one that has cleared reads 0.
    causes: Mutex<BTreeMap<&'static str, (usize, Duration)>>,
    last_sweep: Gauge<f64, AtomicU64>,
    repairs: Family<Labels<2>, Counter>,
    repairs_paused: Gauge,
    blocked_workers: Gauge,
    api_server_reachable: Gauge,
    parked_volumes: Gauge,
    parked_bytes: Gauge,
    quarantined_items: Gauge,
    quarantined_bytes: Gauge,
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
        let build: Family<Labels<1>, Gauge> = add(to, "build_info", "Always 1, with the version as a label");
        build.get_or_create(&[("version", env!("CARGO_PKG_VERSION"))]).set(1);
        add::<Gauge<f64, AtomicU64>>(to, "start_time_seconds", "When this process started").set(now());
        let added_latency: Family<_, _> = Family::new_with_constructor(|| Histogram::new(LATENCY_BUCKETS));
        to.register("added_latency_seconds", "Time that a call spent in the proxy's layers", added_latency.clone());
        Self(Arc::new(Series {
            added_latency,
            mode: add(to, "mode", "1 for the mode in force"),
            relay_only: add(to, "relay_only", "1 if the proxy has fallen back to relaying, and repairs nothing"),
            config_unusable: add(to, "config_unusable", "1 while the config file is lost, broken or half written"),
            calls: add(to, "calls", "Calls received"),
            call_errors: add(to, "call_errors", "Calls that did not end with OK, as the caller saw them"),
            calls_in_flight: add(to, "calls_in_flight", "Calls and streams that have not ended"),
            amended: add(to, "amended_statuses", "Answers that the status layer gave in the runtime's place"),
            hung_statuses: add(to, "hung_statuses", "Sandboxes and containers whose status call hangs"),
            stuck_pods: add(to, "stuck_pods", "Pods that outstay their grace period"),
            oldest_stuck: add(to, "oldest_stuck_pod_age_seconds", "How long the oldest of them has been stuck"),
            causes: Mutex::default(),
            last_sweep: add(to, "last_sweep_time_seconds", "When the node was last looked over; 0 if never"),
            repairs: add(to, "repairs", "Repairs tried"),
            repairs_paused: add(to, "repairs_paused", "1 while the limit on the rate of repairs holds them back"),
            blocked_workers: add(to, "blocked_workers", "Repair processes that are blocked past their deadline"),
            api_server_reachable: add(to, "api_server_reachable", "1 while the watch on this node's pods works"),
            parked_volumes: add(to, "parked_volumes", "Volumes moved out of reach of the kubelet's delete"),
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
        prometheus_client::encoding::text::encode(&mut text, &self.0.registry).expect("a String takes any text");
        text
    }

    pub fn set_mode(&self, mode: Mode) {
        for (each, name) in [(Mode::Observe, "observe"), (Mode::Repair, "repair"), (Mode::Force, "force")] {
            self.0.mode.get_or_create(&[("mode", name)]).set((each == mode).into());
        }
    }

    pub fn set_relay_only(&self, relay_only: bool) {
        self.0.relay_only.set(relay_only.into());
    }

    pub fn set_config_unusable(&self, unusable: bool) {
        self.0.config_unusable.set(unusable.into());
    }

    pub fn call_began(&self, method: Method) {
        self.0.calls.get_or_create(&[("method", method.name())]).inc();
        self.0.calls_in_flight.inc();
    }

    pub fn call_delayed(&self, method: Method, by: Duration) {
        self.0.added_latency.get_or_create(&[("method", method.name())]).observe(by.as_secs_f64());
    }

    pub fn call_ended(&self, method: Method, code: Code) {
        self.0.calls_in_flight.dec();
        if code != Code::Ok {
            self.0.call_errors.get_or_create(&[("method", method.name()), ("code", code_name(code))]).inc();
        }
    }

    pub fn status_amended(&self, method: Method, reason: &'static str) {
        self.0.amended.get_or_create(&[("method", method.name()), ("reason", reason)]).inc();
    }

    pub fn set_hung_statuses(&self, count: usize) {
        self.0.hung_statuses.set(gauge(count));
    }

    /// The result of a sweep: each stuck pod's cause, and how long it has been stuck. Replaces the last result.
    pub fn set_stuck_pods(&self, pods: impl IntoIterator<Item = (&'static str, Duration)>) {
        let mut causes = self.0.causes.lock();
        for tally in causes.values_mut() {
            *tally = Default::default();
        }
        for (cause, age) in pods {
            let (count, oldest) = causes.entry(cause).or_default();
            (*count, *oldest) = (*count + 1, age.max(*oldest));
        }
        for (cause, (count, oldest)) in causes.iter() {
            self.0.stuck_pods.get_or_create(&[("cause", cause)]).set(gauge(*count));
            self.0.oldest_stuck.get_or_create(&[("cause", cause)]).set(gauge(oldest.as_secs()));
        }
        self.0.last_sweep.set(now());
    }

    pub fn repair_tried(&self, kind: Repair, outcome: Outcome) {
        let outcome = match outcome {
            Outcome::Repaired => "repaired",
            Outcome::Failed => "failed",
            Outcome::TimedOut => "timed_out",
        };
        self.0.repairs.get_or_create(&[("kind", kind.into()), ("outcome", outcome)]).inc();
    }

    pub fn set_repairs_paused(&self, paused: bool) {
        self.0.repairs_paused.set(paused.into());
    }

    pub fn set_blocked_workers(&self, count: usize) {
        self.0.blocked_workers.set(gauge(count));
    }

    pub fn set_api_server_reachable(&self, reachable: bool) {
        self.0.api_server_reachable.set(reachable.into());
    }

    pub fn set_parked(&self, volumes: usize, bytes: u64) {
        self.0.parked_volumes.set(gauge(volumes));
        self.0.parked_bytes.set(gauge(bytes));
    }

    pub fn set_quarantined(&self, items: usize, bytes: u64) {
        self.0.quarantined_items.set(gauge(items));
        self.0.quarantined_bytes.set(gauge(bytes));
    }
}

fn gauge(value: impl TryInto<i64>) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// As the kubelet's log spells it.
fn code_name(code: Code) -> &'static str {
    match code {
        Code::Ok => "OK",
        Code::Cancelled => "Canceled",
        Code::Unknown => "Unknown",
        Code::InvalidArgument => "InvalidArgument",
        Code::DeadlineExceeded => "DeadlineExceeded",
        Code::NotFound => "NotFound",
        Code::AlreadyExists => "AlreadyExists",
        Code::PermissionDenied => "PermissionDenied",
        Code::ResourceExhausted => "ResourceExhausted",
        Code::FailedPrecondition => "FailedPrecondition",
        Code::Aborted => "Aborted",
        Code::OutOfRange => "OutOfRange",
        Code::Unimplemented => "Unimplemented",
        Code::Internal => "Internal",
        Code::Unavailable => "Unavailable",
        Code::DataLoss => "DataLoss",
        Code::Unauthenticated => "Unauthenticated",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cause_that_has_cleared_reads_zero() {
        let (metrics, seconds) = (Metrics::default(), Duration::from_secs);
        metrics.set_stuck_pods([("a", seconds(7)), ("a", seconds(3)), ("b", seconds(1))]);
        assert!(metrics.render().contains("cri_janitor_stuck_pods{cause=\"a\"} 2\n"));
        assert!(metrics.render().contains("cri_janitor_oldest_stuck_pod_age_seconds{cause=\"a\"} 7\n"));
        metrics.set_stuck_pods([("b", seconds(2))]);
        assert!(metrics.render().contains("cri_janitor_stuck_pods{cause=\"a\"} 0\n"));
        assert!(metrics.render().contains("cri_janitor_oldest_stuck_pod_age_seconds{cause=\"a\"} 0\n"));
    }
}
