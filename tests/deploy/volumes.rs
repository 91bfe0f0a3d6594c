//! A disk that is mounted in an emptyDir, which a stock kubelet wipes along with the pod.

use std::time::Duration;

use engine::cri::api::StopPodSandboxRequest;
use engine::cri::{self, Method};
use serde_json::json;

use crate::harness::{BINARY, Host, assert_has};

/// Starts a pod, and binds /var/lib/NAME, which holds `file`, into its emptyDir. Returns the mount point.
pub fn start_with_a_nested_mount(node: Host, name: &str) -> String {
    let spec = json!({"volumes": [{"name": "v", "emptyDir": {}}]});
    let uid = node.cluster.start_pod(
        name,
        node.name,
        spec,
        json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]}),
    );
    let disk = format!("/var/lib/{name}");
    let data = format!("/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~empty-dir/v/data");
    node.sh(&format!(
        "mkdir {disk} {data}; echo precious >{disk}/file; mount --bind {disk} {data}"
    ));
    data
}

/// The path alone does not tell, since it also leads to a volume that is parked.
pub fn is_in_place(node: Host, data: &str) -> bool {
    node.holds(&format!("grep -F ' {data} ' /proc/self/mountinfo"))
}

/// Stops the kubelet, and then the node's only sandbox. Returns where the mount belongs.
#[tokio::main(worker_threads = 2)]
pub async fn park_a_live_pods_volume(node: Host) -> String {
    let data = start_with_a_nested_mount(node, &format!("parked-{}", node.name));
    node.sh("systemctl stop kubelet");
    let proxy = cri::Client::new(&node.path("/run/cri-janitor/cri.sock"));
    let stop = StopPodSandboxRequest {
        pod_sandbox_id: proxy.sandboxes().await.unwrap()[0].id.clone(),
    };
    proxy
        .call::<()>(Method::StopPodSandbox, stop, Duration::from_secs(120))
        .await
        .unwrap();
    assert!(!is_in_place(node, &data), "the volume was not parked");
    data
}

pub fn a_default_install_and_its_crash_fallback_keep_the_files_of_a_nested_mount(node: Host) {
    let assert_kept = |name: &str| {
        node.cluster
            .control()
            .sh(&format!("kubectl delete pod {name} --wait=false"));
        let is_kept = || node.holds(&format!("grep -x precious /var/lib/{name}/file"));
        let is_gone = || {
            node.cluster
                .control()
                .sh(&format!("kubectl get pod {name} --ignore-not-found"))
                .is_empty()
        };
        crate::harness::eventually("the pod goes", || !is_kept() || is_gone());
        assert!(is_kept(), "the kubelet wiped the disk of {name}");
    };
    for name in ["observed", "relayed"] {
        start_with_a_nested_mount(node, name);
    }
    assert_has(
        &node.sh(&format!("{BINARY} install")),
        "Installed, in observe mode",
    );
    assert_kept("observed");

    for _ in 0..3 {
        let pid = node.main_pid("cri-janitor");
        node.sh(&format!("kill -KILL {pid}"));
        node.wait_for(&format!(
            "[ $(systemctl show -P MainPID cri-janitor) != {pid} ] && systemctl is-active cri-janitor"
        ));
    }
    assert_has(
        &node.sh("systemctl show -P StatusText cri-janitor"),
        "Relaying only",
    );
    assert_kept("relayed");
}
