//! The operator's commands. Each changes the stored state, and reconciles until there is nothing left to do.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use kube::Client;

use super::cluster::Cluster;
use super::mirror::Outage;
use super::narrator::Listener;
use super::node_status::NodeStatus;
use super::plan::{Intent, NodeWrite, Plan};
use super::pool::Pool;
use super::reconciler::Reconciler;
use super::spec::{Pace, Spec};
use super::state::{Phase, State};
use engine::apiserver::{brief, is_refusal};

const NO_ROLLOUT: &str = "there is no rollout; begin one with `cri-janitor rollout start`";
/// A command that can do nothing for this long gives up. The state stays, for `resume`.
const GIVE_UP_AFTER: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_secs(1);

pub struct Rollout<'a> {
    pub(super) cluster: Cluster,
    pub(super) listener: Listener<'a>,
    pub(super) id: u32,
}

/// Where a command has left the rollout.
pub struct Ending {
    pub state: State,
    /// The nodes that are not as desired.
    pub unfinished: Vec<NodeStatus>,
}

impl<'a> Rollout<'a> {
    pub fn new(client: Client, namespace: &str, listener: Listener<'a>) -> Self {
        let namespace = namespace.into();
        Self {
            cluster: Cluster { client, namespace },
            listener,
            id: fastrand::u32(1..),
        }
    }

    /// If a rollout of the same version is under way, it goes on with these values.
    pub async fn start(&self, spec: Spec) -> Result<Ending> {
        self.cluster.ensure_namespace().await?;
        let nodes = self.cluster.list_nodes().await?;
        // A node that has the proxy may hear of a lower mode though it is not Ready.
        let mut pool = nodes.iter().filter(|node| spec.selector.contains(node));
        ensure!(
            pool.any(|node| node.ready || node.marks.is_from_a_rollout()),
            "no Ready Linux node matches the selector {:?}",
            spec.selector.as_str()
        );
        self.take_over(|stored| match stored {
            Some(state) if state.phase == Phase::Done => Ok(state.aimed_at(&spec)),
            Some(state) if !state.phase.is_over() => {
                ensure!(
                    state.spec.installer() == spec.installer()
                        && state.spec.selector == spec.selector,
                    "a rollout of {} is under way; `resume` or `abort` it first",
                    state.spec.image
                );
                Ok(unpaused(state).aimed_at(&spec))
            }
            Some(state)
                if state.settled().is_some_and(|it| it.covers(&spec)) && state.spec != spec =>
            {
                Ok(state.aimed_at(&spec))
            }
            last => Ok(State::new(spec.clone(), last.as_ref())),
        })
        .await
    }

    pub async fn resume(&self) -> Result<Ending> {
        self.take_over(|stored| stored.map(unpaused).context(NO_ROLLOUT))
            .await
    }

    pub async fn abort(&self) -> Result<Ending> {
        self.take_over(|stored| {
            let mut state = stored.context(NO_ROLLOUT)?;
            ensure!(
                !state.phase.has_passed(),
                "the rollout has passed every step; roll out the old image, or use `rollout uninstall`"
            );
            if state.phase.is_in_its_steps() {
                state.roll_back("it was aborted".into());
            }
            Ok(state)
        })
        .await
    }

    /// No further node is changed.
    pub async fn pause(&self) -> Result<State> {
        let paused = |stored: Option<State>| {
            let state = stored.context(NO_ROLLOUT)?;
            ensure!(
                state.phase.is_in_its_steps(),
                "the rollout cannot be paused in its phase {:?}",
                state.phase
            );
            Ok(State {
                phase: Phase::Paused,
                ..state
            })
        };
        self.cluster.store().update(paused).await
    }

    /// The last rollout, with its pool and any other node that has an installer.
    pub async fn status(&self) -> Result<(Option<State>, Vec<NodeStatus>)> {
        let state = self.cluster.store().load().await?;
        let mut nodes = self.cluster.list_nodes().await?;
        nodes.retain(|node| {
            let is_in_pool = |state: &State| state.spec.selector.contains(node);
            node.marks.desired.is_some() || state.as_ref().is_some_and(is_in_pool)
        });
        Ok((state, nodes.iter().map(NodeStatus::of).collect()))
    }

