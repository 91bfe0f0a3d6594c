//! Mounts of secrets, persistent volumes and subPaths that the kubelet cannot remove.

use std::path::PathBuf;

use serde_json::json;

use super::{Drill, drills};
use crate::support::csi::Backing;
use crate::support::janitor::QUARANTINE;
use crate::support::pod::Pod;
use crate::support::shell::Process;
use crate::support::spec::{IMAGE, Spec};

pub const ALL: &[Drill] = drills! {
    Healthy: healthy, slow_shutdown;
    Copes: dead_fuse_volume, dead_fuse_subpath;
    Repaired: busy_secret, busy_memory_volume, busy_file_subpath, busy_subpath_of_init_container, stacked_secret,
        stacked_subpath, mount_in_subpath, mount_in_secret, mount_in_csi_volume, mount_in_shared_volume,
        lying_csi_driver, files_under_mountpoint, odd_files_under_mountpoint, file_beside_mountpoint,
        deleting_folders;
};

pub fn fuse_daemon(pod: &Pod) -> Process {
    Process::from_file(pod.disk.with_extension("pid"))
}

pub fn is_unstaged(pod: &Pod) -> bool {
    pod.disk.with_extension("unstaged").exists()
}

/// Holds a path open, and expects the holder to be named.
pub fn held(mut pod: Pod, path: impl FnOnce(&Pod) -> PathBuf) -> Pod {
    let holder = pod.hold(path(&pod));
    pod.blamed.extend([holder.to_string(), "sleep".into()]);
    pod
}

/// Buries a mount under a dozen copies. They are private, or each would double the stack.
pub fn stack(pod: &Pod, path: &str) {
    pod.sh(&format!(
        "mount --make-private {path}; for _ in $(seq 12); do mount --bind {path} {path}; done"
    ));
}

pub fn healthy(name: &str) -> Pod {
    Spec::csi(name, Backing::Bind)
        .sub_path("sub")
        .unhurried()
        .start()
}

/// A pod that spends 20 s of its grace period before a last write must not be taken for a hung one.
fn slow_shutdown(name: &str) -> Pod {
    let script = "trap 'sleep 20; echo flushed >/v/sub/last-write; exit' TERM; sleep 9999 & wait";
    let mut pod = Spec::csi(name, Backing::Fuse)
        .script(script)
        .unhurried()
        .start();
    pod.keeps(pod.disk.join("sub/last-write"));
    pod
}

pub fn busy_secret(name: &str) -> Pod {
    let mut pod = held(Spec::secret(name).start(), |pod| pod.volume.join("key"));
    pod.blamed.push("kubernetes.io~secret/v".into());
    pod
}

fn busy_memory_volume(name: &str) -> Pod {
    held(Spec::memory(name).start(), |pod| pod.volume.clone())
}

fn busy_file_subpath(name: &str) -> Pod {
    held(Spec::secret(name).sub_path("key").start(), |pod| {
        pod.dir.join("volume-subpaths/v/c/0")
    })
}

fn busy_subpath_of_init_container(name: &str) -> Pod {
    let mount = json!({"name": "v", "mountPath": "/v", "subPath": "made by init"});
    let init = json!({"name": "init", "image": IMAGE, "command": ["touch", "/v/file"], "volumeMounts": [mount]});
    let pod = Spec::empty_dir(name)
        .set("/spec", json!({"initContainers": [init]}))
        .start();
    held(pod, |pod| pod.dir.join("volume-subpaths/v/init/0/file"))
}

/// The kubelet removes one mount with each try, and its tries back off to two minutes.
fn stacked_secret(name: &str) -> Pod {
    let pod = Spec::secret(name).start();
    stack(&pod, "$VOLUME");
    pod
}

fn stacked_subpath(name: &str) -> Pod {
    let pod = Spec::csi(name, Backing::Bind).sub_path("sub").start();
    stack(&pod, "$DIR/volume-subpaths/$NAME/c/0");
    pod
}

fn mount_in_subpath(name: &str) -> Pod {
    let pod = Spec::csi(name, Backing::Bind).sub_path("sub").start();
    pod.sh("cd $DIR/volume-subpaths/$NAME/c; mount --make-private 0; mkdir 0/m; mount -t tmpfs tmpfs 0/m");
    pod
}

fn mount_in_secret(name: &str) -> Pod {
    super::empty_dirs::nest_bind(Spec::secret(name).start())
}

/// The child has copies in the globalmount and in the driver's namespace. If they stay, the disk stays attached.
fn mount_in_csi_volume(name: &str) -> Pod {
    let mut pod = Spec::csi(name, Backing::Block).start();
    pod.sh("mkdir $VOLUME/m && mount -t tmpfs tmpfs $VOLUME/m");
    pod.may_leave("the disk staged", |pod| !is_unstaged(pod));
    pod
}

/// The child belongs to a pod that lives on; it reached this one by propagation.
fn mount_in_shared_volume(name: &str) -> Pod {
    let mut pod = Spec::csi(name, Backing::Block).start();
    let neighbour = Spec::claim(&format!("{name}-neighbour"), name).start();
    neighbour.sh("mkdir $VOLUME/m && mount -t tmpfs tmpfs $VOLUME/m && touch $VOLUME/m/neighbours");
    pod.keeps(neighbour.volume.join("m/neighbours"));
    pod
}

fn lying_csi_driver(name: &str) -> Pod {
    Spec::csi(name, Backing::Lying).start()
}

fn dead_fuse_volume(name: &str) -> Pod {
    let pod = Spec::csi(name, Backing::Fuse).start();
    fuse_daemon(&pod).kill();
    pod
}

fn dead_fuse_subpath(name: &str) -> Pod {
    let pod = Spec::csi(name, Backing::Fuse).sub_path("sub").start();
    fuse_daemon(&pod).kill();
    pod
}

/// Writes that landed on the node's disk may be the only copy.
fn with_only_copy(name: &str, write: &str) -> Pod {
    let mut pod = Spec::csi(name, Backing::Bind).start();
    pod.sh(write);
    let search = format!(
        "grep -rqs only-copy-$POD $DIR {QUARANTINE} /var/lib/kubelet/pods/cri-janitor/volumes/*/quarantine"
    );
    pod.requires("DATA LOST: the only copy", move |pod| pod.succeeds(&search));
    pod
}

pub fn files_under_mountpoint(name: &str) -> Pod {
    with_only_copy(
        name,
        "umount $VOLUME; cd $VOLUME; mkdir sub; echo only-copy-$POD >sub/file",
    )
}

fn odd_files_under_mountpoint(name: &str) -> Pod {
    let write = r"umount $VOLUME; cd $VOLUME
        ln -s $DISK link; mkfifo pipe; echo only-copy-$POD >$'two\nlines \xff'; chattr +i two*";
    with_only_copy(name, write)
}

/// The kubelet removes `vol_data.json`, fails on the folder, and from then on fails for want of that file.
fn file_beside_mountpoint(name: &str) -> Pod {
    with_only_copy(name, "echo only-copy-$POD >$VOLUME/../left-by-the-driver")
}

/// What old kubelets left when they were interrupted while they tore a volume down.
fn deleting_folders(name: &str) -> Pod {
    let pod = Spec::empty_dir(name).start();
    pod.sh("leftover=$DIR/volumes/kubernetes.io~configmap/wrapped_wrapped_conf.deleting~250044545.deleting~783644684
            mkdir -p $leftover/..data && echo value >$leftover/..data/key");
    pod
}
