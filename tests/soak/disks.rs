//! The disk of the kubelet's root and the janitor's state fills up, or turns read-only.

use std::process::Command;

use crate::drills::empty_dirs::bind_in_emptydir;
use crate::drills::runtime::busy_rootfs;
use crate::drills::volumes::{busy_secret, files_under_mountpoint};
use crate::support::cli;
use crate::support::janitor::{self, serve_kubelet};
use crate::support::node::{self, DISKS};
use crate::support::pod::{ANY_REASON, Pod};
use crate::support::shell::{Process, sh};
use crate::support::spec::Spec;
use crate::support::wait::until;

const ROOT: &str = "/var/lib/kubelet";

pub fn serve_on_a_small_disk() {
    if !node::is_mounted(ROOT.as_ref()) {
        sh(&format!(
            "mkfs.ext4 -q -m0 -b4096 -d {ROOT} {DISKS}/node.img 32M && mount -o loop {DISKS}/node.img {ROOT}
             mkdir {ROOT}/state /var/lib/cri-janitor && mount --bind {ROOT}/state /var/lib/cri-janitor"
        ));
    }
    serve_kubelet("repair");
}

/// It must start on such a disk too.
fn restart_the_proxy() {
    janitor::kill();
    janitor::start(&[]);
    until("the kubelet is back", || {
        cli::metric(r#"calls_total{method="ListContainers"}"#) > 0.0
    });
}

fn assert_untouched(bystander: &Pod) {
    assert!(bystander.running().process.is_alive() && node::is_mounted(&bystander.volume));
    assert_eq!(bystander.restarts(), 0);
    bystander.assert_no_event(ANY_REASON);
}

/// A full disk is when pods most need to go: the parked volume may be what fills it.
pub fn full_disk(name: &str) {
    let mut bystander = Spec::secret(&format!("{name}-bystander")).create();
    let littered = files_under_mountpoint(&format!("{name}-littered"));
    let hog = bind_in_emptydir(name);
    let busy = busy_rootfs(&format!("{name}-busy"));
    bystander.await_ready();
    hog.sh("head -c 8M /dev/zero >$VOLUME/big");
    // It takes each block that comes free.
    let filler = Process::spawn(
        Command::new("bash").args([
            "-c",
            &format!("while :; do printf %4096s || sleep 0.01; done >{ROOT}/fill 2>&-"),
        ]),
        "filler",
    );
    until("the disk is full", || {
        sh(&format!("stat -fc %a {ROOT}")) == "0"
    });
    restart_the_proxy();

    [&hog, &busy, &littered].into_iter().for_each(Pod::delete);
    until("the busy rootfs is detached", || {
        !node::is_mounted(&busy.running().rootfs)
    });
    until("the parked volume is deleted", || {
        hog.succeeds(&format!("big=$(find {ROOT} -xdev -name big); test -z $big"))
    });
    let is_logged = |pod: &Pod| {
        janitor::action_log()
            .iter()
            .any(|entry| entry["pod"]["uid"] == pod.uid)
    };
    assert!(
        is_logged(&hog) && is_logged(&busy),
        "a repair was made without a record"
    );
    littered.await_event(&["RepairFailed"], &["No space left on device"]);

    // The kubelet ends no pod until it can write its own checkpoints.
    filler.kill();
    sh(&format!("rm {ROOT}/fill"));
    [&hog, &busy, &littered]
        .into_iter()
        .for_each(Pod::await_gone);
    assert_untouched(&bystander);
}

/// Nothing can be parked or recorded, so stops fail and repairs wait, each with its reason.
pub fn read_only_disk(name: &str) {
    let mut bystander = Spec::secret(&format!("{name}-bystander")).create();
    let exposed = bind_in_emptydir(name);
    let busy = busy_secret(&format!("{name}-busy"));
    bystander.await_ready();
    until("the disk is read-only", || {
        exposed.succeeds(&format!("mount -o remount,ro {ROOT}"))
    });
    restart_the_proxy();

    for pod in [&exposed, &busy] {
        pod.delete();
    }
    for pod in [&exposed, &busy] {
        pod.await_event(&["RepairFailed"], &["Read-only file system"]);
        assert!(pod.object().is_some(), "{} went", pod.name);
        pod.assert_unharmed();
    }

    sh(&format!("mount -o remount,rw {ROOT}"));
    exposed.await_gone();
    busy.await_gone();
    assert_untouched(&bystander);
}
