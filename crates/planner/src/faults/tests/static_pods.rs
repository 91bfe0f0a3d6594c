//! A static pod is past its grace period only if its manifest has changed and the kubelet is ending it.

use super::*;

fn replaced_and_frozen() -> Node {
    let mut node = Node::new();
    let pod = node.pod();
    add_container(pod).stop = StopRecord {
        asked: Some(ago(90)),
        grace: Duration::from_secs(30),
        ..<_>::default()
    };
    pod.origin = Origin::default();
    pod.presence = ApiPresence::Unknown;
    pod.manifest_changed = Some(ago(100));
    cgroup(pod).frozen = true;
    node
}

#[test]
fn a_replaced_one_is_thawed_with_no_api_server() {
    assert_guards(
        replaced_and_frozen,
        Repair::Thaw,
        &[
            ("its manifest is as it was", |node| {
                node.pod().manifest_changed = None
            }),
            ("only a comment may have changed", |node| {
                node.pod().tasks[1].stop.asked = None
            }),
            ("a probe failed long after the change", |node| {
                node.pod().manifest_changed = Some(ago(1000))
            }),
            ("the stop came before the change", |node| {
                node.pod().manifest_changed = Some(ago(80))
            }),
            ("its grace period is not over", |node| {
                node.pod().tasks[1].stop.grace = Duration::from_secs(100)
            }),
            ("it is starting", |node| node.pod().starting = true),
            ("another container is not being stopped", |node| {
                let other = Task {
                    id: "other".into(),
                    stop: StopRecord::default(),
                    ..node.pod().tasks[1].clone()
                };
                node.pod().tasks.push(other);
            }),
            ("only an older sandbox is being collected", |node| {
                let stop = std::mem::take(&mut node.pod().tasks[1].stop);
                node.pod().tasks.push(Task {
                    id: "old".into(),
                    sandbox: "old".into(),
                    created: -1,
                    stop,
                    ..<_>::default()
                });
            }),
        ],
    );
    assert!(replaced_and_frozen().0.pods[0].is_stuck(now()));
}

#[test]
fn with_no_proxy_a_pending_kill_shows_the_stop() {
    let mut node = replaced_and_frozen();
    node.pod().tasks[1].stop.asked = None;
    process(node.pod()).dying = true;
    assert_eq!(node.repairs(), [Repair::Thaw]);
}
