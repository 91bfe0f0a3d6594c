//! A sandbox's netns file: stacked, stale, or left behind.

use super::Fault;
use crate::model::{
    Action, Cause, Finding, NetnsProof, Pod, Released, Snapshot, StopErrorKind, Stopping, Task,
};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    pod.sandboxes()
        .filter_map(|sandbox| judge(snapshot, pod, sandbox))
        .collect()
}

fn judge(snapshot: &Snapshot, pod: &Pod, sandbox: &Task) -> Option<Finding> {
    let netns = sandbox.netns.as_ref()?;
    let stopping = Stopping::check(snapshot, pod, sandbox)?;
    let path = &netns.path;
    let layers = snapshot.mounts.in_trees(snapshot.mounts.trees_within(path));
    let is_left = snapshot
        .runtime
        .has_left_netns(netns.exists, !layers.is_empty());
    let collapse = Action::CollapseNetns(stopping, path.clone());
    let pins_a_namespace = layers.iter().any(|layer| layer.fs_type == "nsfs");
    let (cause, what, action) = match Released::check(pod, sandbox) {
        Some(released) if is_left => {
            let action = Action::RemoveNetns(NetnsProof::Released(released), path.clone());
            (
                Cause::LeftoverNetns,
                "was left behind by the runtime".into(),
                action,
            )
        }
        _ if layers.len() > 1 => (
            Cause::StackedNetns,
            format!("has {} mounts stacked on it", layers.len()),
            collapse,
        ),
        // A runtime usually copes with a bare file, and has one for an instant during every stop.
        _ if netns.exists
            && !pins_a_namespace
            && (!layers.is_empty() || sandbox.failed_on(StopErrorKind::NetnsFile).is_some()) =>
        {
            (
                Cause::StaleNetns,
                "no longer holds a network namespace".into(),
                collapse,
            )
        }
        _ => return None,
    };
    Some(
        Fault::at(
            pod,
            cause,
            path,
            format!("The netns file {path} of {sandbox} {what}"),
        )
        .act(action, snapshot.now),
    )
}
