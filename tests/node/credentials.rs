//! The API server behind a credential plugin, as on EKS, or behind an HTTP proxy.

use std::fs;
use std::process::Command;

use crate::drills::volumes::busy_secret;
use crate::support::shell::{Process, bash, output, sh};
use crate::support::spec::Spec;
use crate::support::wait::until;
use crate::support::{cli, janitor};
use crate::wire;

const KUBECONFIG: &str = "/etc/kubernetes/other.conf";

/// The kubelet's kubeconfig, changed by a filter of `jq`.
fn write_kubeconfig(filter: &str) {
    sh(&format!(
        "jq '{filter}' /etc/kubernetes/kubelet.conf >{KUBECONFIG}"
    ));
}

fn hears_the_api_server() -> bool {
    cli::metric("api_server_reachable") == 1.0
}

/// What a command says in the end, which `timeout` must not bring about.
fn words_of(command: &str) -> String {
    sh(&format!(
        "timeout 140 cri-janitor {command} --kubeconfig {KUBECONFIG} 2>&1 || test $? != 124"
    ))
}

pub fn credential_plugin_hangs_and_recovers(name: &str) {
    const PLUGIN: &str = r#"#!/bin/sh
echo $PPID >>/run/plugin-runs
test -e /run/plugin-works || { sleep 9999 & echo $! >>/run/plugin-children; wait; }
jq -n --rawfile pem /var/lib/kubelet/pki/kubelet-client-current.pem '{kind: "ExecCredential",
  apiVersion: "client.authentication.k8s.io/v1beta1", status: {clientCertificateData: $pem, clientKeyData: $pem}}'
"#;
    fs::write("/etc/kubernetes/get-token", PLUGIN).unwrap();
    sh("chmod +x /etc/kubernetes/get-token; touch /run/plugin-runs /run/plugin-children");
    write_kubeconfig(
        r#".users[0].user = {exec: {apiVersion: "client.authentication.k8s.io/v1beta1", command: "./get-token"}}"#,
    );
    let pids = |file| {
        sh(&format!("cat {file}"))
            .lines()
            .map(|pid| Process(pid.parse().unwrap()))
            .collect::<Vec<_>>()
    };
    let proxy = janitor::start(&["--kubeconfig", KUBECONFIG]);
    let runs = || {
        pids("/run/plugin-runs")
            .into_iter()
            .filter(|parent| *parent == proxy)
            .count()
    };
    until("the plugin runs", || runs() > 0);

    let pod = Spec::memory(name).start();
    pod.delete();
    pod.await_gone();
    let stuck = busy_secret(&format!("{name}-stuck"));
    let commands = [
        "status".into(),
        "doctor".into(),
        format!("explain {}", stuck.name),
    ];
    for asked in commands.map(|command: String| std::thread::spawn(move || words_of(&command))) {
        let words = asked.join().unwrap();
        assert!(
            words.contains("credential plugin") && words.contains("get-token"),
            "{words}"
        );
    }

    fs::write("/run/plugin-works", "").unwrap();
    let hung_runs = runs();
    until("the proxy hears the API server", hears_the_api_server);
    stuck.delete();
    stuck.await_gone();
    stuck.await_event(&["Repaired"], &stuck.blamed);
    assert!(runs() <= hung_runs + 1, "a good credential was not kept");
    until("no hung plugin is left", || {
        !pids("/run/plugin-children")
            .into_iter()
            .any(Process::is_alive)
    });
}

pub fn https_proxy_is_used_as_the_kubelet_uses_it(_: &str) {
    let proxy = wire::HTTP_PROXY;
    let closed = "127.0.0.1:1";
    let own_proxy = format!(r#".clusters[0].cluster["proxy-url"] = "http://{proxy}""#);
    let cases = [
        (format!("HTTPS_PROXY=http://{proxy}"), ".", true),
        (
            format!("HTTPS_PROXY= https_proxy={proxy} NO_PROXY=127.0.0.1,10.88.255.1:443,"),
            ".",
            true,
        ),
        (
            format!("HTTPS_PROXY=http://{closed} NO_PROXY=.svc,10.88.255.1,"),
            ".",
            false,
        ),
        (
            format!("https_proxy=http://{closed} no_proxy=10.88.0.0/16"),
            ".",
            false,
        ),
        (
            format!("HTTPS_PROXY=http://{closed}"),
            r#".clusters[0].cluster.server = "https://127.0.0.1:6443""#,
            false,
        ),
        (
            format!("HTTPS_PROXY=http://{closed} NO_PROXY='*'"),
            &own_proxy,
            true,
        ),
    ];
    for (environment, filter, is_tunnelled) in cases {
        // As the administrator, who may also ask about all nodes.
        write_kubeconfig(&format!(
            r#"{filter} | .users[0].user = {{token: "admin"}}"#
        ));
        for (command, success) in [
            ("doctor", "node node is Ready"),
            ("status --all-nodes && echo fine", "fine"),
        ] {
            let (verb, rest) = command.split_once(' ').unwrap_or((command, ""));
            let script = format!(
                "{{ {environment} cri-janitor {verb} --kubeconfig {KUBECONFIG} {rest}; }} 2>&1 || :"
            );
            let words = output(&mut bash(&script)).unwrap();
            assert!(words.contains(success), "{script}: {words}");
            assert_eq!(!wire::tunnels().is_empty(), is_tunnelled, "{script}");
        }
    }

    let mut serve = Command::new("cri-janitor");
    janitor::start_as(
        serve
            .arg("serve")
            .env("HTTPS_PROXY", format!("http://a:p%40ss@{proxy}")),
    );
    until("the proxy hears the API server", hears_the_api_server);
    let request = wire::tunnels().remove(0);
    assert!(
        request.starts_with(&format!("CONNECT {} ", wire::LINE))
            && request.contains("Basic YTpwQHNz"),
        "{request}"
    );
}
