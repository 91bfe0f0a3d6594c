//! Immutable and append-only files, which the kubelet cannot delete.

use super::{Fault, first_few};
use crate::model::{Action, Cause, Finding, Finished, Inspected, Pod, Snapshot, UNMOUNT_TRIES};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let flagged = Inspected::check(snapshot, pod).map_or(&[][..], Inspected::flagged);
    let (Some(first), Some(finished)) = (flagged.first(), Finished::check(snapshot, pod)) else {
        return Vec::new();
    };
    let detail = format!(
        "The immutable or append-only flag is set on {}",
        first_few(flagged)
    );
    let not_before = finished.since() + UNMOUNT_TRIES;
    vec![
        Fault::at(pod, Cause::ImmutableFile, first, detail)
            .act(Action::ClearFlags(finished), not_before),
    ]
}
