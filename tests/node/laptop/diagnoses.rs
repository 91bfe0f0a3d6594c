//! What a node publishes, as a reader and as a tenant see it.

use serde_json::{Value, json};

use super::account::{Account, READER, await_gone, create_namespace, entry, follow};
use crate::drills::held::{busy_block_volume, finalizer};
use crate::support::csi::{self, Backing};
use crate::support::pod::Pod;
use crate::support::shell::sh;
use crate::support::spec::Spec;
use crate::support::wait::until;
use crate::support::{api, cli, janitor, node};

/// Starts a pod in a new namespace, with a claim `data` on a disk. All else has the name `name`.
fn pod_with_a_disk(name: &str) -> Pod {
    let namespace = create_namespace(name);
    let disk = format!("{name}-disk");
    drop(Spec::csi(&disk, Backing::Block));
    let size = json!({"storage": "1Gi"});
    let claim = json!({"metadata": {"name": "data"}, "spec": {
        "accessModes": ["ReadWriteOnce"], "resources": {"requests": size}, "volumeName": name, "storageClassName": "",
    }});
    let claims = format!("{namespace}/persistentvolumeclaims");
    let claim = api::create(&claims, &claim);
    let volume = json!({"metadata": {"name": name}, "spec": {
        "accessModes": ["ReadWriteOnce"], "capacity": size,
        "csi": {"driver": csi::NAME, "volumeHandle": csi::handle(Backing::Block, &disk)},
        "claimRef": {"namespace": name, "name": "data", "uid": claim["metadata"]["uid"]},
    }});
    api::create("/api/v1/persistentvolumes", &volume);
    for path in [
        format!("{claims}/data"),
        format!("/api/v1/persistentvolumes/{name}"),
    ] {
        api::patch(
            &format!("{path}/status"),
            &json!({"status": {"phase": "Bound"}}),
        );
    }
    let uid = start_in(name, &Spec::claim(name, "data"));
    Pod::new(name, &uid, &format!("kubernetes.io~csi/{name}/mount"))
}

/// Returns the pod's UID.
fn start_in(namespace: &str, spec: &Spec) -> String {
    let pods = format!("/api/v1/namespaces/{namespace}/pods");
    let pod = api::create(&pods, &spec.manifest);
    let path = format!("{pods}/{}", pod["metadata"]["name"].as_str().unwrap());
    until("the pod is ready", || {
        api::is_ready(&api::get(&path).unwrap())
    });
    pod["metadata"]["uid"].as_str().unwrap().into()
}

pub fn held_disk_from_its_namespace_down(name: &str) {
    let mut pod = pod_with_a_disk(name);
    let holder = pod.hold(pod.volume.join("sub"));
    let holder = format!("PID {holder} (sleep)");
    let claim = format!("pvc/data -n {name}");
    api::delete(&format!(
        "/api/v1/namespaces/{name}/persistentvolumeclaims/data"
    ));
    READER.await_root_cause(&claim, "in-use", &format!("kubectl delete pod {name}"));

    // The diagnosis is first written when the namespace is terminating already.
    api::delete(&format!("/api/v1/namespaces/{name}"));
    api::delete(&format!("/api/v1/persistentvolumes/{name}"));
    let namespace = format!("namespace/{name}");
    for target in [&format!("{name}/{name}"), &claim, &format!("pv/{name}")] {
        READER.await_root_cause(target, "busy-mount", &holder);
    }
    let cause = READER.await_root_cause(&namespace, "busy-mount", &holder);
    let path = [
        "  └ pvc/data",
        &format!("      └ pod/{name}"),
        "unmounting-volumes",
        "NOT SAFE",
        &holder,
    ];
    READER.expect(&format!("explain {namespace}"), 3, &path);
    assert_eq!(
        entry(&READER.json("status"), &pod.uid)["cause"],
        "busy-mount"
    );
    assert_eq!(
        READER
            .run("kubectl auth can-i create pods --subresource exec -A")
            .code,
        1
    );

    follow(&cause);
    await_gone(&format!("/api/v1/namespaces/{name}"));
    // The controller that binds and releases volumes does not run here.
    let volume = format!("/api/v1/persistentvolumes/{name}");
    let released = json!({"status": {"phase": "Released"}});
    api::patch(&format!("{volume}/status"), &released);
    await_gone(&volume);
}

