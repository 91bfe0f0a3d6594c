//! The chart's controller, with the chart's rights, against a real API server and a simulated fleet.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::chart::template;
use crate::harness::{BINARY, Cluster, Host, Running, assert_has, eventually_within};
use crate::simulated::Simulation;
use planner::model::Mode;

const BATCH: usize = 25;
const AS_THE_ROLLOUT: &str = "--as system:serviceaccount:cri-janitor:rollout";
const LONG: Duration = Duration::from_secs(900);

struct Fleet<'a> {
    control: Host<'a>,
    simulation: Simulation,
    size: usize,
}

pub fn a_hundred_nodes() {
    with_a_fleet(100, |fleet| {
        fleet.a_bad_version_is_rolled_back_from_the_step_at_which_it_shows();
        fleet.a_good_version_reaches_every_node_though_the_controller_is_killed();
        fleet.its_rights_end_at_its_own_labels();
    });
}

pub fn a_thousand_nodes() {
    with_a_fleet(1000, |fleet| {
        fleet.a_good_version_reaches_every_node_though_the_controller_is_killed()
    });
}

pub fn a_bad_version_on_a_thousand_nodes() {
    with_a_fleet(1000, |fleet| {
        fleet.a_bad_version_is_rolled_back_from_the_step_at_which_it_shows()
    });
}

