//! The agent, run as the chart runs it, keeps the files of every pod that ends on a node with no CPU to spare.

use std::sync::atomic::{AtomicU64, Ordering};
use std::{env, fs, thread};

use serde_json::{Value, json};

use crate::drills::empty_dirs::nest_bind;
use crate::size;
use crate::support::pod::Pod;
use crate::support::shell::sh;
use crate::support::spec::Spec;
use crate::support::wait::until;
use crate::support::{api, janitor, node};

const REPO: &str = env!("CARGO_MANIFEST_DIR");
const NAMESPACE: &str = "/api/v1/namespaces/cri-janitor";
const AT_ONCE: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    Deleted,
    Completed,
    Evicted,
    ForceDeleted,
}

const ENDINGS: [Ending; 4] = [
    Ending::Deleted,
    Ending::Completed,
    Ending::Evicted,
    Ending::ForceDeleted,
];

/// The node has no controller manager, so the DaemonSet's pod is made here.
pub fn run_the_charts_pod() {
    janitor::stay_out();
    fs::remove_file(janitor::CONFIG).unwrap();
    let folder = env::var("NODE_DIR").unwrap();
    sh(&format!(
        "{REPO}/scripts/package --binary {folder}/bin/cri-janitor --out {folder}/dist"
    ));
    sh(&format!(
        "ctr -n k8s.io images import {folder}/dist/*.oci.tar"
    ));
    let manifests = fs::read_to_string(format!("{REPO}/deploy/agent.yaml")).unwrap();
    let objects: Vec<Value> = serde_saphyr::from_multiple(&manifests).unwrap();
    let object = |kind: &str| {
        objects
            .iter()
            .find(|object| object["kind"] == kind)
            .unwrap()
    };
    api::create(
        "/api/v1/namespaces",
        &json!({"metadata": {"name": "cri-janitor"}}),
    );
    api::create(
        &format!("{NAMESPACE}/serviceaccounts"),
        object("ServiceAccount"),
    );
    let root_ca = api::get("/api/v1/namespaces/default/configmaps/kube-root-ca.crt").unwrap();
    let root_ca = json!({"metadata": {"name": "kube-root-ca.crt"}, "data": root_ca["data"]});
    for config_map in [&root_ca, object("ConfigMap")] {
        api::create(&format!("{NAMESPACE}/configmaps"), config_map);
    }
    api::create(
        "/apis/rbac.authorization.k8s.io/v1/clusterroles",
        object("ClusterRole"),
    );
    api::create(
        "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings",
        object("ClusterRoleBinding"),
    );
    let mut pod = object("DaemonSet")["spec"]["template"].clone();
    pod["metadata"]["name"] = "agent".into();
    pod["spec"]["nodeName"] = "node".into();
    api::create(&format!("{NAMESPACE}/pods"), &pod);
    until("the agent's pod is ready", || api::is_ready(&agent_pod()));
}

fn agent_pod() -> Value {
    api::get(&format!("{NAMESPACE}/pods/agent")).unwrap()
}

pub fn no_pod_loses_a_file_under_load(_: &str) {
    let load = use_all_cpu();
    let next = AtomicU64::new(0);
    let end_pods = || {
        let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let ended = numbers
            .take_while(|number| *number < size::lifecycles())
            .map(|number| {
                let ending = ENDINGS[number as usize % ENDINGS.len()];
                (ending, end_a_pod(&format!("pod-{number}"), ending))
            });
        ended.collect::<Vec<_>>()
    };
    let ended: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..AT_ONCE).map(|_| scope.spawn(end_pods)).collect();
        threads
            .into_iter()
            .flat_map(|thread| {
                thread
                    .join()
                    .unwrap_or_else(|panic| panic!("{:?}", panic.downcast_ref::<String>()))
            })
            .collect()
    });
    for pod in &load {
        assert_eq!(pod.restarts(), 0, "the load did not last");
        pod.delete();
    }
    // Until now the agent has had almost no processor, so it has a backlog of parked volumes.
    let mut parked = usize::MAX;
    while parked > 0 {
        let left = || node::mounts_with("cri-janitor/parked").len();
        until("more parked volumes are freed", || left() < parked);
        parked = left();
    }
    let results: Vec<_> = ended
        .iter()
        .map(|(ending, file)| (*ending, file.exists()))
        .collect();
    for ending in ENDINGS {
        let all = results.iter().filter(|(way, _)| *way == ending);
        let kept = all.clone().filter(|(_, is_kept)| *is_kept).count();
        node::note(&format!(
            "{ending:?}: the files of {kept} of {} pods were kept",
            all.count()
        ));
    }
    assert!(
        results.iter().all(|(_, is_kept)| *is_kept),
        "files were lost"
    );
    assert_eq!(
        agent_pod()["status"]["containerStatuses"][0]["restartCount"],
        0
    );
}

/// Between them they request half of the node, against the agent's 10m, and use all of it.
fn use_all_cpu() -> Vec<Pod> {
    let burn = |number| {
        let spec = Spec::empty_dir(&format!("load-{number}"))
            .script("trap exit TERM; while :; do :; done");
        spec.container(json!({"resources": {"requests": {"cpu": "500m"}}}))
            .start()
    };
    (0..thread::available_parallelism().unwrap().get())
        .map(burn)
        .collect()
}

/// The pod's container exits at once, which leaves the least time before the kubelet's delete. Returns the file that
/// was mounted in its emptyDir.
fn end_a_pod(name: &str, ending: Ending) -> std::path::PathBuf {
    let pod = nest_bind(
        Spec::empty_dir(name)
            .until_done()
            .limited_to_a_mebibyte()
            // With no request, it would wait a minute for the processor at each start.
            .container(json!({"resources": {"requests": {"cpu": "25m"}}}))
            .start(),
    );
    match ending {
        Ending::Deleted => pod.delete(),
        Ending::ForceDeleted => pod.force_delete(),
        Ending::Completed => drop(pod.sh("touch $VOLUME/done")),
        // Nothing else ends this pod. Its status cannot tell: the kubelet sometimes leaves the reason out.
        Ending::Evicted => drop(pod.sh("head -c 2M /dev/zero >$VOLUME/large")),
    }
    if matches!(ending, Ending::Completed | Ending::Evicted) {
        until("the kubelet has deleted the volume", || {
            !pod.volume.join("data").exists()
        });
        api::delete(&pod.path());
    }
    until("the kubelet is done with the pod", || {
        pod.object().is_none() && !pod.volume.exists()
    });
    pod.disk.join("sub/precious")
}
