//! Rollouts on three nodes, under a real controller manager and scheduler, with only the shipped rights.

use std::thread;

use serde_json::Value;

use crate::harness::{
    BINARY, Cluster, Host, Node, POOL, REPO, Running, VERSION, assert_has, eventually, here,
    package,
};

pub struct Pool<'a> {
    control: Host<'a>,
    nodes: [Host<'a>; 3],
    /// Each node, with the check that a pod which was there first is undisturbed.
    booted: [(Node<'a>, Box<dyn Fn() + Send + 'a>); 3],
}

fn good_image() -> String {
    format!("localhost/cri-janitor:{VERSION}")
}

impl<'a> Pool<'a> {
    pub fn boot(cluster: &'a Cluster) -> Self {
        let boot = |name| {
            let node = cluster.add(name);
            node.0.import_image(&package(".oci.tar"));
            let assert_undisturbed = node.0.start_bystander();
            (node, Box::new(assert_undisturbed) as _)
        };
        let booted = thread::scope(|scope| {
            POOL.map(|name| scope.spawn(move || boot(name)))
                .map(|it| it.join().unwrap())
        });
        let pool = Self {
            control: cluster.control(),
            nodes: booted.each_ref().map(|(node, _)| node.0),
            booted,
        };
        pool.control.sh(&format!(
            "{BINARY} rollout manifests --node-policy | kubectl apply -f -; kubectl label nodes n1 n2 n3 pool=a
             token=$(kubectl -n cri-janitor create token rollout); cp $KUBECONFIG $KUBECONFIG.rollout
             export KUBECONFIG=$KUBECONFIG.rollout
             kubectl config set-credentials rollout --token $token; kubectl config set-context --current --user rollout"
        ));
        pool
    }

    /// Gives the first node the image of a version whose relay breaks once `condition` holds there.
    fn add_broken_image(&self, tag: &str, condition: &str) {
        let archive = tempfile::NamedTempFile::new().unwrap();
        let archive = archive.path().to_str().unwrap();
        here(&format!(
            "{REPO}/tests/deploy/broken-image {} {tag} '{condition}' {archive}",
            package(".oci.tar")
        ));
        self.nodes[0].import_image(archive);
        self.nodes[0].sh(&format!("ln -sf {BINARY} /opt/cri-janitor"));
    }

    fn assert_undisturbed(&self) {
        self.booted.iter().for_each(|(_, check)| check());
    }

    fn rollout(&self, words: &str) -> Running<'_> {
        self.control.start(&format!(
            "{BINARY} rollout --kubeconfig $KUBECONFIG.rollout {words}"
        ))
    }

    fn status(&self) -> Value {
        let status = self
            .control
            .attempt(&format!("{BINARY} rollout status -o json"));
        serde_json::from_str(&status.stdout).unwrap()
    }

    fn modes(&self) -> [String; 3] {
        self.nodes.map(|node| {
            node.attempt("grep ^mode /etc/cri-janitor/config.toml | cut -d'\"' -f2")
                .stdout
        })
    }

    /// Changes whenever a rollout labels the node, starts a pod on it, or restarts or installs anything there.
    fn imprint(&self, node: Host) -> String {
        let marks = "jq -c '.metadata | [.labels, .annotations]'";
        let labels = self
            .control
            .sh(&format!("kubectl get node {} -o json | {marks}", node.name));
        let sandboxes = node
            .journal("-u containerd")
            .matches("RunPodSandbox")
            .count()
            .to_string();
        [
            labels,
            sandboxes,
            node.main_pid("kubelet"),
            node.main_pid("cri-janitor"),
            node.kubelet_files(),
            node.traces(),
        ]
        .join("\n")
    }

    fn untouched(&self) -> [String; 2] {
        [self.imprint(self.nodes[1]), self.imprint(self.nodes[2])]
    }

    fn installers(&self) -> usize {
        self.control
            .sh("kubectl -n cri-janitor get daemonsets -o name")
            .lines()
            .count()
    }
}

