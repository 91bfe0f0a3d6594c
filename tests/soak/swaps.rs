//! Pods swap the folders of a volume for symlinks while it is repaired. The links lead to a decoy of the same shape,
//! so a repair that followed one would find something there to unmount, unpin or remove.
//!
//! A volume is repaired only once its own pod's processes are gone, so a second pod shares it and goes on swapping.

use std::fs;
use std::path::Path;
use std::sync::Once;

use serde_json::{Value, json};

use crate::size::short_or_full;
use crate::support::janitor::{self, PARKED};
use crate::support::node::{self, DISKS};
use crate::support::pod::Pod;
use crate::support::shell::sh;
use crate::support::spec::Spec;
use crate::support::wait::until;
use crate::tracer::Tracer;

pub fn unprivileged_pod_swaps(name: &str) {
    let rights = json!({"runAsUser": 1000, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    for round in 0..short_or_full(1, 10) {
        let name = format!("{name}-{round}");
        let confined = |spec: Spec| spec.container(json!({"securityContext": rights}));
        swap_during_repair(&name, confined, "");
    }
}

/// It makes mounts itself, and both pods get copies of them all.
pub fn privileged_pod_swaps(name: &str) {
    for round in 0..short_or_full(1, 10) {
        swap_during_repair(
            &format!("{name}-{round}"),
            Spec::bidirectional,
            "mount -t tmpfs tmpfs $folder/m",
        );
    }
}

/// Each call that changes something waits before it starts, so that swaps land between the janitor's check and its act.
fn widen_the_races() {
    static ONCE: Once = Once::new();
    let changes = "umount2,mount,unlinkat,renameat2,ioctl";
    // It ends with the proxy.
    ONCE.call_once(|| {
        std::mem::forget(Tracer::attach(
            janitor::proxy(),
            changes,
            "delay_enter=15ms",
        ))
    });
}

fn swapping(folders: &str, decoy: &str, prepare: &str) -> String {
    format!(
        "trap exit TERM; cd /v
         for folder in {folders}; do mkdir -p $folder/m $folder/empty; touch $folder/file; {prepare}
         done
         until [ -e /gate/go ]; do sleep 0.1; done
         while :; do
           for folder in {folders}; do mv -T $folder $folder.real; ln -sT {decoy} $folder; done
           echo >>/gate/$HOSTNAME; sleep 0.02
           for folder in {folders}; do rm $folder; mv -T $folder.real $folder; done
           sleep 0.02
         done 2>/dev/null"
    )
}

fn swap_during_repair(name: &str, rights: impl Fn(Spec) -> Spec, prepare: &str) {
    widen_the_races();
    let decoy = format!("{DISKS}/{name}-decoy");
    let gate = format!("/run/gate-of-{name}");
    sh(&format!(
        "mkdir -m 777 {gate} {decoy}; cd {decoy}; mkdir m empty; mount -t tmpfs tmpfs m; touch m/file file; chattr +i file"
    ));
    let spec = |name: &str, folders| {
        rights(Spec::empty_dir(name))
            .script(&swapping(folders, &decoy, prepare))
            .waiting_for(&gate)
    };
    let mut pod = spec(name, "a b").start();
    let shared = json!({"emptyDir": null, "hostPath": {"path": pod.volume}});
    let accomplice = spec(&format!("{name}-accomplice"), "c d e")
        .set("/spec/volumes/0", shared)
        .start();
    let is_prepared = || {
        pod.volume.join("e/file").exists()
            && (prepare.is_empty() || node::is_mounted(&pod.volume.join("e/m")))
    };
    until("the pods have made their folders", is_prepared);
    pod.make_disk();
    pod.sh("cd $VOLUME; for folder in a b c d e; do mount --bind $DISK $folder/m; chattr +i $folder/file; done");
    pod.hold(pod.volume.join("c/m/sub"));
    pod.may_leave("scratch that was handed back", |pod| {
        pod.succeeds("ls -d $DIR.handed-back-*")
    });

    // The change time shows a flag that was cleared and set again.
    let survey = format!(
        r"cd {decoy}; find . -printf '%p %y %i %n %C@\n' | sort; lsattr file; findmnt -no ID,PROPAGATION -M {decoy}/m || true"
    );
    let before = sh(&survey);
    pod.requires(
        "something outside the pod's folder was touched",
        move |_| sh(&survey) == before,
    );
    let swaps =
        |pod: &Pod| fs::metadata(Path::new(&gate).join(&pod.name)).map_or(0, |count| count.len());
    fs::write(Path::new(&gate).join("go"), "").unwrap();
    until("both pods swap", || {
        swaps(&pod) > 0 && swaps(&accomplice) > 0
    });

    pod.delete();
    await_repair(&pod, "park");
    let when_parked = swaps(&accomplice);
    await_repair(&pod, "unmount");
    until("the volume is released", || {
        pod.assert_unharmed();
        janitor::set_aside(PARKED, &pod.uid).is_empty()
    });
    assert!(
        swaps(&accomplice) > when_parked,
        "nothing was swapped during the repair"
    );
    accomplice.delete();
    pod.await_gone();
    await_repair(&pod, "flags");
    accomplice.await_gone();
}

/// A folder that was handed back has the pod's UID at the start of its name.
fn await_repair(pod: &Pod, repair: &str) {
    let is_it = |entry: &Value| {
        entry["repair"] == repair
            && entry["pod"]["uid"]
                .as_str()
                .is_some_and(|uid| uid.starts_with(&pod.uid))
    };
    until(&format!("the repair `{repair}` is made"), || {
        janitor::action_log().iter().any(is_it)
    });
}
