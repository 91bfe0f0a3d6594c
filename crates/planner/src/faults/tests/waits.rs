//! What the kubelet waits for that is no mount: hooks, devices, signals and lists.

use super::*;
use crate::faults::{schedule, warning};

fn in_a_hook(event: HookEvent) -> Node {
    let mut node = Node::new();
    add_container(node.pod());
    let hook = Hook {
        container: "c".into(),
        event,
        handler: HookHandler::Exec,
        reported_running: None,
    };
    api(node.pod()).hooks.push(hook);
    node.0.policy.actor = Actor::Operator;
    node
}

#[test]
fn a_hook_is_ended_only_by_an_operator_and_only_if_it_runs() {
    assert_guards(
        || in_a_hook(HookEvent::PostStart),
        Repair::Kill,
        &[
            ("nobody has asked", |node| {
                node.0.policy.actor = Actor::Daemon
            }),
            ("the grace period is not over", |node| {
                api(node.pod()).deadline = Some(now() + STUCK_AFTER)
            }),
            ("the patience is not over", |node| {
                api(node.pod()).deadline = Some(ago(5))
            }),
            ("the hook has ended", |node| {
                api(node.pod()).hooks[0].reported_running = Some("container".into())
            }),
            ("the hook is another container's", |node| {
                api(node.pod()).hooks[0].container = "other".into()
            }),
            ("the stop has been sent", |node| {
                node.pod().tasks[1].stop.asked = Some(ago(1))
            }),
            ("the proxy sees no exec", |node| {
                node.0.knows_pending_calls = true
            }),
            ("the kubelet is down", |node| node.0.kubelet_running = false),
            ("a kill would not end it", |node| {
                api(node.pod()).hooks[0].handler = HookHandler::Sleep
            }),
        ],
    );
    let [Action::EndHook(_, cgroups)] = &in_a_hook(HookEvent::PreStop).due()[..] else {
        panic!("no kill")
    };
    assert_eq!(cgroups, &["/cgroup/pod/container".into()]);
}

#[test]
fn a_refused_signal_is_sent_only_to_an_expired_pod_that_still_needs_it() {
    let build = || {
        let mut node = Node::new();
        add_container(node.pod()).stop.error = Some(RuntimeError::new(
            StopErrorKind::Signal,
            "permission denied",
        ));
        node
    };
    assert_guards(
        build,
        Repair::Kill,
        &[
            ("the pod lives on", |node| api(node.pod()).deadline = None),
            ("the mode is repair", |node| {
                node.0.policy.mode = Mode::Repair
            }),
            ("the patience is not over", |node| {
                api(node.pod()).deadline = Some(ago(5))
            }),
            ("the signal has arrived", |node| {
                process(node.pod()).dying = true
            }),
            ("the stop failed in a plugin", |node| {
                node.pod().tasks[1].stop.error.as_mut().unwrap().kind = StopErrorKind::Cni
            }),
        ],
    );
}

#[test]
fn a_shim_goes_only_if_it_cannot_end_a_container_that_is_dead() {
    let build = || {
        let mut node = Node::new();
        let sandbox = &mut node.pod().tasks[0];
        sandbox.state = TaskState::Running;
        sandbox.shim = Some(Shim {
            process: Process::default(),
            hung: false,
        });
        sandbox.stop.error = Some(RuntimeError::new(
            StopErrorKind::Signal,
            "permission denied",
        ));
        node
    };
    assert_guards(
        build,
        Repair::Kill,
        &[
            ("it has only just died", |node| {
                node.pod().tasks[0].dead_since = Some(now())
            }),
            ("it has been ended since", |node| {
                node.pod().tasks[0].state = TaskState::Ended
            }),
        ],
    );

    let mut node = build();
    let error = RuntimeError::new(
        StopErrorKind::Signal,
        r#"in "SANDBOX_UNKNOWN" state: permission denied"#,
    );
    node.pod().tasks[0].state = TaskState::Ended;
    node.pod().tasks[0].stop.error = Some(error);
    assert!(
        node.due()
            .iter()
            .any(|action| action.repair() == Repair::Kill)
    );
}

