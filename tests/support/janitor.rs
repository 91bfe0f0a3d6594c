//! The built binary, driven as an operator would.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::{env, fs};

use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::shell::{Process, sh};
use super::wait::until;
use super::{cli, node};

pub const SOCKET: &str = "/run/cri-janitor/cri.sock";
pub const CONFIG: &str = "/etc/cri-janitor/config.toml";
pub const PARKED: &str = "/var/lib/kubelet/cri-janitor/parked/v1";
pub const QUARANTINE: &str = "/var/lib/kubelet/cri-janitor/quarantine";

static PROXY: Mutex<Option<Process>> = Mutex::new(None);
static AGENT: Mutex<Option<Process>> = Mutex::new(None);

/// A fresh proxy in that mode, with the kubelet behind it.
pub fn serve_kubelet(mode: &str) {
    configure(&format!("mode = '{mode}'"));
    if env::var_os("CRI_JANITOR_TEST_NO_PROXY").is_some() {
        return node::run_kubelet_on(node::runtime_socket());
    }
    start(&[]);
    node::run_kubelet_on(SOCKET);
}

/// The same in `force` mode, with the calls from that number on missing, and a kernel version that says so.
pub fn serve_on_an_old_kernel(first_missing: u32) {
    configure("mode = 'force'");
    super::inject::without_calls_from(first_missing, || {
        start_as(Command::new("setarch").args(["--uname-2.6", "cri-janitor", "serve"]))
    });
    node::run_kubelet_on(SOCKET);
}

/// A stock node, with the binary merely installed.
pub fn stay_out() {
    configure("");
    stop();
    kill_gates();
    node::run_kubelet_on(node::runtime_socket());
}

/// The kubelet straight on the runtime, and an agent in `force` mode.
pub fn run_agent() {
    configure("");
    stop();
    node::run_kubelet_on(node::runtime_socket());
    if !AGENT.lock().unwrap().is_some_and(Process::is_alive) {
        start_agent(&["--mode", "force"]);
    }
    await_ready_agent();
}

pub fn start_agent(flags: &[&str]) {
    spawn_agent(Command::new("cri-janitor").arg("agent").args(flags));
}

/// It then finds its way to the host by itself.
pub fn start_agent_as_in_a_pod() {
    spawn_agent(
        Command::new("cri-janitor")
            .arg("agent")
            .env("CRI_JANITOR_POD_ON_NODE", "node"),
    );
}

fn spawn_agent(command: &mut Command) {
    *AGENT.lock().unwrap() = Some(Process::spawn(command.stdin(Stdio::null()), "janitor"));
}

#[track_caller]
pub fn await_ready_agent() {
    let is_ready = || {
        cli::http_get("/readyz").0 == 200
            && ["agent", "api_server_reachable"].map(cli::metric) == [1.0; 2]
    };
    until("the agent is ready", is_ready);
}

/// Returns at once on a stock node.
pub fn await_the_api_server() {
    until("the janitor hears the API server", || {
        cli::http_get("/healthz").0 == 0 || cli::metric("api_server_reachable") == 1.0
    });
}

pub fn end_agent(signal: Signal) {
    agent().signal(signal);
    until("the agent exits", || !agent().is_alive());
}

pub fn agent() -> Process {
    AGENT.lock().unwrap().expect("a running agent")
}

/// The proxy, or else the agent.
pub fn daemon() -> Process {
    let has_a_proxy = PROXY.lock().unwrap().is_some();
    if has_a_proxy { proxy() } else { agent() }
}

/// The node has a PID namespace of its own, so these are the gates that this test's janitors have started.
pub fn gates() -> Vec<Process> {
    let pids = sh("pgrep -x janitor-gate || true");
    pids.lines()
        .map(|pid| Process(pid.parse().unwrap()))
        .filter(|gate| gate.is_alive())
        .collect()
}

