//! Node objects with no kubelet, and a stand-in for their installers, on a real API server.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DeleteParams, Patch};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use nix::sched::{CloneFlags, setns};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::harness::Cluster;
use deploy::rollout::marks::{Blame, Goal, Marks, Progress, REPORT, Report};
use planner::model::Mode;

const RESTART_TAKES: Duration = Duration::from_millis(300);
/// Each time, one node goes down, one comes back and one is replaced. For 1,000 nodes that is 36% an hour.
const NOISE_EVERY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Hosts {
    /// The installer and the mode of each node's proxy.
    pub proxies: BTreeMap<String, (String, Mode)>,
    /// What a revert goes back to.
    saved: BTreeMap<String, Option<(String, Mode)>>,
    pub nodes: BTreeSet<String>,
    pub down: BTreeSet<String>,
    restarting: BTreeSet<String>,
    pub most_restarting: usize,
    pub is_noisy: bool,
    /// Once this many nodes have had a new installer on trial, it fails on every further one.
    pub fails_after: Option<usize>,
    pub tried: BTreeSet<String>,
    joined: usize,
}

/// It runs until it is dropped.
pub struct Simulation {
    hosts: Arc<Mutex<Hosts>>,
    _stop: tokio::sync::oneshot::Sender<()>,
}

#[derive(Clone)]
struct Actor {
    client: Client,
    hosts: Arc<Mutex<Hosts>>,
}

impl Simulation {
    pub fn start(cluster: &Cluster, size: usize) -> Self {
        let hosts = Arc::new(Mutex::new(Hosts {
            is_noisy: true,
            ..Hosts::default()
        }));
        let network = File::open(cluster.network()).unwrap();
        let kubeconfig = PathBuf::from(cluster.control().sh("echo $KUBECONFIG"));
        let (stop, stopped) = tokio::sync::oneshot::channel();
        let (created, is_created) = std::sync::mpsc::channel();
        let shared = hosts.clone();
        let work = async move {
            let kubeconfig = kube::config::Kubeconfig::read_from(kubeconfig).unwrap();
            let config = engine::apiserver::route::load(kubeconfig, &Default::default()).await;
            let client = config.unwrap().try_into().unwrap();
            let actor = Actor {
                client,
                hosts: shared,
            };
            let joining = stream::iter(0..size).for_each_concurrent(16, |_| actor.join(json!([])));
            joining.await;
            created.send(()).unwrap();
            tokio::select! {
                _ = stopped => {}
                () = actor.run_installers() => {}
                () = actor.run_test_pods() => {}
                () = actor.make_noise(size) => {}
            }
        };
        std::thread::spawn(move || {
            // This thread alone enters the cluster's network.
            setns(network, CloneFlags::CLONE_NEWNET).unwrap();
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            runtime.enable_all().build().unwrap().block_on(work);
        });
        is_created.recv().unwrap();
        Self { hosts, _stop: stop }
    }

    pub fn hosts(&self) -> MutexGuard<'_, Hosts> {
        self.hosts.lock().unwrap()
    }
}

fn now() -> String {
    Timestamp::now().strftime("%FT%TZ").to_string()
}

fn readiness(status: &str) -> Value {
    json!([{"type": "Ready", "status": status, "lastTransitionTime": now()}])
}

