//! Faults that belong to no one pod of the API's: a list over its limit, a frozen static pod, an empty lease.

use std::fs;
use std::path::PathBuf;

use k8s_cri::v1::{
    ContainerConfig, ContainerMetadata, CreateContainerRequest, ImageSpec, ListContainersRequest,
};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::pod::Pod;
use crate::support::shell::{Process, sh};
use crate::support::spec::{IMAGE, Spec};
use crate::support::{cri, node};

/// Its collector is stopped meanwhile, or it would take the containers while they are still few.
pub fn push_the_list_over_its_limit(pod: &Pod) {
    let kubelet = Process::from_file("/run/kubelet.pid");
    kubelet.suspend();
    for attempt in 0..18 {
        let config = ContainerConfig {
            metadata: Some(ContainerMetadata {
                name: "old".into(),
                attempt,
            }),
            image: Some(ImageSpec {
                image: IMAGE.into(),
                ..Default::default()
            }),
            annotations: [("large".into(), "x".repeat(1_000_000))].into(),
            labels: [("io.kubernetes.pod.uid".into(), pod.uid.clone())].into(),
            ..Default::default()
        };
        let pod_sandbox_id = pod.running().sandbox.clone();
        let sandbox_config = cri::sandbox_config(pod);
        let request = CreateContainerRequest {
            pod_sandbox_id,
            config: Some(config),
            sandbox_config,
        };
        cri::call(cri::v1(node::runtime_socket()).create_container(request)).unwrap();
    }
    kubelet.signal(Signal::SIGCONT);
    let listed = cri::call(
        cri::v1(node::runtime_socket()).list_containers(ListContainersRequest::default()),
    );
    assert!(
        listed
            .unwrap_err()
            .message()
            .contains("trying to send message larger than max")
    );
}

pub fn write_manifest(name: &str, version: &str, comment: &str) {
    let manifest = Spec::memory(name)
        .container(json!({"env": [{"name": "VERSION", "value": version}]}))
        .manifest;
    fs::write(
        format!("/etc/kubernetes/{name}"),
        format!("# {comment}\n{manifest}"),
    )
    .unwrap();
    fs::rename(
        format!("/etc/kubernetes/{name}"),
        format!("/etc/kubernetes/manifests/{name}.yaml"),
    )
    .unwrap();
}

pub fn runs(version: &str) -> bool {
    !sh(&format!(
        "grep -slzx VERSION={version} /proc/[0-9]*/environ || true"
    ))
    .is_empty()
}

/// Freezes version 1 of a static pod, and returns it.
pub fn frozen_static_pod(name: &str) -> Pod {
    write_manifest(name, &format!("{name}-1"), "");
    let mut mirror = Pod::new(&format!("{name}-node"), name, "");
    mirror.await_ready();
    let uid =
        mirror.object().unwrap()["metadata"]["annotations"]["kubernetes.io/config.hash"].clone();
    let mut pod = Pod::new(&mirror.name, uid.as_str().unwrap(), "");
    pod.runs_as(mirror.running().clone());
    super::runtime::freeze(&pod);
    pod
}

/// As a crash leaves it, at the last address that is free.
pub fn empty_lease() -> PathBuf {
    let mut leases = (1..250)
        .rev()
        .map(|host| PathBuf::from(format!("/var/lib/cni/networks/pods/10.88.3.{host}")));
    let lease = leases
        .find(|lease| fs::File::create_new(lease).is_ok())
        .expect("a free address");
    sh(&format!("touch -cd yesterday {lease:?}"));
    lease
}
