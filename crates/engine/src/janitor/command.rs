//! The engine for `status`, `explain` and `sweep`. They need no proxy, and share only the pods' locks with one.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep};

use super::Parts;
use super::engine::{Engine, Plan};
use crate::config::Settings;
use crate::kernel::heap;
use crate::observe::{Caller, Depth, Observer, Scope, Selection};
use crate::report::{Attempt, Metrics, Recorder, Reporter, any_done};
use crate::store::action_log::Logged;
use planner::faults::schedule;
use planner::model::{ApiPresence, HOUSEKEEPING, Pod, PodRef, Verdict, printable};

const API_WAIT: Duration = Duration::from_secs(15);
/// How long a sweep of the whole node waits for a repair to fall due. One pod's waits for its patience.
const SHORT_WAIT: Duration = Duration::from_millis(3500);
const MOST_RECONCILES: usize = 500;
/// How many folders of unlisted pods are taken at a time, which bounds the memory of a sweep.
const PAGE: usize = 1000;

pub enum Progress {
    Begun(usize),
    Ended(Vec<Attempt>),
    Waiting,
}

pub struct Command {
    settings: Arc<Settings>,
    recorder: Arc<Recorder>,
    engine: Arc<Engine>,
    observer: Arc<Observer>,
    reporter: Arc<Reporter>,
    /// What the action log held when the command began.
    pub history: Vec<Logged>,
}

impl Command {
    pub async fn connect(settings: &Settings) -> Result<Self> {
        let mut command = Self::without_history(settings, None).await?;
        // A log that cannot be read must not keep a pod from being explained.
        command.history = settings.action_log().read().unwrap_or_default();
        command.recorder.recall(&command.history);
        Ok(command)
    }

    async fn without_history(settings: &Settings, reporter: Option<Arc<Reporter>>) -> Result<Self> {
        ensure!(
            nix::unistd::geteuid().is_root(),
            "this command reads the kubelet's and the runtime's files: run it as root"
        );
        let Parts {
            settings,
            engine,
            observer,
            policy,
            reporter,
            recorder,
            ..
        } = Parts::reporting_to(reporter, settings, &Metrics::default(), Caller::Command);
        ensure!(
            observer.runtime().shares_our_namespaces().await?,
            "this is not the runtime's mount and PID namespace: run it on the host, or under `nsenter -t 1 -m -p`"
        );
        policy.note_check(true);
        observer.cluster().connect_once().await;
        Ok(Self {
            settings,
            recorder,
            engine,
            observer,
            reporter,
            history: Vec::new(),
        })
    }

    /// For one pod, or for the whole node. It changes nothing.
    pub async fn plan(&self, uid: Option<&str>) -> Result<Plan> {
        let plan = self.engine.plan(scope(uid)).await?;
        if !schedule::may_be_cleaned_up_soon(&plan.snapshot, &plan.findings) {
            return Ok(plan);
        }
        sleep(HOUSEKEEPING).await;
        self.engine.plan(scope(uid)).await
    }

