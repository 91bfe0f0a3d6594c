//! `kubectl janitor free`.

use serde_json::{Value, json};

use super::account::{FORCER, FREER, READER};
use crate::drills::held::busy_block_volume;
use crate::drills::hung::hung_shim;
use crate::drills::volumes::busy_secret;
use crate::support::spec::Spec;
use crate::support::wait::{WATCH, throughout, until};
use crate::support::{api, janitor, node};

const REQUESTS: &str = "/api/v1/namespaces/kube-system/configmaps/cri-janitor-free";

/// What follows `kubectl janitor` in its command.
fn arguments(cause: &Value) -> &str {
    let command = cause["command"].as_str().unwrap();
    command.strip_prefix("kubectl janitor ").unwrap()
}

pub fn free_needs_its_role_and_is_recorded(name: &str) {
    let pod = busy_secret(name);
    FREER.expect(&format!("free {name}"), 1, &["is not stuck"]);
    pod.delete();
    let cause = READER.await_root_cause(name, "busy-mount", "kubectl janitor free");
    let free = arguments(&cause);
    READER.expect(free, 1, &["needs the role cri-janitor-free"]);
    FREER.expect(
        &format!("{free} --dry-run"),
        3,
        &["Would: unmount", "Nothing was changed"],
    );
    assert!(node::is_mounted(&pod.volume));

    FREER.expect(free, 0, &["Done: unmount"]);
    pod.await_gone();
    let is_the_request = |event: &api::Event| {
        event.reason == "FreeRequested"
            && event
                .message
                .contains("system:serviceaccount:default:freer")
    };
    until("the request has its event", || {
        pod.events().iter().any(is_the_request)
    });
    let is_the_repair =
        |entry: &Value| entry.to_string().contains(&pod.uid) && entry["by"] == "command";
    assert!(janitor::action_log().iter().any(is_the_repair));
    assert!(
        !api::get(REQUESTS).unwrap()["data"]
            .to_string()
            .contains(&pod.uid)
    );
}

pub fn free_forces_only_with_that_role(name: &str) {
    let mut pod = hung_shim(name);
    pod.delete();
    let cause = READER.await_root_cause(name, "hung-shim", "--force");
    FREER.expect(
        arguments(&cause),
        1,
        &["needs the role cri-janitor-free-force"],
    );
    FREER.expect(
        &format!("free {name}"),
        3,
        &["hung-shim", "Nothing was changed"],
    );
    pod.assert_unharmed();

    pod.allow_force();
    let said = FORCER.run(cause["command"].as_str().unwrap());
    assert!(said.stdout.contains("Done: kill"), "{said:?}");
    pod.await_gone();
}

pub fn free_keeps_the_safety_rules(name: &str) {
    let mut held = busy_block_volume(name);
    let mut skipped = busy_secret(&format!("{name}-skipped"));
    let changes = json!({"metadata": {"annotations": {"cri-janitor/skip": "true"}, "finalizers": ["example.com/keep"]}});
    api::patch(&skipped.path(), &changes);
    held.delete();
    skipped.delete();
    for (pod, words) in [(&held, "NOT SAFE"), (&skipped, "cri-janitor/skip")] {
        READER.await_root_cause(&pod.name, "busy-mount", "sleep");
        FORCER.expect(
            &format!("free {} --force", pod.name),
            3,
            &["Nothing was changed", words],
        );
        assert!(node::is_mounted(&pod.volume));
        pod.assert_unharmed();
    }
    assert_eq!(
        skipped.object().unwrap()["metadata"]["finalizers"],
        json!(["example.com/keep"])
    );
    held.lift_fault();
    skipped.lift_fault();
    api::patch(&skipped.path(), &json!({"metadata": {"finalizers": null}}));
}

pub fn a_request_that_nobody_takes_is_withdrawn(name: &str) {
    let mut pod = busy_secret(name);
    let live = Spec::secret(&format!("{name}-live")).start();
    pod.delete();
    READER.await_root_cause(name, "busy-mount", "kubectl janitor free");
    janitor::proxy().suspend();
    FREER.expect(
        &format!("free {name} --timeout 2s"),
        1,
        &["timed out", "has not taken the request"],
    );
    assert!(api::get(REQUESTS).unwrap()["data"].is_null());
    janitor::kill();
    janitor::start(&[]);

    // Nor is one carried out that is old, is for another node or for a live pod, or is no request at all.
    let request = |node, uid: &str, time: &str| {
        json!({"node": node, "uid": uid, "dryRun": false, "user": "x", "time": time}).to_string()
    };
    let now = jiff::Timestamp::now().to_string();
    let data = json!({
        "old": request("node", &pod.uid, "2020-01-01T00:00:00Z"),
        "elsewhere": request("other", &pod.uid, &now),
        "live": request("node", &live.uid, &now),
        "path": request("node", "../..", &now),
        "garbage": "{",
    });
    api::patch(REQUESTS, &json!({"data": data}));
    let report = || {
        api::get(api::NODE).unwrap()["metadata"]["annotations"]["cri-janitor/diagnoses"].to_string()
    };
    until("the old one is refused", || {
        report().contains("the request is from 2020")
    });
    throughout(WATCH / 4, || {
        assert!(node::is_mounted(&pod.volume) && !report().contains("working"))
    });
    pod.assert_no_event(&["FreeRequested", "Repaired"]);
    live.assert_no_event(&["FreeRequested", "Repaired"]);
    pod.lift_fault();
}
