//! Safety rules 1 and 7: nothing is done without its proof.

use super::*;

fn busy_secret() -> Node {
    let mut node = Node::new();
    let secret = node.mount(SECRET, "tmpfs");
    node.hold(&secret);
    node
}

#[test]
fn volumes_are_touched_only_when_the_pod_is_finished() {
    assert_guards(
        busy_secret,
        Repair::Unmount,
        &[
            ("the API server is silent", |node| {
                node.pod().presence = ApiPresence::Unknown
            }),
            ("the pod is not deleted", |node| {
                node.pod().presence = ApiPresence::Listed(ApiPod::default())
            }),
            ("a sandbox is ready", |node| {
                node.pod().tasks[0].state = TaskState::Running
            }),
            ("a process is there", |node| {
                node.pod().tasks[0].init = Known::Is(InitProcess::Present(7))
            }),
            ("its cgroup is not empty", |node| {
                cgroup(node.pod()).populated = true
            }),
            ("its cgroups were not read", |node| {
                node.pod().cgroups = Known::NotRead
            }),
            ("its first process could not be looked at", |node| {
                node.pod().tasks[0].init = failed()
            }),
            ("the search for holders and peers failed", |node| {
                node.0.inspection = failed()
            }),
            (
                "no proxy saw a stop, and the sandbox still has its network",
                |node| {
                    node.pod().tasks[0].stop.succeeded = false;
                    node.pod().tasks[0].has_cni_cache = true;
                },
            ),
            ("a sandbox is being made", |node| node.pod().starting = true),
            ("it may be static", |node| {
                (node.pod().presence, node.pod().origin) = (absent(), Origin::default())
            }),
            ("only the runtime could see it, and does not know", |node| {
                node.pod().tasks[0].state = TaskState::Unknown;
                node.pod().tasks[0].init = Known::Is(InitProcess::Invisible);
            }),
            ("the kubelet still waits for CNI DEL", |node| {
                let sandbox = &mut node.pod().tasks[0];
                sandbox.stop = StopRecord {
                    asked: Some(ago(50)),
                    ..StopRecord::default()
                };
                sandbox.netns.as_mut().unwrap().exists = true;
            }),
            ("the kubelet has not tried yet", |node| {
                node.pod().finished_since = Some(now())
            }),
        ],
    );
}

#[test]
fn a_static_pod_is_finished_once_the_kubelet_begins_its_teardown() {
    let torn_down = || {
        let mut node = busy_secret();
        let pod = node.pod();
        pod.presence = ApiPresence::Mirrored;
        pod.origin = Origin::default();
        pod.teardown_begun = true;
        node
    };
    assert_guards(
        torn_down,
        Repair::Unmount,
        &[
            ("the kubelet has not begun", |node| {
                node.pod().teardown_begun = false
            }),
            ("the API server is silent", |node| {
                node.pod().presence = ApiPresence::Unknown
            }),
        ],
    );
}

#[test]
fn the_operator_can_hold_any_repair_back() {
    assert_guards(
        busy_secret,
        Repair::Unmount,
        &[
            ("the mode is observe", |node| {
                node.0.policy.mode = Mode::Observe
            }),
            ("it is switched off", |node| {
                node.0.policy.disabled = [Repair::Unmount].into()
            }),
            ("the pod has opted out", |node| node.pod().opted_out = true),
        ],
    );
}

#[test]
fn a_rootfs_goes_only_when_its_task_is_dead_and_needs_no_api_server() {
    let dead = || {
        let mut node = Node::new();
        node.pod().presence = ApiPresence::Unknown;
        node.pod().tasks[0].state = TaskState::Running;
        node.mount("/run/tasks/sandbox-a/rootfs", "overlay");
        node
    };
    assert_guards(
        dead,
        Repair::Rootfs,
        &[
            ("its process is there", |node| {
                node.pod().tasks[0].init = Known::Is(InitProcess::Present(7))
            }),
            ("it runs in a VM", |node| {
                node.pod().tasks[0].init = Known::Is(InitProcess::Invisible)
            }),
            ("its process could not be looked at", |node| {
                node.pod().tasks[0].init = failed()
            }),
            ("its cgroup could not be read", |node| {
                node.pod().cgroups = failed()
            }),
            ("it has yet to start", |node| {
                node.pod().tasks[0].state = TaskState::Created
            }),
            ("its cgroup is not empty", |node| {
                cgroup(node.pod()).populated = true
            }),
        ],
    );
}

#[test]
fn the_last_netns_mount_outlives_cni_del() {
    let left = || {
        let mut node = Node::new();
        node.pod().tasks[0].netns.as_mut().unwrap().exists = true;
        node.mount("/run/netns/cni-a", "nsfs");
        node
    };
    assert_guards(
        left,
        Repair::Netns,
        &[
            ("no stop has succeeded", |node| {
                node.pod().tasks[0].stop.succeeded = false
            }),
            ("the sandbox is ready", |node| {
                node.pod().tasks[0].state = TaskState::Running
            }),
            ("CRI-O keeps it until the removal", |node| {
                node.0.runtime = Runtime::CriO
            }),
        ],
    );
    let mut stacked = left();
    stacked.pod().tasks[0].stop.succeeded = false;
    stacked.mount("/run/netns/cni-a", "nsfs");
    assert!(matches!(stacked.due()[..], [Action::CollapseNetns(..)]));
}

#[test]
fn an_orphan_goes_only_if_it_is_the_runtimes_and_no_sandbox_can_be_starting() {
    let orphan = || {
        let mut node = Node::new();
        let kind = OrphanKind::Lease {
            path: "/leases/10.0.0.2".into(),
            sandbox: "lost".into(),
        };
        node.0.orphans = Known::Is(vec![Orphan {
            kind,
            since: ago(60),
            made_by_runtime: true,
            in_use: None,
        }]);
        node
    };
    fn it(node: &mut Node) -> &mut Orphan {
        &mut node.0.orphans.get_mut().unwrap()[0]
    }
    assert_guards(
        orphan,
        Repair::Leases,
        &[
            ("someone else may have made it", |node| {
                it(node).made_by_runtime = false
            }),
            ("it is in use", |node| {
                it(node).in_use = Some("an interface has its address".into())
            }),
            ("it is new", |node| it(node).since = ago(5)),
            ("the API server is silent", |node| {
                node.0.api_error = Some("down".into())
            }),
            ("a pod waits for its sandbox", |node| {
                node.pod().presence = ApiPresence::Listed(ApiPod::default())
            }),
        ],
    );
}

#[test]
fn a_mount_that_nothing_holds_is_left_to_a_kubelet_that_waits_for_the_runtime() {
    let left = || {
        let mut node = Node::new();
        node.mount(SECRET, "tmpfs");
        node
    };
    assert_guards(
        left,
        Repair::Unmount,
        &[
            ("the runtime's lists were slow just now", |node| {
                node.0.runtime_unhealthy_at = Some(ago(5))
            }),
            ("the kubelet has begun with no volume", |node| {
                let kind = VolumeKind::Scratch { marker_gone: None };
                folder(node.pod()).volumes.push(Volume {
                    relative: SECRET.into(),
                    kind,
                });
            }),
        ],
    );
}
