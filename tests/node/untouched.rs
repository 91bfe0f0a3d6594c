//! Pods that look finished from one angle, and must be left alone.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::drills::empty_dirs::nest_bind;
use crate::drills::live::{restart_sandbox, sees};
use crate::drills::volumes::busy_secret;
use crate::support::pod::Pod;
use crate::support::shell::sh;
use crate::support::spec::Spec;
use crate::support::wait::{WATCH, throughout, until};
use crate::support::{api, cri, janitor, node};

const MANIFESTS: &str = "/etc/kubernetes/manifests";
const UUID_SET_BY_HAND: &str = "11111111-1111-4111-8111-111111111111";

/// A pod with a volume mounted and busy, and no sandbox or process, as a finished pod has. It starts once its gate,
/// a folder of the host, exists.
struct Waiting {
    pod: Pod,
    mounts: Vec<String>,
}

fn gate(name: &str) -> String {
    format!("/run/gate-of-{name}")
}

impl Waiting {
    fn spec(name: &str) -> Spec {
        Spec::memory(name)
            .waiting_for(&gate(name))
            .set("/spec", json!({"automountServiceAccountToken": false}))
    }

    fn new(pod: Pod) -> Self {
        until("the volume is mounted", || node::is_mounted(&pod.volume));
        let mut pod = nest_bind(pod);
        pod.sh("touch $VOLUME/precious");
        pod.hold(pod.volume.join("precious"));
        Self {
            mounts: node::mounts_with(&pod.uid),
            pod,
        }
    }

    fn create(name: &str) -> Self {
        Self::new(Self::spec(name).create())
    }

    #[track_caller]
    fn assert_untouched(&self) {
        assert_eq!(node::mounts_with(&self.pod.uid), self.mounts);
        self.pod.assert_unharmed();
    }
}

/// A static pod's UID is in the API only as an annotation of its mirror pod.
fn start_static_pod(name: &str, namespace: &str, uid: &str, folder: &str) -> Waiting {
    let spec = Waiting::spec(name)
        .script("test -e /v/precious -a -e /v/data/sub/precious && touch /gate/seen; sleep 9999");
    let spec = spec.set("/metadata", json!({"namespace": namespace, "uid": uid}));
    fs::write(
        format!("/etc/kubernetes/{name}.json"),
        spec.manifest.to_string(),
    )
    .unwrap();
    sh(&format!("mv /etc/kubernetes/{name}.json {folder}/"));
    Waiting::new(spec.with_uid(uid))
}

fn static_pod(name: &str, namespace: &str, uid: &str, folder: &str) {
    let waiting = start_static_pod(name, namespace, uid, folder);
    throughout(WATCH, || waiting.assert_untouched());
    fs::create_dir(gate(name)).unwrap();
    until("the pod starts and sees its files", || {
        Path::new(&gate(name)).join("seen").exists()
    });
}

pub fn static_pod_before_its_start(name: &str) {
    static_pod(
        name,
        "default",
        &format!("{:032x}", fastrand::u128(..)),
        MANIFESTS,
    );
}

/// The namespace does not exist, so the kubelet cannot make the mirror pod.
pub fn static_pod_with_no_mirror(name: &str) {
    static_pod(
        name,
        "missing",
        &format!("{:032x}", fastrand::u128(..)),
        MANIFESTS,
    );
}

/// Only its manifest tells it from a deleted pod.
pub fn start_static_pod_with_no_mirror(name: &str) -> Pod {
    start_static_pod(name, "missing", UUID_SET_BY_HAND, MANIFESTS).pod
}

pub fn static_pod_from_a_folder_that_only_a_flag_names(name: &str) {
    sh(&format!(
        "mkdir /run/manifests; nodectl start kubelet unix://{} --pod-manifest-path /run/manifests",
        janitor::SOCKET
    ));
    static_pod(name, "missing", UUID_SET_BY_HAND, "/run/manifests");
}

/// The collector sends StopPodSandbox and RemovePodSandbox with the UID of a pod that runs.
pub fn old_sandbox_is_collected(name: &str) {
    let mut pod = nest_bind(Spec::memory(name).start());
    pod.hold(pod.volume.clone());
    sees(&mut pod, "data/sub/precious");
    let old = pod.running().sandbox.clone();
    assert!(cri::lists_sandbox(&old));
    restart_sandbox(&pod);
    let mounts = node::mounts_with(&pod.uid);
    // The kubelet keeps one dead container, and with it its sandbox.
    pod.await_ready();
    pod.running().process.kill();
    pod.await_restart(2);
    until("the old sandbox is collected", || {
        assert_eq!(node::mounts_with(&pod.uid), mounts);
        !cri::lists_sandbox(&old)
    });
    throughout(WATCH / 4, || {
        assert_eq!(node::mounts_with(&pod.uid), mounts)
    });
    assert_eq!(pod.restarts(), 2);
    pod.assert_unharmed();
}

pub fn api_server_is_down(name: &str) {
    let waiting = Waiting::create(name);
    let spec = Spec::empty_dir(&format!("{name}-restarting"))
        .script("echo >>/v/data/starts; sleep 9999 & wait");
    let restarting = nest_bind(
        spec.set("/spec", json!({"automountServiceAccountToken": false}))
            .start(),
    );
    node::stop("apiserver");
    janitor::start(&[]);
    // The relay and the guard go on: the sandbox is stopped, parked, put back and made anew.
    restarting.running().end_sandbox();
    throughout(WATCH, || waiting.assert_untouched());
    until("the pod restarts on its volume", || {
        restarting.disk.join("starts").exists()
    });
    restarting.assert_unharmed();

    node::start("apiserver");
    // That spares the wait for the kubelet's own back-off.
    node::start_kubelet(janitor::SOCKET);
    let stuck = busy_secret(&format!("{name}-stuck"));
    stuck.delete();
    stuck.await_gone();
    waiting.assert_untouched();
}

/// A kubelet that connects makes the proxy park the pods that the API server lacks, so one is restarted too.
fn serve_under_another_name(name: &str, flags: &[&str]) {
    let waiting = Waiting::create(name);
    let running = nest_bind(Spec::empty_dir(&format!("{name}-running")).start());
    let mounts = node::mounts_with(running.volume.to_str().unwrap());
    janitor::start(flags);
    node::start_kubelet(janitor::SOCKET);
    throughout(WATCH, || {
        waiting.assert_untouched();
        assert_eq!(node::mounts_with(running.volume.to_str().unwrap()), mounts);
    });
    assert!(running.running().process.is_alive());
    running.assert_unharmed();
}

/// The kubelet's credentials are refused for another node's pods.
pub fn wrong_node_name(name: &str) {
    serve_under_another_name(name, &["--node-name", "typo"]);
}

/// With wider credentials the list succeeds, and is empty.
pub fn name_of_another_node(name: &str) {
    api::create("/api/v1/nodes", &json!({"metadata": {"name": "other"}}));
    serve_under_another_name(
        name,
        &[
            "--node-name",
            "other",
            "--kubeconfig",
            "/etc/kubernetes/admin.conf",
        ],
    );
}
