//! The units as plain files in a node's image: boot, reloads, crashes and shutdown.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use engine::cri::api::{StopContainerRequest, VersionRequest};
use engine::cri::{Client, Code, Method};
use hyper_util::rt::TokioIo;
use k8s_cri::v1::GetEventsRequest;
use k8s_cri::v1::runtime_service_client::RuntimeServiceClient;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::doctor;
use crate::harness::{BINARY, Host, REPO, assert_has};

const SOCKET: &str = "/run/cri-janitor/cri.sock";

/// Sets the node up as an image builder would, with no command of the product, and boots it.
fn bake(node: Host) {
    node.sh(&format!(
        "cp {BINARY} /usr/bin/; cp {REPO}/systemd/cri-janitor.* /usr/lib/systemd/system/; systemctl enable cri-janitor
         sed -i 's|^containerRuntimeEndpoint: .*|containerRuntimeEndpoint: unix://{SOCKET}|' /var/lib/kubelet/config.yaml"
    ));
    node.reboot();
    node.assert_kubelet_uses_proxy();
    node.wait_for("cri-janitor doctor");
}

fn status_text(node: Host) -> String {
    node.sh("systemctl show --property StatusText --value cri-janitor")
}

/// Asserts that the units reached a state one after another.
#[track_caller]
fn assert_order(node: Host, units: [&str; 3], begin: &str, end: &str) {
    let time = |unit, event| {
        node.sh(&format!(
            "systemctl show -P {event}TimestampMonotonic {unit}"
        ))
        .parse::<u64>()
        .unwrap()
    };
    for pair in units.windows(2) {
        assert!(
            (1..=time(pair[1], begin)).contains(&time(pair[0], end)),
            "{} did not wait for {}",
            pair[1],
            pair[0]
        );
    }
}

