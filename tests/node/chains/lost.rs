//! The runtime's record and the kernel disagree.

use std::process::Command;

use crate::support::pod::Pod;
use crate::support::shell::Process;
use crate::support::spec::Spec;
use crate::support::wait::until;

fn goes_once_runc_has_forgotten_it(pod: Pod) {
    let container = &pod.running().container;
    pod.sh(&format!(
        "cd /run/containerd/runc/k8s.io; rm -r $SANDBOX {container}"
    ));
    pod.delete();
    pod.await_gone();
    pod.await_event(
        &["Repaired"],
        &[&pod.running().process.to_string(), "lost its record"],
    );
}

/// nvidia-container-toolkit#1754
pub fn runtime_state_lost(name: &str) {
    goes_once_runc_has_forgotten_it(Spec::secret(name).start());
}

/// containerd#4016, with the processes of a pod in the host's PID namespace moved out of its cgroups.
pub fn state_lost_outside_its_cgroups(name: &str) {
    let spec = Spec::secret(name).set("/spec", serde_json::json!({"hostPID": true}));
    let mut pod = spec.start();
    until("it has a child", || pod.succeeds("pgrep -P $PID"));
    let child = Process(pod.sh("pgrep -P $PID").parse().unwrap());
    // Entering its namespaces does not make a process the pod's.
    super::processes::bystander(&mut pod, "exec nsenter -t $PID -m -n sleep 600");
    pod.sh(&format!(
        "for list in $(ls /sys/fs/cgroup/*/cgroup.procs | grep -v kubepods); do
           for pid in $PID {child}; do echo $pid >$list; done
         done; ! grep pod /proc/$PID/cgroup /proc/{child}/cgroup"
    ));
    pod.may_leave("the child", move |_| child.is_alive());
    goes_once_runc_has_forgotten_it(pod);
}

/// A start that is cut off leaves one. While it is there, the busy volume may not be repaired.
pub fn runc_init_is_left(name: &str) {
    let mut pod = Spec::secret(name).start();
    pod.hold(pod.volume.join("key"));
    let program = "/var/lib/runc:[2:INIT]";
    pod.sh(&format!("cp $(type -P sleep) '{program}'"));
    let init = Process::spawn(Command::new(program).arg("infinity"), "holders");
    pod.sh(&format!(
        "cd /sys/fs/cgroup; [ ! -d freezer ] || cd freezer; mkdir .$CGROUP/lost; echo {init} >.$CGROUP/lost/cgroup.procs"
    ));
    pod.delete();
    pod.await_gone();
    pod.await_event(&["Repaired"], &[&init.to_string(), "never started"]);
}
