//! A pod that has left the API counts as stuck only while that is dangerous.

use super::*;
use crate::faults::diagnosis::stuck_since;

fn is_stuck(left_seconds_ago: u64, grace: Duration, change: impl FnOnce(&mut Node)) -> bool {
    let mut node = Node::new();
    let left = ago(left_seconds_ago);
    change(&mut node);
    node.pod().presence = ApiPresence::Absent {
        since: left,
        grace,
        left,
    };
    stuck_since(&node.0, &node.0.pods[0]).is_some()
}

#[test]
fn it_is_stuck_while_it_may_run_or_has_a_disk() {
    let is_stuck = |change: Change| is_stuck(60, Duration::ZERO, change);
    assert!(is_stuck(|node| make_running(node.pod())));
    assert!(is_stuck(|node| node.pod().cgroups = failed()));
    assert!(is_stuck(|node| drop(node.mount(CSI_MOUNT, "ext4"))));
    assert!(!is_stuck(|node| drop(node.mount(CSI_MOUNT, "tmpfs"))));
    assert!(!is_stuck(|_| ()));
}

#[test]
fn it_gets_time_to_stop_only_if_its_deletion_was_seen() {
    let runs = |node: &mut Node| make_running(node.pod());
    assert!(!is_stuck(5, Duration::ZERO, runs));
    assert!(is_stuck(0, Duration::from_secs(30), runs));
}
