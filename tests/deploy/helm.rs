//! A release's whole life on a cluster of its own, since the chart's defaults reach every node.

use std::sync::LazyLock;
use std::thread;

use serde_json::{Value, json};

use crate::chart::{self, rendered};
use crate::harness::{
    BINARY, Cluster, Host, Node, POOL, REPO, VERSION, assert_has, eventually, eventually_within,
    here, package,
};
use crate::install::stick_a_pod;

/// Cargo builds a program only for the tests of its own package.
static PLUGIN: LazyLock<String> = LazyLock::new(|| {
    here(&format!(
        "cd {REPO} && {} test --quiet --locked --no-run --test plugin",
        env!("CARGO")
    ));
    format!(
        "PATH={}:$PATH kubectl janitor",
        BINARY.rsplit_once('/').unwrap().0
    )
});

const BROKEN: &str = "localhost/broken:1";
const MONITORING: &str =
    "--set monitoring.enabled=true,monitoring.runbookURL=https://wiki.test/janitor";
const PROXY: &str = "--set proxy.enabled=true,proxy.pool.pool=a,proxy.soak=1s,proxy.revertAfter=60s,config.patience=7s";

pub struct Release<'a> {
    pub control: Host<'a>,
    pub nodes: [Host<'a>; 3],
    helm: String,
}

/// Each node has a pod that the test must leave undisturbed.
pub fn with_three_nodes(helm: String, test: fn(&Release)) {
    let cluster = scopeguard::guard(Cluster::boot(), |cluster| cluster.take_down());
    let boot = |name| -> (Node, _) {
        let node = cluster.add(name);
        node.0.import_image(&package(".oci.tar"));
        let assert_undisturbed = node.0.start_bystander();
        (node, assert_undisturbed)
    };
    let booted = thread::scope(|scope| {
        POOL.map(|name| scope.spawn(move || boot(name)))
            .map(|it| it.join().unwrap())
    });
    let release = Release {
        control: cluster.control(),
        nodes: booted.each_ref().map(|(node, _)| node.0),
        helm,
    };
    test(&release);
    booted
        .iter()
        .for_each(|(_, assert_undisturbed)| assert_undisturbed());
}

pub fn a_release_from_install_to_uninstall() {
    with_three_nodes(chart::helm(), from_install_to_uninstall);
}

fn from_install_to_uninstall(release: &Release) {
    let as_it_is = |node: Host| {
        (
            node.kubelet_files(),
            node.traces(),
            node.sh("ls /var/lib/kubelet/ | grep janitor || true"),
        )
    };
    let before = release.nodes.map(as_it_is);

    release.the_agent_frees_a_stuck_pod_with_no_kubelet_restart();
    release.prometheus_scrapes_every_node_and_fires_nothing(1);
    release.one_upgrade_takes_the_pool_to_the_proxy_in_steps();
    release.prometheus_scrapes_every_node_and_fires_nothing(0);
    let broken = tempfile::NamedTempFile::new().unwrap();
    let broken = broken.path().to_str().unwrap();
    here(&format!(
        "{REPO}/tests/deploy/broken-image {} {BROKEN} true {broken}",
        package(".oci.tar")
    ));
    release.a_broken_version_stops_at_the_first_node(broken);

    // It gets the version that the pool has settled on, though the values still name the broken one.
    let late = release.control.cluster.add_node();
    let late_before = as_it_is(late.0);
    [&package(".oci.tar"), broken]
        .into_iter()
        .for_each(|image| late.0.import_image(image));
    release
        .control
        .sh(&format!("kubectl label node {} pool=a", late.0.name));
    late.0.wait_for(&format!(
        "cmp /usr/local/bin/cri-janitor {}",
        package("linux-*")
    ));
    late.0.assert_kubelet_uses_proxy();

    // One that leaves the pool gets its runtime back.
    release.control.sh("kubectl label node n2 pool-");
    eventually("n2 is as it was", || {
        as_it_is(release.nodes[1]).1.is_empty()
    });

    release.helm("uninstall cri-janitor");
    release.await_no_controller();
    release
        .control
        .wait_for("[ -z \"$(kubectl -n cri-janitor get daemonsets,deployments,pods -o name)\" ]");
    assert_eq!(
        (release.nodes.map(as_it_is), as_it_is(late.0)),
        (before, late_before)
    );
    let nodes = release.control.sh("kubectl get nodes -o yaml");
    assert!(
        !nodes.contains("cri-janitor/") && !nodes.contains("TeardownStuck"),
        "{nodes}"
    );
}

