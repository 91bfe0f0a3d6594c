//! The plan against a simulated fleet: seeded runs under noise, and one scenario for each promise of the manual.

mod fleet;
mod scenarios;
mod seeded;

use serde_json::json;

use super::Intent;
use crate::rollout::spec::Spec;
use crate::rollout::state::Phase;
use fleet::Fleet;

/// The chart's defaults.
fn spec(image: &str) -> Spec {
    let spec = json!({
        "selector": "", "image": image, "steps": [{"nodes": 1}, {"percent": 10}, {"percent": 50}, {"percent": 100}],
        "modes": ["repair"], "soakSeconds": 600, "revertAfterSeconds": 90, "nodeTimeoutSeconds": 300, "batch": 10,
        "tolerance": 1,
    });
    serde_json::from_value(spec).unwrap()
}

impl Fleet {
    fn declare(&mut self, spec: &Spec) {
        self.intent = Intent::Declared(spec.clone());
    }

    /// Returns the phase in which the rollout has come to rest.
    #[track_caller]
    fn settle(&mut self) -> Phase {
        self.run_until("it is at rest", |it| {
            it.state().phase.is_over() && !it.is_busy
        });
        self.state().phase
    }

    /// How many hosts run this version in its last mode.
    fn running(&self, spec: &Spec) -> usize {
        let proxy = Some((spec.installer(), spec.last_mode()));
        self.hosts
            .values()
            .filter(|host| host.proxy == proxy)
            .count()
    }

    fn with_a_proxy(&self) -> usize {
        self.hosts.values().filter(|it| it.proxy.is_some()).count()
    }

    fn labelled(&self) -> usize {
        let marks = self.hosts.values().map(|host| &host.view.marks);
        marks.filter(|marks| **marks != Default::default()).count()
    }
}
