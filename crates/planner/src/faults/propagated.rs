//! Binds of a finished pod's scratch volume on the host's own folders. A volume that is mounted inside a Bidirectional
//! hostPath leaves one, and they double with each start of a container.

use std::collections::BTreeMap;

use super::{Fault, advice};
use crate::model::{
    Action, Cause, Finding, Finished, Mount, NodePath, Pod, Snapshot, UnmountMode, UnmountPlan,
    UnmountStep,
};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let Some(finished) = Finished::check(snapshot, pod) else {
        return Vec::new();
    };
    let mut by_point = BTreeMap::<&NodePath, Vec<&Mount>>::new();
    for mount in pod
        .propagated
        .iter()
        .filter_map(|id| snapshot.mounts.get(*id))
    {
        by_point.entry(&mount.point).or_default().push(mount);
    }
    let judge = |(point, copies): (&NodePath, Vec<&Mount>)| {
        let times = match copies.len() {
            1 => "once".into(),
            count => format!("{count} times"),
        };
        let detail = format!(
            "A scratch volume of the pod is still mounted {times} at {point}, outside its folder"
        );
        let fault = Fault::at(pod, Cause::PropagatedMount, point, detail);
        let lowest = copies
            .iter()
            .filter(|copy| !pod.propagated.contains(&copy.parent));
        let stack = snapshot.mounts.in_trees(lowest.copied());
        if let Some(other) = stack
            .iter()
            .find(|mount| !pod.propagated.contains(&mount.id))
        {
            return fault.manual(format!(
                "They stay, since the {other} lies on them. Unmount that when you can"
            ));
        }
        if matches!(copies[..], [only] if only.is_memory_volume())
            && !pod.by_products.contains(point)
        {
            let why = "It stays, since someone may have bound it there to keep its files. If not, unmount it";
            return fault.by_hand((why, advice::on_path("umount", point)));
        }
        // A plain unmount fails if anyone uses the mount or a copy of it, in any namespace.
        let step = |mount: &&Mount| UnmountStep {
            target: (*mount).into(),
            cut: None,
            mode: UnmountMode::Plain,
        };
        let plan = UnmountPlan {
            namespace: None,
            steps: stack.iter().map(step).collect(),
        };
        fault.act(
            Action::UnmountPropagated(finished.clone(), plan),
            finished.since(),
        )
    };
    by_point.into_iter().map(judge).collect()
}
