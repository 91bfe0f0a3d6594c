//! A dead task's rootfs, shm or image volume that is still mounted.

use std::time::Duration;

use super::Fault;
use super::tree::Tree;
use crate::model::{
    Action, Cause, Dead, Finding, Inspected, Pod, Snapshot, StopErrorKind, Stopping, Task,
    TaskState,
};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let Some(seen) = Inspected::check(snapshot, pod) else {
        return Vec::new();
    };
    let mut findings = Vec::new();
    for (task, dead) in pod
        .tasks
        .iter()
        .filter_map(|task| Some((task, Dead::check(pod, task)?)))
    {
        let places = [
            (&task.rootfs, Cause::BusyRootfs, "rootfs"),
            (&task.shm, Cause::LeftoverShm, "shm"),
            (&task.image_volumes, Cause::BusyImageVolume, "image volume"),
        ];
        for (path, cause, name) in places {
            for base in path
                .iter()
                .flat_map(|path| snapshot.mounts.trees_within(path))
            {
                let tree = Tree::new(seen, None, base);
                let (wait, action): (_, fn(_, _) -> _) = match cause {
                    Cause::BusyRootfs => {
                        (rootfs_wait(snapshot, task, &tree), Action::UnmountRootfs)
                    }
                    Cause::LeftoverShm => {
                        (shm_wait(snapshot, pod, task, &tree), Action::UnmountShm)
                    }
                    _ => (
                        image_volume_wait(snapshot, pod, task, &tree),
                        Action::UnmountRootfs,
                    ),
                };
                let Some(wait) = wait else { continue };
                let plan = tree.plan(&|path| task.owns(path));
                if !plan.unmounts.steps.is_empty() {
                    let detail = format!(
                        "The {name} of the dead {task} is still mounted at {}",
                        base.point
                    );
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
    snapshot.runtime.rootfs_wait(
        is_busy_or_nested(tree),
        task.stop.asked.is_some(),
        snapshot.policy.patience,
    )
}

/// The pod's other containers may use it until the sandbox is stopped.
fn shm_wait(snapshot: &Snapshot, pod: &Pod, sandbox: &Task, tree: &Tree) -> Option<Duration> {
    let left = snapshot
        .shm_is_left_from(pod, sandbox)
        .is_some_and(|from| from <= snapshot.now)
        && (!snapshot.runtime.keeps_mounts_until_removal() || is_busy_or_nested(tree));
    (left || sandbox.failed_on(StopErrorKind::BusyMount).is_some()).then_some(Duration::ZERO)
}

/// The runtime unmounts it at the end of the sandbox's stop, and fails that stop if it cannot.
fn image_volume_wait(
    snapshot: &Snapshot,
    pod: &Pod,
    sandbox: &Task,
    tree: &Tree,
) -> Option<Duration> {
    let mut users = pod
        .tasks
        .iter()
        .filter(|task| task.sandbox == sandbox.id && task.state != TaskState::Created);
    let is_unused = users.all(|task| Dead::check(pod, task).is_some())
        && Stopping::check(snapshot, pod, sandbox).is_some();
    (is_unused
        && (is_busy_or_nested(tree) || sandbox.failed_on(StopErrorKind::BusyMount).is_some()))
    .then_some(Duration::ZERO)
}
