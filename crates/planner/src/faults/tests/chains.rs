//! The chain of waits: where it ends, and that nothing on the way is blamed.

use super::forcing::{NOT_EXPIRED, NOT_FORCED};
use super::*;
use crate::faults::chain::needs_a_trace;

const SHIM: i32 = 5;
const INIT: i32 = 9;

impl Node {
    fn waiter(&mut self, pid: i32) -> &mut Waiter {
        let waiter = self.trace().processes.entry(pid).or_default();
        waiter.process.pid = pid;
        waiter
    }

    fn waits(&mut self, pid: i32, kind: WaitKind, on: &[i32]) -> &mut Wait {
        on.iter().for_each(|pid| _ = self.waiter(*pid));
        let waits = &mut self.waiter(pid).waits;
        waits.push(Wait {
            kind,
            object: None,
            on: on.into(),
        });
        waits.last_mut().unwrap()
    }

    fn own(&mut self) -> &mut PodTrace {
        self.trace().pods.get_mut("a").unwrap()
    }

    fn has_helper(&mut self, pid: i32) {
        self.waiter(pid);
        self.own().helpers.push(Helper {
            pid,
            is_for_a_volume: false,
        });
    }

    /// The one finding's cause and command.
    #[track_caller]
    fn verdict(&self) -> (Cause, Option<String>) {
        let [only] = &self.plan()[..] else {
            panic!("{:#?}", self.plan())
        };
        (only.cause, only.command())
    }
}

fn blocked_by(command: &str) -> (Cause, Option<String>) {
    (Cause::BlockingProcess, Some(command.into()))
}

fn running() -> Node {
    let mut node = Node::new();
    add_container(node.pod());
    node.waiter(SHIM).service = Some(Service::Shim);
    node.own().shims.push(SHIM);
    node
}

fn with_a_dead_container() -> Node {
    let mut node = running();
    node.pod().tasks[1].init = Known::Is(InitProcess::Gone);
    node.pod().cgroups.get_mut().unwrap().all.pop();
    node
}

#[test]
fn a_zombie_leads_to_its_parent_but_not_on_to_that_ones_other_business() {
    let mut node = running();
    process(node.pod()).dying = true;
    node.waits(INIT, WaitKind::PidNamespace, &[30]);
    node.waits(30, WaitKind::Unreaped, &[31]);
    node.waits(31, WaitKind::Child, &[32]);
    assert_eq!(node.verdict(), blocked_by("kill 31"));
    node.waits(31, WaitKind::Stopped, &[]);
    assert_eq!(node.verdict(), blocked_by("kill -CONT 31"));
}

#[test]
fn a_shim_that_waits_for_a_helper_is_neither_blamed_nor_killed() {
    let mut node = running();
    node.pod().tasks[0].shim = Some(Shim {
        process: Process::default(),
        hung: true,
    });
    assert_eq!(node.repairs(), [Repair::Kill]);
    node.has_helper(20);
    node.waits(20, WaitKind::Lock, &[21, 22]);
    node.waits(21, WaitKind::Child, &[22]);
    assert_eq!(node.verdict(), blocked_by("kill 21 22"));
    node.waits(SHIM, WaitKind::Stopped, &[]);
    assert_eq!(node.verdict().0, Cause::HungShim);
}

#[test]
fn a_deadlock_ends_and_no_service_is_to_be_killed() {
    let mut node = running();
    node.has_helper(20);
    node.waits(20, WaitKind::Lock, &[21]);
    node.waits(21, WaitKind::Lock, &[20]);
    assert_eq!(node.verdict(), blocked_by("kill 21"));
    node.waiter(21).service = Some(Service::Runtime);
    assert_eq!(node.verdict(), (Cause::BlockingProcess, None));
}

#[test]
fn a_wait_of_the_runtime_counts_only_if_it_bears_on_this_pod() {
    let cause = |file: &str| {
        let mut node = running();
        node.pod().id.uid = "the-uid".into();
        let own = node.own().clone();
        node.trace().pods.insert("the-uid".into(), own);
        node.waiter(2).service = Some(Service::Runtime);
        node.waits(2, WaitKind::Fuse, &[40]).object = Some(file.into());
        node.verdict().0
    };
    assert_eq!(cause("/logs/the-uid/0.log"), Cause::BlockingProcess);
    assert_eq!(cause("/logs/another/0.log"), Cause::StillRunning);
}

#[test]
fn a_stalled_client_is_blamed_only_for_output_that_is_undrained() {
    let mut node = with_a_dead_container();
    node.waiter(2).service = Some(Service::Runtime);
    node.waits(2, WaitKind::FullSocket, &[]);
    assert_eq!(node.verdict().0, Cause::StillRunning);
    node.own().undrained.push("container".into());
    assert_eq!(node.verdict().0, Cause::StalledReader);
}

#[test]
fn a_full_disk_is_blamed_only_with_a_sign_that_a_write_failed() {
    let cause = |mut node: Node| {
        node.trace().unwritable.push(UnwritableDisk {
            folder: "/runtime".into(),
            mount_point: "/".into(),
            why: Unwritable::NoInodes,
            is_the_runtimes: true,
        });
        node.verdict().0
    };
    assert_eq!(cause(running()), Cause::StillRunning);
    assert_eq!(cause(with_a_dead_container()), Cause::FullDisk);
    let mut seen_too_late = running();
    seen_too_late.pod().tasks[1].init = Known::Is(InitProcess::Invisible);
    assert_eq!(cause(seen_too_late), Cause::FullDisk);
    let mut stopping = Node::new();
    stopping.pod().tasks[0].stop.asked = Some(ago(20));
    assert_eq!(cause(stopping), Cause::FullDisk);
    assert_eq!(cause(Node::new()), Cause::KubeletPending);
}

