//! What the proxy refuses to do, and what it still does when it cannot repair.

use std::fs;
use std::process::{Command, Stdio};

use engine::kernel::{mountinfo, subtree};
use k8s_cri::v1::RunPodSandboxRequest;
use planner::model::NodePath;

use crate::drills::empty_dirs::{bind_in_emptydir, rbind_in_emptydir};
use crate::drills::volumes::{busy_secret, held};
use crate::relaying::pod_starts_and_goes;
use crate::support::dying::DyingRuntime;
use crate::support::janitor::{self, SOCKET};
use crate::support::pod::Pod;
use crate::support::shell::{Process, sh};
use crate::support::spec::Spec;
use crate::support::wait::{WATCH, throughout, until};
use crate::support::{api, cli, cri, node};

/// With no kubelet, so that nothing follows the stop.
fn stop_sandbox(pod: &Pod) {
    node::stop("kubelet");
    cri::stop_sandbox(SOCKET, &pod.running().sandbox);
}

/// Where the kernel has `listmount`, the guard relies on it alone.
pub fn a_folders_mounts_are_those_of_the_whole_table(_: &str) {
    sh(
        r#"mkdir -p /var/lib/tree/{in/hidden,in/stacked,out/moved,in-2/other}; cd /var/lib/tree
          for point in in/hidden/below in/hidden in/stacked in/stacked out/moved in-2/other $'in/a b\n\\\xff'; do
            mount --mkdir -t tmpfs tmpfs "$point"
          done
          mount --mkdir --bind in/stacked in/slave; mount --make-slave in/slave; mount --mkdir --bind in-2 in/bind
          mv out in/"#,
    );
    let folder = NodePath::from("/var/lib/tree/in");
    let whole = mountinfo::own().unwrap();
    let has_listmount = sh(r"printf '6.8\n%s\n' $(uname -r) | sort -V | head -n 1") == "6.8";
    let part = subtree::below(&[&folder, &"/var/lib/tree/absent".into()]);
    assert_eq!(part.is_ok(), has_listmount, "{part:?}");
    if let Ok(part) = part {
        assert_eq!(part.within(&folder).count(), 8);
        assert!(part.within(&folder).eq(whole.within(&folder)), "{part:#?}");
        assert_eq!(part.trees_within(&folder), whole.trees_within(&folder));
        assert!(
            part.resolve(&folder).is_some() && !part.has_any_within("/var/lib/tree/in-2".as_ref())
        );
    }
    // The caller must not take a folder that a mount covers for one without mounts.
    assert!(subtree::below(&[&folder.join("hidden")]).is_err());
    // Other scenarios read the table as text.
    sh(r"umount $'/var/lib/tree/in/a b\n\\\xff'");
}

