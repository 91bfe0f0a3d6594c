//! Drills under the other runtimes that containerd can run, and in user namespaces.

use serde_json::json;

use crate::drills::runtime::busy_rootfs;
use crate::drills::{Fate, in_force_mode, named};
use crate::support::runner::Scenario;
use crate::support::spec::{self, Spec};
use crate::support::wait::{WATCH, throughout};
use crate::support::{api, cli, janitor, node};

/// The handlers of `scripts/node up --runtimes`.
const CLASSES: [(&str, &[&str]); 3] = [
    (
        "crun",
        &["healthy", "busy_secret", "bind_in_emptydir", "hung_shim"],
    ),
    ("sandboxed", &["healthy", "busy_secret", "bind_in_emptydir"]),
    (
        "user-namespaces",
        &[
            "busy_secret",
            "bind_in_emptydir",
            "busy_rootfs",
            "sandbox_restart_nested",
        ],
    ),
];

pub fn serve_kubelet() {
    const PATH: &str = "/apis/node.k8s.io/v1/runtimeclasses";
    for (class, _) in CLASSES
        .iter()
        .filter(|(class, _)| api::get(&format!("{PATH}/{class}")).is_none())
    {
        api::create(
            PATH,
            &json!({"metadata": {"name": class}, "handler": class}),
        );
    }
    janitor::serve_kubelet("force");
}

fn use_class(class: &str) {
    spec::for_every_pod(
        json!({"runtimeClassName": class, "hostUsers": class != "user-namespaces"}),
    );
}

pub fn scenarios() -> Vec<Scenario> {
    let mut all = vec![
        Scenario::new(
            "sandbox_that_hides_its_processes",
            sandbox_that_hides_its_processes,
        ),
        Scenario::new("crun_busy_rootfs", crun_busy_rootfs),
    ];
    for (class, drills) in CLASSES {
        all.extend(named(drills).into_iter().map(|drill| {
            Scenario::new(
                format!("{}_{}", class.replace('-', "_"), drill.name).leak(),
                move |name| {
                    use_class(class);
                    let pod = (drill.plant)(name);
                    let is_mapped = || !pod.sh("cat /proc/$PID/uid_map").ends_with("4294967295");
                    assert!(class != "user-namespaces" || drill.fate == Fate::Lives || is_mapped());
                    in_force_mode(drill.fate, pod);
                },
            )
        }));
    }
    all
}

/// Once containerd's first delete has failed, each retry fails on crun's words for a missing container. The pod opts
/// out until then, since an early unmount would spare it that.
fn crun_busy_rootfs(name: &str) {
    use_class("crun");
    let mut pod = busy_rootfs(name);
    api::patch(
        &pod.path(),
        &json!({"metadata": {"annotations": {"cri-janitor/skip": "true"}}}),
    );
    pod.delete();
    pod.await_event(
        &["TeardownBlocked", "WouldRepair"],
        &["crun has already deleted"],
    );
    pod.allow_force();
    api::patch(&pod.path(), &json!({"metadata": {"annotations": null}}));
    pod.await_gone();
    pod.await_event(&["Repaired"], &["crun has already deleted"]);
}

/// Nothing of the container is in its cgroup, and its rootfs is busy, as a dead one's would be.
fn sandbox_that_hides_its_processes(name: &str) {
    use_class("sandboxed");
    let mut pod = Spec::secret(name)
        .script("trap exit TERM; sleep 54321 & wait")
        .start();
    assert!(
        !pod.succeeds("pgrep -xf 'sleep 54321'"),
        "the host sees its process"
    );
    pod.hold(pod.running().rootfs.join("bin/busybox"));
    // Under gVisor's own shim all runs in the sandbox's cgroup, and a PID file need not name anything that lasts.
    pod.sh(&format!(
        "echo 4194303 >$ROOTFS/../init.pid
         for own in $(find /sys/fs/cgroup/{{,*/}}${{CGROUP#/}} -maxdepth 1 -name '*{}*' 2>/dev/null); do
           for pid in $(cat $own/cgroup.procs); do echo $pid >$(echo $own/../*$SANDBOX*)/cgroup.procs; done
         done",
        pod.running().container
    ));
    throughout(WATCH / 2, || {
        cli::run(&format!("sweep --apply --mode force --pod {name}"));
        assert!(
            node::is_mounted(&pod.running().rootfs),
            "a live container's rootfs was unmounted"
        );
    });
    pod.sh("kubectl exec $NAME -- cat /v/key");
    assert!(pod.events().is_empty() && pod.restarts() == 0);
}