#[test]
fn volumes_that_wait_behind_a_device_driver_are_not_blamed() {
    let mut node = Node::new();
    node.mount(SECRET, "tmpfs");
    node.pod().finished_since = Some(ago(1000));
    assert_eq!(node.causes(), [Cause::LeftoverMount]);
    node.pod().claims.push(DeviceClaim {
        name: "gpu".into(),
        driver: "dra.test".into(),
        driver_runs: Some(false),
    });
    assert_eq!(node.causes(), [Cause::DeviceClaim]);
    assert_eq!(
        node.plan()[0].command().unwrap(),
        "kubectl delete pod a -n default --force"
    );
    node.mount(CSI_MOUNT, "ext4");
    assert_eq!(
        node.finding(Cause::DeviceClaim).command(),
        None,
        "a disk is still mounted"
    );
}

#[test]
fn a_kubelet_that_is_late_gets_its_tries_once_it_has_reported_the_end() {
    let build = || {
        let mut node = Node::new();
        node.mount(SECRET, "tmpfs");
        api(node.pod()).terminal = true;
        api(node.pod()).terminal_since = Some(ago(10));
        node
    };
    assert_guards(
        build,
        Repair::Unmount,
        &[("it has only just", |node| {
            api(node.pod()).terminal_since = Some(now())
        })],
    );

    let warns = |reported, seen_for| {
        let mut node = build();
        node.0.policy.patience = Duration::from_secs(86_400);
        api(node.pod()).deadline = Some(ago(60));
        api(node.pod()).terminal_since = Some(ago(reported));
        let since_first_seen = Duration::from_secs(seen_for);
        let progress = warning::Progress {
            is_backlogged: false,
            since_last_repair: None,
            since_first_seen,
        };
        warning::is_worth_a_warning(now(), Some(&node.0.pods[0]), &node.plan()[0], progress)
    };
    assert_eq!(
        [warns(10, 5), warns(0, 5), warns(10, 0)],
        [true, false, false]
    );
}

#[test]
fn a_held_block_device_is_never_unmounted_nor_safe_to_force() {
    let mut node = Node::new();
    let bind = node.mount("/k/plugins/local/volumeDevices/pv/a", "devtmpfs");
    node.pod().block_devices.push(BlockDevice {
        path: bind.point.clone(),
        csi_driver: None,
    });
    node.hold(&bind);
    assert_eq!(
        (node.causes(), node.due()),
        (vec![Cause::BusyBlockDevice], vec![])
    );
    assert_eq!(node.plan()[0].command().unwrap(), "kill 42");
    assert!(!crate::faults::diagnosis::ForceDelete::of(&node.0, &node.0.pods[0], &[]).safe);
}

#[test]
fn a_writer_to_a_frozen_filesystem_names_it() {
    let mut node = Node::new();
    add_container(node.pod());
    process(node.pod()).state = 'D';
    let disk = node.mount(CSI_MOUNT, "ext4");
    assert_eq!(node.causes(), [Cause::BlockedTask]);
    let blocked = Blocked {
        uid: "a".into(),
        process: process(node.pod()).clone(),
        is_frozen_out: true,
        file: None,
    };
    node.inspection().blocked.push(blocked);
    assert_eq!(
        node.finding(Cause::FrozenFilesystem).command().unwrap(),
        format!("fsfreeze --unfreeze {}", disk.point)
    );
}

