//! What another tenant or an ordinary user does on the node must not keep a pod stuck.

use std::process::Command;

use serde_json::json;

use crate::drills::volumes::busy_secret;
use crate::support::shell::{Process, bash};
use crate::support::spec::Spec;
use crate::support::wait::until;
use crate::support::{api, cli};

pub fn odd_pods_and_a_locked_state_folder_stop_no_repair(name: &str) {
    let pod = busy_secret(name);
    // No kubelet runs a mirror, and the finalizer keeps it in the API.
    let forged = json!({
        "annotations": {"kubernetes.io/config.mirror": pod.uid, "cri-janitor/skip": "true"},
        "finalizers": ["example.com/keep"],
    });
    let forged = Spec::empty_dir(&format!("{name}-forged"))
        .set("/metadata", forged)
        .create();
    let endless = Spec::empty_dir(&format!("{name}-endless"))
        .script("trap '' TERM; while :; do sleep 1; done");
    let endless = endless
        .set(
            "/spec",
            json!({"terminationGracePeriodSeconds": 5_000_000_000_u64}),
        )
        .start();
    endless.delete();

    let as_nobody = "exec setpriv --reuid 65534 --regid 65534 --clear-groups";
    pod.sh("chmod 755 /var/lib/cri-janitor");
    let mut lock = bash(&format!(
        "{as_nobody} flock --no-fork /var/lib/cri-janitor sleep 9999"
    ));
    let holder = Process::spawn(&mut lock, "neighbour");
    let is_free = || {
        Command::new("flock")
            .args(["-n", "/var/lib/cri-janitor", "true"])
            .status()
            .unwrap()
            .success()
    };
    until("the state folder is locked", || !is_free());

    pod.delete();
    pod.await_gone();
    assert!(cli::json("status --all-nodes")["pods"].is_array());
    endless.assert_unharmed();

    holder.kill();
    api::patch(&forged.path(), &json!({"metadata": {"finalizers": null}}));
    endless.force_delete();
    endless.running().process.kill();
    endless.await_gone();
}
