//! A node that the oldest supported version has worked on gets the current binary.

use serde_json::Value;

use crate::harness::{BINARY, Host, assert_has, old_binary};
use crate::volumes;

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
    let old = old_binary();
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
    assert_has(&node.sh("cat /run/cri-janitor/service.json"), "04dfa7b");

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
