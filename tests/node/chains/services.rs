//! Faults of the kubelet, the runtime or a driver, which hold up every pod.

use nix::sys::signal::Signal;

use super::processes::{bystander, lock_holder};
use super::{goes_as_advised, stays};
use crate::support::csi::{self, Backing};
use crate::support::shell::{Process, sh};
use crate::support::spec::Spec;
use crate::support::wait::until;
use crate::support::{cli, node};

/// aws-fsx-csi-driver#495, where the whole driver hangs.
pub fn driver_hangs(name: &str) {
    let pod = Spec::csi(name, Backing::Bind).start();
    let driver = Process(
        sh(&format!("pgrep -f -- '{}$'", csi::ROLE))
            .parse()
            .unwrap(),
    );
    driver.suspend();
    let _resume = scopeguard::guard((), |()| driver.signal(Signal::SIGCONT));
    goes_as_advised(pod, "blocking-process", &[&driver.to_string()]);
}

/// kubernetes#135711: a corrupt checkpoint ends each start.
pub fn kubelet_fails_in_a_loop(name: &str) {
    let mut pod = Spec::secret(name).start();
    let endpoint = node::kubelet_endpoint();
    let kubelet = sh("tr '\\0' ' ' </proc/$(cat /run/kubelet.pid)/cmdline");
    node::stop("kubelet");
    let checkpoint = "/var/lib/kubelet/cpu_manager_state";
    sh(&format!("echo broken >{checkpoint}"));
    let restarts = format!(
        "cd /run/services; until [ -e /run/$NAME.end ]; do {kubelet} 2>>/var/log/kubelet.log || sleep 3; done"
    );
    let restarts = bystander(&mut pod, &restarts);
    stays(&pod, "kubelet-down", &[checkpoint]);
    cli::await_finding(
        &format!("explain {name}"),
        "kubelet-down",
        "fails each time",
    );
    pod.holders.clear();
    pod.sh("touch /run/$NAME.end");
    until("the loop ends", || !restarts.is_alive());
    sh(&format!("rm {checkpoint}"));
    node::start_kubelet(&endpoint);
    pod.await_gone();
}

/// moby#19659: the daemon hangs under a debugger. No pod can be read then, so the error must say why.
pub fn runtime_is_stopped(name: &str) {
    let pod = Spec::secret(name).start();
    let runtime = Process::from_file("/run/containerd.pid");
    runtime.suspend();
    pod.delete();
    let error = cli::run(&format!("explain {name}")).stderr;
    runtime.signal(Signal::SIGCONT);
    assert!(
        error.contains(&format!("PID {runtime} (containerd) is stopped")),
        "{error}"
    );
    pod.await_gone();
}

/// containernetworking/plugins#561
pub fn ipam_lock_held(name: &str) {
    let mut pod = Spec::secret(name).start();
    let lock = "/var/lib/cni/networks/pods/lock";
    let holder = lock_holder(&mut pod, lock);
    goes_as_advised(
        pod,
        "blocking-process",
        &[&holder.to_string(), "host-local"],
    );
}

/// containerd#7247. The runtime's root stays on the small disk.
pub fn runtime_disk_full(name: &str) {
    let root = "/var/lib/containerd";
    node::stop("containerd");
    sh(&format!(
        "cp -a {root} {root}.copy; mount -t tmpfs -o size=64M small {root}; cp -a {root}.copy/. {root}"
    ));
    node::start("containerd");
    let pod = Spec::secret(name).start();
    assert!(!pod.succeeds(&format!("head -c 65M /dev/zero >{root}/filler")));
    let command = stays(&pod, "full-disk", &[root, "no space left"]);
    assert!(sh(&command).contains(root));
    sh(&format!("rm {root}/filler"));
    pod.await_gone();
}