impl Actor {
    fn hosts(&self) -> MutexGuard<'_, Hosts> {
        self.hosts.lock().unwrap()
    }

    fn nodes(&self) -> Api<Node> {
        Api::all(self.client.clone())
    }

    async fn join(&self, taints: Value) {
        let number = {
            let mut hosts = self.hosts();
            hosts.joined += 1;
            hosts.joined
        };
        let name = format!("n{number:04}");
        // A real Node is mostly its labels and its list of images.
        let mut labels: BTreeMap<_, _> = (0..20)
            .map(|n| (format!("example.test/label-{n}"), "value"))
            .collect();
        labels.insert("kubernetes.io/os".into(), "linux");
        let images =
            (0..20).map(|n| json!({"names": [format!("example.test/image-{n}@sha256:{n:064}")]}));
        let node = json!({
            "metadata": {"name": name, "labels": labels},
            "spec": {"taints": taints},
            "status": {"conditions": readiness("True"), "images": images.collect::<Vec<_>>()},
        });
        let node = serde_json::from_value(node).unwrap();
        self.nodes()
            .create(&Default::default(), &node)
            .await
            .unwrap();
        self.hosts().nodes.insert(name);
    }

    async fn set_readiness(&self, name: &str, status: &str) {
        let patch = Patch::Merge(json!({"status": {"conditions": readiness(status)}}));
        self.nodes()
            .patch_status(name, &Default::default(), &patch)
            .await
            .unwrap();
    }

    async fn make_noise(&self, size: usize) {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut pick = || {
            let hosts = self.hosts();
            let up: Vec<_> = hosts.nodes.difference(&hosts.down).collect();
            up[rng.usize(..up.len())].clone()
        };
        loop {
            let is_noisy = self.hosts().is_noisy;
            let down = self.hosts().down.clone();
            for name in down.iter().take(if is_noisy { 1 } else { size }) {
                self.hosts().down.remove(name);
                self.set_readiness(name, "True").await;
            }
            while is_noisy && self.hosts().down.len() < size / 100 {
                let name = pick();
                self.hosts().down.insert(name.clone());
                self.set_readiness(&name, "Unknown").await;
            }
            if is_noisy {
                let name = pick();
                self.nodes()
                    .delete(&name, &Default::default())
                    .await
                    .unwrap();
                self.hosts().nodes.remove(&name);
                self.hosts().proxies.remove(&name);
                self.join(json!([{"key": "cri-janitor/not-ready", "effect": "NoSchedule"}]))
                    .await;
                for _ in 0..size / 100 {
                    self.crash_an_app(&pick()).await;
                }
            }
            sleep(NOISE_EVERY).await;
        }
    }

    async fn crash_an_app(&self, node: &str) {
        let pods = Api::<Pod>::namespaced(self.client.clone(), "default");
        let pod = json!({"metadata": {"generateName": "app-"}, "spec": {"nodeName": node, "containers": [{"name": "c", "image": "a"}]}});
        let pod = pods
            .create(&Default::default(), &serde_json::from_value(pod).unwrap())
            .await;
        let last = json!({"terminated": {"exitCode": 1, "finishedAt": now()}});
        let status = json!({"status": {"containerStatuses": [{"name": "c", "restartCount": 3, "lastState": last}]}});
        let name = pod.unwrap().name_any();
        pods.patch_status(&name, &Default::default(), &Patch::Merge(status))
            .await
            .unwrap();
    }

    async fn run_test_pods(&self) {
        let pods = &Api::<Pod>::namespaced(self.client.clone(), "cri-janitor");
        let changes = watcher(pods.clone(), Default::default())
            .default_backoff()
            .applied_objects();
        let kubelet = |pod: watcher::Result<Pod>| async move {
            let Ok(pod) = pod else { return };
            let name = pod.name_any();
            // A request fails only if the pod has gone meanwhile.
            if pod.metadata.deletion_grace_period_seconds > Some(0) {
                let _ = pods
                    .delete(&name, &DeleteParams::default().grace_period(0))
                    .await;
            } else if pod.status.unwrap().container_statuses.is_none() {
                let status =
                    json!({"status": {"containerStatuses": [{"name": "test", "ready": true}]}});
                let _ = pods
                    .patch_status(&name, &Default::default(), &Patch::Merge(status))
                    .await;
            }
        };
        changes.for_each_concurrent(None, kubelet).await;
    }

    async fn run_installers(&self) {
        let changes = watcher(self.nodes(), Default::default())
            .default_backoff()
            .applied_objects();
        let installer = |node: watcher::Result<Node>| async {
            if let Ok(node) = node {
                self.install(node).await;
            }
        };
        changes.for_each_concurrent(None, installer).await;
    }

    async fn install(&self, node: Node) {
        let name = node.name_any();
        let marks = Marks::of(&node.metadata);
        if marks.desired.is_none() || self.hosts().down.contains(&name) {
            return;
        }
        if let Some(max) = marks.max_mode() {
            let hosts = &mut *self.hosts();
            let saved = hosts.saved.get_mut(&name).and_then(Option::as_mut);
            for (_, mode) in hosts.proxies.get_mut(&name).into_iter().chain(saved) {
                *mode = max.min(*mode);
            }
        }
        let next = match marks.progress() {
            Some(Progress::Working) => {
                sleep(RESTART_TAKES).await;
                self.hosts().finish(&name, &marks)
            }
            None | Some(Progress::Waiting) if marks.change.held => Progress::Waiting,
            None | Some(Progress::Waiting) => Progress::Working,
            Some(progress) => progress,
        };
        let report = Report {
            format: 1,
            desired: marks.desired.clone().unwrap(),
            attempt: marks.change.attempt,
            binary: String::new(),
            progress: next,
            blame: Blame::Version,
            message: format!("{next:?}"),
        };
        if marks.report.as_ref() == Some(&report) {
            return;
        }
        // Each begins before the API server shows it, so this never counts too few.
        if next == Progress::Working {
            self.hosts().begin(&name, &marks);
        }
        let annotations = json!({REPORT: json!(report).to_string()});
        let patch = json!({"metadata": {"resourceVersion": node.resource_version(), "annotations": annotations}});
        // After a conflict, the watch brings the node again.
        let patched = self
            .nodes()
            .patch(&name, &Default::default(), &Patch::Merge(patch))
            .await;
        if patched.is_err() && next == Progress::Working {
            self.hosts().restarting.remove(&name);
        }
    }
}

impl Hosts {
    fn begin(&mut self, name: &str, marks: &Marks) {
        let restarts = match marks.goal() {
            Some(Goal::Install(_)) => !self.proxies.contains_key(name),
            Some(Goal::Revert) => self.saved.get(name) == Some(&None),
            _ => self.proxies.contains_key(name),
        };
        self.restarting
            .retain(|each| self.nodes.contains(each) && !self.down.contains(each));
        self.restarting.extend(restarts.then(|| name.into()));
        self.most_restarting = self.most_restarting.max(self.restarting.len());
    }

    fn finish(&mut self, name: &str, marks: &Marks) -> Progress {
        self.restarting.remove(name);
        let desired = marks.desired.clone().unwrap();
        let old = self.proxies.get(name).cloned();
        let new = match desired.goal {
            Goal::Install(mode) if desired.trial => {
                self.tried.insert(name.into());
                if self
                    .fails_after
                    .is_some_and(|limit| self.tried.len() > limit)
                {
                    return Progress::Failed;
                }
                self.saved.entry(name.into()).or_insert(old);
                Some((desired.installer, mode))
            }
            Goal::Install(mode) => {
                self.saved.remove(name);
                Some((desired.installer, mode))
            }
            Goal::Revert => self.saved.remove(name).unwrap_or(old),
            _ => None,
        };
        self.proxies.remove(name);
        let new = new.filter(|_| self.nodes.contains(name));
        self.proxies.extend(new.map(|proxy| (name.into(), proxy)));
        Progress::Done
    }
}
