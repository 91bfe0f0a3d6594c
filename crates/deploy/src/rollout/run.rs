//! One command's hold on a rollout, which every step needs: the cluster, the stored state and the operator's terminal.

use std::time::Duration;

use anyhow::{Result, bail};

use super::cluster::Cluster;
use super::compare::Comparison;
use super::spec::Spec;
use super::state::{Phase, State, Store};
use planner::model::Mode;

/// What the operator is told along the way.
pub enum Update<'a> {
    Stage {
        number: usize,
        of: usize,
        mode: Mode,
        nodes: usize,
        pool: usize,
    },
    Node(&'a str, &'a str),
    Soaking {
        elapsed: Duration,
        of: Duration,
        comparison: &'a Comparison,
    },
    Compared(&'a Comparison),
    Note(&'a str),
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Halt {
    #[error("{0}")]
    Regression(String, Option<Box<Comparison>>),
    #[error("the rollout was paused")]
    Paused,
    #[error("another command has taken the rollout over")]
    TakenOver,
}

impl Halt {
    pub fn regression(reason: String) -> Self {
        Self::Regression(reason, None)
    }
}

/// The time between two lists of a pool of this size.
pub(super) fn pause_for(nodes: usize) -> Duration {
    Duration::from_millis(500 + 5 * nodes as u64)
}

pub(super) struct Run<'a> {
    pub cluster: Cluster,
    pub store: Store,
    pub spec: Spec,
    pub id: u32,
    pub listener: &'a dyn Fn(Update),
}

impl Run<'_> {
    pub fn tell(&self, update: Update) {
        (self.listener)(update);
    }

    pub fn node_timeout(&self) -> Duration {
        Duration::from_secs(self.spec.node_timeout_seconds)
    }

    pub fn own(&self, state: Option<State>) -> Result<State> {
        Ok(state
            .filter(|state| state.driver == self.id)
            .ok_or(Halt::TakenOver)?)
    }

    pub async fn update(&self, change: impl Fn(&mut State)) -> Result<State> {
        let changed = |state| {
            let mut state = self.own(state)?;
            change(&mut state);
            Ok(state)
        };
        self.store.update(changed).await
    }

    /// Fails if the rollout was paused or taken over.
    pub async fn check_in(&self) -> Result<()> {
        if self.own(self.store.load().await?)?.phase == Phase::Paused {
            bail!(Halt::Paused);
        }
        Ok(())
    }
}
