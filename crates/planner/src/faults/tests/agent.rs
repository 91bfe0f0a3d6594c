//! What holds where no call is seen, and under the rules for some pods.

use super::*;
use crate::faults::diagnosis::Need;

fn in_its_grace_period() -> Node {
    let mut node = Node::new();
    make_running(node.pod());
    node.pod().presence = deleted(now() + Duration::from_secs(30));
    node.0.sees_no_calls = true;
    node
}

#[test]
fn the_agent_collapses_a_stacked_netns_before_the_stop_of_a_deleted_pod_alone() {
    let build = || {
        let mut node = in_its_grace_period();
        node.mount("/run/netns/cni-a", "nsfs");
        node.mount("/run/netns/cni-a", "nsfs");
        node
    };
    assert_guards(
        build,
        Repair::Netns,
        &[
            ("the pod lives on", |node| {
                node.pod().presence = ApiPresence::Listed(ApiPod::default())
            }),
            ("a proxy would see the stop", |node| {
                node.0.sees_no_calls = false
            }),
        ],
    );
}

/// containerd leaves it when the shim has died before the stop.
#[test]
fn the_agent_unmounts_the_shm_of_a_finished_pod() {
    let build = || {
        let mut node = Node::new();
        node.0.sees_no_calls = true;
        node.pod().tasks[0].stop.succeeded = false;
        node.pod().tasks[0].shm = Some("/run/sandboxes/a/shm".into());
        node.mount("/run/sandboxes/a/shm", "tmpfs");
        node
    };
    assert_guards(
        build,
        Repair::Shm,
        &[
            ("the pod may not have been stopped", |node| {
                node.pod().finished_since = None
            }),
            ("the stop may still be under way", |node| {
                node.pod().finished_since = Some(now())
            }),
            ("a proxy would have seen the stop", |node| {
                node.0.sees_no_calls = false
            }),
        ],
    );
}

fn with_a_hung_shim_in_repair_mode() -> Node {
    let mut node = Node::new();
    make_running(node.pod());
    node.pod().tasks[0].shim = Some(Shim {
        process: Process::default(),
        hung: true,
    });
    node.0.policy.mode = Mode::Repair;
    node.pod().may_force = true;
    node
}

#[test]
fn a_force_rule_raises_neither_observe_nor_a_pod_that_is_skipped() {
    assert_guards(
        with_a_hung_shim_in_repair_mode,
        Repair::Kill,
        &[
            ("no rule picks it", |node| node.pod().may_force = false),
            ("the mode is observe", |node| {
                node.0.policy.mode = Mode::Observe
            }),
            ("it is skipped", |node| node.pod().opted_out = true),
        ],
    );
}

#[test]
fn a_pod_needs_a_person_if_any_of_its_faults_does() {
    let need = |node: &Node| Need::of(&node.0.pods[0], &node.plan());
    assert_eq!(need(&with_a_hung_shim_in_repair_mode()), Need::Force);
    let mut node = Node::new();
    assert_eq!(
        need(&node),
        Need::Person,
        "nothing is found, so nothing would be done"
    );
    let secret = node.mount(SECRET, "tmpfs");
    node.hold(&secret);
    assert_eq!(need(&node), Need::Repair);
    node.pod().presence = ApiPresence::Listed(ApiPod {
        deadline: Some(ago(100)),
        terminal: true,
        finalizers: vec!["f".into()],
        ..ApiPod::default()
    });
    assert_eq!(need(&node), Need::Person);
}
