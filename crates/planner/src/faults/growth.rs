//! Warns of a mount table that is growing towards the kernel's limit. There is no repair.

use std::collections::HashMap;

use super::Fault;
use crate::model::{Cause, Finding, Snapshot};

/// Five doublings. No healthy set-up mounts one path this often.
const COPIES_OF_ONE_MOUNT: usize = 32;

pub fn find(snapshot: &Snapshot) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut copies = HashMap::<&[u8], usize>::new();
    for mount in snapshot.mounts.all() {
        *copies.entry(mount.point.bytes()).or_default() += 1;
    }
    let counted = snapshot
        .mounts
        .all()
        .iter()
        .map(|mount| (copies[mount.point.bytes()], &mount.point));
    let most = counted.max_by_key(|(count, _)| *count);
    if let Some((count, point)) = most.filter(|(count, _)| *count >= COPIES_OF_ONE_MOUNT) {
        let total = snapshot.mounts.all().len();
        let detail = format!(
            "{point} is mounted {count} times, in a table of {total} mounts that may be doubling"
        );
        findings.push(Fault::new(None, Cause::MountTableGrowing, Some(point), detail).manual(
            "Look for a restarting pod with Bidirectional propagation on nested host paths, and fix its volumes",
        ));
    }
    findings
}
