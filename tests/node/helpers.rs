//! Programs that mount disks into emptyDirs and clean up after themselves. Each case ends as on a stock node.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, thread};

use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use serde_json::{Value, json};

use crate::drills::empty_dirs::{await_emptying, nest_bind};
use crate::support::node::{self, DISKS};
use crate::support::pod::Pod;
use crate::support::spec::{IMAGE, Spec, make_disk};
use crate::support::wait::{WATCH, throughout, until};

fn hook(event: &str, script: &str) -> Value {
    json!({"lifecycle": {event: {"exec": {"command": ["sh", "-c", script]}}}})
}

/// Gives the pod its disk at /disk, and lets it mount that for the host to see.
fn with_its_disk(name: &str) -> Spec {
    make_disk(name);
    Spec::empty_dir(name).bidirectional().with_volume(
        "disk",
        json!({"hostPath": {"path": format!("{DISKS}/{name}")}}),
    )
}

pub fn pre_stop_hook_has_a_last_file_saved(name: &str) {
    saves_a_last_file(name, Pod::delete);
}

pub fn so_does_that_of_a_force_deleted_pod(name: &str) {
    saves_a_last_file(name, |pod| {
        pod.force_delete();
        // The kubelet gives this hook one second, and on a busy machine kills it before it has asked.
        pod.sh("touch $DISK/asked");
    });
}

/// The helper sees only the pods' folder, as one in a pod does, and takes a second over its work.
fn saves_a_last_file(name: &str, delete: fn(&Pod)) {
    let asks = hook(
        "preStop",
        "touch /v/data/asked; until [ -e /v/answered ]; do sleep 0.1; done",
    );
    let mut pod = nest_bind(
        Spec::empty_dir(name)
            .bidirectional()
            .container(asks)
            .unhurried()
            .start(),
    );
    pod.sh("mkdir $DISK.view");
    let mut helper = pod.command(
        "until [ -e $DISK/asked ]; do sleep 0.1; done; sleep 1
         unshare -m sh -ec 'mount --rbind $DIR/.. $DISK.view; echo last >$DISK.view/$POD${VOLUME#$DIR}/data/last' ||
           true
         umount $VOLUME/data; touch $VOLUME/answered",
    );
    let mut helper = helper.spawn().unwrap();
    pod.keeps(pod.disk.join("last"));
    delete(&pod);
    until("the helper is done", || {
        helper.try_wait().unwrap().is_some()
    });
    pod.await_gone();
}

/// The kubelet starts a pod's next container even if the pod was deleted during the hook of the one before.
pub fn app_starts_after_the_delete(name: &str) {
    let sidecar = "trap 'until [ -e /disk/seen ]; do sleep 0.1; done; umount /v; exit' TERM
                   mount --bind /disk /v; sleep 9999 & wait";
    let waits = hook("postStart", "until [ -e /disk/go-on ]; do sleep 0.1; done");
    let mut spec = with_its_disk(name)
        .script(sidecar)
        .container(waits)
        .unhurried();
    let app = json!({
        "name": "app", "image": IMAGE, "command": ["sh", "-c", "cat /v/sub/precious >/disk/seen 2>&1"],
        "volumeMounts": [{"name": "v", "mountPath": "/v"}, {"name": "disk", "mountPath": "/disk"}],
    });
    spec.manifest["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .push(app);
    let mut pod = spec.create();
    pod.make_disk();
    until("the sidecar has mounted", || node::is_mounted(&pod.volume));
    pod.delete();
    throughout(WATCH / 10, || {
        assert!(
            node::is_mounted(&pod.volume),
            "a running pod's volume has moved"
        )
    });
    pod.sh("touch $DISK/go-on");
    pod.await_gone();
    assert_eq!(
        fs::read_to_string(pod.disk.join("seen")).unwrap(),
        "precious"
    );
}

/// KubeVirt's virt-handler opens each part of a path that it has recorded with O_NOFOLLOW, and gives up on any error
/// but ENOENT.
pub fn recorded_path_is_there_or_missing(name: &str) {
    let pod = nest_bind(Spec::empty_dir(name).start());
    let path = pod.volume.join("data");
    let is_over = AtomicBool::new(false);
    let errors = thread::scope(|scope| {
        let handler = scope.spawn(|| {
            let mut errors = BTreeSet::new();
            while !is_over.load(Ordering::Relaxed) {
                errors.extend(
                    open_without_following(&path)
                        .err()
                        .map(|errno| errno as i32),
                );
                thread::sleep(Duration::from_millis(5));
            }
            errors
        });
        let _over = scopeguard::guard((), |()| is_over.store(true, Ordering::Relaxed));
        pod.delete();
        await_emptying(&pod);
        until("the path is gone", || !path.exists());
        throughout(WATCH / 40, || pod.assert_unharmed());
        is_over.store(true, Ordering::Relaxed);
        handler.join().unwrap()
    });
    assert_eq!(
        Vec::from_iter(errors.into_iter().map(Errno::from_raw)),
        [Errno::ENOENT]
    );
    pod.await_gone();
}

fn open_without_following(path: &Path) -> nix::Result<()> {
    let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    let root = nix::fcntl::open("/", flags, Mode::empty())?;
    path.iter()
        .skip(1)
        .try_fold(root, |folder, name| {
            openat(folder, name, flags, Mode::empty())
        })
        .map(drop)
}

pub fn static_pod_returns_to_a_new_empty_dir(name: &str) {
    returns_with_no_api_server(name, "umount /v/data");
}

/// A stock node would wipe the disk.
pub fn so_does_one_that_left_its_disk_mounted(name: &str) {
    returns_with_no_api_server(name, "true");
}

/// Each life of the pod leaves one file in its emptyDir, and counts itself on its disk.
fn returns_with_no_api_server(name: &str, on_sigterm: &str) {
    let script = format!(
        "trap 'until [ -e /disk/go-on ]; do sleep 0.2; done; {on_sigterm}; exit' TERM
         mktemp -p /v life-XXXXXX; mkdir /v/data; mount --bind /disk /v/data
         echo >>/disk/lives; sleep 9999 & wait"
    );
    let uid = format!("{:032x}", fastrand::u128(..));
    let spec = with_its_disk(name)
        .script(&script)
        .unhurried()
        .set("/metadata", json!({"uid": uid}));
    let mut pod = spec.with_uid(&uid);
    pod.make_disk();
    let manifest = format!("/etc/kubernetes/manifests/{name}.json");
    let start = |life: usize| {
        fs::write("/etc/kubernetes/next", spec.manifest.to_string()).unwrap();
        fs::rename("/etc/kubernetes/next", &manifest).unwrap();
        until("the pod runs", || {
            fs::read(pod.disk.join("lives")).is_ok_and(|lives| lives.len() == life)
        });
        pod.sh("cd $VOLUME; ls -d life-*")
    };
    let first = start(1);
    fs::remove_file(&manifest).unwrap();
    throughout(WATCH / 4, || {
        assert!(
            node::is_mounted(&pod.volume.join("data")),
            "a running pod's volume has moved"
        )
    });
    node::stop("apiserver");
    pod.sh("touch $DISK/go-on");
    await_emptying(&pod);
    let second = start(2);
    assert!(
        !second.contains(&first),
        "the new pod has the old one's emptyDir"
    );
    node::start("apiserver");
    crate::support::janitor::await_the_api_server();
    throughout(WATCH / 4, || {
        assert_eq!(pod.sh("cd $VOLUME; ls -d life-*"), second)
    });
    fs::remove_file(&manifest).unwrap();
    pod.await_gone();
}
