//! The layers that a call passes, top to bottom.

use std::sync::Arc;

use tokio::sync::watch;
use tower::Layer;

use super::upstream::upstream;
use super::{Next, guard, metered, pending, status, teardown};
use crate::config::Settings;
use crate::hooks::{TeardownHooks, VolumeHooks};
use crate::report::Metrics;
use planner::model::Policy;

pub fn stack(
    settings: &Settings,
    metrics: &Metrics,
    policies: watch::Receiver<Policy>,
    volumes: impl VolumeHooks,
    repairs: impl TeardownHooks,
) -> Next {
    let repairs = Arc::new(repairs);
    let for_status = repairs.clone();
    let repair_netns = move |sandbox: String| {
        let repairs = for_status.clone();
        async move { repairs.repair_netns(&sandbox).await }
    };
    let status = status::layer(
        settings.status_timeout,
        policies,
        metrics.clone(),
        repair_netns,
    );
    guarded(
        metrics,
        volumes,
        (
            teardown::layer(repairs.clone()),
            status,
            pending::layer(repairs),
        )
            .layer(relay_only(settings)),
    )
}

/// For when the janitor cannot be trusted. It repairs nothing, but volumes are still parked and put back.
pub fn fallback(settings: &Settings, metrics: &Metrics, volumes: impl VolumeHooks) -> Next {
    guarded(metrics, volumes, relay_only(settings))
}

fn guarded(metrics: &Metrics, volumes: impl VolumeHooks, below: Next) -> Next {
    (metered::layer(metrics.clone()), guard::layer(volumes)).layer(below)
}

/// Passes every call on as it came.
pub fn relay_only(settings: &Settings) -> Next {
    upstream(&settings.runtime_socket, &settings.listen)
}
