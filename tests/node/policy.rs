//! Rules by namespace and label, and the figures from which an operator chooses a mode.

use serde_json::json;

use crate::drills::named;
use crate::drills::volumes::busy_secret;
use crate::support::pod::Pod;
use crate::support::wait::{WATCH, throughout, until};
use crate::support::{api, cli, janitor};

fn labelled(pod: Pod, tier: &str) -> Pod {
    api::patch(
        &pod.path(),
        &json!({"metadata": {"labels": {"tier": tier}}}),
    );
    pod
}

fn needing(need: &str) -> f64 {
    cli::metric(&format!("stuck_pods_needing{{need=\"{need}\"}}"))
}

pub fn rules_and_metrics_from_observe_to_force(name: &str) {
    let rules = "skip = [{labels = {tier = 'db'}}, {namespace = 'other'}]
                 force = [{namespace = 'default', labels = {tier = 'batch'}}]";
    janitor::configure(&format!("mode = 'observe'\n{rules}"));
    janitor::start(&[]);
    let busy = |suffix| busy_secret(&format!("{name}-{suffix}"));
    let hung = named(&["hung_shim"])[0].plant;
    let plain = busy("plain");
    let skipped = labelled(busy("db"), "db");
    let mut forced = labelled(hung(&format!("{name}-batch")), "batch");
    let mut spared = hung(&format!("{name}-web"));
    [&plain, &skipped, &forced, &spared]
        .into_iter()
        .for_each(Pod::delete);

    until("each stuck pod is sorted", || {
        ["repair", "force", "person"].map(needing) == [1.0, 2.0, 1.0]
    });
    throughout(WATCH / 4, || {
        assert_eq!(cli::metric("observed_repairs_total{kind=\"unmount\"}"), 1.0)
    });
    forced.assert_unharmed();

    forced.allow_force();
    janitor::configure(&format!("mode = 'repair'\n{rules}"));
    [&plain, &forced].into_iter().for_each(Pod::await_gone);
    skipped.await_event(&["TeardownBlocked"], &["skip rule"]);
    assert!(skipped.object().is_some() && spared.object().is_some());
    spared.assert_unharmed();

    let log = cli::json(&format!("log --pod {}", plain.name))["actions"].clone();
    assert_eq!(
        [&log[0]["cause"], &log[0]["outcome"], &log[0]["repair"]],
        ["busy-mount", "done", "unmount"],
        "{log}"
    );
    assert_eq!(
        cli::run(&format!("log --pod {}", skipped.name)).stdout,
        "Nothing was done.\n"
    );

    spared.allow_force();
    janitor::configure("mode = 'force'");
    [&skipped, &spared].into_iter().for_each(Pod::await_gone);
}