#[tokio::main(worker_threads = 2)]
pub async fn twenty_reloads_fail_no_call(node: Host) {
    let cluster = node.cluster;
    bake(node);
    let events = tokio::spawn(follow_events(node.path(SOCKET)));
    let probe = json!({"readinessProbe": {"exec": {"command": ["true"]}, "periodSeconds": 1, "timeoutSeconds": 30}});
    cluster.start_pod("probed", node.name, json!({}), probe);
    let deaf = json!({"command": ["sh", "-c", "trap '' TERM; sleep 2147483647"]});
    cluster.start_pod("deaf", node.name, json!({"restartPolicy": "Never"}), deaf);
    let container_id = cluster
        .pod_field("deaf", "status.containerStatuses[0].containerID")
        .replace("containerd://", "");
    let kubelet_errors = || {
        let metrics = cluster.control().sh(&format!(
            "kubectl get --raw /api/v1/nodes/{}/proxy/metrics",
            node.name
        ));
        assert_has(
            &metrics,
            "kubelet_runtime_operations_total{operation_type=\"exec_sync\"}",
        );
        metrics
            .lines()
            .filter(|line| line.starts_with("kubelet_runtime_operations_errors"))
            .collect::<String>()
    };
    let before = (kubelet_errors(), node.readiness(), node.main_pid("kubelet"));

    let socket = node.path(SOCKET);
    let done = Arc::new(AtomicBool::new(false));
    // One keeps its connection, as the kubelet does, and one connects for each call, as crictl does.
    let mut callers = [true, false].map(|keeps_connection| {
        let socket = socket.clone();
        let done = done.clone();
        let kept = Client::new(&socket);
        let (answered, answers) = watch::channel(());
        let calls = async move {
            while !done.load(Relaxed) {
                let client = if keeps_connection {
                    kept.clone()
                } else {
                    Client::new(&socket)
                };
                match client
                    .call::<()>(
                        Method::Version,
                        VersionRequest::default(),
                        Duration::from_secs(60),
                    )
                    .await
                {
                    Ok(()) => answered.send_replace(()),
                    Err(status) if crate::not_taken::says(&status) => {}
                    Err(status) => {
                        panic!("a call failed (kept connection: {keeps_connection}): {status:?}")
                    }
                }
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        (tokio::spawn(calls), answers)
    });
    let client = Client::new(&socket);
    client.version().await.unwrap();
    let stop = tokio::spawn(async move {
        let began = Instant::now();
        let request = StopContainerRequest {
            container_id,
            timeout: 30,
        };
        client
            .call::<()>(Method::StopContainer, request, Duration::from_secs(150))
            .await
            .map(|()| began.elapsed())
    });
    node.wait_for("journalctl -u containerd | grep 'StopContainer.*timeout 30'");

    assert!(!events.is_finished());
    let mut pids = BTreeSet::from([node.main_pid("cri-janitor")]);
    node.sh("cp /usr/bin/cri-janitor /usr/bin/other");
    for _ in 0..20 {
        // As in an upgrade, the path leads to another file each time.
        pids.insert(node.sh("cd /usr/bin; ln cri-janitor old; mv other cri-janitor; mv old other
                             systemctl reload cri-janitor; pid=$(systemctl show -P MainPID cri-janitor)
                             [ /proc/$pid/exe -ef cri-janitor ]; echo $pid"));
        for (_, answers) in &mut callers {
            answers.mark_unchanged();
            timeout(Duration::from_secs(120), answers.changed())
                .await
                .unwrap()
                .expect("a call failed");
        }
    }
    assert_eq!(pids.len(), 21);
    assert_eq!(events.await.unwrap(), Code::Unavailable);
    assert!(stop.await.unwrap().unwrap() >= Duration::from_secs(30));
    done.store(true, Relaxed);
    for (caller, _) in callers {
        caller.await.unwrap();
    }
    assert_eq!(
        (kubelet_errors(), node.readiness(), node.main_pid("kubelet")),
        before
    );
    // By now the watchdog would have ended a successor that did not feed it.
    assert_eq!(node.sh("systemctl show -P NRestarts cri-janitor"), "0");
    node.wait_for(&format!(
        "[ \"$(pgrep -x cri-janitor)\" = {} ]",
        node.main_pid("cri-janitor")
    ));
    node.wait_for("curl -fs localhost:9464/readyz");

    // A binary that cannot run fails the reload, and nothing else.
    let serving = node.main_pid("cri-janitor");
    node.attempt("cri-janitor reload --binary /bin/false")
        .assert_fails(1, "goes on serving");
    assert_eq!(node.main_pid("cri-janitor"), serving);
    node.assert_runs_pods();
}

/// Returns the code that the stream ends with.
async fn follow_events(socket: std::path::PathBuf) -> Code {
    let connect = tower::service_fn(move |_| {
        let socket = socket.clone();
        async move {
            tokio::net::UnixStream::connect(socket)
                .await
                .map(TokioIo::new)
        }
    });
    let channel = tonic::transport::Endpoint::from_static("http://localhost")
        .connect_with_connector_lazy(connect);
    let follow = async {
        let mut events = RuntimeServiceClient::new(channel)
            .get_container_events(GetEventsRequest {})
            .await?
            .into_inner();
        while events.message().await?.is_some() {}
        Ok::<_, tonic::Status>(())
    };
    follow
        .await
        .map_or_else(|status| status.code(), |()| Code::Ok)
}

pub fn the_node_stays_ready_through_crashes_a_hang_and_a_broken_config(node: Host) {
    bake(node);
    assert_order(
        node,
        ["containerd", "cri-janitor", "kubelet"],
        "InactiveExit",
        "ActiveEnter",
    );
    let namespace = |pid: &str| node.sh(&format!("readlink /proc/{pid}/ns/mnt"));
    assert_eq!(namespace(&node.main_pid("cri-janitor")), namespace("1"));
    assert_eq!(node.sh(&format!("stat -c '%a %U' {SOCKET}")), "600 root");
    assert_has(
        &node.journal(&format!(
            "-u cri-janitor -o cat LISTEN={SOCKET} MODE=repair PRIORITY=5 PRIORITY=6"
        )),
        "relaying",
    );
    let assert_undisturbed = node.start_bystander();
    let before = (node.readiness(), node.main_pid("kubelet"));

    let signal = |signal: &str| {
        let pid = node.main_pid("cri-janitor");
        node.sh(&format!("kill -{signal} {pid}"));
        node.wait_for(&format!(
            "[ $(systemctl show -P MainPID cri-janitor) != {pid} ] && systemctl is-active cri-janitor"
        ));
    };
    // systemd must notice the death of a process that it did not start, without the watchdog's help.
    node.sh("systemctl reload cri-janitor");
    signal("KILL");
    assert_has(
        &node.journal("-u cri-janitor"),
        "code=killed, status=9/KILL",
    );
    signal("STOP");
    assert_has(&node.journal("-u cri-janitor"), "Watchdog timeout");
    assert_eq!(status_text(node), "Relaying");
    signal("KILL");
    assert_has(
        &status_text(node),
        "Relaying only, with no repairs, because it crashed 3 times",
    );
    node.wait_for("curl -s localhost:9464/metrics | grep -x 'cri_janitor_relay_only 1'");
    doctor::assert_fails(node, "", "", "proxy", "systemctl reload cri-janitor");
    // More than systemd's default start limit.
    (0..6).for_each(|_| signal("KILL"));
    node.assert_runs_pods();
    node.sh("systemctl reload cri-janitor");
    assert_eq!(status_text(node), "Relaying");

    node.sh("mkdir -p /etc/cri-janitor; echo 'patiense = \"5s\"' >/etc/cri-janitor/config.toml");
    node.attempt("systemctl reload cri-janitor")
        .assert_fails(1, "failed");
    assert_eq!(status_text(node), "Relaying");
    node.sh("systemctl restart cri-janitor");
    assert_has(&status_text(node), "Relaying only");
    assert_has(
        &node.journal("-u cri-janitor -p err -n 1"),
        "line 1: unknown field `patiense`",
    );
    node.assert_runs_pods();
    assert_eq!((node.readiness(), node.main_pid("kubelet")), before);
    assert_undisturbed();

    node.sh("rm /etc/cri-janitor/config.toml; mkdir /etc/systemd/system/cri-janitor.service.d
             printf '[Service]\\nPrivateMounts=yes\\n' >/etc/systemd/system/cri-janitor.service.d/hardening.conf
             systemctl daemon-reload; systemctl restart cri-janitor");
    doctor::assert_fails(node, "", "", "mount-namespace", "systemctl cat cri-janitor");

    node.sh("systemctl start shutdown.target");
    node.wait_for("[ $(systemctl is-active containerd) = inactive ]");
    let stops = node.journal(
        "-t systemd -o json | jq -r 'select(.JOB_TYPE == \"stop\") | .UNIT' \
         | grep -E '^(kubelet|cri-janitor|containerd).service' | tail -n 6 | cut -d. -f1 | xargs",
    );
    assert_eq!(
        stops,
        "kubelet kubelet cri-janitor cri-janitor containerd containerd"
    );
}
