//! The controller's metrics and probes.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use strum::VariantArray;
use tokio::time::Instant;

use crate::rollout::node::NodeView;
use crate::rollout::node_status::{PROGRESS, progress};
use crate::rollout::state::{Phase, State};
use engine::report::metrics::{Page, serve_pages};

/// Far longer than a reconcile, whose every request has a deadline.
const HUNG_AFTER: Duration = Duration::from_secs(180);
/// A new pod that can reconcile is Ready for this long, whatever it finds. Otherwise it would never replace its
/// predecessor after a rollback, and `helm upgrade --atomic` would undo the off switch.
const SETTLING_IN: Duration = Duration::from_secs(20);

type ByLabel = Family<[(&'static str, &'static str); 1], Gauge>;

#[derive(Clone)]
pub struct Status(Arc<Shared>);

struct Shared {
    registry: Registry,
    phase: ByLabel,
    nodes: ByLabel,
    step: Gauge,
    stalled: Gauge,
    health: Mutex<Health>,
}

struct Health {
    last_pass: Instant,
    first_reconcile: Option<Instant>,
    failure: Option<String>,
    trouble: Option<String>,
}

impl Default for Status {
    fn default() -> Self {
        let mut shared = Shared {
            registry: Registry::with_prefix("cri_janitor_rollout"),
            phase: ByLabel::default(),
            nodes: ByLabel::default(),
            step: Gauge::default(),
            stalled: Gauge::default(),
            health: Mutex::new(Health {
                last_pass: Instant::now(),
                first_reconcile: None,
                failure: None,
                trouble: None,
            }),
        };
        let registry = &mut shared.registry;
        registry.register("phase", "1 for the rollout's phase", shared.phase.clone());
        registry.register("nodes", "Nodes by their progress", shared.nodes.clone());
        registry.register(
            "steps_passed",
            "Steps that have passed",
            shared.step.clone(),
        );
        registry.register(
            "stalled",
            "1 while the rollout cannot go on",
            shared.stalled.clone(),
        );
        let status = Self(shared.into());
        status.show(None, [].iter());
        status
    }
}

impl Status {
    pub(super) fn show<'a>(
        &self,
        state: Option<&State>,
        nodes: impl Iterator<Item = &'a NodeView>,
    ) {
        let Self(shared) = self;
        for phase in Phase::VARIANTS {
            let is_now = state.is_some_and(|state| state.phase == *phase);
            shared
                .phase
                .get_or_create(&[("phase", phase.into())])
                .set(is_now.into());
        }
        let nodes: Vec<_> = nodes.filter_map(progress).collect();
        for progress in PROGRESS {
            let count = nodes.iter().filter(|each| **each == progress).count();
            shared
                .nodes
                .get_or_create(&[("progress", progress)])
                .set(count as i64);
        }
        shared.step.set(state.map_or(0, |state| state.stage as i64));
        shared.health.lock().failure = state.filter(|it| it.phase.has_failed()).map(State::summary);
    }

    /// A pass that ended in an error has not shown that this pod can do its work.
    pub(super) fn end_pass(&self, trouble: Option<&str>, outcome: &anyhow::Result<impl Sized>) {
        self.0.stalled.set(trouble.is_some().into());
        let mut health = self.0.health.lock();
        health.last_pass = Instant::now();
        health.trouble = trouble.map(Into::into);
        if outcome.is_ok() {
            health.first_reconcile.get_or_insert_with(Instant::now);
        }
    }

    pub fn render(&self) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.0.registry);
        text
    }

    pub(super) async fn serve(self, address: SocketAddr) -> Infallible {
        serve_pages(address, move |path| std::future::ready(self.page(&path))).await
    }

    fn page(&self, path: &str) -> Page {
        let health = self.0.health.lock();
        let problem = health.failure.as_ref().or(health.trouble.as_ref());
        match (path, health.first_reconcile) {
            ("/metrics", _) => Page::Metrics(self.render()),
            ("/healthz", _) if health.last_pass.elapsed() < HUNG_AFTER => Page::Verdict(Ok(())),
            ("/healthz", _) => Page::Verdict(Err("the controller hangs".into())),
            ("/readyz", Some(first)) if first.elapsed() < SETTLING_IN => Page::Verdict(Ok(())),
            ("/readyz", Some(_)) => Page::Verdict(problem.cloned().map_or(Ok(()), Err)),
            ("/readyz", None) => Page::Verdict(Err(problem.map_or("starting", |it| it).into())),
            _ => Page::Missing,
        }
    }
}
