//! The kubelet's recursive delete reaches no mount, whatever ends the pod and however late the mount is made.

use std::fs;
use std::os::fd::AsRawFd;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::drills::empty_dirs::{await_emptying, bind_in_emptydir, nest_bind};
use crate::drills::volumes::held;
use crate::support::janitor::{self, PARKED};
use crate::support::pod::{ANY_REASON, Pod};
use crate::support::shell::Process;
use crate::support::spec::Spec;
use crate::support::wait::until;
use crate::support::{api, node};

/// Far more than the 1,024 entries that Go's RemoveAll reads at a time.
const MANY_FILES: usize = 30_000;

fn fill(pod: &Pod) {
    pod.sh(&format!("cd $VOLUME; seq {MANY_FILES} | xargs touch"));
}

fn goes_with_its_files_kept(pod: &Pod) {
    pod.delete();
    pod.await_gone();
    pod.await_event(&["Repaired"], &["park"]);
    pod.assert_no_event(&["FilesMayBeLost"]);
}

pub fn mount_in_a_config_map(name: &str) {
    goes_with_its_files_kept(&nest_bind(Spec::config_map(name).start()));
}

pub fn mount_on_a_secret(name: &str) {
    let mut pod = Spec::secret(name).start();
    pod.make_disk();
    pod.sh("mount --bind $DISK $VOLUME");
    goes_with_its_files_kept(&pod);
}

/// The bind is the only way to keep a tmpfs's files past its pod.
pub fn memory_volume_that_the_host_keeps(name: &str) {
    let pod = Spec::memory(name).start();
    pod.sh("mount --mkdir --bind $VOLUME $DISK; echo kept >$DISK/file");
    pod.delete();
    pod.await_event(&["TeardownBlocked"], &["to keep its files"]);
    assert_eq!(pod.sh("cat $DISK/file; umount $DISK"), "kept");
    pod.await_gone();
}

/// The kubelet tears both down at once, and the first to be parked takes the other along.
pub fn mounts_on_two_empty_dirs(name: &str) {
    let mut pod = Spec::empty_dir(name)
        .with_volume("w", json!({"emptyDir": {}}))
        .start();
    pod.make_disk();
    pod.sh("mount --bind $DISK $VOLUME; mount --bind $DISK $VOLUME/../w");
    goes_with_its_files_kept(&pod);
}

/// The kubelet unmounts the upper one, and then deletes what that uncovers.
pub fn hosts_tmpfs_under_another(name: &str) {
    let mut pod = Spec::empty_dir(name).start();
    pod.sh("mount --mkdir --make-private -t tmpfs tmpfs $DISK");
    pod.make_disk();
    pod.sh("mount --bind $DISK $VOLUME; mount -t tmpfs tmpfs $VOLUME");
    pod.delete();
    pod.await_gone();
}

/// The kubelet's own delete removes all of it, without a failed try and with no event from the janitor.
pub fn healthy_scratch_is_deleted_at_once(name: &str) {
    let spec = Spec::empty_dir(name).with_volume("w", json!({"emptyDir": {"medium": "Memory"}}));
    let pod = spec.until_done().start();
    fill(&pod);
    pod.sh("touch $VOLUME/../w/file $VOLUME/done");
    until("nothing is left of its emptyDirs", || {
        pod.sh("ls -A $DIR/volumes/*empty-dir").is_empty()
    });
    assert_eq!(
        pod.sh("ls -d $DIR*"),
        pod.dir.to_str().unwrap(),
        "something was left to the kubelet's main loop"
    );
    let log = node::log("kubelet");
    let failed = log
        .lines()
        .find(|line| line.contains(&pod.uid) && line.contains("UnmountVolume.TearDown failed"));
    assert_eq!(failed, None);
    pod.delete();
    pod.await_gone();
    pod.assert_no_event(ANY_REASON);
    assert!(
        !janitor::action_log()
            .iter()
            .any(|entry| entry["pod"]["uid"] == pod.uid)
    );
}

/// A busy subPath holds the kubelet between its last call to the runtime and its delete.
pub fn mount_made_just_before_the_delete(name: &str) {
    let skip = json!({"annotations": {"cri-janitor/skip": "yes"}});
    let spec = Spec::empty_dir(name).sub_path("sub").set("/metadata", skip);
    let mut pod = held(spec.start(), |pod| pod.dir.join("volume-subpaths/v/c/0"));
    fill(&pod);
    pod.make_disk();
    pod.delete();
    until("the kubelet tears the pod's other volume down", || {
        pod.succeeds("! ls $DIR/volumes/*projected/*")
    });
    let daemon = janitor::daemon();
    daemon.suspend();
    pod.sh("mount --mkdir --bind $DISK $VOLUME/data");
    pod.lift_fault();
    until("the kubelet has deleted", || {
        !pod.volume.exists() || !pod.disk.join("sub").exists()
    });
    daemon.signal(Signal::SIGCONT);
    pod.assert_unharmed();
}

