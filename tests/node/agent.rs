//! The agent, with the kubelet straight on the runtime.

use nix::sys::signal::Signal;

use crate::drills::volumes::busy_secret;
use crate::drills::{self, Drill, named};
use crate::support::janitor::{SOCKET, agent};
use crate::support::runner::Scenario;
use crate::support::wait::{WATCH, throughout, until};
use crate::support::{api, cli, janitor, node};

pub const ONE_OF_EACH_KIND: [&str; 10] = [
    "slow_shutdown",
    "busy_secret",
    "bind_in_emptydir",
    "job_completes",
    "busy_rootfs",
    "stacked_netns",
    "hung_shim",
    "cni_del_fails",
    "busy_block_volume",
    "sandbox_restart_nested",
];

pub fn judged(drills: Vec<Drill>) -> Vec<Scenario> {
    drills::judged(drills, drills::in_force_mode)
}

pub fn it_stands_by_while_the_kubelet_uses_a_proxy(name: &str) {
    assert_eq!(cli::json("status")["agentMode"], "force");
    janitor::start(&["--mode", "observe"]);
    node::start_kubelet(SOCKET);
    until("doctor shows the running mode", || {
        cli::run("doctor")
            .stdout
            .contains("the proxy runs in mode observe")
    });
    until("the proxy has the agent's port", || {
        cli::http_get("/metrics").1.contains("cri_janitor_agent 0")
    });
    let pod = busy_secret(name);
    pod.delete();
    pod.await_event(&["WouldRepair"], &pod.blamed);
    throughout(WATCH / 4, || {
        assert!(pod.object().is_some(), "the agent acted beside the proxy")
    });
    node::start_kubelet(node::runtime_socket());
    pod.await_gone();
}

/// The proxy only observes, so all that is done is the agent's.
pub fn a_proxy_that_no_kubelet_uses_switches_nothing_off(name: &str) {
    janitor::start(&["--mode", "observe", "--metrics-address", ":9465"]);
    until("the metric says so", || {
        cli::metric("proxy_bypassed") == 1.0
    });
    let job = named(&["job_completes"])[0];
    drills::in_force_mode(job.fate, (job.plant)(name));
    api::await_node_warning("ProxyBypassed", node::runtime_socket());
    assert_eq!(cli::metric("agent"), 1.0);
}

pub fn it_is_not_ready_while_its_sweeps_fail(_: &str) {
    janitor::end_agent(Signal::SIGTERM);
    janitor::start_agent(&["--kubelet-root", "/missing"]);
    until("it says why", || {
        cli::http_get("/readyz").1.contains("/missing")
    });
    assert_eq!(cli::http_get("/readyz").0, 503);
    janitor::end_agent(Signal::SIGTERM);
}

pub fn a_proxy_repairs_nothing_until_the_agent_has_let_go(name: &str) {
    let pod = busy_secret(name);
    agent().signal(Signal::SIGSTOP);
    janitor::start(&[]);
    node::start_kubelet(SOCKET);
    pod.delete();
    throughout(WATCH / 2, || {
        assert!(pod.object().is_some(), "the proxy acted beside the agent")
    });
    agent().signal(Signal::SIGCONT);
    pod.await_gone();
    assert!(cli::json("status")["agentMode"].is_null());
}

pub fn it_takes_its_condition_along_when_it_stops(_: &str) {
    let condition = || api::condition(&api::get(api::NODE).unwrap(), "TeardownStuck");
    until("the condition is set", || {
        !condition().is_null() && !cli::json("status")["agentMode"].is_null()
    });
    janitor::end_agent(Signal::SIGTERM);
    assert!(condition().is_null());
}
