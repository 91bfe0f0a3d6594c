//! The layers that a call passes, top to bottom.

use tower::ServiceBuilder;

use super::upstream::upstream;
use super::{Next, guard, metered, status, teardown};
use crate::config::Settings;
use crate::janitor::Janitor;
use crate::report::metrics::Metrics;

pub fn stack(settings: &Settings, metrics: &Metrics, janitor: Janitor) -> Next {
    let (policies, mender) = (janitor.policies(), janitor.clone());
    let repair_netns = move |sandbox: String| {
        let janitor = mender.clone();
        async move { janitor.repair_netns(&sandbox).await }
    };
    ServiceBuilder::new()
        .layer(metered::layer(metrics.clone()))
        .layer(guard::layer(janitor.clone()))
        .layer(teardown::layer(janitor))
        .layer(status::layer(settings.status_timeout, policies, metrics.clone(), repair_netns))
        .service(relay_only(settings))
}

/// For when the janitor cannot be trusted. It repairs nothing, but volumes are still parked and put back.
pub fn fallback(settings: &Settings, metrics: &Metrics) -> Next {
    ServiceBuilder::new()
        .layer(metered::layer(metrics.clone()))
        .layer(guard::layer(Janitor::guard_only(settings, metrics.clone())))
        .service(relay_only(settings))
}

/// Passes every call on as it came.
pub fn relay_only(settings: &Settings) -> Next {
    upstream(&settings.runtime_socket, &settings.listen)
}
