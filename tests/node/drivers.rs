//! A CSI driver that is at work on its mount, and one that only says that it is done.

use crate::support::csi::{self, Backing};
use crate::support::node;
use crate::support::pod::Pod;
use crate::support::spec::Spec;
use crate::support::wait::{WATCH, throughout};

pub fn uploading(name: &str, backing: Backing) -> Pod {
    let pod = Spec::csi(name, backing).start();
    pod.sh("touch $DISK.uploading");
    pod
}

fn keeps_its_mount(mut pod: Pod) {
    pod.delete();
    pod.await_event(&["TeardownBlocked"], &[csi::NAME, "at work"]);
    throughout(WATCH / 4, || {
        assert!(
            node::is_mounted(&pod.volume),
            "the mount was taken from its driver"
        )
    });
    pod.sh("rm $DISK.uploading");
    pod.keeps(pod.disk.join("uploaded"));
    pod.await_gone();
}

pub fn driver_still_uploading(name: &str) {
    keeps_its_mount(uploading(name, Backing::Caching));
}

/// So does any driver once the kubelet's first call has timed out.
pub fn driver_uploads_between_calls(name: &str) {
    keeps_its_mount(uploading(name, Backing::CachingAborts));
}

pub fn driver_leaves_a_live_fuse_mount(name: &str) {
    let pod = Spec::csi(name, Backing::LyingFuse).start();
    pod.delete();
    pod.await_gone();
    pod.await_event(&["Repaired"], &["unmount"]);
}
