//! The proxy, the kubelet, the runtime and the API server go away at bad moments.

use k8s_cri::v1::VersionRequest;

use crate::drills::empty_dirs::{bind_in_emptydir, immutable_file, nest_bind};
use crate::drills::live::sees;
use crate::drills::{held, runtime, volumes};
use crate::support::janitor::{self, PARKED, SOCKET};
use crate::support::pod::Pod;
use crate::support::spec::Spec;
use crate::support::wait::{WATCH, throughout, until};
use crate::support::{cri, node};

fn is_parked(pod: &Pod) -> bool {
    node::mounts_with(&pod.uid)
        .iter()
        .any(|mount| mount.contains(PARKED))
}

pub fn stuck_before_the_proxy_started(name: &str) {
    janitor::stay_out();
    let plants = [volumes::busy_secret, immutable_file, runtime::busy_rootfs];
    let pods: Vec<_> = plants
        .iter()
        .enumerate()
        .map(|(number, plant)| plant(&format!("{name}-{number}")))
        .collect();
    pods.iter().for_each(Pod::delete);
    throughout(WATCH / 2, || {
        assert!(
            pods.iter().all(|pod| pod.object().is_some()),
            "a pod went by itself"
        )
    });
    // The kubelet stays on containerd, so no call tells the proxy of these pods.
    janitor::start(&[]);
    pods.iter().for_each(Pod::await_gone);
}

/// The new proxy has not heard of the pod when the kubelet empties its volumes.
pub fn deleted_while_both_are_down(name: &str) {
    let pod = nest_bind(Spec::empty_dir(name).script("sleep 9999").start());
    node::stop("kubelet");
    janitor::stop();
    janitor::kill_gates();
    pod.force_delete();
    janitor::start(&[]);
    node::start_kubelet(SOCKET);
    pod.await_gone();
}

pub fn killed_while_a_live_pod_is_parked(name: &str) {
    let mut pod = bind_in_emptydir(name);
    pod.sh("touch $VOLUME/scratch");
    sees(&mut pod, "scratch");
    sees(&mut pod, "data/sub/precious");
    // With no kubelet to start the next sandbox, the volume stays parked.
    node::stop("kubelet");
    cri::stop_sandbox(SOCKET, &pod.running().sandbox);
    assert!(is_parked(&pod), "{:#?}", node::mounts_with(&pod.uid));
    janitor::kill();
    janitor::start(&[]);
    node::start_kubelet(SOCKET);
    pod.await_restart(1);
    pod.assert_unharmed();
    assert!(!is_parked(&pod));
}

pub fn killed_while_a_deleted_pod_is_parked(name: &str) {
    let mut pod = held::busy_disk_in_emptydir(name);
    pod.delete();
    until("the volume is parked", || is_parked(&pod));
    janitor::kill();
    janitor::start(&[]);
    throughout(WATCH / 2, || pod.assert_unharmed());
    pod.lift_fault();
    pod.await_gone();
}

pub fn runtime_restarts(name: &str) {
    let bystander = Spec::secret(&format!("{name}-bystander")).start();
    let pod = nest_bind(runtime::busy_rootfs(name));
    let mut client = cri::v1(SOCKET);
    node::stop(node::runtime_service());
    let refusal = cri::call(client.version(VersionRequest::default())).unwrap_err();
    assert_eq!(refusal.code(), tonic::Code::Unavailable, "{refusal:?}");
    pod.delete();
    // An unreachable runtime lists no sandbox, which must not make a running pod look finished.
    let mounts = node::mounts_with(&pod.uid);
    throughout(WATCH / 2, || {
        assert_eq!(node::mounts_with(&pod.uid), mounts)
    });
    node::start(node::runtime_service());
    pod.await_gone();
    assert!(bystander.running().process.is_alive() && node::is_mounted(&bystander.running().netns));
    assert_eq!(bystander.restarts(), 0);
}

/// The API server restarts and no longer accepts the certificate that the proxy started with.
pub fn client_certificate_rotates(name: &str) {
    let pod = volumes::busy_secret(name);
    pod.sh("nodectl rotate");
    pod.delete();
    pod.await_gone();
    pod.await_event(&["Repaired"], &pod.blamed);
}