    /// The UID of the pod that `wanted` means: NAME, NAMESPACE/NAME or UID.
    pub async fn find_pod(&self, wanted: &str) -> Result<String> {
        let snapshot = self
            .observer
            .observe(
                &Scope {
                    depth: Depth::Inventory,
                    ..Scope::default()
                },
                self.engine.policy(),
            )
            .await?;
        let listed = self.observer.cluster().listed().into_iter();
        let listed = listed.map(|uid| self.observer.states().cached_pod(PodRef::unnamed(uid)));
        let name = wanted.strip_prefix("pod/").filter(|name| {
            !snapshot
                .pods
                .iter()
                .any(|pod| pod.id.namespace == "pod" && pod.id.name == *name)
        });
        let is_meant = |pod: &Pod| {
            let PodRef {
                uid,
                namespace,
                name: own,
            } = &pod.id;
            uid == wanted
                || (!own.is_empty()
                    && (*own == name.unwrap_or(wanted)
                        || wanted.split_once('/') == Some((namespace, own))))
        };
        let all: Vec<_> = snapshot
            .pods
            .iter()
            .cloned()
            .chain(listed)
            .filter(is_meant)
            .collect();
        // A StatefulSet reuses a name: its gone pods are meant only if there is no other.
        let is_current = |pod: &&Pod| {
            pod.presence != ApiPresence::Unknown
                || all.iter().all(|pod| pod.presence == ApiPresence::Unknown)
        };
        let found: BTreeSet<_> = all
            .iter()
            .filter(is_current)
            .map(|pod| (pod.id.uid.clone(), pod.id.to_string()))
            .collect();
        match Vec::from_iter(found).as_slice() {
            [] => (self
                .history
                .iter()
                .rev()
                .filter_map(|action| action.pod.as_ref())
                .find(|pod| pod.is_called(wanted)))
            .map(|pod| pod.uid.clone())
            .with_context(|| {
                format!(
                    "no pod {:?} is known on node {}, nor in its action log",
                    printable(wanted),
                    self.settings.node_name
                )
            }),
            [(uid, _)] => Ok(uid.clone()),
            many => {
                let choices: Vec<_> = many
                    .iter()
                    .map(|(uid, name)| format!("{name} ({})", printable(uid)))
                    .collect();
                bail!(
                    "{wanted:?} could be {}: give NAMESPACE/NAME or the UID",
                    choices.join(" or ")
                )
            }
        }
    }

    /// Reconciles again and again, since one repair uncovers the next. It returns what the last one still found.
    pub async fn apply(
        &self,
        uid: Option<&str>,
        mut progress: impl FnMut(Progress),
    ) -> Result<Plan> {
        let patience = if uid.is_some() {
            self.engine.policy().patience + SHORT_WAIT
        } else {
            SHORT_WAIT
        };
        let unlisted = if uid.is_some() {
            Vec::new()
        } else {
            self.observer.unlisted_folders().await?
        };
        // The first page is left to the reconcile of the whole node.
        for page in unlisted.chunks(PAGE).skip(1) {
            let scope = Scope {
                pods: Selection::Pods(page.into()),
                orphans: false,
                ..scope(None)
            };
            // An engine of its own, which forgets them afterwards.
            let command =
                Self::without_history(&self.settings, Some(self.reporter.clone())).await?;
            command.repeat(scope, None, &mut progress).await?;
            drop(command);
            heap::return_free_pages();
        }
        let left = self.repeat(scope(uid), Some(patience), &mut progress).await;
        self.reporter.flush().await;
        left
    }

    async fn repeat(
        &self,
        scope: Scope,
        patience: Option<Duration>,
        mut progress: impl FnMut(Progress),
    ) -> Result<Plan> {
        let mut last_repair = None::<Instant>;
        for _ in 0..MOST_RECONCILES {
            let (plan, started) = self.engine.reconcile(scope.clone()).await?;
            if !started.jobs.is_empty() {
                let due = plan
                    .findings
                    .iter()
                    .filter(|finding| finding.verdict == Verdict::Due)
                    .count();
                drop(plan);
                progress(Progress::Begun(due));
                let mut jobs: FuturesUnordered<_> = started.jobs.into_iter().collect();
                while let Some(ended) = jobs.next().await.transpose()? {
                    last_repair = any_done(&ended).then(Instant::now).or(last_repair);
                    progress(Progress::Ended(ended));
                }
                continue;
            }
            let since = last_repair.map(|at| at.elapsed());
            let wait =
                schedule::wait_for_more(&plan.snapshot, &plan.findings, since, SystemTime::now());
            let Some(wait) = wait.filter(|wait| Some(*wait) <= patience) else {
                return Ok(plan);
            };
            progress(Progress::Waiting);
            sleep(wait.min(Duration::from_secs(1))).await;
        }
        bail!(
            "the node still changes after {MOST_RECONCILES} rounds; the action log has what was done"
        )
    }
}

fn scope(uid: Option<&str>) -> Scope {
    let pods = uid.map_or(Selection::Node, |uid| Selection::Pod(uid.into()));
    Scope {
        pods,
        depth: Depth::Thorough,
        orphans: uid.is_none(),
        api_wait: API_WAIT,
        ..Scope::default()
    }
}