pub fn force_deleted_pod_stays_until_its_disk_is_let_go(name: &str) {
    let mut pod = busy_block_volume(name);
    let holder = format!("PID {} (sleep)", pod.holders[0]);
    pod.delete();
    READER.await_root_cause(name, "busy-mount", &holder);
    pod.force_delete();
    READER.await_report("status", |status| {
        entry(status, &pod.uid)["forceDeleted"] == true
    });
    let cause = READER.await_root_cause(name, "busy-mount", &holder);
    READER.expect(
        &format!("explain {name}"),
        3,
        &["force-deleted", "NOT SAFE"],
    );
    assert_eq!(entry(&cli::json("status"), &pod.uid)["stuck"], true);

    pod.assert_unharmed();
    follow(&cause);
    pod.holders.clear();
    READER.await_report("status", |status| entry(status, &pod.uid).is_null());
    assert!(!node::is_mounted(&pod.volume));
    READER.expect(&format!("explain {name}"), 1, &["no node reports it"]);
}

/// With the kubelet stopped, nothing ends the pod.
pub fn force_deleted_pod_that_runs_counts_across_a_restart(name: &str) {
    let is_clear = || {
        let node = api::get(api::NODE).unwrap();
        node["metadata"]["annotations"]["cri-janitor/diagnoses"].is_null()
            && api::condition(&node, "TeardownStuck")["status"] == "False"
    };
    until("the node reports nothing", is_clear);
    let pod = Spec::secret(name).start();
    node::stop("kubelet");
    pod.force_delete();
    let is_counted = || {
        cli::metric(r#"stuck_pods{cause="still-running"}"#) == 1.0
            && cli::metric(r#"oldest_stuck_pod_age_seconds{cause="still-running"}"#) > 0.0
    };
    until("the metrics have it", is_counted);
    janitor::start(&[]);
    until("the new proxy's metrics have it", is_counted);
    let says =
        |words: &'static str| move |report: &Value| report["findings"].to_string().contains(words);
    let report = READER.await_report(&format!("explain {name}"), says("still-running"));
    assert!(
        report["forceDeleted"] == true && report["forceDelete"]["safe"] == false,
        "{report}"
    );
    assert!(pod.running().process.is_alive());

    // The node's controller gives the kubelet up. A proxy that starts afterwards shows that the machine is on.
    until("the node is unreachable", || {
        !api::is_ready(&api::get(api::NODE).unwrap())
    });
    janitor::start(&[]);
    READER.await_report("explain node/node", says("kubelet-down"));

    node::run_kubelet_on(janitor::SOCKET);
    pod.await_gone();
    until("the node reports nothing", is_clear);
    assert_eq!(cli::metric(r#"stuck_pods{cause="still-running"}"#), 0.0);
}

pub fn a_tenant_forges_nothing_and_sees_no_other(name: &str) {
    const TENANT: Account = Account("tenant");
    const OTHER: &str = "other-tenants-secret-name";
    let pod = pod_with_a_disk(name);
    let namespace = format!("/api/v1/namespaces/{name}");
    let role = json!({"metadata": {"name": "edit"}, "rules": [
        {"apiGroups": [""], "resources": ["pods", "events", "configmaps", "persistentvolumeclaims"], "verbs": ["*"]},
    ]});
    api::create(
        &format!("/apis/rbac.authorization.k8s.io/v1/namespaces/{name}/roles"),
        &role,
    );
    TENANT.create(name);
    TENANT.bind(name, "Role", "edit");

    // A backup agent in another namespace has the disk open.
    let backup = Spec::empty_dir(OTHER)
        .with_volume(
            "pods",
            json!({"hostPath": {"path": "/var/lib/kubelet/pods"}}),
        )
        .script(&format!(
            "exec sleep 9999 </pods/{}/volumes/kubernetes.io~csi/{name}/mount/sub/precious",
            pod.uid
        ))
        .set(
            "/spec/containers/0/volumeMounts/1",
            json!({"mountPropagation": "HostToContainer"}),
        )
        .start();
    api::delete(&format!("{namespace}/pods/{name}"));
    let target = format!("{name}/{name}");
    let blames_it = |report: &Value| {
        report["rootCauses"][0]["command"]
            .to_string()
            .contains(OTHER)
    };
    let cause =
        READER.await_report(&format!("explain {target}"), blames_it)["rootCauses"][0].clone();

    TENANT.await_report(&format!("explain {name}"), |report| {
        report["detail"].to_string().contains("another namespace")
    });
    let mut seen = TENANT.expect(
        &format!("explain {name}"),
        3,
        &["cannot get nodes", "NOT SAFE"],
    );
    seen += &TENANT.expect(
        "status",
        3,
        &["1 pod is stuck", "only namespace", "cannot list nodes"],
    );
    seen += &TENANT.run("kubectl get pods,events -o yaml").stdout;
    assert!(
        seen.contains("cri-janitor/TeardownStuck")
            && !seen.contains(OTHER)
            && !seen.contains(&backup.uid),
        "{seen}"
    );
    TENANT.expect("status -A", 1, &["cannot list pods", "forbidden"]);

    let mut forged = api::condition(
        &api::get(&format!("{namespace}/pods/{name}")).unwrap(),
        "cri-janitor/TeardownStuck",
    );
    let message = forged["message"].as_str().unwrap();
    assert!(message.contains(r#""forceDeleteIsSafe":false"#));
    forged["message"] = message
        .replace(
            r#""forceDeleteIsSafe":false"#,
            r#""forceDeleteIsSafe":true"#,
        )
        .into();
    let patch = json!({"status": {"conditions": [forged]}});
    std::fs::write("/run/forged.json", patch.to_string()).unwrap();
    let patch = format!("kubectl patch pod {name} --patch-file /run/forged.json");
    assert_eq!(TENANT.run(&patch).code, 0);
    assert!(
        TENANT
            .run(&format!("{patch} --subresource status"))
            .stderr
            .contains("Forbidden")
    );
    assert_eq!(
        TENANT.json(&format!("explain {name}"))["forceDelete"]["safe"],
        false
    );
    TENANT.expect(&format!("free {name}"), 1, &["forbidden"]);

    follow(&cause);
    await_gone(&format!("{namespace}/pods/{name}"));
}

pub fn finalizer_is_removed_once_that_is_safe(name: &str) {
    let pod = finalizer(name);
    pod.delete();
    let is_safe = |report: &Value| {
        report["forceDelete"]["safe"] == true && report["diagnosis"]["stale"] == false
    };
    let report = READER.await_report(&format!("explain {name}"), is_safe);
    assert!(
        report["cause"] == "finalizer" && report["forceDelete"]["command"].is_null(),
        "{report}"
    );
    follow(&report["rootCauses"][0]);
    pod.await_gone();
}

/// The node is done with the pod, and a policy refuses every word about it.
pub fn refused_status_is_told_by_the_node(name: &str) {
    let pod = Spec::secret(name).start();
    let admission = "/apis/admissionregistration.k8s.io/v1";
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["pods/status"]});
    let policy = json!({"metadata": {"name": name}, "spec": {
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": "false", "message": "statuses are frozen"}],
    }});
    api::create(&format!("{admission}/validatingadmissionpolicies"), &policy);
    let binding = json!({"metadata": {"name": name}, "spec": {"policyName": name, "validationActions": ["Deny"]}});
    api::create(
        &format!("{admission}/validatingadmissionpolicybindings"),
        &binding,
    );
    let try_it = format!(
        r#"kubectl patch pod {name} --subresource status -p '{{"status":{{"message":"x"}}}}' 2>&1 || :"#
    );
    until("the policy holds", || {
        sh(&try_it).contains("statuses are frozen")
    });

    pod.delete();
    READER.await_root_cause(name, "api-refusal", "statuses are frozen");
    let report = READER.await_report(&format!("explain {name}"), |report| {
        report["forceDelete"]["safe"] == true
    });
    assert!(follow(&report["findings"][1]).contains("statuses are frozen"));
    follow(&report["forceDelete"]);
    api::delete(&format!(
        "{admission}/validatingadmissionpolicybindings/{name}"
    ));
    pod.await_gone();
}