pub fn a_good_version_reaches_all_three_in_steps_and_leaves_again(pool: &Pool) {
    let files = pool.nodes.map(|node| node.kubelet_files());
    let untouched = pool.untouched();
    let start = format!(
        "start -l pool=a --image {} --steps 1,10%,100% --soak 1s",
        good_image()
    );

    // With this right, which the shipped role leaves out, the kubelets' CRI errors are compared too.
    pool.control.sh("kubectl create clusterrole metrics --verb get --resource nodes/proxy
        kubectl create clusterrolebinding metrics --clusterrole metrics --serviceaccount cri-janitor:rollout");
    let mut driver = pool.rollout(&start);
    driver.wait_for("n1: installed");
    pool.rollout("pause").finish().success();
    assert_has(&driver.finish().success(), "is paused");
    assert_eq!(
        (pool.modes(), pool.untouched()),
        (["observe", "", ""].map(String::from), untouched)
    );
    pool.rollout("start -l pool=a --image another")
        .finish()
        .assert_fails(1, "is under way");

    // A driver that is killed leaves all that the next one needs in the cluster.
    let mut driver = pool.rollout("resume");
    driver.wait_for("n2: installed");
    driver.kill();
    assert_eq!(pool.modes()[..2], ["observe"; 2]);
    let log = pool.rollout("resume").finish().success();
    let steps: Vec<_> = log
        .lines()
        .filter_map(|line| Some(line.strip_prefix("Step ")?.split_once(": ")?.1))
        .collect();
    let expected = ["observe on 3", "repair on 1", "repair on 3"];
    assert_eq!(steps, expected.map(|step| format!("{step} of 3 nodes")));
    assert_has(&log, "n3: a test pod started and went away");
    assert_eq!(pool.modes(), ["repair"; 3]);
    let status = pool.status();
    assert_eq!(status["rollout"]["phase"], "Done");
    assert!(
        status["rollout"]["comparison"]["canaries"]["calls"]
            .as_u64()
            .unwrap()
            > 0
    );
    pool.control
        .sh("kubectl delete clusterrole,clusterrolebinding metrics");
    for node in pool.nodes {
        node.assert_kubelet_uses_proxy();
        assert!(!node.holds("systemctl is-active cri-janitor-revert.timer"));
    }

    // The installer's pod comes and goes, and the node does not notice.
    let pids = || {
        pool.nodes
            .map(|node| (node.main_pid("kubelet"), node.main_pid("cri-janitor")))
    };
    let before = pids();
    pool.control.sh("kubectl -n cri-janitor delete pods --all");
    pool.control
        .wait_for("[ $(kubectl -n cri-janitor get pods | grep -c ' 1/1 *Running') = 3 ]");
    assert_eq!(pids(), before);

    let log = pool
        .rollout(&format!("{start} --modes observe"))
        .finish()
        .success();
    assert!(!log.contains("Step "), "{log}");
    eventually("every proxy observes", || pool.modes() == ["observe"; 3]);
    assert_eq!(pids(), before);

    assert_has(
        &pool.rollout("uninstall").finish().success(),
        "Nodes uninstalled: 3",
    );
    assert_eq!(
        pool.nodes.map(|node| (node.kubelet_files(), node.traces())),
        files.map(|files| (files, String::new()))
    );
    assert_eq!(
        (pool.installers(), pool.status()["nodes"].to_string()),
        (0, "[]".into())
    );
    pool.assert_undisturbed();
}

pub fn a_broken_version_stops_at_the_first_node_which_recovers_by_itself(pool: &Pool) {
    let first = pool.nodes[0];
    let files = first.kubelet_files();
    let untouched = pool.untouched();

    // The relay breaks as the kubelet comes to depend on it.
    pool.add_broken_image(
        "localhost/broken:1",
        "grep -q cri-janitor /var/lib/kubelet/config.yaml",
    );
    let outcome = pool
        .rollout("start -l pool=a --image localhost/broken:1 --soak 2s --revert-after 10s")
        .finish();
    outcome.assert_fails(3, "was rolled back: n1: ");
    first.journal("-u kubelet | grep 'command failed.*nowhere.sock'");
    assert_eq!(
        (first.kubelet_files(), first.traces(), pool.installers()),
        (files.clone(), String::new(), 0)
    );
    assert_eq!(pool.untouched(), untouched);
    first.assert_runs_pods();

    // A good version, by the plain manifests.
    pool.control.sh(&format!(
        "{BINARY} rollout manifests --image {} | kubectl apply -f -
         kubectl label node n1 cri-janitor/installer=installer cri-janitor/mode=repair",
        good_image()
    ));
    let good_is_back = || {
        eventually("the first installer is done", || {
            pool.status()["nodes"][0]["progress"] == "done"
        });
        assert_eq!(pool.status()["nodes"][0]["installer"], "installer");
        assert_eq!(pool.modes(), ["repair", "", ""]);
        first.sh(&format!(
            "cmp /usr/local/bin/cri-janitor {}; cri-janitor doctor",
            package("linux-*")
        ));
        first.assert_kubelet_uses_proxy();
    };
    good_is_back();
    pool.control
        .sh("kubectl -n cri-janitor wait --for=condition=Ready pods --all --timeout=150s");

    // An upgrade breaks during its soak, and takes its installer along. No pod can start on the node then.
    pool.add_broken_image("localhost/broken:2", "test -e /run/break");
    let mut driver =
        pool.rollout("start -l pool=a --image localhost/broken:2 --soak 2m --revert-after 10s");
    driver.wait_for("n1: a test pod started and went away");
    first.sh(
        "touch /run/break; while cri-janitor doctor; do sleep 0.2; done
              kill -KILL $(pgrep -f '^/opt/cri-janitor installer run')",
    );
    driver
        .finish()
        .assert_fails(3, "n1: the host reverted the installation");
    assert_has(
        &first.journal("-t cri-janitor-revert"),
        "Reverting the installation: cri-janitor: the node was not healthy",
    );
    good_is_back();

    let mut driver = pool.rollout(&format!(
        "start -l pool=a --image {} --modes force --soak 10m",
        good_image()
    ));
    driver.wait_for("n1: installed");
    assert_eq!(pool.modes(), ["force", "", ""]);
    assert_has(&pool.rollout("abort").finish().success(), "it was aborted");
    driver.finish().assert_fails(1, "taken the rollout over");
    good_is_back();
    assert_eq!(pool.untouched(), untouched);

    pool.rollout("uninstall").finish().success();
    pool.control
        .sh("kubectl -n cri-janitor delete daemonset installer");
    assert_eq!(
        (first.kubelet_files(), first.traces()),
        (files, String::new())
    );
    pool.assert_undisturbed();
}
