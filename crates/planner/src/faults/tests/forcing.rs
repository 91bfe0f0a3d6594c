//! Safety rule 9: what may be thawed, killed or aborted.

use super::*;

pub const NOT_EXPIRED: [(&str, Change); 4] = [
    ("the pod is not deleted", |node| {
        node.pod().presence = ApiPresence::Listed(ApiPod::default())
    }),
    ("its grace period lasts", |node| {
        node.pod().presence = deleted(now() + Duration::from_secs(1))
    }),
    ("the API server is silent", |node| {
        node.pod().presence = ApiPresence::Unknown
    }),
    ("it may be static", |node| {
        (node.pod().presence, node.pod().origin) = (absent(), Origin::default())
    }),
];

pub const NOT_FORCED: [(&str, Change); 2] = [
    ("the mode is repair", |node| {
        node.0.policy.mode = Mode::Repair
    }),
    ("the patience lasts", |node| {
        node.pod().presence = deleted(ago(29))
    }),
];

fn expired() -> Node {
    let mut node = Node::new();
    make_running(node.pod());
    node
}

#[test]
fn a_pod_is_thawed_only_after_its_grace_period() {
    let frozen = || {
        let mut node = expired();
        cgroup(node.pod()).frozen = true;
        node
    };
    assert_guards(frozen, Repair::Thaw, &NOT_EXPIRED);
}

fn hung_shim() -> Node {
    let mut node = expired();
    node.pod().tasks[0].shim = Some(Shim {
        process: Process::default(),
        hung: true,
    });
    node
}

#[test]
fn a_hung_shim_is_killed_only_after_the_grace_period() {
    let own: [(_, Change); 3] = [
        ("the trace failed", |node| node.0.trace = failed()),
        ("the shim answers", |node| {
            node.pod().tasks[0].shim.as_mut().unwrap().hung = false
        }),
        ("the pod runs in a VM", |node| {
            node.pod().tasks[0].init = Known::Is(InitProcess::Invisible)
        }),
    ];
    assert_guards(
        hung_shim,
        Repair::Kill,
        &[&NOT_EXPIRED[..], &NOT_FORCED, &own].concat(),
    );
}

#[test]
fn a_shim_that_answers_is_killed_only_if_it_cannot_end_a_dead_task() {
    let wedged = || {
        let mut node = hung_shim();
        cgroup(node.pod()).populated = false;
        let sandbox = &mut node.pod().tasks[0];
        sandbox.init = Known::Is(InitProcess::Gone);
        sandbox.shim.as_mut().unwrap().hung = false;
        sandbox.stop.error = Some(RuntimeError::new(
            StopErrorKind::LostState,
            "unknown error after kill",
        ));
        node
    };
    let own: [(_, Change); 3] = [
        ("the stop failed on something else", |node| {
            node.pod().tasks[0].stop.error =
                Some(RuntimeError::new(StopErrorKind::Other, "permission denied"));
        }),
        ("the task's process is there", |node| {
            node.pod().tasks[0].init = Known::Is(InitProcess::Present(7))
        }),
        ("its cgroup is not empty", |node| {
            cgroup(node.pod()).populated = true
        }),
    ];
    assert_guards(
        wedged,
        Repair::Kill,
        &[&NOT_EXPIRED[..], &NOT_FORCED, &own].concat(),
    );
}

#[test]
fn a_lost_process_is_killed_only_when_the_runtime_has_ended_everything() {
    let lost = || {
        let mut node = Node::new();
        cgroup(node.pod()).populated = true;
        node.pod()
            .cgroups
            .get_mut()
            .unwrap()
            .processes
            .push(Process::default());
        node
    };
    let own: [(_, Change); 2] = [
        ("a sandbox runs", |node| {
            node.pod().tasks[0].state = TaskState::Running
        }),
        ("a sandbox is being made", |node| node.pod().starting = true),
    ];
    assert_guards(
        lost,
        Repair::Kill,
        &[&NOT_EXPIRED[..], &NOT_FORCED, &own].concat(),
    );
}

#[test]
fn a_forgotten_runc_init_needs_no_force_unless_the_pods_own_code_runs_beside_it() {
    let lost = || {
        let mut node = Node::new();
        node.0.policy.mode = Mode::Repair;
        cgroup(node.pod()).populated = true;
        let init = Process {
            command: "runc:[2:INIT]".into(),
            ..Process::default()
        };
        node.pod().cgroups.get_mut().unwrap().processes.push(init);
        node
    };
    let own: [(_, Change); 4] = [
        ("a sandbox runs", |node| {
            node.pod().tasks[0].state = TaskState::Running
        }),
        ("a sandbox is being made", |node| node.pod().starting = true),
        NOT_FORCED[1],
        ("another process is there", |node| {
            let cgroups = node.pod().cgroups.get_mut().unwrap();
            cgroups.processes.push(Process::default())
        }),
    ];
    assert_guards(lost, Repair::Shims, &[&NOT_EXPIRED[..], &own].concat());
}

#[test]
fn only_a_connection_that_nobody_else_has_is_aborted() {
    let hung = || {
        let mut node = expired();
        let mount = node.mount(CSI_MOUNT, "fuse.s3");
        node.set_health(&mount, Health::Hung);
        node
    };
    fn it(node: &Node) -> Mount {
        node.0.mounts.all()[1].clone()
    }
    let own: [(_, Change); 5] = [
        ("it answers", |node| {
            node.set_health(&it(node), Health::Answers)
        }),
        ("the host has it too", |node| {
            drop(node.bind(&it(node), "/mnt/data"))
        }),
        ("it is staged for the node", |node| {
            drop(node.bind(&it(node), GLOBAL_MOUNT))
        }),
        ("other namespaces were not searched", |node| {
            node.inspection().pods.clear()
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
        hung,
        Repair::Abort,
        &[&NOT_EXPIRED[..], &NOT_FORCED, &own].concat(),
    );
}

#[test]
fn the_suggested_command_holds_nothing_that_a_shell_would_read() {
    let mut node = hung_shim();
    node.0.policy.mode = Mode::Repair;
    assert!(
        node.finding(Cause::HungShim)
            .next_step()
            .ends_with("sweep --pod default/a --mode force --apply")
    );
    node.pod().id.name = "$(reboot)".into();
    assert!(
        node.finding(Cause::HungShim)
            .next_step()
            .ends_with("sweep --pod a --mode force --apply")
    );
}
