//! Safety rules 4 and 9 on a network filesystem, whose mounts share their requests and their unwritten pages.

use super::forcing::{NOT_EXPIRED, NOT_FORCED};
use super::*;

const OF_B: &str = "/k/pods/b/volumes/kubernetes.io~nfs/v";

fn hung() -> Node {
    let mut node = Node::new();
    let mount = node.mount(CSI_MOUNT, "nfs4");
    node.set_health(&mount, Health::Hung);
    node
}

fn it(node: &Node) -> Mount {
    node.0.mounts.all()[1].clone()
}

fn also_at(mut node: Node, path: &str) -> Node {
    node.bind(&it(&node), path);
    node
}

fn b_leaves(node: &mut Node, expired: Option<SystemTime>) {
    node.0.terminating_users.insert("b".into(), expired);
}

#[test]
fn a_hung_mount_is_detached_at_once_if_its_filesystem_lives_on() {
    let shared = || {
        let mut node = also_at(hung(), OF_B);
        node.0.policy.mode = Mode::Repair;
        node.pod().finished_since = Some(now());
        node
    };
    assert_eq!(shared().unmounts(), [(it(&shared()).id, UnmountMode::Lazy)]);
    assert_eq!(shared().plan().len(), 1);
    let guards: [(_, Change); 6] = [
        ("the pod runs", |node| make_running(node.pod())),
        ("the other pod is leaving too", |node| b_leaves(node, None)),
        ("a process has a file open in it", |node| {
            node.hold(&it(node))
        }),
        ("it was not asked", |node| node.0.health.clear()),
        ("a mount lies below it", |node| {
            drop(node.mount(&format!("{CSI_MOUNT}/m"), "ext4"))
        }),
        ("only the pod has it", |node| {
            *node = also_at(hung(), "volume-subpaths/pv/c/0");
            node.0.policy.mode = Mode::Repair;
        }),
    ];
    assert_guards(shared, Repair::Unmount, &guards);
}

#[test]
fn an_abort_fails_the_requests_of_expired_pods_alone() {
    let both_expired = || {
        let mut node = also_at(also_at(hung(), OF_B), GLOBAL_MOUNT);
        make_running(node.pod());
        b_leaves(&mut node, Some(ago(100)));
        node
    };
    let own: [(_, Change); 7] = [
        ("it answers", |node| {
            node.set_health(&it(node), Health::Answers)
        }),
        ("the other pod lives on", |node| {
            node.0.terminating_users.clear()
        }),
        ("the other pod has opted out", |node| b_leaves(node, None)),
        ("the other pod's patience lasts", |node| {
            b_leaves(node, Some(ago(29)))
        }),
        ("the host has it too", |node| {
            drop(node.bind(&it(node), "/mnt/data"))
        }),
        ("a process uses the staging mount", |node| {
            node.hold(&node.0.mounts.all()[3].clone())
        }),
        ("another namespace has it", |node| {
            let mounts = vec![Mount {
                id: 90,
                point: "/data".into(),
                ..it(node)
            }]
            .into();
            node.inspection().namespaces.push(Namespace {
                mounts,
                ..Namespace::default()
            });
        }),
    ];
    assert_guards(
        both_expired,
        Repair::Abort,
        &[&NOT_EXPIRED[..], &NOT_FORCED, &own].concat(),
    );
}

#[test]
fn an_abort_waits_for_the_containers_and_takes_only_the_pods_own_mounts() {
    let mut node = also_at(also_at(hung(), "volume-subpaths/pv/c/0"), GLOBAL_MOUNT);
    make_running(node.pod());
    let pause = Process {
        pid: 7,
        ..Process::default()
    };
    let writer = Process {
        pid: 8,
        dying: true,
        ..Process::default()
    };
    node.pod().cgroups.get_mut().unwrap().processes = vec![pause, writer.clone()];
    node.set_health(&node.0.mounts.all()[2].clone(), Health::Hung);
    let [Action::Abort(_, plan)] = &node.due()[..] else {
        panic!("{:#?}", node.plan())
    };
    assert_eq!(plan.waiting, [writer]);
    assert_eq!(
        plan.mounts
            .iter()
            .map(|target| target.id)
            .collect::<Vec<_>>(),
        [3, 2]
    );
}

#[test]
fn a_skipped_pod_that_holds_back_an_abort_is_named() {
    let mut node = also_at(hung(), OF_B);
    make_running(node.pod());
    b_leaves(&mut node, None);
    node.0.skipped_pods = vec![finished_pod("b").id, finished_pod("unrelated").id];
    assert_eq!(node.repairs(), []);
    let detail = node.finding(Cause::HungMount).detail;
    assert!(
        detail.contains("would reach default/b, which cri-janitor/skip"),
        "{detail}"
    );
}

#[test]
fn the_kubelets_own_umount_is_no_holder_and_the_abort_outlasts_it() {
    let build = || {
        let mut node = also_at(hung(), "volume-subpaths/pv/c/0");
        let subpath = node.0.mounts.all()[2].clone();
        node.set_health(&subpath, Health::Hung);
        node.hold(&subpath);
        node.inspection().holders[0].command = "umount.nfs4".into();
        let process = Process {
            pid: 42,
            command: "umount.nfs4".into(),
            ..Process::default()
        };
        node.inspection().blocked.push(Blocked {
            uid: "a".into(),
            process,
            ..Blocked::default()
        });
        node
    };
    let [Action::Abort(_, plan)] = &build().due()[..] else {
        panic!("{:#?}", build().plan())
    };
    assert_eq!(Vec::from_iter(plan.waiting.iter().map(|it| it.pid)), [42]);
    let guards: [(_, Change); 2] = [
        ("a real holder is there too", |node| node.hold(&it(node))),
        ("it only has the kubelet's name", |node| {
            let holder = &mut node.inspection().holders[0];
            holder.command = "kubelet".into();
            holder.pod = Some(PodRef::unnamed("b"));
        }),
    ];
    assert_guards(build, Repair::Abort, &guards);
}
