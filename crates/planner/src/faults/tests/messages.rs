//! Each next step is true for the node as it is.

use super::*;
use crate::faults::diagnosis::Need;

fn with_a_busy_secret() -> Node {
    let mut node = Node::new();
    let secret = node.mount(SECRET, "tmpfs");
    node.hold(&secret);
    node.pod().finished_since = Some(now());
    node
}

#[test]
fn a_repair_is_promised_only_if_something_will_make_it() {
    assert!(
        with_a_busy_secret().plan()[0]
            .next_step()
            .starts_with("If that lasts, cri-janitor will unmount")
    );
    let idle: [Change; 2] = [
        |node| node.0.policy.mode = Mode::Observe,
        |node| node.0.policy.actor = Actor::Operator,
    ];
    for change in idle {
        let mut node = with_a_busy_secret();
        change(&mut node);
        let step = node.plan()[0].next_step();
        assert!(
            step.ends_with(": cri-janitor sweep --pod default/a --mode repair --apply")
                && !step.contains("will"),
            "{step}"
        );
    }
}

#[test]
fn an_abort_says_what_it_costs() {
    let mut node = Node::new();
    let mount = node.mount(CSI_MOUNT, "fuse.s3");
    node.set_health(&mount, Health::Hung);
    node.0.policy.mode = Mode::Repair;
    assert!(
        node.finding(Cause::HungMount)
            .next_step()
            .contains("pending writes will fail")
    );
}

#[test]
fn a_command_never_holds_what_a_shell_would_read() {
    let mut node = Node::new();
    api(node.pod()).finalizers = vec!["example.com/backup".into()];
    assert!(
        node.finding(Cause::Finalizer)
            .command()
            .unwrap()
            .starts_with("kubectl patch pod a -n default -p '")
    );
    api(node.pod()).finalizers = vec!["a'; reboot; '".into()];
    assert_eq!(node.finding(Cause::Finalizer).command(), None);
}

#[test]
fn a_pod_that_was_just_deleted_is_no_orphan() {
    let mut node = Node::new();
    node.pod().presence = absent();
    assert_eq!(node.causes(), [Cause::OrphanedFolder]);
    node.pod().finished_since = Some(ago(2));
    assert_eq!(node.causes(), []);
}

#[test]
fn the_catch_all_passes_on_what_the_kubelet_says_and_does() {
    let mut node = Node::new();
    node.pod().kubelet_errors = Known::Is(vec![
        "the true cause".into(),
        "context deadline exceeded".into(),
    ]);
    node.pod().calls.push(PendingCall {
        method: "PullImage".into(),
        subject: "a".into(),
        since: ago(50),
    });
    node.0.knows_pending_calls = true;
    let finding = node.finding(Cause::KubeletPending);
    assert!(
        ["the true cause", "PullImage since 1970", "5 of 5"]
            .iter()
            .all(|it| finding.detail.contains(it)),
        "{finding:?}"
    );
    assert_eq!(
        finding.command().unwrap(),
        "cri-janitor explain default/a --bundle"
    );
}

#[test]
fn a_repaired_pod_counts_as_such_only_until_the_kubelet_has_tried_again() {
    let mut node = Node::new();
    node.pod().repaired = Some((ago(60), Repair::Unmount));
    assert_eq!(node.causes(), [Cause::AwaitingRetry]);
    assert_eq!(Need::of(&node.0.pods[0], &node.plan()), Need::Repair);
    node.0.kubelet_running = false;
    assert_eq!(node.causes(), [Cause::KubeletPending, Cause::KubeletDown]);
    node.0.kubelet_running = true;
    node.pod().repaired = Some((ago(200), Repair::Unmount));
    assert_eq!(node.causes(), [Cause::KubeletPending]);
}
