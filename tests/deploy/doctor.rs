//! `doctor` on a real node, broken in one way after another.

use serde_json::Value;

use crate::harness::{BINARY, Host, assert_has};

fn checks(node: Host, wrapper: &str, flags: &str) -> Vec<Value> {
    let outcome = node.attempt(&format!("{wrapper} {BINARY} doctor -o json {flags}"));
    let report: Value =
        serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome:?}"));
    let checks = report["checks"].as_array().unwrap().clone();
    let healthy = checks.iter().all(|check| check["status"] != "fail");
    assert_eq!(
        (report["healthy"].as_bool(), outcome.code),
        (Some(healthy), Some(if healthy { 0 } else { 3 }))
    );
    checks
}

#[track_caller]
pub fn assert_fails(node: Host, wrapper: &str, flags: &str, name: &str, fix: &str) {
    let checks = checks(node, wrapper, flags);
    let check = checks.iter().find(|check| check["name"] == name).unwrap();
    assert_eq!(check["status"], "fail", "{check}");
    assert_has(check["fix"].as_str().unwrap(), fix);
}

pub fn not_ok(node: Host) -> Vec<String> {
    let checks = checks(node, "", "")
        .into_iter()
        .filter(|check| check["status"] != "ok");
    checks
        .map(|check| format!("{} {}", check["status"], check["name"]).replace('"', ""))
        .collect()
}

/// Runs the command after `change`, in a mount namespace that ends with it.
fn after(change: &str) -> String {
    format!("unshare --mount sh -c '{change} && exec \"$@\"' sh")
}

pub fn each_fault_is_named_with_its_fix(node: Host) {
    assert_eq!(
        not_ok(node),
        ["warn proxy", "warn kubelet-endpoint", "warn guard"]
    );
    let text = node.sh(&format!("{BINARY} doctor"));
    [
        "ok    runtime            containerd",
        "Kubernetes v1.",
        "Fix: run `cri-janitor install`",
    ]
    .into_iter()
    .for_each(|words| assert_has(&text, words));

    assert_fails(node, &after("true"), "", "mount-namespace", "nsenter");
    assert_fails(
        node,
        &after("true"),
        "",
        "mount-propagation",
        "--make-rshared",
    );
    let old_kernel =
        after("mount -t tmpfs tmpfs /proc/sys/fs && echo 0 >/proc/sys/fs/may_detach_mounts");
    assert_fails(
        node,
        &old_kernel,
        "",
        "may-detach-mounts",
        "sysctl -w fs.may_detach_mounts=1",
    );
    assert_fails(
        node,
        &after("mount -t tmpfs tmpfs /sys/fs/cgroup"),
        "",
        "cgroups",
        "mount the cgroup",
    );
    assert_fails(
        node,
        "",
        "--runtime-endpoint /run/none.sock",
        "runtime",
        "start the runtime",
    );
    assert_fails(
        node,
        "",
        "--runtime-endpoint /run/none.sock",
        "kubelet-endpoint",
        "containerd.sock",
    );
    assert_fails(
        node,
        "",
        "--kubelet-root /var/log",
        "kubelet-root",
        "--kubelet-root /var/lib/kubelet",
    );
    assert_fails(node, "", "--node-name nowhere", "api-server", "--node-name");
    let wrong_name = node
        .attempt(&format!("{BINARY} doctor --node-name nowhere"))
        .stdout;
    assert!(
        wrong_name.lines().all(|line| line.len() < 300),
        "{wrong_name}"
    );
    assert_fails(
        node,
        "",
        "--runtime-endpoint /run/cri-janitor/cri.sock",
        "runtime",
        "the runtime's socket",
    );
    node.sh(&format!("install {BINARY} /var/lib/doctor"));
    let as_nobody = node
        .attempt("setpriv --reuid 65534 --regid 65534 --clear-groups /var/lib/doctor doctor")
        .stdout;
    let failed: Vec<_> = as_nobody
        .lines()
        .filter(|line| line.starts_with("FAIL") || line.starts_with("warn"))
        .collect();
    assert!(
        matches!(failed[..], [only] if only.contains("privileges")),
        "{as_nobody}"
    );
    assert_fails(
        node,
        "",
        "--kubeconfig /run/none",
        "api-server",
        "--kubeconfig",
    );
    node.sh("echo 'moed = 1' >/run/typo.toml");
    assert_fails(
        node,
        "",
        "--config /run/typo.toml",
        "config",
        "correct the file",
    );

    let user = node.cluster.control().sh(
        "kubeadm kubeconfig user --config \"${KUBECONFIG%/*}/kubeadm.yaml\" --client-name guest",
    );
    std::fs::write(node.path("/run/guest.conf"), user).unwrap();
    assert_fails(
        node,
        "",
        "--kubeconfig /run/guest.conf",
        "api-rights",
        "grant",
    );

    // An unfit node is not installed on.
    node.attempt(&format!("{} {BINARY} install", after("true")))
        .assert_fails(1, "mount-namespace");
    assert_eq!(node.traces(), "");
    node.sh("systemctl stop kubelet");
    assert_fails(node, "", "", "kubelet-endpoint", "journalctl -u kubelet");
}
