//! What `explain` takes from systemd: the kubelet's journal, and the unit that a next step names.

use serde_json::{Value, json};

use crate::harness::{BINARY, Host, eventually};

pub fn the_journal_is_read_and_the_named_restart_ends_a_hook(node: Host) {
    let name = "sleeps-in-its-hook";
    let control = node.cluster.control();
    let hook = json!({"lifecycle": {"preStop": {"sleep": {"seconds": 3000}}}});
    node.cluster.start_pod(
        name,
        node.name,
        json!({"terminationGracePeriodSeconds": 3600}),
        hook,
    );
    control.sh(&format!(
        "kubectl delete pod {name} --wait=false; sleep 2; kubectl delete pod {name} --wait=false --grace-period=1"
    ));
    let mut bundle = Value::Null;
    eventually("the hook is named, and the journal read", || {
        bundle = serde_json::from_str(
            &node
                .attempt(&format!("{BINARY} explain {name} --bundle=-"))
                .stdout,
        )
        .unwrap();
        bundle["explain"]["cause"] == "lifecycle-hook"
            && bundle["pod"]["kubelet_errors"]["Is"].is_array()
    });
    assert_eq!(
        bundle["explain"]["findings"][0]["command"],
        "systemctl restart kubelet.service"
    );
    node.sh("systemctl restart kubelet.service");
    control.wait_for(&format!("! kubectl get pod {name}"));
}
