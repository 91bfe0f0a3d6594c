//! Processes in uninterruptible sleep, and what they wait for. No signal ends one, so there is no repair.

use super::{Fault, advice, first_few};
use crate::model::{
    Blocked, Cause, Finding, GraceExpired, Inspected, Mount, Pod, Process, Snapshot,
};

/// The pod's own, each as a clause.
pub fn own(snapshot: &Snapshot, pod: &Pod) -> Vec<String> {
    let is_blocked = |process: &&Process| {
        let is_killed_in_vain = process.dying && matches!(process.state, 'S' | 'I');
        (process.state == 'D' || is_killed_in_vain) && !process.waits_for_its_namespace()
    };
    let inspected = |process: &Process| {
        Inspected::check(snapshot, pod)?
            .blocked()
            .find(|it| it.process.pid == process.pid)
    };
    let describe = |process| inspected(process).map_or_else(|| sleeps(process), describe);
    pod.processes()
        .iter()
        .filter(is_blocked)
        .map(describe)
        .collect()
}

/// For a pod with no hung mount.
pub fn find(snapshot: &Snapshot, pod: &Pod) -> Option<Finding> {
    let is_frozen = pod
        .cgroups
        .get()
        .into_iter()
        .flat_map(|cgroups| &cgroups.all)
        .any(|cgroup| cgroup.frozen);
    let is_own = |blocked: &&Blocked| {
        pod.processes()
            .iter()
            .any(|process| process.pid == blocked.process.pid)
    };
    let inspected = Inspected::check(snapshot, pod)
        .into_iter()
        .flat_map(Inspected::blocked)
        .filter(is_own);
    judge(snapshot, pod, own(snapshot, pod), inspected.collect()).filter(|_| !is_frozen)
}

/// The kubelet, a shim or an `umount` that is at work on the pod. Any of them sleeps for a moment now and then, so
/// this is asked only when nothing else explains a stuck pod.
pub fn find_on_the_host(snapshot: &Snapshot, pod: &Pod) -> Option<Finding> {
    let blocked: Vec<_> = Inspected::check(snapshot, pod)
        .filter(|_| pod.is_stuck(snapshot.now))?
        .blocked()
        .collect();
    judge(
        snapshot,
        pod,
        blocked.iter().copied().map(describe).collect(),
        blocked,
    )
}

fn judge(
    snapshot: &Snapshot,
    pod: &Pod,
    clauses: Vec<String>,
    blocked: Vec<&Blocked>,
) -> Option<Finding> {
    GraceExpired::check(snapshot, pod).filter(|_| !clauses.is_empty())?;
    let Some(writer) = blocked.iter().find(|blocked| blocked.is_frozen_out) else {
        let fault = Fault::new(Some(pod), Cause::BlockedTask, None, first_few(clauses));
        return Some(fault.manual(advice::FOR_A_BLOCKED_TASK));
    };
    let is_a_disk = |mount: &&Mount| {
        !mount.is_virtual() && !mount.is_remote() && !snapshot.is_host_filesystem(mount)
    };
    let volumes = snapshot
        .mounts
        .in_trees(snapshot.volume_trees(pod))
        .into_iter();
    let mut suspects: Vec<_> = match &writer.file {
        Some((_, Some(device))) => volumes
            .chain(snapshot.mounts.all())
            .filter(|mount| mount.device == *device)
            .take(1)
            .collect(),
        _ => volumes.filter(is_a_disk).collect(),
    };
    suspects.sort_by_key(|mount| (mount.device.0, mount.device.1));
    suspects.dedup_by_key(|mount| mount.device);
    let which = match suspects.as_slice() {
        [] => String::new(),
        [only] => format!(", the {only}"),
        several => format!(", one of {}", first_few(several)),
    };
    let detail = format!(
        "{}, in a write to a frozen filesystem{which}",
        describe(writer)
    );
    let thaws: Option<Vec<_>> = suspects
        .iter()
        .map(|mount| advice::on_path("fsfreeze --unfreeze", &mount.point))
        .collect();
    let fault = Fault::new(
        Some(pod),
        Cause::FrozenFilesystem,
        suspects.first().map(|mount| &mount.point),
        detail,
    );
    let advice =
        "No signal ends it. Unless a backup or a snapshot is still under way, thaw the filesystem";
    Some(
        fault.by_hand((
            advice,
            thaws
                .filter(|all| !all.is_empty())
                .map(|all| all.join("; ")),
        )),
    )
}

fn sleeps(process: &Process) -> String {
    format!(
        "{process} is blocked at wait channel {}",
        process.wait_channel
    )
}

fn describe(blocked: &Blocked) -> String {
    let file = blocked.file.as_ref().map(|(path, _)| format!(" on {path}"));
    format!("{}{}", sleeps(&blocked.process), file.unwrap_or_default())
}
