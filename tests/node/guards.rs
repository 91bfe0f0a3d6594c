//! What the proxy refuses to do, and what it still does when it cannot repair.

use std::process::Command;

use k8s_cri::v1::{PodSandboxConfig, PodSandboxMetadata, RunPodSandboxRequest};

use crate::drills::volumes::{busy_secret, held};
use crate::relaying::pod_starts_and_goes;
use crate::support::janitor::{self, SOCKET};
use crate::support::pod::Pod;
use crate::support::spec::Spec;
use crate::support::wait::{WATCH, throughout, until};
use crate::support::{api, cli, cri, node};

/// With no kubelet, so that nothing follows the stop.
fn stop_sandbox(pod: &Pod) {
    node::stop("kubelet");
    cri::stop_sandbox(SOCKET, &pod.running().sandbox);
}

/// The mount table from before the stop does not show it.
pub fn mount_made_during_the_stop_is_parked(name: &str) {
    node::chain_obstructive_cni_plugin();
    let mut pod = Spec::empty_dir(name).start();
    pod.make_disk();
    pod.sh(r#"echo "mkdir $VOLUME/data && mount --bind $DISK $VOLUME/data" >/run/on-del-$SANDBOX"#);
    stop_sandbox(&pod);
    assert_eq!(janitor::set_aside(janitor::PARKED, &pod.uid).len(), 1);
    pod.assert_unharmed();
}

/// A rename brings no new mount, so only the time that the stop took tells that the table is out of date.
pub fn mount_moved_in_during_a_slow_stop_is_parked(name: &str) {
    node::chain_obstructive_cni_plugin();
    let mut pod = Spec::empty_dir(name).start();
    pod.make_disk();
    pod.sh(r#"mount --mkdir --bind $DISK $DIR/elsewhere/data
              echo "sleep 2; mv $DIR/elsewhere $VOLUME/" >/run/on-del-$SANDBOX"#);
    stop_sandbox(&pod);
    assert_eq!(janitor::set_aside(janitor::PARKED, &pod.uid).len(), 1);
    pod.assert_unharmed();
}

/// Its containers would write to the node's disk.
pub fn no_start_on_a_volume_that_a_repair_unmounted(name: &str) {
    let pod = held(Spec::memory(name).start(), |pod| pod.volume.clone());
    stop_sandbox(&pod);
    pod.delete();
    until("the volume is unmounted", || !node::is_mounted(&pod.volume));

    let metadata =
        PodSandboxMetadata { name: name.into(), namespace: "default".into(), uid: pod.uid.clone(), attempt: 1 };
    let config = Some(PodSandboxConfig { metadata: Some(metadata), ..Default::default() });
    let start = cri::call(cri::v1(SOCKET).run_pod_sandbox(RunPodSandboxRequest { config, ..Default::default() }));
    let refusal = start.expect_err("the pod started on a bare folder");
    assert!(refusal.message().contains("was unmounted when this pod had finished"), "{refusal:?}");
    node::start_kubelet(SOCKET);
    until("the pod is deleted", || pod.object().is_none());
}

/// An unmount there would succeed, and leave the host's mount as it was.
pub fn only_relays_in_a_mount_namespace_of_its_own(name: &str) {
    janitor::start_as(Command::new("unshare").args(["-m", "--propagation", "slave", "cri-janitor", "serve"]));
    let mut pod = busy_secret(name);
    pod.delete();
    until("an event says so", || api::janitor_events().iter().any(|event| event.reason == "RelayOnly"));
    assert_eq!(cli::metric("relay_only"), 1.0);
    until("the kubelet has tried", || !pod.dir.join("plugins/kubernetes.io~empty-dir/wrapped_v").exists());
    throughout(WATCH / 4, || assert!(!janitor::action_log().iter().any(|entry| entry["pod"]["uid"] == pod.uid)));
    pod.lift_fault();
    pod.await_gone();
}

pub fn relays_when_no_look_succeeds(name: &str) {
    janitor::start(&["--kubelet-root", "/missing"]);
    pod_starts_and_goes(name);
    assert!(node::log("janitor").contains("find the kubelet's root /missing"));
}
