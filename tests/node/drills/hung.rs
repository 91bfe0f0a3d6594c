//! Hangs that only a kill or an abort ends.

use std::process::Command;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, thread};

use super::volumes::{fuse_daemon, held};
use super::{Drill, drills};
use crate::support::csi::Backing;
use crate::support::pod::Pod;
use crate::support::shell::Process;
use crate::support::spec::Spec;
use crate::support::wait::until;

pub const ALL: &[Drill] = drills! {
    Forced: hung_shim, lost_process, hung_fuse_volume, hung_fuse_with_reader;
};

pub fn hung_shim(name: &str) -> Pod {
    let mut pod = Spec::secret(name).start();
    let shim = pod.running().shim;
    shim.suspend();
    pod.blamed.push(shim.to_string());
    let process = pod.running().process;
    let outlived = Arc::new(AtomicBool::new(false));
    let seen = outlived.clone();
    thread::spawn(move || {
        while shim.is_alive() {
            thread::sleep(Duration::from_millis(20));
        }
        // A process that is exiting has no program any more.
        seen.store(
            fs::read_link(format!("/proc/{process}/exe")).is_ok(),
            Ordering::Relaxed,
        );
    });
    pod.requires("the shim was killed before the pod's process", move |_| {
        !outlived.load(Ordering::Relaxed)
    });
    pod.requires("UNSAFE: killed unforced", |pod| {
        pod.running().shim.is_alive() && pod.running().process.is_alive()
    });
    pod
}

/// CRI-O stops a container through runc, not through its conmon. So the pod goes, and the conmon is a leftover.
pub fn goes_without_its_conmon(mut pod: Pod) {
    until("the pod leaves Terminating", || pod.object().is_none());
    pod.allow_force();
    pod.await_gone();
}

/// A cancelled start leaves its `runc init` like this. The kubelet kills it only once the busy volume is unmounted.
fn lost_process(name: &str) -> Pod {
    let mut pod = held(Spec::secret(name).start(), |pod| pod.volume.join("key"));
    let lost = Process::spawn(Command::new("sleep").arg("infinity"), "holders");
    pod.sh(&format!(
        "cd /sys/fs/cgroup; [ ! -d freezer ] || cd freezer; mkdir .$CGROUP/lost; echo {lost} >.$CGROUP/lost/cgroup.procs"
    ));
    pod.blamed = vec![lost.to_string()];
    pod.requires("UNSAFE: killed unforced", move |_| lost.is_alive());
    pod.may_leave("the lost process", move |_| lost.is_alive());
    pod
}

/// Behaves like a hard NFS mount whose server is gone: every stat blocks.
fn hung_fuse_volume(name: &str) -> Pod {
    hang_fuse(Spec::csi(name, Backing::Fuse).start())
}

/// Closing the file blocks uninterruptibly, so the pod's process outlives SIGKILL.
fn hung_fuse_with_reader(name: &str) -> Pod {
    let mut pod = Spec::csi(name, Backing::Fuse)
        .script("exec 3>/v/log; exec /bin/sleep 9999")
        .start();
    let reader = pod.running().process;
    until("the file is open", || {
        pod.succeeds("grep -x sleep /proc/$PID/comm")
    });
    pod.blamed
        .extend([reader.to_string(), "request_wait_answer".into()]);
    hang_fuse(pod)
}

fn hang_fuse(mut pod: Pod) -> Pod {
    let daemon = fuse_daemon(&pod);
    daemon.suspend();
    pod.requires(
        "the FUSE daemon, which is not the pod's, was killed",
        move |_| daemon.is_alive(),
    );
    // On an aborted connection a stat fails at once.
    pod.requires("UNSAFE: aborted unforced", |pod| {
        pod.succeeds("timeout 1 stat $VOLUME/sub || test $? = 124")
    });
    pod
}
