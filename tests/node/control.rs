//! The operator's switches, and what the janitor shows to monitoring.

use serde_json::json;

use crate::drills::empty_dirs::{immutable_file, nest_bind};
use crate::drills::held::finalizer;
use crate::drills::volumes::{busy_secret, held};
use crate::support::cli::{self, http_get, metric};
use crate::support::csi::Backing;
use crate::support::pod::Pod;
use crate::support::shell::sh;
use crate::support::spec::Spec;
use crate::support::wait::{WATCH, eventually, throughout, until};
use crate::support::{api, janitor, node};

#[track_caller]
fn assert_stays(pod: &Pod) {
    throughout(WATCH / 4, || {
        assert!(pod.object().is_some(), "{} went", pod.name)
    });
}

pub fn mode_changes_without_a_restart(name: &str) {
    janitor::configure("mode = 'observe'");
    until("the proxy observes", || {
        metric(r#"mode{mode="observe"}"#) == 1.0
    });
    let started = metric("start_time_seconds");
    let pod = busy_secret(name);
    pod.delete();
    pod.await_event(&["WouldRepair"], &pod.blamed);
    // A broken file leaves the settings as they were.
    janitor::configure("moed = 'repair'");
    until("the error is logged", || {
        node::log("janitor").contains("line 2")
    });
    assert_stays(&pod);
    janitor::configure("mode = 'repair'");
    pod.await_gone();
    assert_eq!(metric("start_time_seconds"), started);
}

pub fn a_lost_config_raises_nothing(name: &str) {
    janitor::configure("mode = 'observe'");
    janitor::start(&[]);
    let pod = busy_secret(name);
    pod.delete();
    pod.await_event(&["WouldRepair"], &pod.blamed);
    let config = janitor::CONFIG;
    let assert_held = |cause: &str| {
        until("metrics are served", || http_get("/metrics").0 == 200);
        let observes = || metric(r#"mode{mode="observe"}"#) == 1.0;
        let says_so =
            |event: &api::Event| event.reason == "ConfigUnusable" && event.message.contains(cause);
        until("an event tells of the loss", || {
            !observes() || api::janitor_events().iter().any(says_so)
        });
        assert!(observes(), "the mode rose when the file {cause}");
        assert!(metric("config_unusable") == 1.0 && node::log("janitor").contains(cause));
    };
    pod.sh(&format!("cp {config} {config}.kept; : >{config}"));
    assert_held("holds no settings");
    pod.sh(&format!("rm {config}"));
    janitor::kill();
    janitor::start(&[]);
    assert_held("is missing");
    pod.sh(&format!("head -n 1 {config}.kept >{config}"));
    assert_held("no longer names a mode");
    janitor::kill();
    pod.sh(&format!(
        "rm {config} /var/lib/cri-janitor/last-config.json /var/lib/cri-janitor/had-config"
    ));
    janitor::start(&[]);
    assert_held("No copy of it is saved");
    assert!(pod.object().is_some());

    pod.sh(&format!("mv {config}.kept {config}"));
    until("the warning clears", || metric("config_unusable") == 0.0);
    janitor::configure("mode = 'repair'");
    pod.await_gone();
}

pub fn a_full_state_folder_brings_back_no_earlier_mode(_: &str) {
    let is_in = |mode| metric(&format!(r#"mode{{mode="{mode}"}}"#)) == 1.0;
    let flags = ["--state-dir", "/run/cramped"];
    sh("mkdir /run/cramped; mount -t tmpfs -o size=256k tmpfs /run/cramped");
    janitor::configure("mode = 'repair'");
    janitor::start(&flags);
    until("the proxy repairs", || is_in("repair"));
    sh("! cat /dev/zero >/run/cramped/filler");
    janitor::configure("mode = 'observe'");
    until("the proxy observes", || is_in("observe"));
    janitor::kill();
    sh(&format!("rm {}", janitor::CONFIG));
    janitor::start(&flags);
    until("the proxy has a mode", || {
        is_in("repair") || is_in("observe")
    });
    assert!(is_in("observe") && metric("config_unusable") == 1.0);

    janitor::configure("mode = 'repair'");
    janitor::start(&[]);
    sh("umount -l /run/cramped");
}

pub fn one_repair_is_switched_off(name: &str) {
    janitor::configure("[repairs]\nunmount = false");
    janitor::start(&[]);
    let off = busy_secret(name);
    let on = immutable_file(&format!("{name}-other"));
    [&off, &on].into_iter().for_each(Pod::delete);
    on.await_gone();
    off.await_event(&["TeardownBlocked", "WouldRepair"], &["repairs.unmount"]);
    assert!(off.object().is_some());
    janitor::configure("");
    off.await_gone();
}

pub fn rate_limit_pauses_and_reports(name: &str) {
    janitor::configure("max-repairs-per-minute = 1");
    janitor::start(&[]);
    let pods = [0, 1, 2].map(|number| busy_secret(&format!("{name}-{number}")));
    pods.iter().for_each(Pod::delete);
    until("repairs pause", || metric("repairs_paused") == 1.0);
    let names_the_limit = |event: &api::Event| event.message.contains("max-repairs-per-minute");
    until("an event names the limit", || {
        api::janitor_events().iter().any(names_the_limit)
    });
    let left = || pods.iter().filter(|pod| pod.object().is_some()).count();
    until("one pod is freed", || left() < 3);
    throughout(WATCH / 4, || assert_eq!(left(), 2));
    janitor::configure("");
    pods.iter().for_each(Pod::await_gone);
    until("repairs resume", || metric("repairs_paused") == 0.0);
}

fn opted_out(spec: Spec) -> Pod {
    spec.set(
        "/metadata",
        json!({"annotations": {"cri-janitor/skip": "true"}}),
    )
    .start()
}

pub fn pod_opts_out(name: &str) {
    let pod = held(opted_out(Spec::secret(name)), |pod| pod.volume.join("key"));
    pod.delete();
    pod.await_event(&["TeardownBlocked", "WouldRepair"], &["cri-janitor/skip"]);
    assert_stays(&pod);
    api::patch(&pod.path(), &json!({"metadata": {"annotations": null}}));
    pod.await_gone();
}

pub fn the_skip_annotation_is_switched_off(name: &str) {
    janitor::configure("skip-annotation = false");
    let pod = held(opted_out(Spec::secret(name)), |pod| pod.volume.join("key"));
    pod.delete();
    pod.await_gone();
    pod.await_event(&["Repaired"], &pod.blamed);
}

/// Opting out of repairs is no consent to losing data.
pub fn opted_out_pod_is_still_guarded(name: &str) {
    let pod = nest_bind(opted_out(Spec::empty_dir(name)));
    pod.delete();
    until("the pod is deleted", || pod.object().is_none());
    pod.assert_unharmed();
}

pub fn action_is_logged_before_it_is_done(name: &str) {
    let pod = busy_secret(name);
    // runc freezes a cgroup for a moment to kill all in it, so a reconcile may also plan a thaw.
    let is_its =
        |entry: &serde_json::Value| entry["pod"]["uid"] == pod.uid && entry["repair"] != "thaw";
    let entries = || janitor::action_log().into_iter().filter(is_its);
    pod.delete();
    until("the volume is unmounted", || !node::is_mounted(&pod.volume));
    let intent = entries()
        .next()
        .expect("an entry by the time that the action shows");
    assert_eq!(
        (&intent["format"], &intent["phase"], &intent["repair"]),
        (&json!(1), &json!("intent"), &json!("unmount"))
    );
    assert_eq!(
        (&intent["cause"], &intent["path"]),
        (&json!("busy-mount"), &json!(pod.volume))
    );
    until("its result follows", || {
        entries().any(|entry| entry["phase"] == "result" && entry["outcome"] == "done")
    });
}

pub fn vol_data_is_put_back(name: &str) {
    let lose = |suffix, damage| {
        let pod = Spec::csi(&format!("{name}-{suffix}"), Backing::Bind).start();
        until("a copy is kept", || {
            pod.succeeds("grep -rq Bind:$NAME /var/lib/cri-janitor")
        });
        pod.sh(damage);
        pod.delete();
        pod
    };
    for pod in [
        lose("empty", ": >$VOLUME/../vol_data.json"),
        lose("lost", "rm $VOLUME/../vol_data.json"),
    ] {
        pod.await_gone();
        pod.await_event(&["Repaired"], &["vol_data.json"]);
        until("the copy is dropped", || {
            !pod.succeeds("grep -rq Bind:$NAME /var/lib/cri-janitor --exclude actions.log")
        });
    }
}

pub fn metrics_count_calls_repairs_and_stuck_pods(name: &str) {
    let freed = busy_secret(name);
    let stuck = finalizer(&format!("{name}-stuck"));
    [&freed, &stuck].into_iter().for_each(Pod::delete);
    freed.await_gone();
    for series in [
        r#"calls_total{method="StopPodSandbox"}"#,
        r#"added_latency_seconds_count{method="StopPodSandbox"}"#,
        r#"repairs_total{kind="unmount",outcome="repaired"}"#,
        r#"stuck_pods{cause="finalizer"}"#,
        r#"oldest_stuck_pod_age_seconds{cause="finalizer"}"#,
        "api_server_reachable",
    ] {
        until(&format!("{series} counts"), || metric(series) > 0.0);
    }
    let (_, metrics) = http_get("/metrics");
    assert!(
        !metrics.contains(name) && !metrics.contains(&freed.uid),
        "a label is unbounded:\n{metrics}"
    );
    assert!(
        !freed.succeeds("curl -s 10.88.255.1:9464/metrics"),
        "metrics are served beyond loopback"
    );
    let mut stuck = stuck;
    stuck.lift_fault();
    stuck.await_gone();
}

pub fn health_follows_the_runtime(_: &str) {
    let codes = || ["/healthz", "/readyz"].map(|path| http_get(path).0);
    until("the proxy is ready", || codes() == [200, 200]);
    node::stop(node::runtime_service());
    assert_eq!(codes(), [200, 503]);
    node::start(node::runtime_service());
    until("the proxy is ready again", || codes() == [200, 200]);
}

#[track_caller]
fn await_condition(status: &str) -> serde_json::Value {
    eventually(|| {
        let condition = api::condition(&api::get(api::NODE).unwrap(), "TeardownStuck");
        if condition["status"] == status {
            Ok(condition)
        } else {
            Err(format!("the condition is {condition}"))
        }
    })
}

pub fn node_condition_is_true_to_the_node_across_restarts(name: &str) {
    await_condition("False");
    let mut pod = finalizer(name);
    pod.delete();
    // The kubelet's own delete moves the pod's deadline, which is all that a restarted proxy has to go by.
    until("the kubelet is done", || {
        pod.object().unwrap()["metadata"]["deletionGracePeriodSeconds"] == 0
    });
    until("the pod is stuck by that deadline", || {
        cli::json(&format!("explain {name}"))["stuck"] == true
    });
    let set = await_condition("True");
    assert!(set["message"].as_str().unwrap().contains(name), "{set}");
    janitor::kill();
    janitor::start(&[]);
    throughout(WATCH / 4, || {
        assert_eq!(
            await_condition("True")["lastTransitionTime"],
            set["lastTransitionTime"]
        )
    });
    // The pod goes while nothing watches.
    janitor::kill();
    pod.lift_fault();
    janitor::start(&[]);
    await_condition("False");
    assert!(
        api::is_ready(&api::get(api::NODE).unwrap()),
        "the kubelet's conditions were replaced"
    );
}