/// The mount table from before the stop does not show it.
pub fn mount_made_during_the_stop_is_parked(name: &str) {
    node::chain_obstructive_cni_plugin();
    let mut pod = Spec::empty_dir(name).start();
    pod.make_disk();
    pod.sh(r#"echo "mkdir $VOLUME/data && mount --bind $DISK $VOLUME/data" >/run/on-del-$SANDBOX"#);
    stop_sandbox(&pod);
    assert_eq!(janitor::set_aside(janitor::PARKED, &pod.uid).len(), 1);
    pod.assert_unharmed();
}

/// A rename brings no new mount, so nothing tells that an earlier table is out of date.
pub fn mount_moved_in_during_the_stop_is_parked(name: &str) {
    node::chain_obstructive_cni_plugin();
    let mut pod = Spec::empty_dir(name).start();
    pod.make_disk();
    pod.sh(r#"mount --mkdir --bind $DISK $DIR/elsewhere/data
              echo "mv $DIR/elsewhere $VOLUME/" >/run/on-del-$SANDBOX"#);
    stop_sandbox(&pod);
    assert_eq!(janitor::set_aside(janitor::PARKED, &pod.uid).len(), 1);
    pod.assert_unharmed();
}

/// Its containers would write to the node's disk.
pub fn no_start_on_a_volume_that_a_repair_unmounted(name: &str) {
    let pod = held(Spec::memory(name).start(), |pod| pod.volume.clone());
    stop_sandbox(&pod);
    pod.delete();
    until("the volume is unmounted", || !node::is_mounted(&pod.volume));

    let config = cri::sandbox_config(&pod);
    let start = cri::call(cri::v1(SOCKET).run_pod_sandbox(RunPodSandboxRequest {
        config,
        ..Default::default()
    }));
    let refusal = start.expect_err("the pod started on a bare folder");
    assert!(
        refusal
            .message()
            .contains("was unmounted when this pod had finished"),
        "{refusal:?}"
    );
    node::start_kubelet(SOCKET);
    until("the pod is deleted", || pod.object().is_none());
}

/// An unmount there would succeed, and leave the host's mount as it was.
pub fn only_relays_in_a_mount_namespace_of_its_own(name: &str) {
    janitor::start_as(Command::new("unshare").args([
        "-m",
        "--propagation",
        "slave",
        "cri-janitor",
        "serve",
    ]));
    let mut pod = busy_secret(name);
    pod.delete();
    until("an event says so", || {
        api::janitor_events()
            .iter()
            .any(|event| event.reason == "RelayOnly")
    });
    assert_eq!(cli::metric("relay_only"), 1.0);
    until("the kubelet has tried", || {
        !pod.dir
            .join("plugins/kubernetes.io~empty-dir/wrapped_v")
            .exists()
    });
    throughout(WATCH / 4, || {
        assert!(
            !janitor::action_log()
                .iter()
                .any(|entry| entry["pod"]["uid"] == pod.uid)
        )
    });
    pod.lift_fault();
    pod.await_gone();
    keeps_its_files(&bind_in_emptydir(&format!("{name}-exposed")));
}

#[track_caller]
pub fn keeps_its_files(pod: &Pod) {
    pod.delete();
    until("the kubelet is through with the volume", || {
        !pod.dir.exists() || !pod.disk.join("sub").exists()
    });
    pod.assert_unharmed();
}

/// Its process is gone while its socket still takes connections, which says nothing about its namespaces.
pub fn a_dying_runtime_switches_nothing_off(name: &str) {
    let pod = bind_in_emptydir(name);
    let runtime = DyingRuntime::start();
    janitor::start(&["--runtime-endpoint", DyingRuntime::SOCKET]);
    keeps_its_files(&pod);
    assert_eq!(cli::metric("relay_only"), 0.0);
    runtime.come_back();
    pod.await_gone();
}

pub fn relays_when_no_reconcile_succeeds(name: &str) {
    janitor::start(&["--kubelet-root", "/missing"]);
    pod_starts_and_goes(name);
    assert!(node::log("janitor").contains("find the kubelet's root /missing"));
}

/// As systemd's sandboxed services and CSI node plugins do. Each keeps its copy, since that unmount must not propagate.
pub fn many_namespaces_follow_the_hosts_mounts(name: &str) {
    let follow = || {
        let mut agent = Command::new("unshare");
        Process::spawn(
            agent
                .args(["-m", "--propagation", "slave", "sleep", "infinity"])
                .stdin(Stdio::null()),
            "holders",
        )
    };
    let agents: Vec<_> = (0..24).map(|_| follow()).collect();
    let read = |agent: &Process, file| fs::read_to_string(format!("/proc/{agent}/{file}")).unwrap();
    until("each has its namespace", || {
        agents.iter().all(|agent| read(agent, "comm") == "sleep\n")
    });
    let pod = rbind_in_emptydir(name);
    let holders = || {
        agents
            .iter()
            .filter(|agent| read(agent, "mountinfo").contains(&pod.uid))
            .count()
    };
    assert_eq!(holders(), agents.len());
    pod.delete();
    pod.await_gone();
    until("the copies are gone", || holders() == 0);
    agents.into_iter().for_each(Process::kill);
}
