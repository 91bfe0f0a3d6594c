//! The proxy at awkward moments: a busy lock, a start that is cut off, a boot.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use k8s_cri::v1::RunPodSandboxRequest;
use serde_json::json;

use crate::drills::empty_dirs::bind_in_emptydir;
use crate::drills::volumes::busy_secret;
use crate::guards::keeps_its_files;
use crate::support::janitor::{self, PARKED, SOCKET};
use crate::support::pod::Pod;
use crate::support::shell::sh;
use crate::support::spec::Spec;
use crate::support::wait::{WATCH, throughout, until};
use crate::support::{cri, node};

fn is_in_place(pod: &Pod) -> bool {
    node::is_mounted(&pod.volume.join("data"))
}

/// As when a worker is slow, or a sweep waits for its log to reach the disk.
pub fn the_stop_parks_though_the_pods_lock_is_busy(name: &str) {
    janitor::start_without_a_gate(&[]);
    let pod = bind_in_emptydir(name);
    let lock = File::open(format!("/run/cri-janitor/locks/{}", pod.uid)).unwrap();
    lock.lock().unwrap();
    keeps_its_files(&pod);
    drop(lock);
    pod.await_gone();
}

/// At boot the proxy starts first. On EKS the node's name is then known only to the kubelet that is yet to start.
pub fn the_proxy_follows_a_kubelet_that_starts_later(name: &str) {
    let pod = busy_secret(name);
    node::stop("kubelet");
    sh("hostname ip-10-0-0-1");
    let _renamed = scopeguard::guard((), |()| drop(sh("hostname node")));
    janitor::start(&[]);
    sh(&format!(
        "nodectl start kubelet unix://{SOCKET} --hostname-override node"
    ));
    pod.delete();
    pod.await_gone();
    pod.await_event(&["Repaired"], &pod.blamed);
}

/// The runtime may finish the sandbox, and the kubelet then starts containers in it with no further RunPodSandbox.
pub fn start_is_cancelled(name: &str) {
    node::chain_obstructive_cni_plugin();
    let pod = bind_in_emptydir(name);
    node::stop("kubelet");
    cri::stop_sandbox(SOCKET, &pod.running().sandbox);
    pod.sh("touch /run/delay-$NAME");
    let has_begun = async {
        while !Path::new(&format!("/run/delay-{name}.seen")).exists() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    let mut client = cri::v1(SOCKET);
    let config = cri::sandbox_config(&pod);
    let start = client.run_pod_sandbox(RunPodSandboxRequest {
        config,
        ..Default::default()
    });
    let cancelled = cri::call(async {
        tokio::select! {
            ended = start => ended,
            () = has_begun => Err(tonic::Status::cancelled("by the test")),
        }
    });
    assert_eq!(cancelled.unwrap_err().message(), "by the test");
    throughout(WATCH / 8, || {
        assert!(
            is_in_place(&pod),
            "the volume was parked under a start that may go on"
        )
    });
    pod.sh("rm /run/delay-$NAME");

    until("a stop parks it", || {
        cri::try_stop_sandbox(SOCKET, &pod.running().sandbox).is_ok() && !is_in_place(&pod)
    });
    cri::create_container_fails_with(SOCKET, &pod);
    assert!(
        is_in_place(&pod),
        "a container would start without its volume"
    );
}

/// A mount on one emptyDir's root parks them all. A reboot then ends every mount, and the kubelet makes a new tmpfs.
pub fn node_reboots_with_a_memory_volume_parked(name: &str) {
    let mounts =
        ["v", "covered", "disk"].map(|name| json!({"name": name, "mountPath": format!("/{name}")}));
    let volumes = json!([
        {"name": "v", "emptyDir": {"medium": "Memory"}}, {"name": "covered", "emptyDir": {}}, {"name": "disk", "emptyDir": {}},
    ]);
    let mut pod = Spec::memory(name)
        .set("/spec", json!({"volumes": volumes}))
        .container(json!({"volumeMounts": mounts}))
        .start();
    pod.make_disk();
    pod.sh("mount --bind $DISK $VOLUME/../covered; touch $VOLUME/../disk/kept");
    node::stop("kubelet");
    cri::stop_sandbox(SOCKET, &pod.running().sandbox);
    janitor::stop();
    pod.sh(&format!(
        "umount {PARKED}/$POD*/{{v,covered}} $DIR/volumes/*projected/*; rm -r /run/cri-janitor"
    ));
    janitor::start(&[]);
    node::start_kubelet(SOCKET);
    pod.await_restart(1);
    assert_eq!(pod.sh("kubectl exec $NAME -- stat -fc %T /v"), "tmpfs");
    pod.sh("kubectl exec $NAME -- test -e /disk/kept");
    pod.delete();
    pod.await_gone();
}
