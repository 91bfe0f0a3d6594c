//! A FUSE or network mount that does not answer, and tasks that are blocked in the kernel.

use std::collections::{BTreeSet, HashSet};

use super::{Fault, some_of};
use crate::model::evidence::Doomed;
use crate::model::{Action, Cause, Finding, Health, Inspected, Mount, Namespace, Pod, Snapshot, Visit};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let doomed = Doomed::check(snapshot, pod);
    let blocked: Vec<_> = (pod.processes().iter())
        .filter(|process| process.state == 'D' || (process.dying && matches!(process.state, 'S' | 'I')))
        .map(|process| format!("{process} is blocked at wait channel {}", process.wait_channel))
        .collect();
    let mut connections = HashSet::new();
    let hung = (snapshot.remote_mounts(pod).into_iter())
        .filter(|(_, mount)| snapshot.health(mount) == Some(Health::Hung) && connections.insert(mount.device));
    let mut findings: Vec<_> =
        hung.map(|(namespace, mount)| judge(snapshot, pod, namespace, mount, &blocked)).collect();

    let is_frozen = pod.cgroups.get().into_iter().flat_map(|cgroups| &cgroups.all).any(|cgroup| cgroup.frozen);
    if findings.is_empty() && doomed.is_some() && !blocked.is_empty() && !is_frozen {
        let fault = Fault::new(Some(pod), Cause::BlockedTask, None, some_of(blocked));
        findings.push(
            fault.manual("No signal ends it. Bring back the disk or server that it waits for, or reboot the node"),
        );
    }
    findings
}

fn judge(snapshot: &Snapshot, pod: &Pod, namespace: Option<&Namespace>, mount: &Mount, blocked: &[String]) -> Finding {
    let inside = if namespace.is_some() { " inside the pod" } else { "" };
    let mut detail = format!("The {} mount at {}{inside} does not answer", mount.fs_type, mount.point);
    if !blocked.is_empty() {
        detail += &format!("; {}", some_of(blocked));
    }
    let elsewhere = Inspected::check(snapshot, pod).map(|seen| mounted_elsewhere(seen, mount));
    if let Some(places) = elsewhere.as_ref().filter(|places| !places.is_empty()) {
        detail += &format!("; it is also mounted at {}", some_of(places));
    }
    let fault = Fault::at(pod, Cause::HungMount, &mount.point, detail);
    match (elsewhere.as_deref(), Doomed::check(snapshot, pod)) {
        (None, _) => fault.manual("Its other users are not known. Revive its daemon or server"),
        (Some([_, ..]), _) => fault.manual("An abort would break its other users. Revive its daemon or server"),
        (Some([]), None) => fault
            .manual("Revive its daemon or server. It can be aborted once the pod is deleted and past its grace period"),
        (Some([]), Some(doomed)) => {
            let not_before = doomed.since() + snapshot.policy.patience;
            let visit = namespace.map(Visit::from);
            fault.act(Action::Abort(doomed, visit, mount.into()), not_before)
        }
    }
}

/// An abort ends the connection for every mount of it, in every namespace.
fn mounted_elsewhere(inspected: Inspected, mount: &Mount) -> Vec<String> {
    let (pod, mut seen, mut places) = (inspected.pod, BTreeSet::new(), Vec::new());
    for (namespace, table) in inspected.tables() {
        if namespace.is_some_and(|namespace| namespace.pod.as_ref() == Some(&pod.id.uid)) {
            continue;
        }
        for other in table.all().iter().filter(|other| other.device == mount.device) {
            if pod.relative(&other.point).is_none() && seen.insert(&other.point) {
                let user = namespace.map(|namespace| format!(" for {}", namespace.process));
                places.push(format!("{}{}", other.point, user.unwrap_or_default()));
            }
        }
    }
    places
}
