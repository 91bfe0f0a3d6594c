//! The gate's own life: it outlasts its owner, it cannot freeze the node, and nothing looks green without it.

use std::fs;

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::Signal;

use crate::drills::corrupt::memory_volume_doubles;
use crate::drills::empty_dirs::bind_in_emptydir;
use crate::guards::keeps_its_files;
use crate::relaying::pod_starts_and_goes;
use crate::support::inject::with_failing_call;
use crate::support::janitor::{self, agent, gates};
use crate::support::shell::sh;
use crate::support::spec::Spec;
use crate::support::wait::until;
use crate::support::{api, cli, node};

fn doctors_verdict() -> serde_json::Value {
    let report = cli::json("doctor");
    report["checks"]
        .as_array()
        .unwrap()
        .iter()
        .find(|check| check["name"] == "guard")
        .unwrap()
        .clone()
}

/// With a limit, the kernel would let an open through unasked once the queue is full.
pub fn its_queue_has_no_limit(_: &str) {
    let infos = fs::read_dir(format!("/proc/{}/fdinfo", gates()[0])).unwrap();
    let infos: String = infos
        .flatten()
        .filter_map(|info| fs::read_to_string(info.path()).ok())
        .collect();
    let flags = infos
        .split_once("fanotify flags:")
        .unwrap()
        .1
        .split(' ')
        .next()
        .unwrap();
    assert_ne!(
        u32::from_str_radix(flags, 16).unwrap() & libc::FAN_UNLIMITED_QUEUE,
        0
    );
    assert_eq!(doctors_verdict()["status"], "ok");
}

/// A kubelet opens every pod's folders at its start, and starts no pod until it has.
pub fn a_stopped_gate_does_not_freeze_the_node(name: &str) {
    let exposed = bind_in_emptydir(&format!("{name}-exposed"));
    let stopped = gates();
    agent().suspend();
    stopped.iter().for_each(|gate| gate.suspend());
    node::start_kubelet(node::runtime_socket());
    pod_starts_and_goes(name);
    assert!(!stopped.iter().any(|gate| gate.is_alive()));
    agent().signal(Signal::SIGCONT);
    janitor::await_ready_agent();
    keeps_its_files(&exposed);
    exposed.await_gone();
}

/// As in an upgrade, or after a crash.
pub fn it_guards_between_two_agents(name: &str) {
    let old = gates();
    janitor::end_agent(Signal::SIGKILL);
    let pod = bind_in_emptydir(name);
    keeps_its_files(&pod);
    janitor::run_agent();
    pod.await_gone();
    pod.assert_no_event(&["FilesMayBeLost"]);
    until(
        "only the new agent's gate is left",
        || matches!(gates()[..], [only] if !old.contains(&only)),
    );
}

/// The pod starts and ends unseen by any agent.
pub fn it_tells_the_next_agent_whose_tmpfs_the_host_has(name: &str) {
    janitor::end_agent(Signal::SIGKILL);
    let pod = memory_volume_doubles(name);
    pod.delete();
    until("the kubelet is done", || {
        pod.object().is_none() && !pod.dir.exists()
    });
    assert!(node::is_mounted(&pod.disk.join("sub")));
    janitor::run_agent();
    pod.await_gone();
    until("its record is gone", || {
        fs::read_dir("/run/cri-janitor/host-binds").unwrap().count() == 0
    });
}

pub fn records_that_cannot_be_kept_are_logged_and_hold_no_pod(name: &str) {
    let records = "/run/cri-janitor/host-binds";
    sh(&format!("rm -rf {records}; touch {records}"));
    let pod = Spec::memory(name).start();
    pod.delete();
    pod.await_gone();
    until("the agent and its gate have both said so", || {
        let log = node::log("janitor");
        let said: Vec<_> = log
            .lines()
            .filter(|line| line.contains("cannot record the host's binds"))
            .collect();
        said.iter().any(|line| line.contains("in the gate"))
            && said.iter().any(|line| !line.contains("in the gate"))
    });
    fs::remove_file(records).unwrap();
}

pub fn it_warns_when_no_agent_follows(_: &str) {
    janitor::end_agent(Signal::SIGTERM);
    api::await_node_warning("JanitorMissing", "");
}

pub fn an_agent_that_only_observes_ends_it(_: &str) {
    janitor::end_agent(Signal::SIGTERM);
    janitor::start_agent(&["--mode", "observe"]);
    until("no gate is left", || gates().is_empty());
    janitor::await_ready_agent();
    assert_eq!(cli::metric(r#"guard_off{reason="switched-off"}"#), 1.0);
    assert_eq!(doctors_verdict()["status"], "warn");
    janitor::end_agent(Signal::SIGTERM);
}

pub fn a_delete_that_it_missed_is_a_warning(name: &str) {
    let pod = bind_in_emptydir(name);
    janitor::end_agent(Signal::SIGKILL);
    janitor::kill_gates();
    pod.delete();
    until("the kubelet has wiped the disk", || {
        !pod.disk.join("sub").exists()
    });
    janitor::run_agent();
    pod.await_event(
        &["FilesMayBeLost"],
        &[pod.volume.join("data").to_str().unwrap()],
    );
    until("the pod goes", || pod.object().is_none());
    assert_eq!(cli::metric("possible_losses_total"), 1.0);
    assert!(cli::metric("last_possible_loss_time_seconds") > 0.0);
    let events = pod.events();
    assert!(
        !events
            .iter()
            .any(|it| it.reason == "Repaired" && it.message.contains("park the")),
        "{events:#?}"
    );
}

/// Such a kernel refuses the mark.
pub fn a_kernel_without_permission_events_is_named(_: &str) {
    janitor::end_agent(Signal::SIGTERM);
    janitor::kill_gates();
    with_failing_call(libc::SYS_fanotify_mark, Errno::EINVAL, || {
        janitor::start_agent(&[])
    });
    api::await_node_warning("GuardOff", "permission events");
    assert_eq!(cli::metric(r#"guard_off{reason="failed"}"#), 1.0);
    let (status, reason) = cli::http_get("/readyz");
    assert!(
        status == 503 && reason.contains("permission events"),
        "{status} {reason}"
    );
    assert_eq!(cli::http_get("/healthz").0, 200);
    until("doctor points to the proxy", || {
        let verdict = doctors_verdict();
        verdict["status"] == "fail" && verdict["fix"].as_str().unwrap().contains("proxy")
    });
    janitor::end_agent(Signal::SIGTERM);
}

/// That is what the agent's warning advises, so it must end the alert and keep the files.
pub fn there_the_proxy_parks_at_the_stop(name: &str) {
    janitor::end_agent(Signal::SIGTERM);
    janitor::kill_gates();
    with_failing_call(libc::SYS_fanotify_mark, Errno::EINVAL, || {
        janitor::start(&[])
    });
    node::start_kubelet(janitor::SOCKET);
    until("the metric says so", || {
        cli::metric(r#"guard_off{reason="stops-only"}"#) == 1.0
    });
    assert_eq!(cli::metric(r#"guard_off{reason="failed"}"#), 0.0);
    let pod = bind_in_emptydir(name);
    pod.delete();
    pod.await_gone();
}
