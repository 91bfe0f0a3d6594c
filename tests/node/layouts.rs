//! The kubelet's `pods` folder on disks of every kind. The files are kept, and the pods still go.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::thread;

use nix::mount::{MsFlags, mount};

use crate::drills::empty_dirs::bind_in_emptydir;
use crate::drills::held::busy_disk_in_emptydir;
use crate::drills::volumes::busy_secret;
use crate::drills::{in_force_mode, named};
use crate::support::janitor::{self, SOCKET};
use crate::support::node::{self, DISKS};
use crate::support::pod::Pod;
use crate::support::runner::attempt;
use crate::support::shell::{must, sh};
use crate::support::spec::Spec;
use crate::support::wait::until;
use crate::support::{cli, cri};

const PODS: &str = "/var/lib/kubelet/pods";

/// Runs `script` where `pods` is missing, under a proxy that has seen the folder as it was before.
fn make_pods(script: &str) {
    sh("rm -f /etc/kubernetes/manifests/*; kubectl delete pods --all");
    until("no pod has a folder", || {
        sh(&format!(
            "ls {PODS}/ | grep -vx -e cri-janitor -e lost+found || true"
        ))
        .is_empty()
    });
    node::stop("kubelet");
    sh(&format!(
        "cd {DISKS}; test -L {PODS} || umount -l {PODS} || true; rm -r {PODS}; {script}"
    ));
    node::start_kubelet(SOCKET);
}

fn on_an_image(name: &str, mkfs: &str) -> String {
    format!("{mkfs} {name}.img; mkdir {PODS}; mount -o loop {name}.img {PODS}")
}

/// Nothing of the pod may be left wherever the store is.
fn leaves_no_trace(pod: &mut Pod) {
    pod.may_leave("a folder in the store", |pod| {
        pod.succeeds(&format!("find {PODS}/ -xdev -name \"$POD*\" | grep ."))
    });
}

fn pods_go_and_keep_their_files(name: &str) {
    thread::scope(|scope| {
        let run = |drill: crate::drills::Drill| {
            scope.spawn(move || {
                attempt(|| {
                    let mut pod =
                        (drill.plant)(&format!("{name}-{}", drill.name.replace('_', "-")));
                    leaves_no_trace(&mut pod);
                    in_force_mode(drill.fate, pod);
                })
            })
        };
        let drills = named(&[
            "bind_in_emptydir",
            "bind_over_emptydir",
            "rbind_in_emptydir",
            "files_under_mountpoint",
        ]);
        drills
            .into_iter()
            .map(run)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|run| must(run.join().unwrap()));
    });
}

/// The parked volume lies among the pods, where the kubelet deletes what it does not know.
pub fn pods_on_a_tmpfs(name: &str) {
    make_pods(&format!("mount --mkdir -t tmpfs tmpfs {PODS}"));
    let mut kept = busy_disk_in_emptydir(name);
    kept.sh("mkdir $VOLUME/empty");
    kept.delete();
    pods_go_and_keep_their_files(name);
    until("the pod is gone", || !kept.dir.exists());
    let listed = cli::json("quarantine list");
    let parked = listed["items"]
        .as_array()
        .unwrap()
        .iter()
        .find(|item| item["kind"] == "parked")
        .unwrap();
    node::start_kubelet(SOCKET);
    let mut bystander = Spec::secret(&format!("{name}-bystander")).start();
    leaves_no_trace(&mut bystander);
    bystander.delete();
    // That takes the kubelet's housekeeping.
    bystander.await_gone();
    assert!(
        Path::new(parked["path"].as_str().unwrap())
            .join("empty")
            .exists(),
        "the kubelet has been in the store"
    );
    kept.assert_unharmed();
    kept.lift_fault();
    leaves_no_trace(&mut kept);
    kept.await_gone();
}

pub fn pods_on_a_bind(name: &str) {
    make_pods(&format!("mkdir {name}; mount --mkdir --bind {name} {PODS}"));
    pods_go_and_keep_their_files(name);
}

pub fn pods_behind_a_symlink(name: &str) {
    make_pods(&format!("mkdir {name}; ln -s $PWD/{name} {PODS}"));
    pods_go_and_keep_their_files(name);
}