fn with_a_fleet(size: usize, test: fn(&Fleet)) {
    let cluster = scopeguard::guard(Cluster::boot_api_server(), |cluster| cluster.take_down());
    let control = cluster.control();
    // No controller manager runs, so these are made here.
    control.sh("kubectl create namespace cri-janitor
        for namespace in default cri-janitor; do kubectl -n $namespace create serviceaccount default; done
        kubectl -n cri-janitor create deployment cri-janitor-controller-1 --image a --dry-run=client -o json |
          jq '.kind = \"ReplicaSet\" | del(.spec.strategy, .status)' | kubectl create -f -");
    let fleet = Fleet {
        control,
        simulation: Simulation::start(&cluster, size),
        size,
    };
    test(&fleet);
}

impl Fleet<'_> {
    fn declare(&self, values: &str) {
        let values = format!("--set proxy.enabled=true,proxy.soak=3s,proxy.batch={BATCH},{values}");
        self.control
            .sh(&format!("{} | kubectl apply -f -", template(&values)));
    }

    fn start_controller(&self) -> Running<'_> {
        self.control.sh("token=$(kubectl -n cri-janitor create token rollout); cp $KUBECONFIG $KUBECONFIG.rollout
             export KUBECONFIG=$KUBECONFIG.rollout
             kubectl config set-credentials rollout --token $token; kubectl config set-context --current --user rollout");
        self.control.start(&format!(
            "timeout 900 {BINARY} rollout --kubeconfig $KUBECONFIG.rollout follow --replica-set cri-janitor-controller-1 --metrics-address :9466"
        ))
    }

    fn kill(&self, controller: Running) {
        self.control
            .sh(&format!("kill -KILL $(pgrep -P {})", controller.pid));
        controller.finish();
    }

    fn metrics(&self) -> String {
        self.control.sh("curl -s localhost:9466/metrics")
    }

    /// The controller's requests so far, by verb and resource, from the API server's audit log.
    fn requests(&self) -> BTreeMap<String, usize> {
        let log = self
            .control
            .sh(r#"jq -r '"\(.verb) \(.objectRef.resource)"' ${KUBECONFIG%/*}/audit.log"#);
        let mut requests = BTreeMap::new();
        for line in log.lines() {
            *requests.entry(line.into()).or_default() += 1;
        }
        requests
    }

    fn requests_since(&self, earlier: &BTreeMap<String, usize>) -> BTreeMap<String, usize> {
        let mut requests = self.requests();
        requests.retain(|kind, count| {
            *count -= earlier.get(kind).unwrap_or(&0);
            *count > 0
        });
        requests
    }

    fn await_calm(&self, proxies: usize) {
        self.simulation.hosts().is_noisy = false;
        eventually_within(LONG, "every node is as declared", || {
            let metrics = self.metrics();
            let counts = metrics
                .lines()
                .filter(|line| line.starts_with("cri_janitor_rollout_nodes"));
            let mut counts =
                counts.map(|line| (line.contains("done"), line.rsplit(' ').next().unwrap()));
            counts.all(|(is_done, count)| count.parse() == Ok(if is_done { proxies } else { 0 }))
                && self.simulation.hosts().down.is_empty()
        });
        let hosts = self.simulation.hosts();
        assert_eq!(hosts.proxies.len(), proxies);
        assert!(
            (2..=BATCH).contains(&hosts.most_restarting),
            "{}",
            hosts.most_restarting
        );
    }

    fn a_good_version_reaches_every_node_though_the_controller_is_killed(&self) {
        self.simulation.hosts().is_noisy = true;
        self.simulation.hosts().fails_after = None;
        self.declare("image=example.test/good:1");
        let before = self.requests();
        for words in [
            "Step 1 ",
            "Step 2 ",
            "Step 3 ",
            "Step 4 ",
            "is being confirmed",
        ] {
            let mut controller = self.start_controller();
            controller.wait_for(words);
            self.kill(controller);
        }
        let mut controller = self.start_controller();
        controller.wait_for("is done");
        self.await_calm(self.size);
        let nodes = self
            .control
            .sh("kubectl get nodes -o json | jq -c '.items[] | [.metadata.labels, .spec]'");
        assert!(!nodes.contains("cri-janitor/trial") && !nodes.contains("cri-janitor/not-ready"));
        let requests = self.requests_since(&before);
        println!(
            "A rollout to {} nodes: {} requests, {requests:?}",
            self.size,
            requests.values().sum::<usize>()
        );

        sleep(Duration::from_secs(2));
        let before = self.requests();
        sleep(Duration::from_secs(55));
        let idle = self.requests_since(&before);
        println!("Idle for 55 s: {idle:?}");
        assert!(
            !idle.is_empty() && idle.keys().all(|kind| kind.starts_with("watch ")),
            "{idle:?}"
        );

        let began = Instant::now();
        let before = self.requests();
        self.declare("image=example.test/good:1,mode=observe");
        eventually_within(LONG, "every proxy observes", || {
            self.simulation
                .hosts()
                .proxies
                .values()
                .all(|(_, mode)| *mode == Mode::Observe)
        });
        println!("The off switch took {:.0?}", began.elapsed());
        self.await_calm(self.size);
        let requests = self.requests_since(&before);
        assert_eq!(
            (requests["patch nodes"], requests.get("create pods")),
            (self.size, None),
            "{requests:?}"
        );
        assert_has(
            &self.metrics(),
            "cri_janitor_rollout_phase{phase=\"Done\"} 1",
        );
        println!(
            "{}",
            self.control.sh(&format!(
                "grep -E 'VmHWM|RssAnon' /proc/$(pgrep -P {})/status",
                controller.pid
            ))
        );
        self.kill(controller);
    }

    fn a_bad_version_is_rolled_back_from_the_step_at_which_it_shows(&self) {
        self.simulation.hosts().fails_after = Some(self.size / 4);
        self.declare("image=example.test/bad:1");
        let mut controller = self.start_controller();
        controller.wait_for("is being rolled back");
        self.kill(controller);
        let mut controller = self.start_controller();
        controller.wait_for("was rolled back");
        self.await_calm(0);
        let status = self
            .control
            .attempt(&format!("{BINARY} rollout status -o json"));
        let rollout = &serde_json::from_str::<Value>(&status.stdout).unwrap()["rollout"];
        assert_eq!((status.code, &rollout["stage"]), (Some(3), &2.into()));
        assert!(self.simulation.hosts().tried.len() <= self.size / 4 + 2 * BATCH);

        assert_has(
            &self.metrics(),
            "cri_janitor_rollout_phase{phase=\"RolledBack\"} 1",
        );
        self.control
            .wait_for("curl -s localhost:9466/readyz | grep 'was rolled back'");
        self.control.sh("curl -fs localhost:9466/healthz");
        let events =
            "kubectl -n cri-janitor get events --field-selector source=cri-janitor,type=Warning";
        assert_has(&self.control.sh(events), "RolloutFailed");
        self.kill(controller);
    }

    fn its_rights_end_at_its_own_labels(&self) {
        let node = self.simulation.hosts().nodes.first().unwrap().clone();
        let attempt = |words: &str| {
            self.control.attempt(&format!(
                "kubectl {AS_THE_ROLLOUT} proxy --port 8001 >/dev/null & trap 'kill $!' EXIT
                until curl -s localhost:8001/version >/dev/null; do sleep 0.1; done
                curl -s --fail-with-body -X PATCH -H 'Content-Type: application/merge-patch+json' \\
                  localhost:8001/api/v1/nodes/{node} -d '{words}'"
            ))
        };
        attempt(r#"{"metadata": {"labels": {"cri-janitor/a": "b"}}}"#).success();
        for patch in [
            r#"{"metadata": {"labels": {"pool": "b"}}}"#,
            r#"{"metadata": {"labels": {"kubernetes.io/os": null}}}"#,
            r#"{"metadata": {"annotations": {"a": "b"}}}"#,
            r#"{"metadata": {"finalizers": ["example.test/a"]}}"#,
            r#"{"spec": {"unschedulable": true}}"#,
            r#"{"spec": {"taints": null}}"#,
            r#"{"spec": {"taints": [{"key": "a", "effect": "NoExecute"}]}}"#,
        ] {
            attempt(patch).assert_fails(22, "the rollout may");
        }
        let can_proxy =
            format!("kubectl {AS_THE_ROLLOUT} auth can-i get nodes --subresource proxy");
        self.control.attempt(&can_proxy).assert_fails(1, "no");
    }
}