/// A gate outlives the janitor that has started it.
pub fn kill_gates() {
    until("no gate is left", || {
        let gates = gates();
        // One may be ending by itself.
        gates
            .iter()
            .for_each(|gate| _ = nix::sys::signal::kill(Pid::from_raw(gate.0), Signal::SIGKILL));
        gates.is_empty()
    });
}

/// A proxy on a kernel without permission events, where only its parking at a stop guards the volumes.
pub fn start_without_a_gate(flags: &[&str]) -> Process {
    stop();
    kill_gates();
    super::inject::with_failing_call(
        nix::libc::SYS_fanotify_mark,
        nix::errno::Errno::EINVAL,
        || start(flags),
    )
}

/// Installs the binary and replaces its config file, which always sets a patience of 5 s.
pub fn configure(settings: &str) {
    let installed = Path::new(&env::var("NODE_DIR").unwrap()).join("bin/cri-janitor");
    if !installed.exists() {
        let binary = env::var("CRI_JANITOR_TEST_BINARY")
            .unwrap_or_else(|_| env!("CARGO_BIN_EXE_cri-janitor").into());
        fs::copy(binary, installed).unwrap();
    }
    fs::create_dir_all("/etc/cri-janitor").unwrap();
    let listen = if node::has_crio() {
        format!("listen = '{SOCKET}'\n")
    } else {
        String::new()
    };
    fs::write(
        "/etc/cri-janitor/next",
        format!("patience = '5s'\n{listen}{settings}\n"),
    )
    .unwrap();
    fs::rename("/etc/cri-janitor/next", CONFIG).unwrap();
}

/// Starts the proxy, in place of any that runs.
#[track_caller]
pub fn start(flags: &[&str]) -> Process {
    start_as(Command::new("cri-janitor").arg("serve").args(flags))
}

#[track_caller]
pub fn start_as(command: &mut Command) -> Process {
    stop();
    let proxy = Process::spawn(command.stdin(Stdio::null()), "janitor");
    *PROXY.lock().unwrap() = Some(proxy);
    until("the proxy listens", || {
        !proxy.is_alive() || UnixStream::connect(SOCKET).is_ok()
    });
    assert!(proxy.is_alive(), "the proxy exited at its start");
    proxy
}

pub fn proxy() -> Process {
    PROXY.lock().unwrap().expect("a running proxy")
}

pub fn stop() {
    end(Signal::SIGTERM);
}

pub fn kill() {
    end(Signal::SIGKILL);
}

fn end(signal: Signal) {
    let proxy = PROXY.lock().unwrap().take();
    if let Some(proxy) = proxy.filter(|proxy| proxy.is_alive()) {
        proxy.signal(signal);
        until("the proxy exits", || !proxy.is_alive());
    }
}

/// The entries of `PARKED` or `QUARANTINE` that have the pod's UID in their name or in a record at their top.
pub fn set_aside(folder: &str, uid: &str) -> Vec<PathBuf> {
    let list = |folder: &Path| {
        fs::read_dir(folder)
            .into_iter()
            .flatten()
            .flatten()
            .collect::<Vec<_>>()
    };
    let is_record = |file: &fs::DirEntry| {
        file.file_type().is_ok_and(|kind| kind.is_file())
            && fs::read_to_string(file.path()).is_ok_and(|text| text.contains(uid))
    };
    let is_the_pods = |entry: &fs::DirEntry| {
        entry.file_name().to_string_lossy().contains(uid)
            || is_record(entry)
            || list(&entry.path()).iter().any(is_record)
    };
    list(Path::new(folder))
        .into_iter()
        .filter(is_the_pods)
        .map(|entry| entry.path())
        .collect()
}

pub fn action_log() -> Vec<serde_json::Value> {
    let log = fs::read_to_string("/var/lib/cri-janitor/actions.log").unwrap_or_default();
    // The last line may be half written.
    let lines = log
        .split_inclusive('\n')
        .filter(|line| line.ends_with('\n'));
    lines
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}
