//! The kubelet as EKS, AKS, GKE and k3s lay it out. No command gets a flag.

use crate::doctor;
use crate::harness::{BINARY, Host, REPO, assert_has};
use crate::revert::{REVERT, install_unconfirmed};

pub fn eks(node: Host) {
    installs_reverts_and_uninstalls(node, "eks", "/etc/kubernetes/kubelet/config.json");
}

pub fn aks(node: Host) {
    installs_reverts_and_uninstalls(
        node,
        "aks",
        "/etc/systemd/system/kubelet.service.d/10-containerd-base-flag.conf",
    );
}

pub fn gke(node: Host) {
    installs_reverts_and_uninstalls(node, "gke", "/etc/default/kubelet");
}

pub fn k3s(node: Host) {
    installs_reverts_and_uninstalls(
        node,
        "k3s",
        "/etc/rancher/k3s/config.yaml.d/zz-cri-janitor.yaml",
    );
}

fn installs_reverts_and_uninstalls(node: Host, platform: &str, edited: &str) {
    node.sh(&format!("{REPO}/tests/deploy/relayout {platform}"));
    let files = || {
        node.sh("find /etc/{default,eks,kubernetes,rancher,systemd/system} -type f -exec sha256sum {} + 2>&1 | sort || true")
    };
    let assert_as_before = {
        let before = files();
        move || {
            assert_eq!((files(), node.traces()), (before.clone(), String::new()));
            node.wait_for("curl -fs http://127.0.0.1:10248/healthz");
            assert!(!node.kubelet_is_connected());
        }
    };
    assert_as_before();
    assert_has(
        &node.sh(&format!("{BINARY} status")),
        &format!("Node {}, no proxy runs", node.name),
    );

    install_unconfirmed(node, &format!("{BINARY} install"));
    let installed = if platform == "gke" {
        "/home/kubernetes/bin/cri-janitor"
    } else {
        "/usr/local/bin/cri-janitor"
    };
    node.sh(&format!("grep -q cri-janitor {edited}; test -x {installed}; install /bin/false {installed}; {REVERT}"));
    assert_as_before();

    assert_has(
        &node.sh(&format!("{BINARY} install")),
        &format!("Named the proxy in {edited}"),
    );
    node.assert_kubelet_uses_proxy();
    assert_eq!(doctor::not_ok(node), [""; 0]);
    // As at boot, when no kubelet runs yet that it could ask.
    let unit = if platform == "k3s" {
        "k3s-agent"
    } else {
        "kubelet"
    };
    node.sh(&format!(
        "systemctl stop {unit}; systemctl restart cri-janitor; systemctl start {unit}"
    ));
    node.wait_for("curl -fs 127.0.0.1:9464/metrics | grep -x 'cri_janitor_api_server_reachable 1'");
    node.assert_runs_pods();
    assert_has(
        &node.sh(&format!("{installed} uninstall; test ! -e {installed}")),
        "Uninstalled",
    );
    assert_as_before();
}
