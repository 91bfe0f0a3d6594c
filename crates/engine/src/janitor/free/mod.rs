//! Carries out `kubectl janitor free`, with the [`Command`] that `sweep --apply --pod` uses and so under the same rules.
//! RBAC has authorised each request, by letting its sender write it.

mod requests;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cluster::free::{self, Reply, Request, State};
use cluster::published::NodeReport;
use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::sleep;

use super::engine::Plan;
use super::policy::LivePolicy;
use super::{Command, Progress};
use crate::config::Settings;
use crate::kernel::blocking;
use crate::observe::Observer;
use crate::queue::{Key, WorkQueue};
use crate::report::publisher::StuckPods;
use crate::report::{Attempt, Recorder, Reporter, diagnosis, shortened};
use planner::model::{Actor, Cause, Finding, Mode, Outcome, PodRef, Verdict, printable};
use requests::Requests;

const POLL: Duration = Duration::from_millis(500);
/// Long enough for the node's report to be written, and for the sender to read it.
const REPLY_LASTS: Duration = Duration::from_secs(30);
/// Further requests wait. Replies that are still shown count, which bounds the report.
const MOST_REPLIES: usize = 8;
const MOST_REPAIRS_SHOWN: usize = 8;
const LONGEST_TEXT: usize = 256;

pub struct Freeing {
    pub settings: Arc<Settings>,
    pub observer: Arc<Observer>,
    pub policy: Arc<LivePolicy>,
    pub recorder: Arc<Recorder>,
    pub reporter: Arc<Reporter>,
    pub queue: Arc<WorkQueue>,
    pub report: watch::Sender<NodeReport>,
}

impl Freeing {
    /// It listens only while a pod is stuck.
    pub async fn run(self: Arc<Self>, mut stuck: StuckPods) {
        let mut taken = HashSet::new();
        while stuck.wait_for(|pods| !pods.is_empty()).await.is_ok() {
            let requests = Requests::default();
            tokio::select! {
                () = requests.follow(self.observer.cluster(), &self.settings.node_name) => {}
                () = self.take_while_stuck(&requests, &stuck, &mut taken) => {}
            }
        }
    }

    async fn take_while_stuck(
        self: &Arc<Self>,
        requests: &Requests,
        stuck: &StuckPods,
        taken: &mut HashSet<(String, String)>,
    ) {
        loop {
            let pods = stuck.borrow().clone();
            taken.retain(|(uid, _)| pods.iter().any(|pod| pod.id.uid == *uid));
            if pods.is_empty() {
                return;
            }
            for ((mode, id), request) in requests.current() {
                // Only a pod that this node has found stuck, so no word of a request becomes a path.
                let pod = pods.iter().find(|pod| pod.id.uid == request.uid);
                let has_room = self.report.borrow().replies.len() < MOST_REPLIES;
                if let Some(pod) = pod.filter(|_| has_room)
                    && taken.insert((request.uid.clone(), id.clone()))
                {
                    self.set_reply(&id, Some(State::Working));
                    tokio::spawn(self.clone().answer(id, pod.id.clone(), mode, request));
                }
            }
            sleep(POLL).await;
        }
    }

    async fn answer(self: Arc<Self>, id: String, pod: PodRef, mode: Mode, request: Request) {
        // As a task of its own, so that a panic is answered too.
        let freed = tokio::spawn(self.clone().free(pod, mode, request)).await;
        let state = match freed.unwrap_or_else(|panic| Err(panic.into())) {
            Ok(outcome) => State::Done(outcome),
            Err(error) => State::Failed(shortened(&format!("{error:#}"), LONGEST_TEXT)),
        };
        self.set_reply(&id, Some(state));
        sleep(REPLY_LASTS).await;
        self.set_reply(&id, None);
    }

    fn set_reply(&self, id: &str, state: Option<State>) {
        self.report.send_modify(|report| {
            report.replies.retain(|reply| reply.id != id);
            report.replies.extend(state.map(|state| Reply {
                id: id.into(),
                state,
            }));
        });
    }

    async fn free(
        self: Arc<Self>,
        pod: PodRef,
        mode: Mode,
        request: Request,
    ) -> Result<free::Outcome> {
        let now = Timestamp::now();
        anyhow::ensure!(
            request.is_current(now),
            "the request is from {:.0}, and the node's clock says {now:.0}",
            request.time
        );
        let mut settings = Settings::clone(&self.settings);
        settings.policy = self.policy.current();
        settings.policy.mode = mode;
        settings.policy.actor = Actor::Operator;
        let command = Command::connect(&settings).await?;
        let mut repairs = Vec::new();
        let Plan { snapshot, findings } = if request.dry_run {
            let plan = command.plan(Some(&pod.uid)).await?;
            let due = plan
                .findings
                .iter()
                .filter(|it| matches!(it.verdict, Verdict::Due | Verdict::Waiting));
            repairs.extend(due.filter_map(|finding| repair(finding, &Outcome::Done)));
            plan
        } else {
            let user = shortened(&printable(&request.user), LONGEST_TEXT);
            self.reporter.free_requested(&pod, &user, mode);
            let note = |progress| {
                if let Progress::Ended(attempts) = progress {
                    repairs.extend(
                        attempts
                            .iter()
                            .filter_map(|Attempt { finding, outcome }| repair(finding, outcome)),
                    );
                }
            };
            let left = command.apply(Some(&pod.uid), note).await;
            self.catch_up(&pod).await;
            left?
        };
        if let Some(error) = &snapshot.api_error {
            anyhow::bail!("no pod counts as finished without the API server: {error}");
        }
        let pod = snapshot.pod(&pod.uid).context("the pod has just gone")?;
        let is_left = findings.iter().any(|it| it.cause != Cause::AwaitingRetry);
        let omitted = repairs.len().saturating_sub(MOST_REPAIRS_SHOWN);
        repairs.truncate(MOST_REPAIRS_SHOWN);
        Ok(free::Outcome {
            repairs,
            omitted,
            left: is_left.then(|| diagnosis::diagnose(&snapshot, pod, &findings)),
        })
    }

    /// Tells the controller what the command has done, so that the pod's next diagnosis knows of it.
    async fn catch_up(&self, pod: &PodRef) {
        let log = self.settings.action_log();
        self.recorder
            .recall(&blocking(move || log.read()).await.unwrap_or_default());
        self.queue.add(Key::pod(&pod.uid));
    }
}

fn repair(finding: &Finding, outcome: &Outcome) -> Option<free::Repair> {
    Some(free::Repair {
        cause: finding.cause.to_string(),
        action: shortened(&finding.action()?.summary(), LONGEST_TEXT),
        error: match outcome {
            Outcome::Unneeded => return None,
            Outcome::Done => None,
            Outcome::Failed(error) | Outcome::TimedOut(error) => {
                Some(shortened(error, LONGEST_TEXT))
            }
        },
    })
}