/// No rename leads out of it, so the stop fails until the mount has been taken off where it is.
pub fn a_pods_volumes_on_a_mount_of_their_own(name: &str) {
    let mut pod = Spec::empty_dir(name).start();
    pod.make_disk();
    pod.sh(
        "mount --bind $VOLUME/.. $VOLUME/..; mkdir $VOLUME/data; mount --bind $DISK $VOLUME/data",
    );
    pod.delete();
    pod.await_gone();
}

/// The kubelet releases a quota only if it finds the quota's project at the volume's path.
pub fn empty_dir_with_a_project_quota(name: &str) {
    make_pods(&on_an_image(
        name,
        &format!("truncate -s 300M {name}.img; mkfs.xfs -q"),
    ));
    let join = |project, folder: &Path| {
        sh(&format!(
            "xfs_io -c 'chproj {project}' -c 'chattr +P' {}",
            folder.display()
        ))
    };
    // The whole disk has a project too, so that no folder takes the volume without more ado.
    until("the store is made", || {
        Path::new(PODS)
            .join("cri-janitor/volumes/cri-janitor/parked/v1")
            .exists()
    });
    sh(&format!(
        "xfs_io -c 'chproj -R 7' -c 'chattr -D +P' {PODS} || true"
    ));
    let mut pod = bind_in_emptydir(name);
    join(1048577, &pod.volume);
    let project = |pod: &Pod| pod.sh("lsattr -pd $VOLUME | awk '{print $1}'");
    node::stop("kubelet");
    cri::stop_sandbox(SOCKET, &pod.running().sandbox);
    assert!(!node::is_mounted(&pod.volume.join("data")));
    assert_eq!(project(&pod), "1048577");
    node::start_kubelet(SOCKET);
    pod.await_restart(1);
    assert!(node::is_mounted(&pod.volume.join("data")));
    assert_eq!(project(&pod), "1048577");
    assert!(
        pod.sh("lsattr -d $VOLUME/.. | cut -d' ' -f1").contains('P'),
        "a folder has lost its flag"
    );
    pod.await_ready();
    leaves_no_trace(&mut pod);
    pod.delete();
    pod.await_gone();
}

/// For a guest, whose kernel has quotas. After 1.30 the kubelet gives one only to a pod with a user namespace.
pub fn the_kubelets_own_quota_is_released(name: &str) {
    make_pods(&format!(
        "truncate -s 300M {name}.img; mkfs.xfs -q {name}.img; mount --mkdir -o loop,prjquota {name}.img {PODS}"
    ));
    sh(&format!(
        "PATH=$({:?}/scripts/fetch kubelet=1.30.3):$PATH nodectl start kubelet unix://{SOCKET} \
           --feature-gates LocalStorageCapacityIsolationFSQuotaMonitoring=true",
        env!("CARGO_MANIFEST_DIR")
    ));
    let has_a_quota = |pod: &Pod| pod.succeeds("grep $POD /etc/projects");
    let mut pod = bind_in_emptydir(name);
    assert!(has_a_quota(&pod));
    pod.may_leave("its quota", has_a_quota);
    leaves_no_trace(&mut pod);
    pod.delete();
    pod.await_gone();
}

/// The scratch poses as a pod's folder, which the kubelet would read if it lay straight in `pods`.
pub fn pods_disk_is_full(name: &str) {
    make_pods(&on_an_image(
        name,
        &format!("truncate -s 16M {name}.img; mkfs.ext4 -q -m0 -b4096"),
    ));
    let mut pod = bind_in_emptydir(name);
    pod.sh("mkdir $VOLUME/volumes; ln -s $DISK $VOLUME/volumes/kubernetes.io~empty-dir");
    until("the store is made", || {
        Path::new(PODS)
            .join("cri-janitor/volumes/cri-janitor/spare")
            .exists()
    });
    node::stop("kubelet");
    janitor::stop();
    cri::stop_sandbox(node::runtime_socket(), &pod.running().sandbox);
    sh(&format!(
        "cd {PODS}; mkdir -p lost+found/fill; cat /dev/zero >fill || true; sync -f .; n=0; while mkdir lost+found/fill/$((n += 1)); do :; done"
    ));
    pod.force_delete();
    janitor::start(&[]);
    until("the scratch is handed back", || {
        pod.succeeds("ls -d $DIR.handed-back-*/*")
    });
    assert!(
        !pod.succeeds("ls -d $DIR.handed-back-*/volumes"),
        "the kubelet would take the scratch for a pod"
    );
    sh(&format!("rm {PODS}/fill"));
    node::start_kubelet(SOCKET);
    leaves_no_trace(&mut pod);
    pod.await_gone();
}

