//! The node's services, mounts and logs.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Once;
use std::{env, fs};

use super::shell::{Process, log_file, sh};

pub const CONTAINERD: &str = "/run/containerd/containerd.sock";
pub const DOCKERSHIM: &str = "/run/dockershim.sock";
pub const CRIO: &str = "/run/crio/crio.sock";
/// The folders and images that stand in for disks.
pub const DISKS: &str = "/var/lib/disks";

/// Scenarios mount, freeze and kill, which must never reach the machine itself.
pub fn assert_inside() {
    let identity = |path: &str| fs::metadata(path).map(|file| (file.dev(), file.ino())).ok();
    let own = env::var("NODE_DIR")
        .ok()
        .and_then(|node| identity(&format!("{node}/lib")));
    assert!(
        own.is_some() && own == identity("/var/lib"),
        "this runs only inside a node: see scripts/node"
    );
}

pub fn has_docker() -> bool {
    Path::new(DOCKERSHIM).exists()
}

pub fn has_crio() -> bool {
    env::var("NODE_CRIO").is_ok_and(|program| !program.is_empty())
}

/// The socket that the kubelet would use without the proxy.
pub fn runtime_socket() -> &'static str {
    if has_crio() {
        CRIO
    } else if has_docker() {
        DOCKERSHIM
    } else {
        CONTAINERD
    }
}

pub fn runtime_service() -> &'static str {
    if has_crio() { "crio" } else { "containerd" }
}

/// Starts or restarts `apiserver` or the runtime's service.
#[track_caller]
pub fn start(service: &str) {
    sh(&format!("nodectl start {service}"));
}

#[track_caller]
pub fn stop(service: &str) {
    sh(&format!("nodectl stop {service}"));
}

pub fn is_running(service: &str) -> bool {
    let file = format!("/run/{service}.pid");
    Path::new(&file).exists() && Process::from_file(file).is_alive()
}

#[track_caller]
pub fn start_kubelet(socket: &str) {
    sh(&format!("nodectl start kubelet unix://{socket}"));
}

/// Starts whatever an earlier scenario left stopped, or on another socket.
pub fn run_kubelet_on(socket: &str) {
    ["apiserver", runtime_service()]
        .into_iter()
        .filter(|service| !is_running(service))
        .for_each(start);
    if !is_running("kubelet") || kubelet_endpoint() != socket {
        start_kubelet(socket);
    }
}

/// The socket of the kubelet that runs.
pub fn kubelet_endpoint() -> String {
    let command = fs::read_to_string(format!(
        "/proc/{}/cmdline",
        Process::from_file("/run/kubelet.pid")
    ));
    let command = command.unwrap_or_default();
    command
        .split('\0')
        .find_map(|word| word.strip_prefix("unix://"))
        .unwrap_or_default()
        .into()
}

/// The lines of the mount table that hold `text`.
pub fn mounts_with(text: &str) -> Vec<String> {
    let table = fs::read("/proc/self/mountinfo").unwrap();
    String::from_utf8_lossy(&table)
        .lines()
        .filter(|line| line.contains(text))
        .map(Into::into)
        .collect()
}

/// Asks the mount table, since a stat could hang.
pub fn is_mounted(path: &Path) -> bool {
    let path = path.to_str().unwrap();
    mounts_with(path)
        .iter()
        .any(|line| line.split(' ').nth(4) == Some(path))
}

/// Chains a CNI plugin that holds ADD while /run/delay-POD_NAME exists, and refuses DEL while /run/refuse-SANDBOX does.
/// At DEL it runs /run/on-del-SANDBOX, and like flannel it fails on an empty file of its own.
pub fn chain_obstructive_cni_plugin() {
    const PLUGIN: &str = r#"#!/bin/sh
input=$(cat)
case $CNI_COMMAND in
  VERSION) echo '{"cniVersion":"1.0.0","supportedVersions":["0.3.1","0.4.0","1.0.0"]}' ;;
  ADD) pod=${CNI_ARGS#*K8S_POD_NAME=}; delay=/run/delay-${pod%%;*}
       while [ -e "$delay" ]; do echo "$CNI_CONTAINERID $CNI_NETNS" >"$delay.seen"; sleep 1; done
       printf %s "$input" | jq .prevResult ;;
  DEL) test ! -e "/run/on-del-$CNI_CONTAINERID" || sh "/run/on-del-$CNI_CONTAINERID" >&2 || true
       saved=/var/lib/cni/obstructive/$CNI_CONTAINERID
       test ! -e "$saved" -o -s "$saved" || { echo '{"code":999,"msg":"unexpected end of JSON input"}'; exit 1; }
       test ! -e "/run/refuse-$CNI_CONTAINERID" || { echo '{"code":11,"msg":"network agent is away"}'; exit 1; } ;;
esac
"#;
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        fs::write("/etc/cni/obstructive", PLUGIN).unwrap();
        // containerd reloads its networks on a write in their folder.
        sh(r#"cd /etc/cni && install obstructive bin/
              jq '.plugins += [{type: "obstructive"}]' net.d/10-pods.conflist >next
              mv next net.d/10-pods.conflist && echo >>net.d/10-pods.conflist && sleep 1"#);
    });
}

/// Wraps runc, so that it may not signal a task while /run/no-signal-ID exists. A security profile has that effect.
/// It also sources each /run/before-runc.NAME.
pub fn wrap_runc() {
    const WRAPPER: &str = r#"#!/bin/sh
case "$*" in *" kill "*) for word; do
  [ ! -e "/run/no-signal-$word" ] || { echo 'unable to signal init: permission denied' >&2; exit 1; }
done ;; esac
for script in /run/before-runc.*; do [ ! -e "$script" ] || . "$script"; done
exec /var/lib/runc "$@"
"#;
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        fs::write("/var/lib/runc-wrapper", WRAPPER).unwrap();
        sh(r#"cd /var/lib; cp "$(type -P runc)" runc; install runc-wrapper next; mount --bind next "$(type -P runc)""#);
    });
}

/// Adds a line to scenarios.log.
pub fn note(text: &str) {
    log_file("scenarios")
        .write_all(format!("{} {text}\n", jiff::Timestamp::now()).as_bytes())
        .unwrap();
}

pub fn log(service: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/var/log/{service}.log")).unwrap_or_default())
        .into_owned()
}

/// The last lines of each log about any of the subjects, or about anything if there are none.
pub fn log_excerpts(subjects: &[String]) -> String {
    let mut excerpts = String::new();
    for (service, count) in [("janitor", 15), ("kubelet", 5), (runtime_service(), 3)] {
        let log = log(service);
        let is_about = |line: &&str| {
            subjects.is_empty() || subjects.iter().any(|subject| line.contains(subject))
        };
        let lines: Vec<_> = log.lines().filter(is_about).collect();
        for line in &lines[lines.len().saturating_sub(count)..] {
            excerpts += &format!("  {service}: {line:.700}\n");
        }
    }
    excerpts
}
