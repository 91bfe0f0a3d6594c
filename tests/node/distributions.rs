//! The agent, with no flags, on nodes that are not laid out as kubeadm does it.

use nix::sys::signal::Signal;

use crate::drills::empty_dirs::bind_in_emptydir;
use crate::drills::volumes::busy_secret;
use crate::support::shell::sh;
use crate::support::spec::Spec;
use crate::support::wait::until;
use crate::support::{cli, janitor, node};

const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";

/// Has the node start `program` through a script. `$REAL` is the program itself.
fn wrap(program: &str, script: &str) {
    sh(&format!(
        "rm -f $NODE_DIR/bin/{program}; real=$(type -P {program})
         printf '#!/bin/sh\\nREAL=%s\\n%s\\n' $real '{script}' >$NODE_DIR/bin/{program}; chmod +x $NODE_DIR/bin/{program}"
    ));
}

/// Restarts the kubelet under another name, with its kubeconfig where only its flags tell.
fn run_kubelet_as(name: &str, flags: &str) {
    node::stop("kubelet");
    sh(&format!("mv {KUBECONFIG} /run/moved.conf"));
    let script = format!(
        r#"ln -sf $REAL /run/{name}; exec /run/{name} "$@" --kubeconfig /run/moved.conf {flags}"#
    );
    wrap("kubelet", &script);
    node::start_kubelet(node::runtime_socket());
}

fn restore_the_kubelet() {
    janitor::end_agent(Signal::SIGTERM);
    node::stop("kubelet");
    sh(&format!(
        "mv /run/moved.conf {KUBECONFIG}; rm $NODE_DIR/bin/kubelet"
    ));
}

fn the_agent_guards_and_frees(name: &str) {
    janitor::start_agent(&[]);
    janitor::await_ready_agent();
    for pod in [bind_in_emptydir(name), busy_secret(&format!("{name}-busy"))] {
        pod.delete();
        pod.await_gone();
    }
}

/// A script stands in for `kubelite`, beside a real kubelet that only it describes.
pub fn microk8s(name: &str) {
    run_kubelet_as("kubelite-part", "");
    sh(
        r#"printf '%s\n' '--kubeconfig=${SNAP_DATA}/moved.conf' >/run/kubelet-args
          ln -sf /bin/bash /run/kubelite
          SNAP_DATA=/run setsid /run/kubelite -c 'while [ -e /run/kubelet-args ]; do sleep 1; done' \
            --kubelet-args-file=/run/kubelet-args </dev/null >/dev/null 2>&1 &"#,
    );
    the_agent_guards_and_frees(name);
    sh("rm /run/kubelet-args");
    restore_the_kubelet();
}

/// k0s gives the kubelet folders of its own, through ordinary flags.
pub fn k0s(name: &str) {
    run_kubelet_as("kubelet", "--hostname-override node");
    the_agent_guards_and_frees(name);
    restore_the_kubelet();
}

/// Its gate would not hold that kubelet, though all else works.
pub fn it_is_not_ready_beside_an_unknown_kubelet(_: &str) {
    run_kubelet_as("unknown", "");
    janitor::start_agent(&["--kubeconfig", "/run/moved.conf"]);
    until("the agent has read the node", || {
        cli::http_get("/readyz").0 != 0 && cli::metric("api_server_reachable") == 1.0
    });
    until("it says why it is not ready", || {
        let (status, reason) = cli::http_get("/readyz");
        status == 503 && reason.contains("no kubelet")
    });
    restore_the_kubelet();
}

/// As CRI-O's `kubens` does it, which hides the pods' mounts from PID 1. The node stays that way.
pub fn kubelet_and_runtime_share_a_mount_namespace(name: &str) {
    const INSIDE: &str = "nsenter --mount=/run/kubens/mnt";
    node::stop("kubelet");
    node::stop("containerd");
    sh(
        "mount --mkdir -t tmpfs --make-private tmpfs /run/kubens; touch /run/kubens/mnt
        taskset -c 0 unshare --mount=/run/kubens/mnt --propagation slave mount --make-rshared /",
    );
    for program in ["kubelet", "containerd"] {
        wrap(program, &format!(r#"exec {INSIDE} $REAL "$@""#));
    }
    node::start("containerd");
    node::start_kubelet(node::runtime_socket());
    janitor::start_agent_as_in_a_pod();
    janitor::await_ready_agent();
    let mut pod = Spec::empty_dir(name).create();
    until("the pod has its volume", || pod.volume.exists());
    pod.make_disk();
    pod.sh(&format!("{INSIDE} mount --mkdir --bind $DISK $VOLUME/data"));
    pod.delete();
    pod.await_event(&["Repaired"], &["unmount"]);
    pod.await_gone();
}