/// The bind is still writable, so the kubelet could delete through it, and no rename can take it out of the way.
pub fn pods_disk_goes_read_only(name: &str) {
    make_pods(&on_an_image(
        name,
        &format!("truncate -s 16M {name}.img; mkfs.ext4 -q -e remount-ro"),
    ));
    let pod = bind_in_emptydir(name);
    // Linux 5.10 aborts, and then fails the remount for that very reason.
    sh(&format!(
        "sync -f {PODS}; mount -o remount,abort {PODS} || true; ! touch {PODS}/probe"
    ));
    pod.delete();
    pod.await_event(&["TeardownBlocked"], &["takes no writes"]);
    cli::await_finding(
        &format!("explain {name}"),
        "read-only-disk",
        "takes no writes",
    );
    pod.assert_unharmed();
    node::stop("kubelet");
    // The proxy reads the stuck pod's folder now and then, and the disk is busy for that moment.
    until("nothing holds the disk", || {
        pod.succeeds(&format!("umount -R {PODS}"))
    });
    sh(&format!(
        "cd {DISKS}; e2fsck -y {name}.img || test $? = 1; mount -o loop {name}.img {PODS}"
    ));
    node::start_kubelet(SOCKET);
    pod.await_gone();
}

/// It was full before the action log could take its room.
pub fn state_folder_is_full(name: &str) {
    janitor::stop();
    sh(
        "mount --mkdir -t tmpfs -o size=4k tmpfs /var/lib/cri-janitor; head -c 4k /dev/zero >/var/lib/cri-janitor/fill",
    );
    janitor::start(&[]);
    let pods = [bind_in_emptydir(name), busy_secret(&format!("{name}-busy"))];
    pods.iter().for_each(Pod::delete);
    pods.iter().for_each(Pod::await_gone);
    sh("mount -o remount,size=8M /var/lib/cri-janitor");
    let is_logged = |pod: &Pod| {
        janitor::action_log()
            .iter()
            .any(|entry| entry["pod"]["uid"] == pod.uid)
    };
    until("the records have reached the log", || {
        pods.iter().all(is_logged)
    });
}

/// It is too large for a sweep, but the guard keeps only what it needs of it.
pub fn mount_table_is_over_the_limit(name: &str) {
    let healthy = Spec::secret(&format!("{name}-healthy")).start();
    let exposed = bind_in_emptydir(name);
    node::stop("kubelet");
    [&healthy, &exposed]
        .into_iter()
        .for_each(|pod| cri::stop_sandbox(node::runtime_socket(), &pod.running().sandbox));
    sh("mount --mkdir -t tmpfs --make-private tmpfs /run/deep");
    let path = |folder: &File| format!("/proc/self/fd/{}/{}", folder.as_raw_fd(), "x".repeat(250));
    let deeper = |folder: File, _| {
        fs::create_dir(path(&folder))
            .and_then(|()| File::open(path(&folder)))
            .unwrap()
    };
    let folder = (0..2000).fold(File::open("/run/deep").unwrap(), deeper);
    fs::create_dir(path(&folder)).unwrap();
    for _ in 0..140 {
        mount(
            Some("tmpfs"),
            &*path(&folder),
            Some("tmpfs"),
            MsFlags::empty(),
            None::<&str>,
        )
        .unwrap();
    }
    let stops =
        [&healthy, &exposed].map(|pod| cri::try_stop_sandbox(SOCKET, &pod.running().sandbox));
    let refusal = cli::run("status").stderr;
    nix::mount::umount2("/run/deep", nix::mount::MntFlags::MNT_DETACH).unwrap();
    assert!(refusal.contains("over the limit of 64 MiB"), "{refusal}");
    assert!(stops.iter().all(Result::is_ok), "{stops:?}");
    assert!(!node::is_mounted(&exposed.volume.join("data")));
}
