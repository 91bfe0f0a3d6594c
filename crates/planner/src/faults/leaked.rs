//! Copies of a finished pod's or a dead task's mounts that live on in another mount namespace.

use std::collections::HashSet;
use std::path::Path;

use super::tree::Tree;
use super::volume_mounts::of_a_finished_pod;
use super::{Fault, driver};
use crate::model::{
    Action, Cause, Dead, Finding, Finished, Inspected, LeakProof, Mount, NodePath, Pod, Released,
    Snapshot, Task, UNMOUNT_TRIES,
};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let Some(seen) = Inspected::check(snapshot, pod) else {
        return Vec::new();
    };
    let copies: Vec<_> = seen.copies().collect();
    if copies.is_empty() {
        return Vec::new();
    }
    let finished = Finished::check(snapshot, pod);
    let on_host = snapshot.mounts.in_trees(snapshot.volume_trees(pod));
    let on_host: HashSet<_> = on_host
        .iter()
        .filter_map(|mount| pod.relative(&mount.point))
        .collect();
    // While the host has the mount, a copy is no leak: most copies go when the host's does.
    let leak = |mount: &Mount| match pod.relative(&mount.point) {
        Some(relative) if on_host.contains(&relative) => None,
        Some(_) => finished
            .clone()
            .map(|finished| (finished.since(), LeakProof::Finished(finished), None)),
        None => pod.tasks.iter().find_map(|task| {
            let dead =
                Dead::check(pod, task).filter(|_| is_dropped(snapshot, pod, task, &mount.point))?;
            Some((
                task.dead_since.unwrap_or(snapshot.now),
                LeakProof::Dead(dead),
                Some(task),
            ))
        }),
    };
    let mut findings = Vec::new();
    for (namespace, base) in copies {
        let is_lowest = namespace
            .mounts
            .parent(base)
            .is_none_or(|parent| leak(parent).is_none());
        let Some((since, proof, task)) = leak(base).filter(|_| is_lowest) else {
            continue;
        };
        // Once the host has dropped it, this copy is all that keeps the daemon running.
        if let Some(finished) = finished
            .as_ref()
            .filter(|_| driver::has_a_daemon(snapshot, base))
            && let Some(claim) = driver::claim(snapshot, pod, finished, base)
        {
            findings.push(claim);
            continue;
        }
        let tree = Tree::new(seen, Some(namespace), base);
        let plan = tree.plan(&|path| {
            task.map_or_else(
                || of_a_finished_pod(snapshot, pod, path),
                |task| task.owns(path),
            )
        });
        if !plan.unmounts.steps.is_empty() {
            let owner = namespace.pod.as_ref().map(|pod| format!(" of pod {pod}"));
            let user = format!("{}{}", namespace.process, owner.unwrap_or_default());
            let detail = format!("The {base} lives on in the mount namespace of {user}");
            let fault =
                Fault::at(pod, Cause::LeakedMount, &base.point, detail).held_by(&tree.holders());
            findings.push(fault.act(
                Action::UnmountLeaked(proof, plan.unmounts),
                since + UNMOUNT_TRIES,
            ));
        }
        findings.extend(plan.obstacles);
    }
    findings
}

/// Whether `copy` is the task's rootfs, shm or netns, or lies below it, and the host's own is gone.
fn is_dropped(snapshot: &Snapshot, pod: &Pod, task: &Task, copy: &Path) -> bool {
    // A copy of the netns may be its last mount, which must outlive CNI DEL.
    let netns = Released::check(pod, task).and(task.netns_path());
    let is_copy_of = |own: &NodePath| {
        copy.ancestors()
            .any(|dir| dir.file_name() == own.file_name() && task.owns(dir))
    };
    let mut own = task.rootfs.iter().chain(&task.shm).chain(netns);
    own.any(|own| is_copy_of(own) && !snapshot.mounts.is_mount_point(own))
}
