//! Warns of a mount table or a list reply that is growing towards a limit of the node. There is no repair.

use std::collections::HashMap;

use super::Fault;
use crate::model::{Cause, Finding, Snapshot};

/// Five doublings. No healthy set-up mounts one path this often.
const COPIES_OF_ONE_MOUNT: usize = 32;
/// Three quarters of the 16 MiB that the kubelet accepts.
const LARGE_LIST: usize = 12 << 20;

pub fn find(snapshot: &Snapshot) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut copies = HashMap::<&[u8], usize>::new();
    for mount in snapshot.mounts.all() {
        *copies.entry(mount.point.bytes()).or_default() += 1;
    }
    let counted = snapshot.mounts.all().iter().map(|mount| (copies[mount.point.bytes()], &mount.point));
    let most = counted.max_by_key(|(count, _)| *count);
    if let Some((count, point)) = most.filter(|(count, _)| *count >= COPIES_OF_ONE_MOUNT) {
        let total = snapshot.mounts.all().len();
        let detail = format!("{point} is mounted {count} times, in a table of {total} mounts that may be doubling");
        findings.push(Fault::new(None, Cause::MountTableGrowing, Some(point), detail).manual(
            "Look for a restarting pod with Bidirectional propagation on nested host paths, and fix its volumes",
        ));
    }
    if snapshot.largest_list >= LARGE_LIST {
        let size = snapshot.largest_list >> 20;
        let detail = format!("A list reply of the runtime has reached {size} MiB, and the kubelet fails at 16");
        let advice = "Delete finished pods, and look for very large annotations";
        findings.push(Fault::new(None, Cause::LargeListReply, None, detail).manual(advice));
    }
    findings
}