impl Release<'_> {
    pub fn helm(&self, words: &str) -> String {
        self.control
            .sh(&format!("{} --namespace cri-janitor {words}", self.helm))
    }

    pub fn upgrade(&self, values: &str) -> String {
        self.helm(&format!(
            "upgrade --install --create-namespace cri-janitor {REPO}/charts/cri-janitor {values}"
        ))
    }

    pub fn await_agents(&self) {
        self.control
            .sh("kubectl -n cri-janitor rollout status daemonset/cri-janitor-agent --timeout=200s");
    }

    /// It removes itself, and all that a rollout has made, once no node has the proxy.
    pub fn await_no_controller(&self) {
        let kinds = "serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings,configmaps,replicasets,daemonsets,pods";
        let left = format!("kubectl -n cri-janitor get {kinds} -o name");
        eventually_within(
            std::time::Duration::from_secs(300),
            "the controller is gone",
            || {
                let names = self.control.sh(&left);
                !["rollout", "cri-janitor-controller", "installer"]
                    .iter()
                    .any(|name| names.contains(name))
            },
        );
    }

    /// Returns the controller's log.
    pub fn await_controller(&self, words: &str) -> String {
        let mut log = String::new();
        for _ in 0..300 {
            log = self
                .control
                .attempt("kubectl -n cri-janitor logs --tail -1 -l app.kubernetes.io/component=controller")
                .stdout;
            if log.contains(words) {
                return log;
            }
            thread::sleep(std::time::Duration::from_secs(2));
        }
        panic!("the controller has not said {words:?}:\n{log}");
    }

    fn the_agent_frees_a_stuck_pod_with_no_kubelet_restart(&self) {
        let [first, second, _] = self.nodes;
        let pids = || {
            self.nodes
                .map(|node| (node.main_pid("kubelet"), node.traces()))
        };
        let before = pids();
        stick_a_pod(first);
        self.upgrade("");
        self.control
            .sh("kubectl wait --for=delete pod/stuck --timeout=150s");
        self.await_agents();
        self.helm("test cri-janitor");
        assert_eq!(pids(), before);
        let log = self.control.sh(&format!("{} log n1 --pod stuck", *PLUGIN));
        assert_has(&log, "busy-mount  default/stuck  by the agent");
        assert_has(&log, "Done: unmount");

        // Its pod has no copy of another pod's mount.
        let own = first.sh("for pid in $(pgrep -f 'cri-janitor agent'); do
            [ /proc/$pid/ns/mnt -ef /proc/1/ns/mnt ] || cat /proc/$pid/mountinfo; done");
        let bystander = first.cluster.pod_field("bystander-n1", "metadata.uid");
        assert!(
            own.contains("/etc/cri-janitor") && !own.contains(&bystander),
            "{own}"
        );

        // Only the kubelet's event tells it why a stop fails, and the plugin shows that.
        second.cluster.start_pod("held", "n2", json!({}), json!({}));
        second.sh("mv /opt/cni/bin/host-local /opt/cni/");
        self.control.sh("kubectl delete pod held --wait=false");
        let explain = || self.control.attempt(&format!("{} explain held", *PLUGIN));
        eventually("the runtime's error is shown", || {
            explain().stdout.contains("failed to find plugin")
        });
        let in_the_agent = format!("{} explain held --exec", *PLUGIN);
        self.control
            .attempt(&in_the_agent)
            .assert_fails(3, "n2, the agent is in repair mode");
        self.control.wait_for(
            "kubectl get events --field-selector source=cri-janitor | grep 'failed to find plugin'",
        );
        eventually("the node is listed", || {
            self.control
                .attempt(&format!("{} status", *PLUGIN))
                .stdout
                .contains("default/held")
        });
        second.sh("mv /opt/cni/host-local /opt/cni/bin/");
        self.control
            .sh("kubectl wait --for=delete pod/held --timeout=150s");
    }

    fn one_upgrade_takes_the_pool_to_the_proxy_in_steps(&self) {
        self.control.sh("kubectl label nodes n1 n2 n3 pool=a");
        self.upgrade(PROXY);
        let log = self.await_controller("is done");
        let steps: Vec<_> = log
            .lines()
            .filter_map(|line| Some(line.strip_prefix("Step ")?.split_once(": ")?.1))
            .collect();
        assert_eq!(
            steps,
            [1, 2, 3].map(|nodes| format!("repair on {nodes} of 3 nodes")),
            "{log}"
        );
        for node in self.nodes {
            node.assert_kubelet_uses_proxy();
            node.sh("grep -x 'patience = \"7s\"' /etc/cri-janitor/config.toml");
        }
        self.await_agents();
        assert_has(
            &self.control.sh(&format!("{} status n3 --exec", *PLUGIN)),
            "the proxy is in repair mode",
        );
    }

    fn a_broken_version_stops_at_the_first_node(&self, archive: &str) {
        self.nodes
            .iter()
            .for_each(|node| node.import_image(archive));
        self.nodes[0].sh(&format!("ln -sf {BINARY} /opt/cri-janitor"));
        let others = || {
            [1, 2].map(|index| {
                ["kubelet", "cri-janitor"].map(|unit| self.nodes[index].main_pid(unit))
            })
        };
        let before = others();

        self.upgrade(&format!(
            "{PROXY} --set image={BROKEN},proxy.revertAfter=10s"
        ));
        assert_has(
            &self.await_controller("was rolled back"),
            "was rolled back: n1: ",
        );
        assert_eq!(others(), before);
        self.control.wait_for(
            "kubectl -n cri-janitor get deployment cri-janitor-controller | grep ' 0/1 '",
        );
        self.nodes[0].sh(&format!(
            "cmp /usr/local/bin/cri-janitor {}",
            package("linux-*")
        ));
        self.nodes[0].assert_runs_pods();
        let status: Value = serde_json::from_str(
            &self
                .control
                .attempt(&format!("{BINARY} rollout status -o json"))
                .stdout,
        )
        .unwrap();
        assert_eq!(status["rollout"]["stage"], 0);
        assert_eq!(
            status["rollout"]["previous"]["image"],
            format!("localhost/cri-janitor:{VERSION}")
        );
    }

    /// No operator runs here, so the PodMonitor and the PrometheusRule are turned into Prometheus's own config.
    fn prometheus_scrapes_every_node_and_fires_nothing(&self, agents_metrics: u8) {
        let spec = |kind| rendered(MONITORING, kind)[0]["spec"].clone();
        let monitor = spec("PodMonitor");
        let rules = spec("PrometheusRule");
        assert_eq!(
            rules["groups"][0]["rules"][0]["annotations"]["runbook_url"],
            "https://wiki.test/janitor#crijanitordown"
        );
        let endpoint = &monitor["podMetricsEndpoints"][0];
        let labels = monitor["selector"]["matchLabels"]
            .as_object()
            .unwrap()
            .iter();
        let selector =
            Vec::from_iter(labels.map(|(key, value)| format!("{key}={}", value.as_str().unwrap())))
                .join(",");
        let own = endpoint["relabelings"]
            .to_string()
            .replace("targetLabel", "target_label")
            .replace("sourceLabels", "source_labels");
        let mut relabelings: Vec<Value> = serde_json::from_str(&own).unwrap();
        relabelings.push(json!({"action": "keep", "source_labels": ["__meta_kubernetes_pod_container_port_name"], "regex": endpoint["port"]}));
        let discovery = json!({"role": "pod", "kubeconfig_file": "admin.conf", "selectors": [{"role": "pod", "label": selector}]});
        let config = json!({
            "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
            "rule_files": ["rules.json"],
            "scrape_configs": [{"job_name": "podMonitor", "kubernetes_sd_configs": [discovery], "relabel_configs": relabelings}],
        });
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        std::fs::write(folder.path().join("rules.json"), rules.to_string()).unwrap();
        let folder = folder.path().display();
        let program = here(&format!("{REPO}/scripts/fetch prometheus")) + "/prometheus";
        self.control
            .sh(&format!("cp $KUBECONFIG {folder}/admin.conf"));
        let flags = "--config.file config.json --storage.tsdb.path data --web.listen-address 127.0.0.1:9090 --log.level error";
        let prometheus = self
            .control
            .start(&format!("env -C {folder} {program} {flags}"));
        let get = |path: &str| -> Value {
            serde_json::from_str(
                &self
                    .control
                    .attempt(&format!("curl -gs '127.0.0.1:9090/api/v1/{path}'"))
                    .stdout,
            )
            .unwrap_or_default()
        };
        let scraped = || {
            let query = format!(
                "query?query=(cri_janitor_agent=={agents_metrics})*(up{{job=\"cri-janitor\"}}==1)"
            );
            let series = get(&query)["data"]["result"]
                .as_array()
                .cloned()
                .unwrap_or_default();
            let mut nodes: Vec<_> = series
                .iter()
                .map(|it| it["metric"]["instance"].as_str().unwrap().to_owned())
                .collect();
            nodes.sort();
            nodes
        };
        eventually("every node is scraped", || scraped() == POOL);
        // An alert that is only pending counts too.
        let group = || get("rules")["data"]["groups"][0].clone();
        let earlier = group()["lastEvaluation"].clone();
        eventually("the rules are evaluated again", || {
            group()["lastEvaluation"] != earlier
        });
        eventually("no alert is pending", || {
            group()["rules"]
                .as_array()
                .unwrap()
                .iter()
                .all(|rule| rule["health"] == "ok" && rule["state"] == "inactive")
        });
        prometheus.kill();
    }
}
