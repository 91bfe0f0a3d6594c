//! A dead task's rootfs or shm that is still mounted.

use std::time::Duration;

use super::Fault;
use super::tree::Tree;
use crate::model::{Action, Cause, Dead, Finding, Inspected, Pod, Snapshot, StopErrorKind, Task};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let Some(seen) = Inspected::check(snapshot, pod) else { return Vec::new() };
    let mut findings = Vec::new();
    for (task, dead) in pod.tasks.iter().filter_map(|task| Some((task, Dead::check(pod, task)?))) {
        for (path, is_rootfs) in [(&task.rootfs, true), (&task.shm, false)] {
            for base in path.iter().flat_map(|path| snapshot.mounts.trees_within(path)) {
                let tree = Tree::new(seen, None, base);
                let wait = if is_rootfs { rootfs_wait(snapshot, task, &tree) } else { shm_wait(snapshot, task, &tree) };
                let Some(wait) = wait else { continue };
                let plan = tree.plan(&|path| task.owns(path));
                let (cause, name, action): (_, _, fn(_, _) -> _) = match is_rootfs {
                    true => (Cause::BusyRootfs, "rootfs", Action::UnmountRootfs),
                    false => (Cause::LeftoverShm, "shm", Action::UnmountShm),
                };
                if !plan.unmounts.steps.is_empty() {
                    let detail = format!("The {name} of the dead {task} is still mounted at {}", base.point);
                    let fault = Fault::at(pod, cause, &base.point, detail).held_by(&tree.holders());
                    let not_before = task.dead_since.unwrap_or(snapshot.now) + wait;
                    findings.push(fault.act(action(dead.clone(), plan.unmounts), not_before));
                }
                findings.extend(plan.obstacles);
            }
        }
    }
    findings
}

fn is_busy_or_nested(tree: &Tree) -> bool {
    tree.mounts.len() > 1 || !tree.holders().is_empty()
}

fn rootfs_wait(snapshot: &Snapshot, task: &Task, tree: &Tree) -> Option<Duration> {
    if task.failed_on(StopErrorKind::BusyMount).is_some() {
        return Some(Duration::ZERO);
    }
    snapshot.runtime.rootfs_wait(is_busy_or_nested(tree), task.stop.asked.is_some(), snapshot.policy.patience)
}

/// The pod's other containers may use it until the sandbox is stopped.
fn shm_wait(snapshot: &Snapshot, sandbox: &Task, tree: &Tree) -> Option<Duration> {
    let left = sandbox.stop.succeeded && (!snapshot.runtime.keeps_mounts_until_removal() || is_busy_or_nested(tree));
    (left || sandbox.failed_on(StopErrorKind::BusyMount).is_some()).then_some(Duration::ZERO)
}
