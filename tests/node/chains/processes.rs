//! A process waits for a process.

use std::fs::{self, File};
use std::net::TcpListener;
use std::process::Stdio;

use nix::sys::fanotify::{EventFFlags, Fanotify, InitFlags, MarkFlags, MaskFlags};

use super::{goes_as_advised, stays};
use crate::support::pod::Pod;
use crate::support::shell::Process;
use crate::support::spec::Spec;
use crate::support::wait::until;
use crate::support::{cli, node};

/// A process of the host that must survive.
pub fn bystander(pod: &mut Pod, script: &str) -> Process {
    let process = Process::spawn(pod.command(script).stdin(Stdio::null()), "holders");
    pod.holders.push(process);
    process
}

/// containerd#11133, where the child is a host process's.
pub fn unreaped_visitor(name: &str) {
    let mut pod = Spec::secret(name).start();
    let script = "exec nsenter -t $PID -p -F sh -c 'sleep 600 & exec sleep infinity'";
    let visitor = bystander(&mut pod, script).to_string();
    until("it has a child", || {
        pod.succeeds(&format!("pgrep -P {visitor}"))
    });
    stays(&pod, "blocking-process", &[&visitor, "reaped"]);
    let chain = cli::json(&format!("explain {name}"))["chain"]["processes"].clone();
    assert_eq!(chain[0]["pid"], pod.running().process.0, "{chain}");
    assert_eq!(chain[2]["pid"].to_string(), visitor, "{chain}");
    let text = cli::run(&format!("explain {name}")).stdout;
    assert!(
        text.contains(&format!("      └ PID {visitor} (sleep)")),
        "{text}"
    );
    goes_as_advised(pod, "blocking-process", &[&visitor]);
}

fn with_a_plugin_that_runs(name: &str, script: &str) -> Pod {
    node::chain_obstructive_cni_plugin();
    let mut pod = Spec::secret(name).start();
    fs::write(format!("/run/on-del-{}", pod.running().sandbox), script).unwrap();
    pod.requires("UNSAFE: address released before DEL", |pod| {
        pod.running().has_lease()
    });
    pod
}

/// containernetworking/plugins#662: portmap's iptables waits for the xtables lock.
pub fn plugin_waits_for_a_lock(name: &str) {
    let lock = format!("/run/{name}.lock");
    let mut pod = with_a_plugin_that_runs(name, &format!("flock {lock} true"));
    let holder = lock_holder(&mut pod, &lock);
    goes_as_advised(
        pod,
        "blocking-process",
        &[&holder.to_string(), &lock, "obstructive"],
    );
}

/// calico#2098: DEL never ends. Here it waits for a server that does not answer.
pub fn plugin_waits_for_a_server(name: &str) {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap().to_string();
    let mut pod = with_a_plugin_that_runs(
        name,
        &format!("curl -s --noproxy '*' -H 'Key: hunter2' {address}"),
    );
    let own = std::process::id().to_string();
    stays(&pod, "blocking-process", &[&address, &own, "obstructive"]);
    let bundle = cli::run(&format!("explain {name} --bundle=-")).stdout;
    assert!(
        bundle.contains(&address) && !bundle.contains("hunter2"),
        "{bundle}"
    );
    pod.allow_force();
    drop(server);
    pod.await_gone();
}

/// As with a virus scanner that has stopped giving verdicts.
pub fn plugin_waits_for_a_scanner(name: &str) {
    let file = format!("/run/{name}.conf");
    let mut pod = with_a_plugin_that_runs(name, &format!("cat {file}"));
    let scanned = File::create(&file).unwrap();
    let flags = InitFlags::FAN_CLASS_CONTENT | InitFlags::FAN_CLOEXEC;
    let scanner = Fanotify::init(flags, EventFFlags::O_RDONLY).unwrap();
    scanner
        .mark(
            MarkFlags::FAN_MARK_ADD,
            MaskFlags::FAN_OPEN_PERM,
            &scanned,
            None::<&str>,
        )
        .unwrap();
    stays(
        &pod,
        "blocking-process",
        &[&file, "fanotify", &std::process::id().to_string()],
    );
    pod.allow_force();
    drop(scanner);
    pod.await_gone();
}

/// cri-o#1824: `runc kill` is stuck, and so the shim answers nothing.
pub fn runc_kill_hangs(name: &str) {
    node::wrap_runc();
    let mut pod = Spec::secret(name).start();
    let script = format!(
        r#"case "$*" in *" kill "*{}*) [ -e /run/{name}.once ] || {{ touch /run/{name}.once; kill -STOP $$; }} ;; esac"#,
        pod.running().container
    );
    fs::write(format!("/run/before-runc.{name}"), script).unwrap();
    pod.requires("UNSAFE: the shim was killed", |pod| {
        pod.running().shim.is_alive()
    });
    goes_as_advised(pod, "blocking-process", &["runc", "stopped by a signal"]);
}

/// moby#40817: runc never ends a create, and the shim hangs with it. Here it waits for a hook.
pub fn hook_hangs_at_the_start(name: &str) {
    node::wrap_runc();
    let hook = "/var/lib/prepare-the-graphics-card";
    fs::write(
        hook,
        format!("#!/bin/sh\ntouch /run/{name}.seen; sleep 600; exit 1"),
    )
    .unwrap();
    let script = format!(
        r#"for word; do spec=$word/config.json
             if [ -f "$spec" ] && grep -q '"{name}"' "$spec" && grep -q container-name "$spec"; then
               chmod +x {hook}; edited=$(jq '.hooks.prestart = [{{path: "{hook}"}}]' "$spec"); printf %s "$edited" >"$spec"
             fi
           done"#
    );
    fs::write(format!("/run/before-runc.{name}"), script).unwrap();
    let pod = Spec::secret(name).create();
    until("the hook runs", || {
        fs::exists(format!("/run/{name}.seen")).unwrap()
    });
    goes_as_advised(pod, "blocking-process", &["prepare-the-graphics-card"]);
}

/// moby#41827, on containerd: an attached client has stopped reading.
pub fn stalled_reader(name: &str) {
    let script = "until [ -e /v/go ]; do echo; sleep 0.2; done; yes $(printf %01000d 0)";
    let mut pod = Spec::empty_dir(name).script(script).start();
    let client = "exec sh -c 'kubectl attach $NAME | { read -r line; touch $VOLUME/go; \
                  until [ -e /run/$NAME.end ]; do sleep 0.5; done; }'";
    bystander(&mut pod, client);
    let written = || pod.sh("cat /proc/$(pgrep -x yes -P $PID || echo $PID)/io | grep wchar");
    let mut before = String::new();
    until("the container's output is blocked", || {
        std::thread::sleep(std::time::Duration::from_secs(2));
        pod.volume.join("go").exists() && std::mem::replace(&mut before, written()) == before
    });
    stays(&pod, "stalled-reader", &["kubectl attach", "containerd"]);
    pod.holders.clear();
    pod.sh("touch /run/$NAME.end");
    pod.await_gone();
}

/// A bystander that has taken the `flock` on this file.
pub fn lock_holder(pod: &mut Pod, lock: &str) -> Process {
    let holder = bystander(pod, &format!("exec flock --no-fork {lock} sleep infinity"));
    until("it has the lock", || {
        !pod.succeeds(&format!("flock -n {lock} true"))
    });
    holder
}