pub fn mount_made_during_the_delete(name: &str) {
    let pod = Spec::empty_dir(name).start();
    fill(&pod);
    let volume = pod.volume.clone();
    survives_a_mount_during_the_delete(pod, &volume);
}

/// The flag refuses a plain rename, and protects only the volume's own entries.
pub fn so_is_one_in_an_immutable_volume(name: &str) {
    let pod = Spec::empty_dir(name).start();
    pod.sh(&format!(
        "cd $VOLUME; mkdir sub; seq -f sub/%g {MANY_FILES} | xargs touch; chattr +i ."
    ));
    let sub = pod.volume.join("sub");
    survives_a_mount_during_the_delete(pod, &sub);
}

fn survives_a_mount_during_the_delete(mut pod: Pod, folder: &std::path::Path) {
    pod.make_disk();
    let volume = fs::File::open(folder).unwrap();
    let entries = || fs::read_dir(format!("/proc/self/fd/{}", volume.as_raw_fd())).unwrap();
    let first = entries().next().unwrap().unwrap().path();
    let kubelet = Process::from_file("/run/kubelet.pid");
    pod.delete();
    await_without_a_pause(|| !first.exists());
    kubelet.suspend();
    let left = entries().count();
    pod.sh(&format!(
        "mount --mkdir --bind $DISK {}/data",
        folder.display()
    ));
    kubelet.signal(Signal::SIGCONT);
    assert!(left > 0, "the delete was over before the mount was made");
    pod.await_gone();
}

fn await_without_a_pause(holds: impl Fn() -> bool) {
    let deadline = std::time::Instant::now() + crate::support::wait::deadline();
    while !holds() {
        assert!(
            std::time::Instant::now() < deadline,
            "the kubelet has not begun to delete"
        );
        std::thread::sleep(std::time::Duration::from_micros(200));
    }
}

pub fn pod_that_never_had_a_sandbox(name: &str) {
    let pod = Spec::empty_dir(name).waiting_for("/missing").create();
    until("the volume is set up", || {
        pod.dir
            .join("plugins/kubernetes.io~empty-dir/v/ready")
            .exists()
    });
    goes_with_its_files_kept(&nest_bind(pod));
}

/// The kubelet evicts it for outgrowing its emptyDir, and then empties that. Nothing is deleted in the API.
pub fn evicted_pod(name: &str) {
    let pod = nest_bind(Spec::empty_dir(name).limited_to_a_mebibyte().start());
    pod.sh("head -c 2M /dev/zero >$VOLUME/too-big");
    until("the pod is evicted", || {
        api::get(&pod.path()).unwrap()["status"]["reason"] == "Evicted"
    });
    await_emptying(&pod);
    until("its mounts are released", || {
        node::mounts_with(&pod.uid).is_empty()
    });
    goes_with_its_files_kept(&pod);
}

/// A restarted kubelet empties the orphan's volumes before it sends any stop. It also opens the folders of live pods,
/// and so do `du` and backups. One of those pods has no marker, as after a set-up on a full disk.
pub fn only_a_delete_moves_a_volume(name: &str) {
    let orphan = nest_bind(Spec::empty_dir(name).script("sleep 9999").start());
    let unmarked = bind_in_emptydir(&format!("{name}-unmarked"));
    let mut covered = Spec::empty_dir(&format!("{name}-covered")).start();
    covered.make_disk();
    covered.sh("mount --bind $DISK $VOLUME");
    let mounts =
        || [&unmarked, &covered].map(|pod| node::mounts_with(&format!("{}/volumes", pod.uid)));
    let before = mounts();

    let endpoint = node::kubelet_endpoint();
    node::stop("kubelet");
    orphan.force_delete();
    unmarked.sh("rm -r $DIR/plugins/kubernetes.io~empty-dir/v");
    node::start_kubelet(&endpoint);
    until("the kubelet is through with the orphan", || {
        !orphan.dir.exists() || !orphan.disk.join("sub").exists()
    });
    orphan.assert_unharmed();
    for pod in [&unmarked, &covered] {
        pod.await_restart(0);
        pod.sh(
            "rm -rf $DIR/plugins/kubernetes.io~empty-dir/v; du -s $DIR/volumes; find $DIR/volumes; tar -cf - $DIR | wc",
        );
        assert!(janitor::set_aside(PARKED, &pod.uid).is_empty());
    }
    assert_eq!(mounts(), before);
    for pod in [&unmarked, &covered] {
        goes_with_its_files_kept(pod);
    }
}
