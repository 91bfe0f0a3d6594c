//! What the API tells with no agent. A node that never renews its lease stands in for a machine that is off.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use super::account::{FREER, READER, await_gone, create_namespace, entry, follow};
use crate::drills::volumes::busy_secret;
use crate::support::api;
use crate::support::pod::Pod;
use crate::support::shell::sh;
use crate::support::spec::Spec;
use crate::support::wait::until;

const ATTACHMENTS: &str = "/apis/storage.k8s.io/v1/volumeattachments";

fn create_silent_node(name: &str) {
    let now = format!("{:.0}", jiff::Timestamp::now());
    let ready = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": now, "lastTransitionTime": now});
    let volume = json!({"name": "kubernetes.io/csi/disks.example.com^vol-7", "devicePath": ""});
    let status = json!({"conditions": [ready], "volumesAttached": [volume]});
    api::create(
        "/api/v1/nodes",
        &json!({"metadata": {"name": name}, "status": status}),
    );
}

fn running_on(node: &str, spec: Spec) -> Pod {
    let pod = spec.set("/spec", json!({"nodeName": node})).create();
    api::patch(
        &format!("{}/status", pod.path()),
        &json!({"status": {"phase": "Running"}}),
    );
    pod
}

pub fn dead_node(name: &str) {
    create_silent_node(name);
    let pods = ["a", "b", "c"]
        .map(|suffix| running_on(name, Spec::empty_dir(&format!("{name}-{suffix}"))));
    pods.iter().for_each(Pod::delete);
    let cause = READER.await_root_cause(&pods[0].name, "node-unreachable", "vol-7");
    let since = api::condition(
        &api::get(&format!("/api/v1/nodes/{name}")).unwrap(),
        "Ready",
    )["lastTransitionTime"]
        .clone();
    let words = [
        since.as_str().unwrap(),
        "may still be running",
        "make sure that the machine is off",
        "vol-7",
    ];
    READER.expect(&format!("explain node/{name}"), 3, &words);
    let status = READER.expect(
        &format!("status {name}"),
        3,
        &["3 pods are stuck. 1 node is not Ready."],
    );
    let rows = Vec::from_iter(
        status
            .lines()
            .filter(|line| line.starts_with("node-unreachable")),
    );
    assert!(
        matches!(rows[..], [row] if row.split_whitespace().nth(2) == Some("3")),
        "{status}"
    );
    FREER.expect(
        &format!("free {}", pods[0].name),
        3,
        &["node-unreachable", "NOT SAFE"],
    );

    follow(&cause);
    pods.iter().for_each(|pod| await_gone(&pod.path()));
    READER.expect(&format!("status {name}"), 3, &["Remove the taint"]);
}

pub fn deleted_node(name: &str) {
    let pod = running_on(name, Spec::empty_dir(name));
    pod.delete();
    READER.await_root_cause(name, "node-deleted", "Make sure that the machine is off");
    await_gone(&pod.path());
}

pub fn never_scheduled(name: &str) {
    let pod = Spec::empty_dir(name)
        .set("/spec", json!({"nodeName": null}))
        .create();
    sh(&format!(
        r#"kubectl patch pod {name} --field-manager backup-operator -p '{{"metadata":{{"finalizers":["example.com/x"]}}}}'"#
    ));
    pod.delete();
    let cause = READER.await_root_cause(name, "finalizer", "added by backup-operator");
    READER.expect(
        &format!("explain pod {name}"),
        3,
        &["never scheduled", "safe: it was never scheduled"],
    );
    let mut watch = Command::new("kubectl-janitor");
    watch.args([
        "explain",
        name,
        "--watch",
        "--kubeconfig",
        &READER.kubeconfig(),
    ]);
    let mut watch = watch.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("Root cause: finalizer")));
    follow(&cause);
    await_gone(&pod.path());
    assert!(watch.wait().unwrap().success());
}

