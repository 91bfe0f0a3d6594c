//! Disks that outlive their pods.

use super::*;

fn staged(users: Known<DiskUsers>, unused_for: u64) -> Node {
    let mut node = Node::new();
    node.0.pods.clear();
    node.0.stranded.push(StrandedVolume {
        path: GLOBAL_MOUNT.into(),
        state: Stranded::Staged,
        name: Some("pv".into()),
        claim: None,
        since: ago(unused_for),
        users,
    });
    node
}

#[test]
fn another_mount_is_named_and_left_alone() {
    let mount = OtherMount {
        point: "/backup".into(),
        process: Some(Process {
            pid: 42,
            ..Process::default()
        }),
        pod: None,
    };
    let users = DiskUsers {
        mounts: vec![mount],
        holders: Vec::new(),
    };
    let finding = staged(Known::Is(users), 10).finding(Cause::StrandedVolume);
    assert_eq!(finding.verdict, Verdict::Manual);
    assert_eq!(finding.command().unwrap(), "umount --namespace 42 /backup");
}

#[test]
fn with_no_holder_the_driver_gets_its_time_and_a_failed_search_is_told() {
    let none = || Known::Is(DiskUsers::default());
    assert_eq!(staged(none(), 100).causes(), []);
    assert_eq!(staged(none(), 200).causes(), [Cause::StrandedVolume]);
    assert_eq!(staged(failed(), 10).causes(), [Cause::StrandedVolume]);
    let mut node = staged(none(), 200);
    node.add(Pod::default());
    assert_eq!(node.causes(), [], "a pod that is starting may want it");
}
