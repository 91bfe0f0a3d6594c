//! Healthy pods under a slow, flapping or crashing runtime or API server. Each scenario runs on a stock node and on
//! a proxied one, and demands the same of both.

use std::sync::Once;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::support::pod::{ANY_REASON, Pod};
use crate::support::runner::Scenario;
use crate::support::shell::{Process, sh};
use crate::support::spec::Spec;
use crate::support::stall::Phase::{Quick, Refused, StatusTakes, Takes};
use crate::support::wait::{WATCH, until};
use crate::support::{api, cli, janitor, node, stall};
use crate::{scenarios, stock, wire};

pub fn runtime_troubles() -> Vec<Scenario> {
    scenarios![
        stock::runtime_crashes,
        stock::runtime_flaps,
        stock::runtime_is_slow,
        stock::only_statuses_are_slow
    ]
}

pub fn api_troubles() -> Vec<Scenario> {
    scenarios![
        stock::api_server_is_slow,
        stock::api_server_flaps,
        stock::api_server_crashes
    ]
}

pub fn without_the_proxy() {
    lay_relays();
    node::run_kubelet_on(stall::SOCKET);
}

pub fn with_the_proxy() {
    lay_relays();
    janitor::configure(&format!("runtime-endpoint = '{}'", stall::SOCKET));
    janitor::start(&[]);
    node::run_kubelet_on(janitor::SOCKET);
    until("the proxy hears the API server", || {
        cli::metric("api_server_reachable") == 1.0
    });
}

fn lay_relays() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        _ = sh(&format!(
            "sed -i s/127.0.0.1:6443/{}/ /etc/kubernetes/kubelet.conf",
            wire::LINE
        ))
    });
    stall::start();
    stall::cycle(&[Quick]);
    wire::start();
    wire::delay(Duration::ZERO);
    wire::mend();
}

/// One pod stays, one goes and one comes.
struct Trial {
    staying: Pod,
    leaving: Pod,
    coming: Option<Pod>,
    name: String,
    readiness: [Value; 2],
    /// The length of the janitor's log at the start.
    logged: usize,
    began: Instant,
}

fn readiness() -> [Value; 2] {
    let condition = api::condition(&api::get(api::NODE).unwrap(), "Ready");
    ["status", "lastTransitionTime"].map(|field| condition[field].clone())
}

impl Trial {
    fn prepare(name: &str) -> Self {
        let mut pods =
            ["staying", "leaving"].map(|role| Spec::memory(&format!("{name}-{role}")).create());
        pods.iter_mut().for_each(Pod::await_ready);
        let [staying, leaving] = pods;
        let logged = node::log("janitor").len();
        let began = Instant::now();
        Self {
            staying,
            leaving,
            coming: None,
            name: name.into(),
            readiness: readiness(),
            logged,
            began,
        }
    }

    fn ask_for_changes(&mut self) {
        self.began = Instant::now();
        self.leaving.delete();
        self.coming = Some(Spec::memory(&format!("{}-coming", self.name)).create());
    }

    fn judge(mut self) {
        let mut coming = self.coming.take().expect("changes were asked for");
        coming.await_ready();
        let started = self.began.elapsed();
        until("the pod leaves Terminating", || {
            self.leaving.object().is_none()
        });
        node::note(&format!(
            "{}: started in {started:.0?}, and both done in {:.0?}",
            self.name,
            self.began.elapsed()
        ));
        stall::cycle(&[Quick]);
        wire::delay(Duration::ZERO);
        self.leaving.await_gone();

        for pod in [&self.staying, &coming] {
            let run = pod.running();
            assert!(
                run.process.is_alive() && run.pause.is_some_and(Process::is_alive),
                "{} was stopped",
                pod.name
            );
            assert!(
                node::is_mounted(&pod.volume),
                "{} lost its volume",
                pod.name
            );
            assert_eq!(pod.restarts(), 0, "{}", pod.name);
        }
        assert_eq!(readiness(), self.readiness);
        for pod in [&self.staying, &coming] {
            pod.assert_no_event(ANY_REASON);
        }
        self.leaving
            .assert_no_event(&["Repaired", "WouldRepair", "RepairFailed"]);
        // With two seconds of grace the pod is overdue, and it is true to say that the kubelet is not done with it.
        let is_true = |line: &str| {
            ["cause=kubelet-pending", "cause=still-running"]
                .iter()
                .any(|it| line.contains(it))
        };
        let log = node::log("janitor").split_off(self.logged);
        let reports = log
            .lines()
            .filter(|line| line.contains("cause=") && !is_true(line));
        assert_eq!(
            reports.collect::<Vec<_>>(),
            [""; 0],
            "false reports, or needless repairs"
        );
    }
}

pub fn runtime_is_slow(name: &str) {
    let mut trial = Trial::prepare(name);
    stall::cycle(&[Takes(4)]);
    trial.ask_for_changes();
    trial.judge();
}

pub fn only_statuses_are_slow(name: &str) {
    let mut trial = Trial::prepare(name);
    stall::cycle(&[StatusTakes(4)]);
    trial.ask_for_changes();
    trial.judge();
}

pub fn runtime_flaps(name: &str) {
    let mut trial = Trial::prepare(name);
    stall::cycle(&[
        Takes(4),
        Takes(4),
        Takes(4),
        Refused,
        Quick,
        Takes(4),
        StatusTakes(4),
    ]);
    trial.ask_for_changes();
    // While it lasts, only luck gets a kubelet through a row of calls. It lasts past every wait of the janitor.
    sleep(WATCH);
    stall::cycle(&[Quick]);
    trial.judge();
}

pub fn runtime_crashes(name: &str) {
    let mut trial = Trial::prepare(name);
    Process::from_file("/run/containerd.pid").kill();
    trial.ask_for_changes();
    until("the kubelet misses the runtime", || {
        node::log("kubelet").contains("code = Unavailable")
    });
    node::start("containerd");
    trial.judge();
}

pub fn api_server_is_slow(name: &str) {
    let mut trial = Trial::prepare(name);
    wire::delay(Duration::from_secs(3));
    trial.ask_for_changes();
    trial.judge();
}

pub fn api_server_flaps(name: &str) {
    let mut trial = Trial::prepare(name);
    wire::cut();
    trial.ask_for_changes();
    for change in [wire::mend, wire::cut, wire::mend, wire::cut, wire::mend] {
        sleep(Duration::from_secs(1));
        change();
    }
    trial.judge();
}

pub fn api_server_crashes(name: &str) {
    let mut trial = Trial::prepare(name);
    trial.ask_for_changes();
    node::stop("apiserver");
    node::start("apiserver");
    trial.judge();
}