/// Three in turn: one on an object that is left, one in the namespace's spec, and one in its metadata.
pub fn namespace_with_finalizers(name: &str) {
    let path = format!("/api/v1/namespaces/{name}");
    let namespace = json!({"metadata": {"name": name, "finalizers": ["example.com/meta"]}, "spec": {"finalizers": ["example.com/spec"]}});
    api::create("/api/v1/namespaces", &namespace);
    let lease = json!({"metadata": {"name": "left", "finalizers": ["example.com/lease"]}});
    api::create(
        &format!("/apis/coordination.k8s.io/v1/namespaces/{name}/leases"),
        &lease,
    );
    api::delete(&path);
    let target = format!("namespace/{name}");
    // A reader may not list leases, but the namespace's conditions name the finalizer.
    let unseen = READER.await_root_cause(&target, "leftover-objects", "example.com/lease");
    READER.expect(&format!("explain {target}"), 3, &["cannot list leases"]);
    let as_administrator = sh(&format!(
        "{} -o json || :",
        unseen["command"].as_str().unwrap()
    ));
    follow(&serde_json::from_str::<Value>(&as_administrator).unwrap()["rootCauses"][0]);

    follow(&READER.await_root_cause(&target, "finalizer", "example.com/spec"));
    follow(&READER.await_root_cause(&target, "finalizer", "finalizer example.com/meta"));
    await_gone(&path);
}

pub fn dead_api_service(name: &str) {
    let path = create_namespace(name);
    let service = json!({"metadata": {"name": "v1.metrics.example.com"}, "spec": {
        "group": "metrics.example.com", "version": "v1", "groupPriorityMinimum": 100, "versionPriority": 100,
        "service": {"namespace": "default", "name": "missing"}, "insecureSkipTLSVerify": true,
    }});
    api::create("/apis/apiregistration.k8s.io/v1/apiservices", &service);
    api::delete(&path);
    let cause = READER.await_root_cause(
        &format!("ns/{name}"),
        "unavailable-api",
        "v1.metrics.example.com",
    );
    let status = READER.await_report("status", |status| status["objects"][0]["name"] == name);
    let pointer = status["objects"][0]["findings"][0]["command"]
        .as_str()
        .unwrap();
    assert!(
        READER
            .run(pointer)
            .stdout
            .contains("Root cause: unavailable-api")
    );
    follow(&cause);
    await_gone(&path);
}

pub fn multi_attach(name: &str) {
    let old = running_on(name, Spec::nfs(name, "server.invalid", "/", "hard"));
    create_silent_node(name);
    let attachment = json!({
        "metadata": {"name": name, "finalizers": ["external-attacher/disks-example-com"]},
        "spec": {"attacher": "disks.example.com", "nodeName": name, "source": {"persistentVolumeName": name}},
    });
    api::create(ATTACHMENTS, &attachment);
    // It cannot start, as if its disk were not attached.
    let new = Spec::claim(&format!("{name}-new"), name)
        .set("/spec", json!({"nodeName": format!("{name}-next")}))
        .create();
    create_silent_node(&format!("{name}-next"));
    let below = |report: &Value| report["blockedBy"][0]["blockedBy"][0].clone();
    let await_below = |cause: &str| {
        below(
            &READER.await_report(&format!("explain {}", new.name), |report| {
                below(report)["cause"] == cause
            }),
        )
    };
    let live = await_below("in-use");
    sh(&format!(
        "{} --wait=false",
        live["findings"][0]["command"].as_str().unwrap()
    ));
    let dead = await_below("node-unreachable");
    assert_eq!(dead["uid"], old.uid);
    follow(&dead["findings"][0]);
    await_gone(&old.path());

    let path = format!("{ATTACHMENTS}/{name}");
    api::delete(&path);
    api::patch(
        &format!("{path}/status"),
        &json!({"status": {"detachError": {"message": "disk is \u{1b}[2J locked"}}}),
    );
    assert_eq!(await_below("detach-fails")["kind"], "volumeattachment");
    for target in [
        new.name.clone(),
        format!("pv/{name}"),
        format!("node/{name}"),
    ] {
        let said = READER.expect(
            &format!("explain {target}"),
            3,
            &["cannot detach the disk: disk is  [2J locked"],
        );
        assert!(!said.contains("kubectl patch"), "{said}");
    }
}

/// Puts a webhook that is down over one pod. `probe` is a kubectl verb with flags that it would have to approve.
fn add_dead_webhook(pod: &Pod, rule: Value, probe: &str) {
    let name = &pod.name;
    api::patch(
        &pod.path(),
        &json!({"metadata": {"labels": {"hook": name}}}),
    );
    let mut configuration = json!({"metadata": {"name": name}, "webhooks": [{
        "name": "check.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None", "rules": [rule],
        "objectSelector": {"matchLabels": {"hook": name}},
        "clientConfig": {"service": {"namespace": "default", "name": "missing"}},
    }]});
    configuration["webhooks"][0]["rules"][0]["apiGroups"] = json!([""]);
    configuration["webhooks"][0]["rules"][0]["apiVersions"] = json!(["v1"]);
    api::create(
        "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations",
        &configuration,
    );
    let probe = format!("kubectl {probe} pod {name} --dry-run=server 2>&1 || :");
    until("the webhook is called", || {
        sh(&probe).contains("failed calling webhook")
    });
}

