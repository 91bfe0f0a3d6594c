//! The agent, with the kubelet straight on the runtime.

use nix::sys::signal::Signal;

use crate::drills::volumes::busy_secret;
use crate::drills::{self, Drill};
use crate::support::janitor::agent;
use crate::support::runner::Scenario;
use crate::support::wait::{WATCH, throughout, until};
use crate::support::{api, cli, janitor};

pub const ONE_OF_EACH_KIND: [&str; 9] = [
    "slow_shutdown",
    "busy_secret",
    "bind_in_emptydir",
    "busy_rootfs",
    "stacked_netns",
    "hung_shim",
    "cni_del_fails",
    "busy_block_volume",
    "sandbox_restart_nested",
];

/// But one: only the proxy can hold the kubelet back from the volumes of a Job that completes.
pub fn every_drill() -> Vec<Drill> {
    drills::all().filter(|drill| drill.name != "job_completes").collect()
}

pub fn judged(drills: Vec<Drill>) -> Vec<Scenario> {
    drills::judged(drills, drills::in_force_mode)
}

pub fn it_stands_by_while_a_proxy_runs(name: &str) {
    assert_eq!(cli::json("status")["agentMode"], "force");
    janitor::start(&["--mode", "observe"]);
    until("doctor shows the running mode", || cli::run("doctor").stdout.contains("the proxy runs in mode observe"));
    until("the proxy has the agent's port", || cli::http_get("/metrics").1.contains("cri_janitor_agent 0"));
    let pod = busy_secret(name);
    pod.delete();
    pod.await_event(&["WouldRepair"], &pod.blamed);
    throughout(WATCH / 4, || assert!(pod.object().is_some(), "the agent acted beside the proxy"));
    janitor::stop();
    pod.await_gone();
}

pub fn a_proxy_repairs_nothing_until_the_agent_has_let_go(name: &str) {
    let pod = busy_secret(name);
    agent().signal(Signal::SIGSTOP);
    janitor::start(&[]);
    pod.delete();
    throughout(WATCH / 2, || assert!(pod.object().is_some(), "the proxy acted beside the agent"));
    agent().signal(Signal::SIGCONT);
    pod.await_gone();
    assert!(cli::json("status")["agentMode"].is_null());
}

pub fn it_takes_its_condition_along_when_it_stops(_: &str) {
    let condition = || api::condition(&api::get(api::NODE).unwrap(), "TeardownStuck");
    until("the condition is set", || !condition().is_null() && !cli::json("status")["agentMode"].is_null());
    agent().signal(Signal::SIGTERM);
    until("the agent exits", || !agent().is_alive());
    assert!(condition().is_null());
}
