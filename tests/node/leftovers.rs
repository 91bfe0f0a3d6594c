//! What no CRI call will mention again, cleared by `cri-janitor sweep` on a node with no proxy.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use k8s_cri::v1::{
    PodSandboxConfig, PodSandboxMetadata, RemovePodSandboxRequest, RunPodSandboxRequest,
};
use serde_json::json;

use crate::drills::volumes::busy_secret;
use crate::support::cli::{self, await_finding};
use crate::support::cri;
use crate::support::csi::{self, Backing};
use crate::support::janitor::QUARANTINE;
use crate::support::node;
use crate::support::pod::{Pod, has_word};
use crate::support::shell::{Process, bash, sh};
use crate::support::spec::{self, Spec};
use crate::support::wait::{WATCH, eventually, throughout, until};

const PODS: &str = "/var/lib/kubelet/pods";

fn sweep_until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(|| {
        let run = cli::run("sweep --apply");
        holds()
            .then_some(())
            .ok_or_else(|| format!("still waiting until {what}: {run:?}"))
    });
}

/// A folder as a reboot leaves it, with a file where its persistent volume was mounted.
fn plant_orphan(number: usize) -> PathBuf {
    let folder = Path::new(PODS).join(format!("0bad0bad-0000-4000-8000-{number:012}"));
    let volume = folder.join("volumes/kubernetes.io~csi/pv");
    fs::create_dir_all(volume.join("mount")).unwrap();
    fs::write(volume.join("mount/file"), format!("only-copy-{number}\n")).unwrap();
    let data = json!({"driverName": csi::NAME, "volumeHandle": format!("Bind:gone-{number}"), "specVolID": "pv"});
    fs::write(volume.join("vol_data.json"), data.to_string()).unwrap();
    folder
}

pub fn two_thousand_orphaned_folders(name: &str) {
    let bystander = Spec::secret(name).start();
    // A running kubelet would remove a folder before its file is in it.
    node::stop("kubelet");
    let orphans: Vec<_> = (0..2000).map(plant_orphan).collect();
    spec::make_disk(name);
    for orphan in &orphans[..5] {
        bystander.sh(&format!(
            "cd {orphan:?}; mkdir -p volume-subpaths/pv/c/0; mount --bind $DISK/sub volume-subpaths/pv/c/0
             chain=volumes/kubernetes.io~configmap/wrapped_a.deleting~1.deleting~2; mkdir -p $chain; touch $chain/key"
        ));
    }
    let listing = || sh(&format!("find {PODS}/0bad0bad-* | cksum"));
    let before = listing();
    assert!(cli::findings(&cli::json("sweep")).len() >= 2000);
    assert_eq!(
        listing(),
        before,
        "a sweep without --apply changed something"
    );

    let started = Instant::now();
    let run = cli::run("sweep --apply");
    node::note(&format!(
        "sweep --apply of 2,000 folders took {:.1?}",
        started.elapsed()
    ));
    let left = orphans[5..].iter().filter(|orphan| orphan.exists()).count();
    assert_eq!(left, 0, "{:.2000}", run.stdout + &run.stderr);
    // The kubelet deletes the scratch of the first five.
    node::start_kubelet(node::runtime_socket());
    until("every folder is gone", || {
        !orphans.iter().any(|orphan| orphan.exists())
    });
    assert_eq!(
        sh(&format!(
            "grep -rh only-copy- {QUARANTINE} | sort -u | wc -l"
        )),
        "2000"
    );
    assert!(bystander.disk.join("sub/precious").exists() && bystander.volume.join("key").exists());
}

/// An agent that mounted the host's root without propagation keeps a copy of every mount.
pub fn mount_leaked_into_an_agent(name: &str) {
    let pod = Spec::secret(name).start();
    let neighbour = Spec::secret(&format!("{name}-neighbour")).start();
    let agent = Process::spawn(
        Command::new("unshare")
            .args(["-m", "sleep", "infinity"])
            .stdin(Stdio::null()),
        "holders",
    );
    until("the agent has its namespace", || {
        fs::read(format!("/proc/{agent}/comm")).unwrap() == b"sleep\n"
    });
    let copies = |pod: &Pod| {
        fs::read_to_string(format!("/proc/{agent}/mountinfo"))
            .unwrap()
            .matches(&pod.uid)
            .count()
    };
    let neighbours = copies(&neighbour);
    // This kernel would drop the copies once the kubelet removed their folders. An old one answers EBUSY, which
    // leaves things as they are here: unmounted on the host, with the folders in place.
    node::stop("kubelet");
    pod.force_delete();
    cri::stop_sandbox(node::runtime_socket(), &pod.running().sandbox);
    pod.sh("umount $DIR/volumes/*/*");

    let finding = await_finding("sweep", "leaked-mount", &pod.uid);
    assert!(
        has_word(&finding.to_string(), &agent.to_string()),
        "{finding}"
    );
    assert!(copies(&pod) > 0);
    sweep_until("the copies are gone", || copies(&pod) == 0);
    assert_eq!(copies(&neighbour), neighbours);
    agent.kill();
}

