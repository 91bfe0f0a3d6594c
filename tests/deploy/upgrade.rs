//! What earlier versions have set up and stored goes on under the current one.

use serde_json::Value;

use crate::harness::{BINARY, Host, OLDEST, REPO, assert_has, here, old_binary, package};
use crate::helm::{Release, with_three_nodes};
use crate::{chart, volumes};

/// The first release with a chart.
const FIRST_CHART: &str = "0e5bbf3";
const PROXY: &str = "--set proxy.enabled=true,proxy.soak=1s,proxy.steps={100%}";

/// The folder of a pod that is gone, with a file that missed its volume.
const LITTERED: &str =
    "/var/lib/kubelet/pods/0b5e55ed-0000-4000-8000-000000000001/volumes/kubernetes.io~csi/pv/mount";

fn set_aside(node: Host) -> Vec<Value> {
    let list: Value =
        serde_json::from_str(&node.sh("cri-janitor quarantine list -o json")).unwrap();
    list["items"].as_array().unwrap().clone()
}

fn await_metric(node: Host, sample: &str) {
    node.wait_for(&format!(
        "curl -s localhost:9464/metrics | grep -Fx 'cri_janitor_{sample}'"
    ));
}

pub fn the_install_record_a_parked_volume_and_the_quarantine_outlive_it(node: Host) {
    let old = old_binary(OLDEST);
    let files = node.kubelet_files();
    node.sh(&format!(
        "mkdir -p {LITTERED}; echo only-copy >{LITTERED}/file; {old} install --mode repair --patience 1s"
    ));
    node.wait_for("cri-janitor quarantine list -o json | grep '\"quarantined\"'");
    let data = volumes::park_a_live_pods_volume(node);
    let before = set_aside(node);
    let [parked, quarantined] = &before[..] else {
        panic!("{before:?}")
    };
    assert_has(&node.sh("cat /run/cri-janitor/service.json"), OLDEST);

    // Only the binary is replaced. The old version kept no copy of the config file, which is lost as well.
    node.sh(&format!(
        "mv /etc/cri-janitor/config.toml /etc/kept.toml; install {BINARY} /usr/local/bin/cri-janitor
         systemctl reload cri-janitor; cmp {BINARY} /proc/$(systemctl show -P MainPID cri-janitor)/exe"
    ));
    assert_has(
        &node.journal("-u cri-janitor -o cat MODE=observe"),
        "relaying",
    );
    await_metric(node, "config_unusable 1");
    node.sh("grep -v ^mode /etc/kept.toml >/etc/cri-janitor/config.toml");
    node.wait_for("journalctl -u cri-janitor | grep -e 'no longer names a mode' -e 'in use again'");
    assert_has(
        &node.sh("curl -s localhost:9464/metrics"),
        r#"cri_janitor_mode{mode="observe"} 1"#,
    );
    node.sh("mv /etc/kept.toml /etc/cri-janitor/config.toml");
    await_metric(node, r#"mode{mode="repair"} 1"#);

    let after = set_aside(node);
    assert_eq!(after.len(), 2, "{after:?}");
    for (before, after) in before.iter().zip(&after) {
        before
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(field, value)| assert_eq!(&after[field], value, "{field}"));
    }
    assert_eq!(
        node.sh(&format!("cat {}/data/file", parked["path"])),
        "precious"
    );
    node.sh(&format!(
        "cri-janitor quarantine restore {} --to /var/lib/rescued",
        quarantined["id"]
    ));
    assert_eq!(node.sh("cat /var/lib/rescued/file"), "only-copy");

    assert_has(&node.sh("cri-janitor uninstall"), "Put back");
    assert!(
        volumes::is_in_place(node, &data),
        "the volume is still parked"
    );
    assert_eq!(node.sh(&format!("cat {data}/file")), "precious");
    assert_eq!(
        (node.kubelet_files(), node.traces()),
        (files, String::new())
    );
    // Nothing is left that would change a fresh start.
    assert_has(
        &node.sh(&format!("{BINARY} doctor || true")),
        "ok    config             mode repair",
    );
}

pub fn a_cluster_with_the_proxy_and_a_parked_volume() {
    old_binary(FIRST_CHART);
    with_three_nodes(chart::helm(), from_the_first_chart);
}

fn from_the_first_chart(release: &Release) {
    let folder = tempfile::tempdir().unwrap();
    let old = folder.path().display();
    here(&format!(
        "git -C {REPO} archive {FIRST_CHART} charts | tar -x -C {old}
         {REPO}/scripts/package --binary {} --out {old}",
        old_binary(FIRST_CHART)
    ));
    for node in release.nodes {
        node.import_image(&format!("{old}/*.oci.tar"));
    }
    release.helm(&format!(
        "install --create-namespace cri-janitor {old}/charts/cri-janitor {PROXY} \
         --set image=localhost/cri-janitor:0.1.0-g{FIRST_CHART}"
    ));
    release.await_controller("is done");
    release
        .nodes
        .iter()
        .for_each(Host::assert_kubelet_uses_proxy);

    // A volume stays parked for as long as a process uses the disk in it.
    let node = release.nodes[0];
    let data = volumes::start_with_a_nested_mount(node, "parked");
    node.sh(&format!(
        "umount {data}; mknod /dev/fuse c 10 229; systemd-run bindfs -f /var/lib/parked {data}"
    ));
    node.wait_for(&format!("test -e {data}/file"));
    node.sh(&format!(
        "systemd-run --unit holder --working-directory {data} sleep infinity"
    ));
    release.control.sh("kubectl delete pod parked --wait=false");
    node.wait_for("cri-janitor quarantine list -o json | grep '\"parked\"'");
    let before = set_aside(node);
    let kubelets = || release.nodes.map(|node| node.main_pid("kubelet"));
    let kubelets_before = kubelets();

    let reusing = format!(
        "{} -n cri-janitor upgrade cri-janitor {REPO}/charts/cri-janitor --reuse-values",
        chart::helm()
    );
    release
        .control
        .attempt(&reusing)
        .assert_fails(1, "--reset-then-reuse-values");
    release.upgrade(PROXY);
    for node in release.nodes {
        node.wait_for(&format!(
            "cmp /proc/$(systemctl show -P MainPID cri-janitor)/exe {}",
            package("linux-*")
        ));
        node.assert_kubelet_uses_proxy();
    }
    release.await_agents();
    release.helm("test cri-janitor");
    release
        .control
        .wait_for(&format!("{BINARY} rollout status | grep 'is done'"));
    assert_eq!(kubelets(), kubelets_before);
    let [parked] = &set_aside(node)[..] else {
        panic!("it was {before:?}")
    };
    assert_eq!(parked["path"], before[0]["path"]);
    assert_eq!(
        node.sh(&format!("cat {}/data/file", parked["path"])),
        "precious"
    );

    node.sh("systemctl stop holder");
    node.wait_for("! cri-janitor quarantine list -o json | grep '\"parked\"'");
    release.control.wait_for("! kubectl get pod parked");
    assert_eq!(node.sh("cat /var/lib/parked/file"), "precious");
}