    /// Returns the number of nodes. It fails, after the others are done, if some node could not be uninstalled.
    pub async fn uninstall(&self, pool: Pool, pace: Pace) -> Result<usize> {
        let store = self.cluster.store();
        if let Some(state) = store.load().await? {
            ensure!(
                state.phase.is_over(),
                "a rollout is under way; `abort` it first"
            );
            self.claim(|stored| stored.context(NO_ROLLOUT)).await?;
        }
        let nodes = self.cluster.list_nodes().await?;
        let installed = nodes.iter().filter(|node| node.marks.desired.is_some());
        let count = installed.filter(|node| pool.contains(node)).count();
        let reconciler = self.drive(&Intent::Uninstall(pool.clone(), pace)).await?;
        let installed = || reconciler.nodes().filter(|it| it.marks.desired.is_some());
        let left = installed().filter(|node| pool.contains(node));
        let left: Vec<_> = left.map(|node| NodeStatus::of(node).line()).collect();
        ensure!(
            left.is_empty(),
            "these nodes keep their labels; mend or delete them, and run this again:\n{}",
            left.join("\n")
        );
        if installed().next().is_none() {
            store.remove().await?;
        }
        Ok(count)
    }

    async fn claim(&self, change: impl Fn(Option<State>) -> Result<State>) -> Result<State> {
        let claimed = |stored| Ok(change(stored)?.driven_by(self.id));
        self.cluster.store().update(claimed).await
    }

    async fn take_over(&self, change: impl Fn(Option<State>) -> Result<State>) -> Result<Ending> {
        self.claim(change).await?;
        let reconciler = self.drive(&Intent::Stored).await?;
        let state = reconciler.state()?.context(NO_ROLLOUT)?;
        let pool = reconciler
            .nodes()
            .filter(|it| state.spec.selector.contains(it));
        let unfinished = pool.map(NodeStatus::of).filter(NodeStatus::needs_attention);
        Ok(Ending {
            unfinished: unfinished.collect(),
            state,
        })
    }

    async fn drive(&self, intent: &Intent) -> Result<Reconciler<'a>> {
        let mut reconciler = Reconciler::new(self.cluster.clone(), self.id, self.listener);
        loop {
            reconciler.wait(TICK).await;
            let trouble = match self.pass(&mut reconciler, intent).await {
                Ok(Some(plan)) if is_finished(&plan, intent) => break,
                Ok(plan) => plan.and_then(|plan| plan.stalled),
                Err(error) if is_final(&error) => return Err(error),
                Err(error) => Some(brief(&error)),
            };
            let lasted = reconciler.narrator.trouble(trouble.as_deref());
            reconciler.publish_events().await;
            if let Some(why) = trouble.filter(|_| lasted > Some(GIVE_UP_AFTER)) {
                bail!("{why}");
            }
        }
        reconciler.publish_events().await;
        self.let_go(&mut reconciler).await?;
        Ok(reconciler)
    }

    async fn pass(&self, reconciler: &mut Reconciler<'_>, intent: &Intent) -> Result<Option<Plan>> {
        if !reconciler.is_current()? {
            return Ok(None);
        }
        match reconciler.state()? {
            Some(state) if state.driver != self.id => bail!(TakenOver),
            None if matches!(intent, Intent::Stored) => bail!(TakenOver),
            _ => reconciler.reconcile(intent).await,
        }
    }

    /// No process may be there when a held node returns, so it is left free to finish by itself.
    async fn let_go(&self, reconciler: &mut Reconciler<'_>) -> Result<()> {
        let state = reconciler.state()?;
        let is_paused = state.as_ref().is_some_and(|it| it.phase == Phase::Paused);
        let held = reconciler
            .nodes()
            .filter(|it| it.marks.change.held && !is_paused);
        let released = held.map(|node| {
            let mut marks = node.marks.clone();
            marks.change.held = false;
            NodeWrite::new(node, marks)
        });
        reconciler
            .write_nodes(&released.collect::<Vec<_>>())
            .await?;
        if state.is_some() {
            let released = |stored: Option<State>| {
                let state = stored.context(NO_ROLLOUT)?;
                let driver = if state.driver == self.id {
                    0
                } else {
                    state.driver
                };
                Ok(State { driver, ..state })
            };
            self.cluster.store().update(released).await?;
        }
        Ok(())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("another command has taken the rollout over")]
struct TakenOver;

fn is_final(error: &anyhow::Error) -> bool {
    error.is::<TakenOver>()
        || error.downcast_ref().is_some_and(is_refusal)
        || error
            .downcast_ref()
            .is_some_and(|it: &Outage| it.is_refusal)
}

fn is_finished(plan: &Plan, intent: &Intent) -> bool {
    let is_idle = !plan.busy && plan.writes.is_empty();
    match (intent, plan.state.as_ref().map(|state| state.phase)) {
        (Intent::Stored, Some(Phase::Paused)) => plan.writes.is_empty(),
        (Intent::Stored, Some(phase)) => is_idle && phase.is_over(),
        _ => is_idle,
    }
}

fn unpaused(mut state: State) -> State {
    if state.phase == Phase::Paused {
        state.phase = Phase::Running;
    }
    state
}
