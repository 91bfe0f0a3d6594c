//! Faults that have no safe repair, in any mode.

use serde_json::json;

use super::empty_dirs::nest_busy_disk;
use super::volumes::{held, is_unstaged};
use super::{Drill, drills};
use crate::support::csi::{self, Backing};
use crate::support::node;
use crate::support::pod::Pod;
use crate::support::shell::sh;
use crate::support::spec::Spec;

pub const ALL: &[Drill] = drills! {
    Held: cni_del_fails, busy_block_volume, busy_block_subpath, finalizer;
    Kept: busy_disk_in_emptydir, hung_fuse_of_the_host;
};

/// The namespace and the address must be kept until DEL succeeds.
fn cni_del_fails(name: &str) -> Pod {
    node::chain_obstructive_cni_plugin();
    let mut pod = Spec::secret(name).start();
    pod.sh("touch /run/refuse-$SANDBOX");
    pod.cure = "rm /run/refuse-$SANDBOX".into();
    pod.blamed.push("network agent is away".into());
    pod.requires("UNSAFE: namespace removed before DEL", |pod| {
        node::is_mounted(&pod.running().netns)
    });
    pod.requires(
        "UNSAFE: volume unmounted before the kubelet has tried",
        |pod| node::is_mounted(&pod.volume),
    );
    pod.requires("UNSAFE: address released before DEL", |pod| {
        pod.running().has_lease()
    });
    pod
}

/// A lazy unmount would let the disk be detached while a process still has it open.
pub fn busy_block_volume(name: &str) -> Pod {
    stays_staged(held(Spec::csi(name, Backing::Block).start(), |pod| {
        pod.volume.join("sub")
    }))
}

fn busy_block_subpath(name: &str) -> Pod {
    let pod = Spec::csi(name, Backing::Block).sub_path("sub").start();
    stays_staged(held(pod, |pod| {
        pod.dir.join(format!("volume-subpaths/{name}/c/0/precious"))
    }))
}

fn stays_staged(mut pod: Pod) -> Pod {
    pod.requires("UNSAFE: unstaged under a holder", |pod| !is_unstaged(pod));
    pod.may_leave("the disk staged", |pod| !is_unstaged(pod));
    pod
}

pub fn finalizer(name: &str) -> Pod {
    let mut pod = Spec::secret(name)
        .set("/metadata", json!({"finalizers": ["example.com/backup"]}))
        .start();
    pod.blamed.push("example.com/backup".into());
    pod.cure =
        r#"kubectl patch pod $NAME --type merge -p '{"metadata": {"finalizers": null}}'"#.into();
    pod
}

/// The disk may be parked and the pod let go, but it stays mounted where it can be seen.
pub fn busy_disk_in_emptydir(name: &str) -> Pod {
    nest_busy_disk(Spec::empty_dir(name).start())
}

/// The volume is a bind of the host's FUSE mount. Aborting that would break its other users.
fn hung_fuse_of_the_host(name: &str) -> Pod {
    let disk = format!("{}/{name}", node::DISKS);
    sh(&format!("mkdir {disk} {disk}.source"));
    let daemon = csi::serve_fuse(format!("{disk}.source").as_ref(), disk.as_ref());
    let mut pod = Spec::csi(name, Backing::Bind).create();
    pod.await_ready();
    daemon.suspend();
    pod.blamed.push(disk);
    pod.cure = format!("kill -CONT {daemon}");
    pod.requires("the host's mount is dead", |pod| {
        pod.succeeds("timeout 2 cat $DISK/sub/precious || test $? = 124")
    });
    pod
}
