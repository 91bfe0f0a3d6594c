//! A proxy makes no sweep while nothing happens, and each kind of change ends its rest. A rest is longer than any wait
//! here, so no scenario passes by sitting it out.

use std::thread::sleep;
use std::time::Duration;

use crate::support::cli::metric;
use crate::support::shell::sh;
use crate::support::spec::Spec;
use crate::support::wait::until;
use crate::support::{cri, janitor};

/// Returns the number of sweeps so far.
fn await_rest() -> f64 {
    let read = || ["sweeps_total", "last_sweep_time_seconds"].map(metric);
    until("the proxy rests", || {
        let [sweeps, looked] = read();
        // Past the last sweep for leftovers.
        sleep(Duration::from_secs(28));
        read()[0] == sweeps && read()[1] > looked
    });
    read()[0]
}

fn is_woken_by(change: impl FnOnce()) {
    let sweeps = await_rest();
    change();
    until("it sweeps again", || metric("sweeps_total") > sweeps);
}

/// The runtime notices nothing, so there is no call and no unmount.
pub fn a_container_dies_on_a_busy_rootfs(name: &str) {
    let mut pod = Spec::secret(name).start();
    pod.hold(pod.running().rootfs.join("bin/busybox"));
    await_rest();
    pod.running().process.kill();
    pod.await_restart(1);
    pod.lift_fault();
    pod.delete();
    pod.await_gone();
}

pub fn a_mount_is_made(_: &str) {
    is_woken_by(|| drop(sh("mount --mkdir -t tmpfs tmpfs /run/resting")));
}

pub fn a_call_is_made(_: &str) {
    is_woken_by(|| drop(cri::try_stop_sandbox(janitor::SOCKET, "unknown")));
}

pub fn the_runtime_stops(_: &str) {
    is_woken_by(|| {
        sh("nodectl stop containerd; sleep 3; nodectl start containerd");
    });
}
