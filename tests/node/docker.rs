//! The real dockershim. Each of its faults is first shown without the proxy, then through it.

use std::fs;
use std::sync::Once;

use engine::cri::Method;
use engine::cri::api::*;
use tonic::{Code, Status};

use crate::support::cri::call_either_version as call;
use crate::support::janitor::SOCKET;
use crate::support::node::{self, DOCKERSHIM};
use crate::support::pod::Pod;
use crate::support::shell::{Process, sh};
use crate::support::spec::Spec;
use crate::support::wait::{WATCH, throughout, until};

fn sandbox_status(socket: &'static str, pod: &Pod) -> Result<PodSandboxStatus, Status> {
    let request = PodSandboxStatusRequest {
        pod_sandbox_id: pod.running().sandbox.clone(),
        verbose: false,
    };
    call(socket, Method::PodSandboxStatus, request)
        .map(|reply: PodSandboxStatusResponse| reply.status.unwrap())
}

fn state_and_ip(socket: &'static str, pod: &Pod) -> (PodSandboxState, String) {
    let status = sandbox_status(socket, pod).unwrap();
    (status.state(), status.network.unwrap_or_default().ip)
}

pub fn no_such_container(name: &str) {
    let pod = Spec::secret(name).start();
    let container_id = pod.running().container.clone();
    let pod_sandbox_id = pod.running().sandbox.clone();
    pod.delete();
    pod.await_gone();
    until("Docker has removed both", || {
        pod.succeeds(&format!("docker rm -f {container_id} $SANDBOX"))
    });

    let request = ContainerStatusRequest {
        container_id: container_id.clone(),
        verbose: false,
    };
    let container_status =
        |socket| call::<_, ()>(socket, Method::ContainerStatus, request.clone()).unwrap_err();
    for error in [
        container_status(DOCKERSHIM),
        sandbox_status(DOCKERSHIM, &pod).unwrap_err(),
    ] {
        assert!(
            error.code() == Code::Unknown && error.message().contains("No such container"),
            "{error:?}"
        );
    }
    for error in [
        container_status(SOCKET),
        sandbox_status(SOCKET, &pod).unwrap_err(),
    ] {
        assert_eq!(error.code(), Code::NotFound, "{error:?}");
    }
    let stop = StopContainerRequest {
        container_id: container_id.clone(),
        timeout: 1,
    };
    let stop = |socket| {
        call::<_, ()>(socket, Method::StopContainer, stop.clone()).map_err(|error| error.code())
    };
    // cri-dockerd has the right code for this one call, and a real answer passes untouched.
    assert_eq!(
        stop(SOCKET),
        if stop(DOCKERSHIM) == Err(Code::NotFound) {
            Err(Code::NotFound)
        } else {
            Ok(())
        }
    );
    call::<_, ()>(
        SOCKET,
        Method::RemoveContainer,
        RemoveContainerRequest { container_id },
    )
    .unwrap();
    let stop = StopPodSandboxRequest {
        pod_sandbox_id: pod_sandbox_id.clone(),
    };
    call::<_, ()>(SOCKET, Method::StopPodSandbox, stop).unwrap();
    call::<_, ()>(
        SOCKET,
        Method::RemovePodSandbox,
        RemovePodSandboxRequest { pod_sandbox_id },
    )
    .unwrap();
}

/// Makes the node's `nsenter` fail for this pod's network namespace.
fn break_nsenter(pod: &Pod) {
    const WRAPPER: &str = r#"#!/bin/sh
if echo "$1" | grep -qFf /run/nsenter-fails; then echo 'nsenter: cannot open : No such file or directory' >&2; exit 1; fi
exec /run/nsenter "$@"
"#;
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        fs::write("/run/wrapper", WRAPPER).unwrap();
        sh(
            "touch /run/nsenter-fails; real=$(type -P nsenter); cp $real /run/nsenter
            install /run/wrapper /run/failing-nsenter; mount --bind /run/failing-nsenter $real",
        );
    });
    sh(&format!(
        "echo /proc/{}/ns/net >>/run/nsenter-fails",
        pod.running().pause.unwrap()
    ));
}

/// The kubelet recreates a ready sandbox that has no address.
pub fn nsenter_fails(name: &str) {
    let mut pod = Spec::secret(name).start();
    let before = pod.running().clone();
    break_nsenter(&pod);
    assert_eq!(
        state_and_ip(DOCKERSHIM, &pod),
        (PodSandboxState::SandboxReady, String::new())
    );
    assert_eq!(
        state_and_ip(SOCKET, &pod),
        (PodSandboxState::SandboxReady, before.ip)
    );
    // A container's death makes the kubelet ask too.
    before.process.kill();
    pod.await_restart(1);
    pod.await_ready();
    assert_eq!(pod.running().sandbox, before.sandbox);
}

pub fn network_is_really_gone(name: &str) {
    let mut pod = Spec::secret(name).start();
    let before = pod.running().clone();
    pod.sh("nsenter --net=$NETNS ip link del eth0");
    assert_eq!(state_and_ip(SOCKET, &pod).1, "");
    // A container's death makes the kubelet ask, but it may have asked already, and ended the container itself.
    pod.sh(&format!("kill -KILL {} || true", before.process));
    pod.await_restart(1);
    pod.await_ready();
    assert_ne!(pod.running().sandbox, before.sandbox);
}

pub fn dead_sandbox_is_probed_once(name: &str) {
    let pod = Spec::secret(name).start();
    // The kubelet would stop the sandbox, after which the dockershim no longer probes it.
    node::stop("kubelet");
    pod.sh("docker kill $SANDBOX");
    let is_probe = |line: &&str| line.contains("failed on the status hook") && line.contains(name);
    let probes_for_five_calls = |socket| {
        let before = node::log("dockershim").lines().filter(is_probe).count();
        (0..5).for_each(|_| {
            assert_eq!(
                state_and_ip(socket, &pod).0,
                PodSandboxState::SandboxNotready
            )
        });
        node::log("dockershim").lines().filter(is_probe).count() - before
    };
    assert_eq!(probes_for_five_calls(DOCKERSHIM), 5);
    assert_eq!(probes_for_five_calls(SOCKET), 1);
}

/// Docker mounts the rootfs again for it.
pub fn files_are_copied_out_of_a_long_dead_container(name: &str) {
    let pod = Spec::secret(name)
        .set("/spec", serde_json::json!({"restartPolicy": "Never"}))
        .start();
    pod.running().process.kill();
    until("the pod has ended", || {
        pod.object().unwrap()["status"]["phase"] == "Failed"
    });
    throughout(WATCH / 2, || pod.assert_no_event(&["Repaired"]));
    let script = format!(
        "docker cp {}:/bin - | {{ until [ -e /run/read-on ]; do sleep 0.2; done; tar -t >/run/copied; }}",
        pod.running().container
    );
    let copy = Process::spawn(&mut pod.command(&script), "copy");
    until("the rootfs is mounted", || {
        node::is_mounted(&pod.running().rootfs)
    });
    throughout(WATCH * 3 / 4, || {
        assert!(
            node::is_mounted(&pod.running().rootfs),
            "it was unmounted under the copy"
        )
    });
    pod.sh("touch /run/read-on");
    until("the copy ends", || !copy.is_alive());
    pod.sh("grep -q bin/wget /run/copied");
}
