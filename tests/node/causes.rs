//! Causes that take the whole node, and pods that no rule explains.

use std::fs;

use serde_json::{Value, json};

use crate::drills::node_wide::{
    empty_lease, frozen_static_pod, push_the_list_over_its_limit, runs, write_manifest,
};
use crate::drills::waits::dra_driver_fails;
use crate::support::cli::{self, await_finding};
use crate::support::csi::Backing;
use crate::support::shell::sh;
use crate::support::spec::Spec;
use crate::support::wait::{WATCH, throughout, until};
use crate::support::{api, dra, janitor, node};

pub fn list_is_over_its_limit(name: &str) {
    let pod = Spec::secret(name).start();
    let live = Spec::secret(&format!("{name}-live")).start();
    push_the_list_over_its_limit(&pod);
    await_finding("status", "large-list-reply", "larger than max");
    assert_eq!(
        cli::json(&format!("explain {}", live.name))["stage"],
        "not-terminating"
    );
    pod.delete();
    pod.await_event(&["Repaired"], &["larger than max"]);
    pod.await_gone();
    assert!(live.running().process.is_alive() && live.restarts() == 0);
}

/// On a control plane the API server may be the very pod.
pub fn frozen_static_pod_is_replaced_with_no_api_server(name: &str) {
    let pod = frozen_static_pod(name);
    write_manifest(name, &format!("{name}-1"), "only a comment has changed");
    throughout(WATCH / 2, || {
        assert!(
            crate::drills::runtime::is_frozen(&pod),
            "a live pod was thawed"
        )
    });
    node::stop("apiserver");
    write_manifest(name, &format!("{name}-2"), "");
    until("the new version runs", || runs(&format!("{name}-2")));
    assert!(!pod.running().process.is_alive());
}

pub fn frozen_static_pod_is_listed_as_stuck_with_no_proxy(name: &str) {
    janitor::stay_out();
    frozen_static_pod(name);
    write_manifest(name, &format!("{name}-2"), "");
    until("status calls it stuck", || cli::run("status").code == 3);
    sh(await_finding("status", "frozen-cgroup", "sweep")["command"]
        .as_str()
        .unwrap());
    until("the new version runs", || runs(&format!("{name}-2")));
}

/// Later pods on this node get no DRA driver.
pub fn dra_driver_is_gone(name: &str) {
    let pod = dra_driver_fails(name);
    fs::remove_file(dra::SOCKET).unwrap();
    pod.delete();
    let event = pod.await_event(&["TeardownBlocked"], &[dra::NAME, "does not run"]);
    assert!(
        event
            .message
            .ends_with(&format!("kubectl delete pod {name} -n default --force")),
        "{event:?}"
    );
    assert!(
        pod.events()
            .iter()
            .all(|event| !event.message.contains("kube-api-access")),
        "{:?}",
        pod.events()
    );
}

pub fn lease_was_never_filled_in(name: &str) {
    let live = Spec::secret(name).start();
    let lost = empty_lease();
    let in_use = &live.running().lease;
    let owner = fs::read(in_use).unwrap();
    sh(&format!(": >{in_use:?}; touch -d yesterday {in_use:?}"));
    until("the lease is released", || {
        cli::run("sweep --apply").code != 1 && !lost.exists()
    });
    assert!(in_use.exists(), "the address of a live pod was released");
    fs::write(in_use, owner).unwrap();
}

pub fn the_kubelets_error_is_passed_on_and_bundled(name: &str) {
    let secret =
        json!({"env": [{"name": "PASSWORD", "value": "hunter2"}], "args": ["sleep", "7654321"]});
    let spec = Spec::csi(name, Backing::Wary)
        .container(secret)
        .set("/metadata", json!({"annotations": {"a": "hunter2"}}));
    let pod = spec.start();
    // A loop of links fails the driver's stat, with nothing mounted.
    pod.sh("umount $VOLUME; rmdir $VOLUME; ln -s mount $VOLUME");
    pod.delete();
    pod.await_event(
        &["TeardownBlocked"],
        &["last error", "Too many levels of symbolic links"],
    );

    let file = format!("/run/{name}.json");
    assert_eq!(
        cli::json(&format!("explain {name} --bundle={file}"))["bundle"],
        file
    );
    let text = fs::read_to_string(&file).unwrap();
    let bundle: Value = serde_json::from_str(&text).unwrap();
    assert!(
        bundle["pod"]["kubelet_errors"]
            .to_string()
            .contains("symbolic links")
            && bundle["kernel"].is_string(),
        "{text}"
    );
    assert!(
        !text.contains("hunter2") && !text.contains("7654321"),
        "{text}"
    );
    assert!(
        cli::json(&format!("explain {name} --bundle={file}"))["error"]
            .to_string()
            .contains("nothing is overwritten")
    );
    pod.sh("rm $VOLUME");
    pod.await_gone();
}

pub fn a_pending_call_is_named(name: &str) {
    node::chain_obstructive_cni_plugin();
    let delay = format!("/run/delay-{name}");
    fs::write(&delay, "").unwrap();
    let pod = Spec::secret(name).create();
    until("CNI ADD hangs", || {
        fs::exists(format!("{delay}.seen")).unwrap()
    });
    api::delete(&pod.path());
    pod.await_event(&["TeardownBlocked"], &["not answered RunPodSandbox"]);
    until("explain says so too", || {
        cli::run(&format!("explain {name}"))
            .stdout
            .contains("RunPodSandbox since")
    });
    fs::remove_file(delay).unwrap();
    pod.await_gone();
}