/// The kubelet has its root by a bind that is not recursive, so it neither sees the mount nor can remove its folder.
pub fn mount_hidden_from_the_kubelet(name: &str) {
    let pod = Spec::memory(name).start();
    fs::create_dir("/run/boxed").unwrap();
    let script = r#"mount --bind /var/lib/kubelet /var/lib/kubelet && exec "$0" "$@""#;
    let wrapper = format!(
        "#!/bin/sh\nexec unshare -m --propagation slave sh -c '{script}' {} \"$@\"",
        sh("type -P kubelet")
    );
    fs::write("/run/boxed/script", wrapper).unwrap();
    sh("install /run/boxed/script /run/boxed/kubelet; PATH=/run/boxed:$PATH nodectl start kubelet");
    pod.delete();
    await_finding("sweep", "hidden-mount", &pod.uid);
    sweep_until("the mount is gone", || {
        node::mounts_with(&pod.uid).is_empty()
    });
    pod.await_gone();
    node::stop("kubelet");
}

fn remove_sandbox(pod: &Pod) {
    let remove = RemovePodSandboxRequest {
        pod_sandbox_id: pod.running().sandbox.clone(),
    };
    until("the sandbox is removed", || {
        cri::call(cri::v1(node::runtime_socket()).remove_pod_sandbox(remove.clone())).is_ok()
    });
}

/// A runtime that lost a sandbox's record leaves its netns file, its lease and its CNI cache file.
pub fn netns_and_lease_of_no_sandbox(name: &str) {
    let lost = Spec::secret(name).start();
    let live = Spec::secret(&format!("{name}-live")).start();
    lost.sh("cd /var/lib/cni; grep -rl $SANDBOX . | tar -cf /run/cni.tar -T -");
    lost.delete();
    lost.await_gone();
    remove_sandbox(&lost);
    lost.sh("tar -C /var/lib/cni -xf /run/cni.tar; ip netns add ${NETNS##*/}");
    let foreign = [
        "/run/netns/mine",
        "/run/netns/cni-0bad0bad-0000-4000-8000-000000000000",
        "/var/lib/cni/networks/pods/10.88.3.3",
    ];
    sh(&format!(
        "for file in {} {}; do ip netns add ${{file##*/}}; done; printf 'other\r\neth0' >{}",
        foreign[0], foreign[1], foreign[2]
    ));
    let run = lost.running();
    await_finding(
        "sweep",
        "leftover-netns",
        run.netns.file_name().unwrap().to_str().unwrap(),
    );
    await_finding("sweep", "leftover-lease", &run.ip);

    let lock = File::open("/var/lib/cni/networks/pods/lock").unwrap();
    lock.lock().unwrap();
    let blocked = Process::spawn(
        bash("exec cri-janitor sweep --apply").stdin(Stdio::null()),
        "sweep",
    );
    throughout(WATCH / 4, || {
        assert!(
            run.has_lease(),
            "the lease was changed without the plugin's lock"
        )
    });
    lock.unlock().unwrap();
    until("that sweep ends", || !blocked.is_alive());
    sweep_until("all that is proven is gone", || {
        !run.netns.exists() && !run.has_lease()
    });
    assert!(
        foreign.iter().all(|file| Path::new(file).exists()),
        "something of another owner was removed"
    );
    assert!(node::is_mounted(&live.running().netns) && live.running().has_lease());
}

/// Until CNI ADD returns, the runtime does not list the sandbox that owns the netns and the lease.
pub fn sandbox_that_is_being_created(name: &str) {
    node::chain_obstructive_cni_plugin();
    let delay = format!("/run/delay-{name}");
    fs::write(&delay, "").unwrap();
    let mut pod = Spec::secret(name).create();
    let (sandbox, netns) = eventually(|| {
        let seen = fs::read_to_string(format!("{delay}.seen")).unwrap_or_default();
        seen.trim()
            .split_once(' ')
            .map(|(id, netns)| (id.to_owned(), netns.to_owned()))
            .ok_or("no ADD yet".into())
    });
    throughout(WATCH / 2, || {
        cli::run("sweep --apply");
        sh(&format!(
            "mountpoint {netns} && grep -rq {sandbox} /var/lib/cni/networks"
        ));
    });
    fs::remove_file(delay).unwrap();
    pod.await_ready();
    assert_eq!(pod.running().sandbox, sandbox);
}

