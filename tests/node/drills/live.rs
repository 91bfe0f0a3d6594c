//! Pods that live on. The kubelet sends StopPodSandbox and RemovePodSandbox for these too.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use serde_json::json;

use super::empty_dirs::{nest_bind, nest_busy_disk};
use super::{Drill, drills};
use crate::support::csi::Backing;
use crate::support::pod::Pod;
use crate::support::spec::Spec;
use crate::support::wait::until;

pub const ALL: &[Drill] = drills! {
    Lives: sandbox_restart, sandbox_restart_nested, sandbox_restart_with_writer, crash_with_busy_rootfs,
        hung_shim_of_live_pod, busy_but_running, frozen_but_running;
};

/// Ends the sandbox, and waits until the kubelet has made another.
pub fn restart_sandbox(pod: &Pod) {
    pod.running().end_sandbox();
    pod.await_restart(1);
}

/// Expects the container that runs at the end to see that file of its volume.
pub fn sees(pod: &mut Pod, file: &'static str) {
    pod.requires(
        &format!("DATA LOST: the container sees no {file}"),
        move |pod| pod.succeeds(&format!("kubectl exec $NAME -- test -e /v/{file}")),
    );
}

fn gets_no_event(pod: &mut Pod) {
    // In the soak a restart can cut the pod's start off, and what that leaves is rightly repaired.
    let before = pod.events().len();
    pod.requires("a pod that is not stuck got an event", move |pod| {
        pod.events().len() == before
    });
}

fn sandbox_restart(name: &str) -> Pod {
    let mut pod = Spec::memory(name).start();
    pod.sh("touch $VOLUME/precious");
    sees(&mut pod, "precious");
    restart_sandbox(&pod);
    pod
}

fn sandbox_restart_nested(name: &str) -> Pod {
    let mut pod = nest_busy_disk(Spec::empty_dir(name).start());
    sees(&mut pod, "data/sub/precious");
    restart_sandbox(&pod);
    pod
}

/// An agent of the host writes by path throughout. A write may fail, but none that succeeded may vanish.
fn sandbox_restart_with_writer(name: &str) -> Pod {
    let mut pod = nest_bind(Spec::empty_dir(name).start());
    let data = pod.volume.join("data");
    let done = AtomicBool::new(false);
    let write = |file: &String| {
        thread::sleep(Duration::from_millis(10));
        fs::write(data.join(file), "").is_ok()
    };
    let written: Vec<_> = thread::scope(|scope| {
        let files = (0..20_000)
            .take_while(|_| !done.load(Ordering::Relaxed))
            .map(|number| number.to_string());
        let writer = scope.spawn(|| files.filter(write).collect());
        until("the agent writes", || data.join("0").exists());
        restart_sandbox(&pod);
        done.store(true, Ordering::Relaxed);
        writer.join().unwrap()
    });
    pod.requires("DATA LOST: writes", move |pod| {
        written.iter().all(|file| pod.disk.join(file).exists())
    });
    sees(&mut pod, "data/0");
    pod
}

/// The container dies by itself. containerd says RUNNING for ever, and nobody asks for a stop.
fn crash_with_busy_rootfs(name: &str) -> Pod {
    let mut pod = Spec::secret(name).start();
    pod.hold(pod.running().rootfs.join("bin/busybox"));
    pod.running().process.kill();
    pod.await_restart(1);
    pod
}

/// A failed probe brings a StopContainer. If only the shim is killed, containerd 2.1 starts a second copy.
fn hung_shim_of_live_pod(name: &str) -> Pod {
    let probe = json!({"tcpSocket": {"port": 80}, "periodSeconds": 1, "timeoutSeconds": 10, "initialDelaySeconds": 5});
    let spec = Spec::secret(name).script("httpd -f & sleep 9999 & wait $!");
    let mut pod = spec.container(json!({"livenessProbe": probe})).start();
    until("the server runs", || {
        pod.succeeds("pgrep -P $PID -f '^httpd'")
    });
    let restarts = pod.restarts();
    pod.running().shim.suspend();
    pod.sh("kill -KILL $(pgrep -P $PID -f '^httpd')");
    pod.requires("two copies run", move |pod| {
        pod.restarts() == restarts || !pod.running().process.is_alive()
    });
    pod
}

fn busy_but_running(name: &str) -> Pod {
    let mut pod = Spec::csi(name, Backing::Block).start();
    pod.hold(pod.volume.join("sub/precious"));
    pod.keeps(pod.volume.join("sub/precious"));
    gets_no_event(&mut pod);
    pod
}

/// Someone froze it on purpose, for a checkpoint say, and nobody has deleted it.
fn frozen_but_running(name: &str) -> Pod {
    let mut pod = super::runtime::frozen_cgroup(name);
    pod.requires("a live pod was thawed", super::runtime::is_frozen);
    gets_no_event(&mut pod);
    pod
}