/// The IDs that would be removed of a live pod's containers, each given by its name and state, oldest first.
fn collected(containers: &[(&str, TaskState)], change: Change) -> Vec<String> {
    let mut node = Node::new();
    make_running(node.pod());
    api(node.pod()).deadline = None;
    node.0.list_overflow = Some("larger than max".into());
    for ((name, state), created) in containers.iter().zip(0..) {
        let id = created.to_string();
        let init = Known::Is(InitProcess::Invisible);
        let task = Task {
            id,
            sandbox: "sandbox-a".into(),
            name: (*name).into(),
            state: *state,
            created,
            init,
            ..<_>::default()
        };
        node.pod().tasks.push(task);
    }
    change(&mut node);
    let ids = |action: &Action| {
        if let Action::Collect(all) = action {
            [all.containers(), all.sandboxes()].concat()
        } else {
            vec![]
        }
    };
    node.due().iter().flat_map(ids).collect()
}

#[test]
fn only_what_the_kubelet_would_collect_is_removed_and_only_when_it_cannot() {
    use TaskState::*;
    let all = [
        ("a", Ended),
        ("a", Unknown),
        ("a", Ended),
        ("a", Running),
        ("b", Ended),
        ("c", Created),
    ];
    assert_eq!(collected(&all, |_| {}), ["0"]);
    assert_eq!(
        collected(&all, |node| api(node.pod()).deadline = Some(ago(1))),
        ["0", "5"]
    );
    let kept: [Change; 4] = [
        |node| node.0.list_overflow = None,
        |node| node.pod().opted_out = true,
        |node| node.pod().tasks[1].init = failed(),
        |node| node.pod().tasks[1].init = Known::Is(InitProcess::Present(9)),
    ];
    kept.into_iter()
        .for_each(|change| assert_eq!(collected(&all, change), [""; 0]));
    let is_gone: Change = |node| {
        let container = node.pod().tasks.remove(1);
        *node.pod() = Pod {
            presence: absent(),
            ..finished_pod("a")
        };
        node.pod().tasks.push(container);
    };
    assert_eq!(collected(&[("a", Ended)], is_gone), ["0", "sandbox-a"]);
}

/// In seconds, for a pod that runs until `change`.
fn next_reconcile(change: impl Fn(&mut Node), unchanged_for: u64) -> Option<f32> {
    let mut node = Node::new();
    add_container(node.pod());
    api(node.pod()).deadline = None;
    node.pod().tasks[0].dead_since = None;
    change(&mut node);
    let unchanged_for = Duration::from_secs(unchanged_for);
    let at = schedule::next_reconcile(&node.0, &node.0.pods[0], &node.plan(), unchanged_for)?;
    Some(at.duration_since(now()).unwrap().as_secs_f32())
}

#[test]
fn a_pod_is_queued_only_while_something_is_expected_of_it() {
    let ends_in = |seconds| {
        move |node: &mut Node| api(node.pod()).deadline = Some(now() + Duration::from_secs(seconds))
    };
    assert_eq!(next_reconcile(|_| {}, 0), None);
    assert_eq!(next_reconcile(ends_in(30), 0), Some(30.0));
    assert_eq!(next_reconcile(ends_in(3600), 0), None);
    let is_stopped = |node: &mut Node| node.pod().tasks[1].stop.asked = Some(now());
    assert_eq!(next_reconcile(is_stopped, 0), Some(0.3));
}

#[test]
fn a_stuck_pod_backs_off_while_nothing_changes() {
    let is_stuck = |node: &mut Node| api(node.pod()).deadline = Some(ago(3600));
    let waits = [0, 4, 60, 3600].map(|unchanged| next_reconcile(is_stuck, unchanged));
    assert_eq!(waits, [0.3, 2.0, 30.0, 120.0].map(Some));
}

#[test]
fn a_skipped_pod_whose_garbage_keeps_the_list_too_large_is_named() {
    let mut node = Node::new();
    node.0.list_overflow = Some("received message larger than max".into());
    node.add(Pod {
        presence: absent(),
        opted_out: true,
        ..finished_pod("b")
    });
    let detail = node.finding(Cause::LargeListReply).detail;
    assert!(
        detail.contains("would reach default/b, which cri-janitor/skip"),
        "{detail}"
    );
}
