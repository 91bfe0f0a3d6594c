//! The moments at which the kubelet deletes or starts with no StopPodSandbox or RunPodSandbox just before.

use std::path::Path;
use std::time::Duration;

use k8s_cri::v1::RunPodSandboxRequest;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::drills::empty_dirs::{await_emptying, bind_in_emptydir, nest_bind};
use crate::drills::live::sees;
use crate::drills::volumes::held;
use crate::guards::keeps_its_files;
use crate::support::janitor::{self, PARKED, SOCKET};
use crate::support::pod::{ANY_REASON, Pod};
use crate::support::spec::Spec;
use crate::support::wait::{WATCH, throughout, until};
use crate::support::{cri, node};

/// With no word from the API server no sweep parks anything, so only the guard is tested.
fn serve_without_the_api_server() {
    janitor::start(&["--kubeconfig", "/missing"]);
}

fn is_in_place(pod: &Pod) -> bool {
    node::is_mounted(&pod.volume.join("data"))
}

/// A busy subPath holds the kubelet between its last call and its delete, and the proxy is too slow to look.
pub fn mount_made_just_before_the_delete(name: &str) {
    let spec =
        Spec::empty_dir(name).sub_path("sub").set("/metadata", json!({"annotations": {"cri-janitor/skip": "yes"}}));
    let mut pod = held(spec.start(), |pod| pod.dir.join("volume-subpaths/v/c/0"));
    pod.make_disk();
    pod.delete();
    until("the kubelet tears the pod's other volume down", || pod.succeeds("! ls $DIR/volumes/*projected/*"));
    janitor::proxy().suspend();
    pod.sh("mkdir $VOLUME/data && mount --bind $DISK $VOLUME/data");
    pod.lift_fault();
    await_emptying(&pod);
    until("the kubelet has deleted", || pod.volume.symlink_metadata().is_err() || !pod.disk.join("sub").exists());
    janitor::proxy().signal(Signal::SIGCONT);
    pod.assert_unharmed();
}

pub fn a_healthy_pods_scratch_is_deleted_without_a_word(name: &str) {
    serve_without_the_api_server();
    let mut pod = Spec::empty_dir(name).start();
    pod.sh("echo scratch-of-$POD >$VOLUME/file");
    pod.may_leave("its scratch", |pod| pod.succeeds("grep -rqs scratch-of-$POD /var/lib/kubelet"));
    pod.delete();
    pod.await_gone();
    pod.assert_no_event(ANY_REASON);
    assert!(!janitor::action_log().iter().any(|entry| entry["pod"]["uid"] == pod.uid));
}

pub fn pod_that_never_had_a_sandbox(name: &str) {
    serve_without_the_api_server();
    let pod = Spec::empty_dir(name).waiting_for("/missing").create();
    until("the volume is set up", || pod.dir.join("plugins/kubernetes.io~empty-dir/v/ready").exists());
    keeps_its_files(&nest_bind(pod));
}

pub fn kubelet_restarts_and_only_it_reaches_the_api_server(name: &str) {
    let deleted = nest_bind(Spec::empty_dir(name).script("sleep 9999").start());
    let mut live = bind_in_emptydir(&format!("{name}-live"));
    sees(&mut live, "data/sub/precious");
    node::stop("kubelet");
    serve_without_the_api_server();
    deleted.force_delete();
    node::start_kubelet(SOCKET);
    until("the kubelet is through with the volume", || !deleted.dir.exists() || !deleted.disk.join("sub").exists());
    deleted.assert_unharmed();

    assert!(live.volume.join("data/sub/precious").exists(), "a host agent has lost its way to the live pod's volume");
    live.running().process.kill();
    live.await_restart(1);
    live.assert_unharmed();
    assert!(is_in_place(&live));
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
    let (mut client, config) = (cri::v1(SOCKET), cri::sandbox_config(&pod));
    let start = client.run_pod_sandbox(RunPodSandboxRequest { config, ..Default::default() });
    let cancelled = cri::call(async {
        tokio::select! {
            ended = start => ended,
            () = has_begun => Err(tonic::Status::cancelled("by the test")),
        }
    });
    assert_eq!(cancelled.unwrap_err().message(), "by the test");
    throughout(WATCH / 8, || assert!(is_in_place(&pod), "the volume was parked under a start that may go on"));
    pod.sh("rm /run/delay-$NAME");

    until("a stop parks it", || cri::try_stop_sandbox(SOCKET, &pod.running().sandbox).is_ok() && !is_in_place(&pod));
    cri::create_container_fails_with(SOCKET, &pod);
    assert!(is_in_place(&pod), "a container would start without its volume");
}

/// A mount on one emptyDir's root parks them all. A reboot then ends every mount, and the kubelet makes a new tmpfs.
pub fn node_reboots_with_a_memory_volume_parked(name: &str) {
    let mounts = ["v", "covered", "disk"].map(|name| json!({"name": name, "mountPath": format!("/{name}")}));
    let volumes = json!([
        {"name": "v", "emptyDir": {"medium": "Memory"}}, {"name": "covered", "emptyDir": {}}, {"name": "disk", "emptyDir": {}},
    ]);
    let mut pod =
        Spec::memory(name).set("/spec", json!({"volumes": volumes})).container(json!({"volumeMounts": mounts})).start();
    pod.make_disk();
    pod.sh("mount --bind $DISK $VOLUME/../covered; touch $VOLUME/../disk/kept");
    node::stop("kubelet");
    cri::stop_sandbox(SOCKET, &pod.running().sandbox);
    janitor::stop();
    pod.sh(&format!("umount {PARKED}/$POD*/{{v,covered}} $DIR/volumes/*projected/*; rm -r /run/cri-janitor"));
    janitor::start(&[]);
    node::start_kubelet(SOCKET);
    pod.await_restart(1);
    assert_eq!(pod.sh("kubectl exec $NAME -- stat -fc %T /v"), "tmpfs");
    pod.sh("kubectl exec $NAME -- test -e /disk/kept");
    pod.delete();
    pod.await_gone();
}
