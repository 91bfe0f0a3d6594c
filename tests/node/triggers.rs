//! A pod is reconciled when something happens to it, and does not wait for the next resync.

use crate::drills::volumes::busy_secret;
use crate::support::cli::metric;
use crate::support::pod::Pod;
use crate::support::spec::Spec;
use crate::support::wait::until;

/// A busy machine may let the next resync come first.
const TRIES: usize = 3;

fn is_freed_with_no_resync(name: &str, prepare: fn(&str) -> Pod, trigger: fn(&mut Pod)) {
    let repairs = || {
        let of_kind = |kind| {
            metric(&format!(
                r#"repairs_total{{kind="{kind}",outcome="repaired"}}"#
            ))
        };
        of_kind("unmount") + of_kind("rootfs")
    };
    let needs_no_resync = |number| {
        let mut pod = prepare(&format!("{name}-{number}"));
        let before = metric("sweeps_total");
        until("a resync has ended", || metric("sweeps_total") > before);
        let resyncs = metric("sweeps_total");
        let repaired = repairs();
        trigger(&mut pod);
        until("it is repaired", || repairs() > repaired);
        let has_had_none = metric("sweeps_total") == resyncs;
        pod.lift_fault();
        pod.delete();
        pod.await_gone();
        has_had_none
    };
    assert!((0..TRIES).any(needs_no_resync));
}

/// The runtime notices nothing, so there is no call, no unmount and no new status.
pub fn a_container_dies_on_a_busy_rootfs(name: &str) {
    let prepare = |name: &str| {
        let mut pod = Spec::secret(name).start();
        pod.hold(pod.running().rootfs.join("bin/busybox"));
        pod
    };
    is_freed_with_no_resync(name, prepare, |pod| pod.running().process.kill());
}

pub fn a_pod_is_deleted(name: &str) {
    is_freed_with_no_resync(name, busy_secret, |pod| pod.delete());
}