/// containerd 2.1 leaves the shim of a sandbox whose pause process died first.
pub fn shim_of_no_sandbox(name: &str) {
    let pod = Spec::secret(name)
        .set("/spec", json!({"restartPolicy": "Never"}))
        .start();
    let live = Spec::secret(&format!("{name}-live")).start();
    pod.running().end_sandbox();
    until("the pod has ended", || {
        pod.container_status()["state"]["terminated"].is_object()
    });
    pod.delete();
    until("the pod is deleted", || pod.object().is_none());
    remove_sandbox(&pod);
    let shim = pod.running().shim;
    await_finding("sweep", "leftover-shim", &shim.to_string());
    assert!(shim.is_alive());
    sweep_until("the shim is gone", || !shim.is_alive());
    assert!(live.running().shim.is_alive());
}

/// With no proxy, nothing has kept a copy.
pub fn vol_data_with_no_copy(name: &str) {
    let pod = Spec::csi(name, Backing::Bind).start();
    pod.sh("cp $VOLUME/../vol_data.json /run/; : >$VOLUME/../vol_data.json");
    pod.delete();
    await_finding(&format!("explain {name}"), "lost-vol-data", "no saved copy");
    pod.sh("cp /run/vol_data.json $VOLUME/../");
    pod.await_gone();
}

pub fn absent_csi_driver(name: &str) {
    let pod = Spec::csi(name, Backing::Bind).start();
    csi::uninstall();
    pod.delete();
    await_finding(&format!("explain {name}"), "absent-csi-driver", csi::NAME);
    csi::start();
    pod.await_gone();
}

pub fn force_deleted_pod_still_runs(name: &str) {
    let pod = busy_secret(name);
    node::stop("kubelet");
    pod.force_delete();
    await_finding("sweep --apply", "still-running", &pod.uid);
    throughout(WATCH / 2, || drop(cli::run("sweep --apply")));
    assert!(pod.running().process.is_alive() && node::is_mounted(&pod.volume));
}

pub fn mount_table_doubles(name: &str) {
    spec::make_disk(name);
    let disk = format!("{}/{name}", node::DISKS);
    sh(&format!(
        "for _ in $(seq 7); do mount --bind {disk} {disk}; done"
    ));
    let copies = node::mounts_with(&disk).len();
    assert!(copies >= 100, "{copies}");
    await_finding("sweep --apply", "mount-table-growing", &disk);
    assert_eq!(node::mounts_with(&disk).len(), copies);
    sh(&format!("while umount {disk}; do :; done"));
}

/// Annotations are copied into each sandbox and so into each list.
pub fn list_reply_nears_its_limit(name: &str) {
    node::stop("kubelet");
    let metadata = PodSandboxMetadata {
        name: name.into(),
        namespace: "default".into(),
        uid: name.into(),
        attempt: 0,
    };
    let annotations = [("large".into(), "x".repeat(13 << 20))].into();
    let config = Some(PodSandboxConfig {
        metadata: Some(metadata),
        annotations,
        ..Default::default()
    });
    let run = RunPodSandboxRequest {
        config,
        ..Default::default()
    };
    let pod_sandbox_id = cri::call(cri::v1(node::runtime_socket()).run_pod_sandbox(run))
        .unwrap()
        .pod_sandbox_id;
    await_finding("status", "large-list-reply", "13 MiB");
    cri::call(
        cri::v1(node::runtime_socket())
            .remove_pod_sandbox(RemovePodSandboxRequest { pod_sandbox_id }),
    )
    .unwrap();
}

/// No proxy has seen the stop fail, and the runtime shows the sandbox as stopped.
pub fn cni_del_fails_unseen(name: &str) {
    let mut pod = (crate::drills::named(&["cni_del_fails"])[0].plant)(name);
    pod.hold(pod.volume.join("key"));
    pod.delete();
    await_finding(&format!("explain {name}"), "cni-del-fails", "agent is away");
    // Without the kubelet's log, its events tell the same to whoever may read them.
    node::stop("kubelet");
    await_finding(
        &format!("explain {name} --kubeconfig /etc/kubernetes/admin.conf"),
        "cni-del-fails",
        "agent is away",
    );
    node::run_kubelet_on(node::runtime_socket());
    let report = cli::json(&format!("explain {name}"));
    assert_eq!(
        (&report["stage"], &report["forceDelete"]["safe"]),
        (&json!("stopping-sandbox"), &json!(false))
    );
    cli::run(&format!("sweep --apply --pod {name}"));
    pod.assert_unharmed();
    pod.lift_fault();
    pod.await_gone();
}
