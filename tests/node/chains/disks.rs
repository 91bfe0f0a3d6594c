//! A disk that outlives its pod. It is reported on the claim and on the node, and left alone.

use std::path::Path;

use super::processes::bystander;
use crate::drills::volumes::is_unstaged;
use crate::drills::waits::bind_of_the_device;
use crate::support::csi::Backing;
use crate::support::pod::{Pod, has_word};
use crate::support::spec::Spec;
use crate::support::wait::{WATCH, throughout, until};
use crate::support::{api, cli, node};

/// With its staging mount.
fn with_a_disk(name: &str) -> (Pod, String) {
    let pod = Spec::csi(name, Backing::Block).start();
    let staging = pod.sh("findmnt -no TARGET $(findmnt -no SOURCE $VOLUME) | grep globalmount");
    (pod, staging)
}

/// Returns the command that the event on the claim ends with.
#[track_caller]
fn is_reported(pod: &Pod, words: &[&str]) -> String {
    let claim = format!(
        "/api/v1/namespaces/default/persistentvolumeclaims/{}",
        pod.name
    );
    let uid = api::get(&claim).unwrap()["metadata"]["uid"].clone();
    let events = format!(
        "/api/v1/events?fieldSelector=source%3Dcri-janitor,involvedObject.uid%3D{}",
        uid.as_str().unwrap()
    );
    let mut message = String::new();
    until(&format!("the claim hears of {words:?}"), || {
        let all = api::get(&events).unwrap();
        let last = all["items"]
            .as_array()
            .unwrap()
            .last()
            .cloned()
            .unwrap_or_default();
        message = last["message"].as_str().unwrap_or_default().into();
        words.iter().all(|word| has_word(&message, word))
    });
    api::await_node_warning("TeardownBlocked", &message);
    pod.assert_unharmed();
    message.rsplit_once(": ").unwrap().1.into()
}

fn delete(pod: &Pod) {
    pod.delete();
    until("the pod goes", || pod.object().is_none());
}

/// kubernetes#122342
pub fn staging_still_referenced(name: &str) {
    let (pod, staging) = with_a_disk(name);
    let other = pod.sh("mount --mkdir --bind --make-private $VOLUME $DISK.other; echo $DISK.other");
    delete(&pod);
    let command = is_reported(&pod, &[&other]);
    cli::await_finding("status", "stranded-volume", &other);
    assert!(node::is_mounted(Path::new(&staging)) && node::is_mounted(Path::new(&other)));
    assert_eq!(command, format!("umount {other}"));
}

/// kubernetes#104785: the device cannot be unmapped, since a container still has its filesystem.
pub fn mounted_in_another_namespace(name: &str) {
    let (mut pod, _) = with_a_disk(name);
    let script = "exec unshare -m --propagation slave sh -c \
                  'mount --mkdir --bind --make-private $VOLUME $DISK.other; touch $DISK.ready; exec sleep infinity'";
    let holder = bystander(&mut pod, script).to_string();
    until("it has mounted", || {
        pod.disk.with_extension("ready").exists()
    });
    delete(&pod);
    let command = is_reported(&pod, &[&holder, "unstaged"]);
    pod.sh(&command);
    until("the device is free", || {
        !pod.succeeds("losetup -j $DISK.img | grep .")
    });
}

pub fn open_after_a_lazy_unmount(name: &str) {
    let (mut pod, _) = with_a_disk(name);
    pod.sh("mount --mkdir --bind --make-private $VOLUME $DISK.other");
    let holder = pod.hold(pod.disk.with_extension("other").join("sub/precious"));
    pod.sh("umount --lazy $DISK.other");
    delete(&pod);
    assert_eq!(
        is_reported(&pod, &[&holder.to_string()]),
        format!("kill {holder}")
    );
}

pub fn open_in_the_staging_mount(name: &str) {
    let (mut pod, staging) = with_a_disk(name);
    let holder = pod.hold(format!("{staging}/sub/precious"));
    delete(&pod);
    assert_eq!(
        is_reported(&pod, &[&holder.to_string()]),
        format!("kill {holder}")
    );
}

/// Nor is one that a pod still has, whatever else has mounted it.
pub fn a_disk_that_is_let_go_is_not_reported(name: &str) {
    let (pod, _) = with_a_disk(name);
    let live = format!("{name}-live");
    with_a_disk(&live)
        .0
        .sh("mount --mkdir --bind --make-private $VOLUME $DISK.other");
    delete(&pod);
    until("it is unstaged", || is_unstaged(&pod));
    throughout(WATCH * 5 / 2, || {
        let events = api::janitor_events();
        assert!(
            !events.iter().any(|it| it.message.contains(name)),
            "{events:#?}"
        );
    });
}

/// A kubelet that restarts beside a held raw device removes the pod, and forgets the device.
pub fn mapped_across_a_kubelet_restart(name: &str) {
    let mut pod = Spec::raw_block(name).start();
    let bind = bind_of_the_device(&pod);
    let holder = pod.hold(&bind).to_string();
    pod.delete();
    pod.await_event(&["TeardownBlocked"], &[&holder]);
    node::start_kubelet(&node::kubelet_endpoint());
    until("the pod goes", || pod.object().is_none());
    is_reported(&pod, &[&holder, "mapped"]);
    pod.lift_fault();
    let finding = cli::await_finding("status", "stranded-volume", "unmap it");
    pod.sh(finding["command"].as_str().unwrap());
    assert!(!node::is_mounted(&bind));
}