#[test]
fn an_absent_image_is_blamed_only_until_a_stop_is_seen() {
    let mut node = running();
    api(node.pod()).not_running.push(ContainerImage {
        container: "next".into(),
        image: "big:1".into(),
        is_always_pulled: false,
    });
    assert_eq!(node.verdict().0, Cause::StillRunning);
    node.own().absent_images.push("big:1".into());
    assert!(node.finding(Cause::ImagePull).detail.contains("big:1"));
    node.pod().tasks[1].stop.asked = Some(ago(1));
    assert_eq!(node.verdict().0, Cause::StillRunning);
}

#[test]
fn a_refusal_is_blamed_only_once_the_node_is_done() {
    let cause = |mut node: Node| {
        node.pod().api_refusal = Some("denied".into());
        node.verdict().0
    };
    assert_eq!(cause(Node::new()), Cause::ApiRefusal);
    assert_eq!(cause(running()), Cause::StillRunning);
}

#[test]
fn a_kubelet_that_fails_in_a_loop_is_the_first_cause() {
    let mut node = running();
    node.0.kubelet_exits = KubeletExits {
        recent: 1,
        last_error: Some("swap is on".into()),
    };
    assert_eq!(node.causes(), [Cause::StillRunning]);
    node.0.kubelet_exits.recent = 2;
    assert_eq!(node.causes().into_iter().min(), Some(Cause::KubeletDown));
    assert!(
        node.finding(Cause::KubeletDown)
            .detail
            .ends_with("swap is on")
    );
}

#[test]
fn an_unknown_end_says_how_far_the_chain_got() {
    let mut node = running();
    assert!(node.plan()[0].detail.contains("shows no process"));
    node.0.trace = failed();
    assert!(
        node.plan()[0]
            .detail
            .ends_with("could not be read: too many open files")
    );
}

#[test]
fn only_a_stuck_pod_with_no_known_cause_is_traced() {
    let is_traced = |change: Change| {
        let mut node = running();
        node.0.trace = Known::NotRead;
        change(&mut node);
        needs_a_trace(&node.0, &node.0.pods[0])
    };
    assert!(is_traced(|_| {}));
    assert!(!is_traced(|node| api(node.pod()).deadline = None));
    assert!(!is_traced(|node| api(node.pod()).deadline = Some(ago(9))));
    assert!(!is_traced(|node| cgroup(node.pod()).frozen = true));
}

fn stateless() -> Node {
    let mut node = running();
    node.own().stateless.push("container".into());
    node
}

#[test]
fn a_lost_container_is_killed_wherever_it_is_but_not_its_sandbox() {
    let mut node = stateless();
    let init = process(node.pod()).clone();
    let of = |task: &str, process| Descendant {
        process,
        task: Some(task.into()),
    };
    node.own().descendants = vec![
        of("sandbox-a", Process::default()),
        of("container", init.clone()),
    ];
    let [Action::Kill(_, plan)] = &node.due()[..] else {
        panic!("{:#?}", node.plan())
    };
    let expected = KillPlan {
        cgroups: vec!["/cgroup/pod/container".into()],
        descendants: vec![init],
        shims: Vec::new(),
    };
    assert_eq!(*plan, expected);
    let own: [(_, Change); 5] = [
        ("runc knows it", |node| node.own().stateless.clear()),
        ("the trace failed", |node| node.0.trace = failed()),
        ("the signal has arrived", |node| {
            process(node.pod()).dying = true
        }),
        ("the runtime waits for a helper", |node| node.has_helper(20)),
        ("the kubelet is down", |node| node.0.kubelet_running = false),
    ];
    assert_guards(
        stateless,
        Repair::Kill,
        &[&NOT_EXPIRED[..], &NOT_FORCED, &own].concat(),
    );
}

#[test]
fn so_is_one_that_a_prompt_runtime_has_long_failed_to_kill() {
    let overdue = || {
        let mut node = running();
        node.pod().tasks[1].stop.asked = Some(ago(30));
        node
    };
    let guards: [(_, Change); 3] = [
        ("no stop was sent", |node| {
            node.pod().tasks[1].stop.asked = None
        }),
        ("its own grace lasts", |node| {
            node.pod().tasks[1].stop.grace = STUCK_AFTER
        }),
        ("the runtime is slow", |node| {
            node.0.runtime_unhealthy_at = Some(ago(5))
        }),
    ];
    assert_guards(overdue, Repair::Kill, &guards);
    let mut node = running();
    node.pod().tasks[1].stop.error = Some(RuntimeError::new(StopErrorKind::Other, "no such file"));
    assert_eq!(node.verdict().0, Cause::LostContainer);
}

#[test]
fn and_what_has_outlived_a_container_that_the_runtime_still_lists() {
    let outlived = || {
        let mut node = with_a_dead_container();
        node.own().descendants.push(Descendant::default());
        node
    };
    let guards: [(_, Change); 3] = [
        ("its end is only inferred", |node| {
            node.pod().tasks[1].init = Known::Is(InitProcess::Invisible)
        }),
        ("it is the sandbox's", |node| {
            node.own().descendants[0].task = Some("sandbox-a".into())
        }),
        ("the runtime has gone on", |node| {
            node.pod().tasks[1].state = TaskState::Ended
        }),
    ];
    assert_guards(
        outlived,
        Repair::Kill,
        &[&NOT_EXPIRED[..], &NOT_FORCED, &guards].concat(),
    );
}
