//! A list of containers or sandboxes that nears the 16 MiB which the kubelet accepts, or is past them. Then no pod
//! starts or stops, and the garbage collection that would shorten the list needs it too.

use super::{Fault, advice};
use crate::model::{Action, Cause, Finding, Garbage, Pod, Snapshot};

const NEAR_THE_LIMIT: usize = 12 << 20;

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let Some(error) = &snapshot.list_overflow else {
        return Vec::new();
    };
    let fault = Fault::new(Some(pod), Cause::LargeListReply, None, overflows(error));
    match Garbage::check(snapshot, pod) {
        Some(garbage) => vec![fault.act(Action::Collect(garbage), snapshot.now)],
        None if pod.deadline().is_some() => {
            let keeps_garbage =
                |other: &&Pod| other.opted_out && Garbage::check(snapshot, other).is_some();
            let skipped = snapshot
                .pods
                .iter()
                .filter(keeps_garbage)
                .map(|other| &other.id);
            vec![fault.vetoed_by(skipped).by_hand(shorten(snapshot))]
        }
        None => Vec::new(),
    }
}

pub fn find_on_node(snapshot: &Snapshot) -> Vec<Finding> {
    let detail = match (&snapshot.list_overflow, snapshot.largest_list) {
        (Some(error), _) => overflows(error),
        (None, size @ NEAR_THE_LIMIT..) => {
            format!(
                "A list reply of the runtime has reached {} MiB, and the kubelet fails at 16",
                size >> 20
            )
        }
        _ => return Vec::new(),
    };
    vec![Fault::new(None, Cause::LargeListReply, None, detail).by_hand(shorten(snapshot))]
}

fn overflows(error: &str) -> String {
    format!(
        "The kubelet can neither stop a pod nor collect garbage, since a list of the runtime's is too large: {error}"
    )
}

fn shorten(snapshot: &Snapshot) -> advice::Advice {
    if snapshot.list_overflow.is_some()
        && snapshot
            .pods
            .iter()
            .any(|pod| !pod.opted_out && Garbage::check(snapshot, pod).is_some())
    {
        let advice = "In repair mode the dead containers that the kubelet would collect are removed. To do that \
                      now, run on the node";
        return (
            advice.into(),
            Some("cri-janitor sweep --mode repair --apply".into()),
        );
    }
    let delete = advice::on_this_node(snapshot, "delete")
        .map(|delete| format!("{delete},status.phase=Succeeded"));
    (
        "Look for very large annotations, and delete the finished pods whose logs you do not need"
            .into(),
        delete,
    )
}
