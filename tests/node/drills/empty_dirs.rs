//! The kubelet deletes an emptyDir recursively, through any mount that is left in it or on it.

use serde_json::json;

use super::volumes::stack;
use super::{Drill, drills};
use crate::support::pod::Pod;
use crate::support::spec::Spec;
use crate::support::wait::until;
use crate::support::{csi, node};

pub const ALL: &[Drill] = drills! {
    Healthy: symlink_in_emptydir;
    Repaired: bind_in_emptydir, bind_over_emptydir, bind_over_memory_emptydir, rbind_in_emptydir, file_bind_in_emptydir,
        binds_with_odd_names, stacked_bind_in_emptydir, job_completes, termination_log_in_emptydir,
        tmpfs_in_memory_emptydir, dead_fuse_in_emptydir, immutable_file, immutable_and_append_only_folders,
        symlinks_beside_an_immutable_file;
};

/// Binds the pod's disk at `data` in its volume.
pub fn nest_bind(mut pod: Pod) -> Pod {
    pod.make_disk();
    pod.sh("mkdir $VOLUME/data && mount --bind $DISK $VOLUME/data");
    pod
}

/// Mounts a block filesystem at `data` in the pod's volume, with a file that a process of the host has open.
pub fn nest_busy_disk(mut pod: Pod) -> Pod {
    pod.make_disk();
    pod.sh("mkfs.ext4 -q -d $DISK $DISK.img 16M && mkdir $VOLUME/data && mount -o loop $DISK.img $VOLUME/data");
    let holder = pod.hold(pod.volume.join("data/sub/precious"));
    pod.blamed.push(holder.to_string());
    pod.requires("UNSAFE: the open file is deleted", move |pod| {
        pod.succeeds(&format!("test $(stat -Lc %h /proc/{holder}/fd/0) = 1"))
    });
    pod.requires("UNSAFE: the disk was detached while in use", |pod| {
        pod.succeeds(r#"findmnt -S "$(losetup -nO NAME -j $DISK.img)""#)
    });
    pod.requires("DATA LOST: on the disk", |pod| {
        pod.succeeds("debugfs -R 'cat sub/precious' $DISK.img | grep precious")
    });
    pod
}

fn symlink_in_emptydir(name: &str) -> Pod {
    let mut pod = Spec::empty_dir(name).unhurried().start();
    pod.make_disk();
    pod.sh("ln -s $DISK $VOLUME/link");
    pod
}

pub fn bind_in_emptydir(name: &str) -> Pod {
    nest_bind(Spec::empty_dir(name).start())
}

fn bind_over(mut pod: Pod) -> Pod {
    pod.make_disk();
    pod.sh("mount --bind $DISK $VOLUME");
    pod
}

fn bind_over_emptydir(name: &str) -> Pod {
    bind_over(Spec::empty_dir(name).start())
}

fn bind_over_memory_emptydir(name: &str) -> Pod {
    bind_over(Spec::memory(name).start())
}

/// A plain unmount of the copy's child would propagate, and remove the host's own mount.
pub fn rbind_in_emptydir(name: &str) -> Pod {
    let mut pod = Spec::empty_dir(name).start();
    pod.make_disk();
    pod.sh(
        "mkdir $DISK/m $VOLUME/data && mount -t tmpfs tmpfs $DISK/m && touch $DISK/m/in-submount
            mount --rbind $DISK $VOLUME/data",
    );
    pod.keeps(pod.disk.join("m/in-submount"));
    pod
}

fn file_bind_in_emptydir(name: &str) -> Pod {
    let mut pod = Spec::empty_dir(name).start();
    pod.make_disk();
    pod.sh("touch $VOLUME/file && mount --bind $DISK/sub/precious $VOLUME/file");
    pod
}

fn binds_with_odd_names(name: &str) -> Pod {
    let mut pod = Spec::empty_dir(name).start();
    pod.make_disk();
    pod.sh(r#"cd $VOLUME
        for odd in 'a space' $'new\nline' $'tab\t' $'not \xff\xfe utf-8' 'back\040slash' '$(exit)' $'\e[31m' 'x (deleted)'
        do mkdir "$odd" && mount --bind $DISK "$odd"; done"#);
    pod
}

fn stacked_bind_in_emptydir(name: &str) -> Pod {
    let pod = bind_in_emptydir(name);
    stack(&pod, "$VOLUME/data");
    pod
}

/// The kubelet empties the volume when the pod finishes, with no deletion to be seen in the API.
fn job_completes(name: &str) -> Pod {
    let pod = nest_bind(Spec::empty_dir(name).until_done().start());
    pod.sh("touch $VOLUME/done");
    until("the pod has succeeded", || {
        pod.object().unwrap()["status"]["phase"] == "Succeeded"
    });
    await_emptying(&pod);
    pod
}

/// Waits until the kubelet has begun to tear the emptyDir down, which it does by removing its marker.
pub fn await_emptying(pod: &Pod) {
    until("the kubelet tears the volume down", || {
        !pod.dir.join("plugins/kubernetes.io~empty-dir/v").exists()
    });
}

/// A manifest alone does this: the runtime's bind of the termination log propagates to the host.
fn termination_log_in_emptydir(name: &str) -> Pod {
    Spec::empty_dir(name)
        .bidirectional()
        .container(json!({"terminationMessagePath": "/v/last-words"}))
        .start()
}

/// The pod leaves this mount itself.
fn tmpfs_in_memory_emptydir(name: &str) -> Pod {
    let script = "mkdir /v/m && mount -t tmpfs tmpfs /v/m; trap exit TERM; sleep 9999 & wait";
    let pod = Spec::memory(name).bidirectional().script(script).start();
    until("the pod has mounted", || {
        node::is_mounted(&pod.volume.join("m"))
    });
    pod
}

fn dead_fuse_in_emptydir(name: &str) -> Pod {
    let mut pod = Spec::empty_dir(name).start();
    pod.make_disk();
    pod.sh("mkdir $VOLUME/data");
    csi::serve_fuse(&pod.disk, &pod.volume.join("data")).kill();
    pod
}

pub fn immutable_file(name: &str) -> Pod {
    let pod = Spec::empty_dir(name).start();
    pod.sh("touch $VOLUME/file && chattr +i $VOLUME/file");
    pod
}

fn immutable_and_append_only_folders(name: &str) -> Pod {
    let pod = Spec::empty_dir(name).start();
    pod.sh(
        r#"cd $VOLUME; deep=a/$'b \n\xff'/c; mkdir -p "$deep"; touch "$deep/log" a/file
              chattr +a "$deep/log" "$deep"; chattr +i a ."#,
    );
    pod
}

/// The search for flags must not leave the volume.
fn symlinks_beside_an_immutable_file(name: &str) -> Pod {
    let mut pod = immutable_file(name);
    pod.make_disk();
    pod.sh("chattr +i $DISK/sub/precious $DISK/sub; ln -s $DISK $VOLUME/folder; ln -s $DISK/sub/precious $VOLUME/link");
    pod.requires("a flag was cleared through a symlink", |pod| {
        pod.sh("lsattr -ld $DISK/sub $DISK/sub/precious")
            .matches("Immutable")
            .count()
            == 2
    });
    pod
}
