//! The janitor for a command that soon ends. It needs no proxy, and shares only the pods' locks with one.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep};

use super::{Attempt, Duty, Janitor};
use crate::config::Settings;
use crate::faults::{plan, plan_pod};
use crate::model::timing::HOUSEKEEPING;
use crate::model::{Cause, Finding, Outcome, Pod, PodRef, Remedy, Snapshot, Verdict, printable};
use crate::observe::Look;
use crate::report::metrics::Metrics;

const API_WAIT: Duration = Duration::from_secs(15);
/// How long a sweep of the whole node waits for a repair to fall due. One pod's waits for its patience.
const SHORT_WAIT: Duration = Duration::from_millis(3500);
const ROUNDS: usize = 500;

pub struct Sweep {
    pub attempts: Vec<Attempt>,
    /// The last look, and what it still found.
    pub snapshot: Snapshot,
    pub findings: Vec<Finding>,
}

pub enum Progress {
    Begun(usize),
    Ended(usize),
    Waiting,
}

impl Janitor {
    pub async fn for_command(settings: &Settings) -> Result<Self> {
        ensure!(
            nix::unistd::geteuid().is_root(),
            "this command reads the kubelet's and the runtime's files: run it as root"
        );
        let janitor = Self::new(settings, Metrics::default(), Duty::Command);
        let beside = janitor.observer.shares_the_runtimes_namespaces().await;
        ensure!(
            beside.with_context(|| format!("the runtime at {}", settings.runtime_socket.display()))?,
            "this is not the runtime's mount and PID namespace: run it on the host, or under `nsenter -t 1 -m -p`"
        );
        janitor.observer.cluster.connect_once().await;
        Ok(janitor)
    }

    /// Looks at one pod, or at the whole node, and changes nothing.
    pub async fn survey(&self, uid: Option<&str>) -> Result<(Snapshot, Vec<Finding>)> {
        let look = Look {
            pod: uid.map(Into::into),
            thorough: true,
            strays: uid.is_none(),
            api_wait: API_WAIT,
            ..Look::default()
        };
        let snapshot = self.observer.look(look, self.policy()).await?;
        let findings = match uid {
            Some(_) => snapshot.pods.iter().flat_map(|pod| plan_pod(&snapshot, pod)).collect(),
            None => plan(&snapshot),
        };
        Ok((snapshot, findings))
    }

    /// The UID of the pod that `wanted` means: NAME, NAMESPACE/NAME or UID.
    pub async fn find_pod(&self, wanted: &str) -> Result<String> {
        let snapshot = self.observer.look(Look { shallow: true, ..Look::default() }, self.policy()).await?;
        let listed = self
            .observer
            .cluster
            .listed()
            .into_iter()
            .map(|uid| self.observer.cached_pod(PodRef { uid, ..PodRef::default() }));
        let name = wanted
            .strip_prefix("pod/")
            .filter(|name| !snapshot.pods.iter().any(|pod| pod.id.namespace == "pod" && pod.id.name == *name));
        let is_meant = |pod: &Pod| {
            let PodRef { uid, namespace, name: own } = &pod.id;
            uid == wanted
                || (!own.is_empty()
                    && (*own == name.unwrap_or(wanted) || wanted.split_once('/') == Some((namespace, own))))
        };
        let all: Vec<_> = snapshot.pods.iter().cloned().chain(listed).filter(is_meant).collect();
        // A StatefulSet reuses a name: its gone pods are meant only if there is no other.
        let is_current =
            |pod: &&Pod| pod.presence != Default::default() || all.iter().all(|pod| pod.presence == Default::default());
        let found: BTreeSet<_> =
            all.iter().filter(is_current).map(|pod| (pod.id.uid.clone(), pod.id.to_string())).collect();
        match Vec::from_iter(found).as_slice() {
            [] => bail!("no pod {:?} is known on node {}", printable(wanted), self.observer.settings.node_name),
            [(uid, _)] => Ok(uid.clone()),
            many => {
                let choices: Vec<_> = many.iter().map(|(uid, name)| format!("{name} ({})", printable(uid))).collect();
                bail!("{wanted:?} could be {}: give NAMESPACE/NAME or the UID", choices.join(" or "))
            }
        }
    }

    /// Repairs round after round, since one repair uncovers the next.
    pub async fn apply(&self, uid: Option<&str>, mut progress: impl FnMut(Progress)) -> Result<Sweep> {
        let mut attempts = Vec::new();
        let mut last_change: Option<Instant> = None;
        let patience = if uid.is_some() { self.policy().patience + SHORT_WAIT } else { SHORT_WAIT };
        for _ in 0..ROUNDS {
            let (snapshot, findings) = self.survey(uid).await?;
            let dispatched = self.dispatch(&snapshot, &findings).await;
            if !dispatched.jobs.is_empty() {
                progress(Progress::Begun(findings.iter().filter(|finding| finding.verdict == Verdict::Due).count()));
                let mut jobs: FuturesUnordered<_> = dispatched.jobs.into_iter().collect();
                while let Some(ended) = jobs.next().await {
                    let ended = ended?;
                    progress(Progress::Ended(ended.len()));
                    last_change = last_change
                        .max(ended.iter().any(|attempt| attempt.outcome == Outcome::Done).then(Instant::now));
                    attempts.extend(ended);
                }
                continue;
            }
            let soon = findings.iter().filter_map(|finding| match finding.remedy {
                Remedy::Act { not_before, .. } if finding.verdict == Verdict::Waiting => {
                    Some(not_before.duration_since(SystemTime::now()).unwrap_or_default())
                }
                _ => None,
            });
            // What was just cleared gives the kubelet something to do, which may leave the last step to this sweep.
            let is_kubelets_turn =
                |finding: &Finding| finding.cause.is_kubelets_turn() || finding.cause == Cause::AbsentCsiDriver;
            let kubelets_turn = snapshot.kubelet_running
                && last_change.is_some_and(|at| at.elapsed() < HOUSEKEEPING * 2)
                && findings.iter().any(is_kubelets_turn);
            match soon.chain(kubelets_turn.then_some(Duration::from_millis(300))).min().filter(|wait| *wait <= patience)
            {
                Some(wait) => {
                    progress(Progress::Waiting);
                    sleep(wait.min(Duration::from_secs(1))).await;
                }
                None => {
                    self.reporter.flush().await;
                    return Ok(Sweep { attempts, snapshot, findings });
                }
            }
        }
        bail!("the node still changes after {ROUNDS} rounds; the action log has what was done")
    }
}