pub fn webhook_refuses_the_last_status(name: &str) {
    let pod = Spec::secret(name).start();
    let rule = json!({"operations": ["UPDATE"], "resources": ["pods/status"]});
    add_dead_webhook(
        &pod,
        rule,
        r#"patch --subresource status -p '{"status":{"message":"x"}}'"#,
    );
    pod.delete();
    follow(&READER.await_root_cause(name, "api-refusal", "default/missing has no ready endpoint"));
    pod.await_gone();
}

pub fn webhook_refuses_the_last_delete(name: &str) {
    let mut pod = busy_secret(name);
    pod.delete();
    add_dead_webhook(
        &pod,
        json!({"operations": ["DELETE"], "resources": ["pods"]}),
        "delete --force --grace-period 0",
    );
    pod.lift_fault();
    until("the kubelet is done", || !pod.volume.exists());
    follow(&READER.await_root_cause(name, "api-refusal", "default/missing has no ready endpoint"));
    pod.await_gone();
}

pub fn no_diagnosis_leads_to_the_node(name: &str) {
    let mut pod = busy_secret(name);
    pod.delete();
    let cause = READER.await_root_cause(name, "no-diagnosis", "does not run on node node");
    let said = sh(&format!("{} || :", cause["command"].as_str().unwrap()));
    assert!(said.contains("busy-mount"), "{said}");
    FREER.expect(&format!("free {name}"), 1, &["does not run on node node"]);
    pod.lift_fault();
}

/// It needs a cluster in which nothing else is stuck.
pub fn flags_of_kubectl(name: &str) {
    READER.expect(
        "status",
        0,
        &["No pod is stuck", "reports from 0 of 1 node"],
    );
    let mut watch = Command::new("kubectl-janitor");
    watch.args(["status", "--watch", "--kubeconfig", &READER.kubeconfig()]);
    let mut watch = scopeguard::guard(
        watch.stdout(Stdio::piped()).spawn().unwrap(),
        |mut watch| {
            let _ = watch.kill();
            let _ = watch.wait();
        },
    );
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut await_line = |words: &str| {
        assert!(
            lines.any(|line| line.unwrap().contains(words)),
            "no {words:?}"
        )
    };
    await_line("No pod is stuck");

    // More than one page, and more deleted pods in a page than are read one by one.
    let create = |index: usize| {
        let metadata = json!({"name": format!("{name}-{index:03}"), "labels": {"last": (index == 519).to_string()}, "finalizers": ["example.com/x"]});
        Spec::empty_dir(name)
            .set("/metadata", metadata)
            .set("/spec", json!({"nodeName": null}))
            .create()
    };
    let pods = Vec::from_iter((0..520).map(create));
    pods[..40].iter().chain(&pods[519..]).for_each(Pod::delete);
    await_line("41 pods are stuck");
    let last = &pods[519];
    assert_eq!(
        READER
            .expect("status -A", 3, &["41 pods are stuck"])
            .matches("example.com/x  ")
            .count(),
        1
    );
    assert_eq!(
        READER
            .expect("status -o wide", 3, &["FORCE DELETE"])
            .matches("  finalizer  ")
            .count(),
        41
    );
    READER.expect("status -l last=true", 3, &["1 pod is stuck", &last.name]);
    READER.expect("status -n kube-system", 0, &["No pod is stuck"]);
    READER.expect("status -l '(('", 1, &["cannot list pods"]);
    let yaml: Value = serde_saphyr::from_str(&READER.expect("status -o yaml", 3, &[])).unwrap();
    assert!(yaml["format"] == 1 && entry(&yaml, &last.uid)["cause"] == "finalizer");
    READER.expect(
        &format!("explain {} --context node", last.name),
        3,
        &["--context node --type json"],
    );
    READER.expect("status --context other", 1, &["other"]);
    let offered = READER
        .run(&format!("kubectl __complete janitor explain {name}-51"))
        .stdout;
    assert!(
        offered.contains(&last.name) && !offered.contains(&pods[0].name),
        "{offered}"
    );

    // A watch outlives the API server, and says so while that is away.
    crate::support::node::stop("apiserver");
    await_line("this may be out of date");
    sh("nodectl start apiserver --runtime-config apps/v1=true");
    for pod in &pods {
        until("the API server answers", || pod.object().is_some());
        api::patch(&pod.path(), &json!({"metadata": {"finalizers": null}}));
    }
    await_line("No pod is stuck");
}
