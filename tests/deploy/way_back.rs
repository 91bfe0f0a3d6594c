//! The off switch, and each way in which manifests take the proxy back, on three real nodes.

use std::time::Instant;

use crate::chart;
use crate::harness::{BINARY, Host, REPO, assert_has, eventually};
use crate::helm::{Release, with_three_nodes};

/// The controller stays on the first node, since a test cuts the last one off.
const PROXY: &str = "--set proxy.enabled=true,proxy.soak=1s,proxy.steps={100%},proxy.batch=2 \
    --set-json 'proxy.controller.nodeSelector={\"kubernetes.io/hostname\": \"n1\"}'";

pub fn helm_3_switches_off_beside_a_hung_shim_and_rolls_back() {
    with_three_nodes(chart::helm(), |release| {
        let before = release.imprints();
        release.upgrade("");
        release.upgrade(PROXY);
        release.await_proxies();
        release.the_off_switch_reaches_a_node_with_a_hung_shim();
        release.drift_is_put_right_once(release.nodes[1]);
        release.helm("rollback cri-janitor 1");
        release.await_removal(&before);
        release.await_agents();
    });
}

pub fn helm_4_rolls_back_and_uninstalls_past_a_dead_node() {
    with_three_nodes(chart::helm_4(), |release| {
        let before = release.imprints();
        release.upgrade("");
        release.upgrade(PROXY);
        release.await_proxies();
        release.helm("rollback cri-janitor 1");
        release.await_removal(&before);
        release.helm("rollback cri-janitor 2");
        release.await_proxies();

        let [first, second, dead] = release.nodes;
        dead.sh("ip link set eth0 down");
        eventually("it is not Ready", || !dead.readiness().starts_with("True"));
        release.helm("uninstall cri-janitor");
        release.control.wait_for(
            "kubectl -n cri-janitor get events | grep 'NodesNotConverged.*n3: it is not Ready'",
        );
        eventually("the others are done", || {
            (first.traces() + &second.traces()).is_empty()
        });
        assert!(dead.kubelet_is_connected());
        release
            .control
            .wait_for("kubectl get node n3 -o yaml | grep '\"held\":true'");
        dead.sh("ip link set eth0 up; ip route replace default via 10.89.0.1");
        release.await_removal(&before);
    });
}

pub fn a_prune_takes_the_proxy_off() {
    with_three_nodes(chart::helm(), |release| {
        let before = release.imprints();
        let apply = |values| {
            let manifests = chart::template(values);
            release
                .control
                .sh(&format!("{manifests} | kubectl apply --prune --all -f -"))
        };
        release
            .control
            .sh(&format!("kubectl create -f {REPO}/deploy/namespace.yaml"));
        apply(PROXY);
        release.await_proxies();
        assert_has(&apply(""), "cri-janitor-controller pruned");
        release.await_removal(&before);
    });
}

/// The workloads are renamed under a live proxy. Its controller must go on, end, and leave the operator's account.
pub fn renamed_with_the_operators_own_accounts() {
    with_three_nodes(chart::helm_4(), |release| {
        let before = release.imprints();
        release.control.sh(&format!(
            "kubectl create -f {REPO}/deploy/namespace.yaml
             kubectl -n cri-janitor create serviceaccount mine
             kubectl label node n3 eks.amazonaws.com/compute-type=fargate"
        ));
        let values = format!(
            "{PROXY} --set proxy.controller.serviceAccount.create=false,proxy.controller.serviceAccount.name=mine"
        );
        release.upgrade(&values);
        assert_has(&release.await_controller("is done"), "2 of 2 nodes");

        release.upgrade(&format!("{values} --set fullnameOverride=renamed --wait"));
        release.helm("test cri-janitor");
        let pods = "kubectl -n cri-janitor get pods -o wide";
        release.control.wait_for(&format!(
            "! {pods} | grep -E '^cri-janitor-(agent|controller)| n3 '"
        ));
        release.control.sh("kubectl -n cri-janitor patch daemonset renamed-agent -p '{\"spec\":{\"template\":{\"spec\":{\"nodeSelector\":{\"a\":\"b\"}}}}}'");
        let test = format!("{} test cri-janitor -n cri-janitor --logs", chart::helm_4());
        release
            .control
            .attempt(&test)
            .assert_fails(1, "no node matches");

        release.helm("uninstall cri-janitor");
        release.await_removal(&before);
        release
            .control
            .wait_for(&format!("! {pods} | grep controller"));
        release
            .control
            .sh("kubectl -n cri-janitor get serviceaccount mine");
    });
}

impl Release<'_> {
    fn imprints(&self) -> [(String, String); 3] {
        self.nodes.map(|node| (node.kubelet_files(), node.traces()))
    }

    fn await_proxies(&self) {
        self.await_controller("is done");
        self.nodes.iter().for_each(Host::assert_kubelet_uses_proxy);
    }

    fn await_removal(&self, before: &[(String, String); 3]) {
        self.await_no_controller();
        assert_eq!(self.imprints(), *before);
        let nodes = self.control.sh("kubectl get nodes -o yaml");
        assert!(!nodes.contains("cri-janitor/"), "{nodes}");
    }

    fn the_off_switch_reaches_a_node_with_a_hung_shim(&self) {
        let first = self.nodes[0];
        let id = first
            .cluster
            .pod_field("bystander-n1", "status.containerStatuses[0].containerID");
        let id = id.trim_start_matches("containerd://");
        let shim = first.sh(&format!(
            "ps -o ppid= -p $(ctr -n k8s.io tasks list | awk '$1 == \"{id}\" {{print $2}}')"
        ));
        let pids = || {
            self.nodes
                .map(|node| ["kubelet", "cri-janitor"].map(|unit| node.main_pid(unit)))
        };
        let before = pids();
        first.sh(&format!("kill -STOP {shim}"));

        let began = Instant::now();
        self.upgrade(&format!("{PROXY} --set mode=observe,proxy.soak=1h"));
        for node in self.nodes {
            node.wait_for(
                "curl -s localhost:9464/metrics | grep -Fx 'cri_janitor_mode{mode=\"observe\"} 1'",
            );
        }
        println!("The off switch took {:.0?}", began.elapsed());
        assert_eq!(pids(), before);
        first.sh(&format!("kill -CONT {shim}"));
        self.control.wait_for(&format!(
            "[ $({BINARY} rollout status | grep -c 'observe  *no  *done') = 3 ]"
        ));
        assert_has(
            &self.control.sh(&format!("{BINARY} rollout status")),
            "is done",
        );
    }

    fn drift_is_put_right_once(&self, node: Host) {
        let put_back = "sed -i s,/run/cri-janitor/cri.sock,/run/containerd/containerd.sock, /var/lib/kubelet/*.yaml
            systemctl restart kubelet";
        let status = || self.control.attempt(&format!("{BINARY} rollout status"));
        node.sh(put_back);
        node.wait_for("grep cri-janitor /var/lib/kubelet/config.yaml");
        node.assert_kubelet_uses_proxy();
        eventually("it is done again", || {
            status().code == Some(0) && status().stdout.matches("done").count() == 4
        });

        node.sh(put_back);
        let kubelet = node.main_pid("kubelet");
        eventually("the drift is reported", || {
            status().stdout.contains("drifted")
        });
        std::thread::sleep(std::time::Duration::from_secs(12));
        status().assert_fails(3, "has pointed the kubelet back");
        assert_eq!(node.main_pid("kubelet"), kubelet);
    }
}
