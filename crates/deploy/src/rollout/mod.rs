//! A canary rollout over a node pool, on a DaemonSet, node labels and readiness.
//!
//! The `driver` runs where the operator does, or in the cluster under the `controller`, and gives `order`s that `host::installer` carries out on each node.
//! It talks only to the API server, so it may import nothing that needs Linux.

mod cluster;
mod compare;
mod controller;
mod driver;
pub mod manifests;
mod node_status;
pub mod order;
mod run;
mod sample;
mod spec;
mod stage;
mod state;
mod test_pod;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::{Client, ResourceExt};

use cluster::{Cluster, both};
pub use compare::{Comparison, Side};
use driver::await_nodes;
use engine::apiserver::is_ready;
pub use node_status::NodeStatus;
use order::{INSTALLER, MODE, Order, UNINSTALL, is_done};
use run::Run;
pub use run::Update;
pub use spec::{Spec, Step};
use state::Store;
pub use state::{Phase, State};

const NO_ROLLOUT: &str = "there is no rollout; begin one with `cri-janitor rollout start`";

pub struct Rollout<'a> {
    cluster: Cluster,
    store: Store,
    listener: &'a dyn Fn(Update),
}

impl<'a> Rollout<'a> {
    pub fn new(client: Client, namespace: &str, listener: &'a dyn Fn(Update)) -> Self {
        Self {
            store: Store::new(client.clone(), namespace),
            cluster: Cluster {
                client,
                namespace: namespace.into(),
            },
            listener,
        }
    }

    /// The same rollout, if it is under way, is resumed.
    pub async fn start(&self, spec: Spec) -> Result<State> {
        self.cluster.ensure_namespace().await?;
        self.begin(spec).await
    }

    async fn begin(&self, spec: Spec) -> Result<State> {
        let pool = self.cluster.pool(&spec).await?;
        let ready = pool.iter().find(|node| is_ready(node));
        let ready = ready.with_context(|| {
            format!(
                "no Ready Linux node matches the selector {:?}",
                spec.selector
            )
        })?;
        // Without them the comparison would be blind to CRI errors.
        self.cluster.calls_of(&ready.name_any()).await?;
        self.take_over(
            |stored| match stored.clone().filter(|state| !state.phase.is_over()) {
                Some(state) if state.spec == spec => Ok(unpaused(state)),
                Some(state) => bail!(
                    "a rollout of {} is under way; `resume` or `abort` it first",
                    state.spec.image
                ),
                None => Ok(State::new(spec.clone(), stored.as_ref())),
            },
        )
        .await
    }

    pub async fn resume(&self) -> Result<State> {
        self.take_over(|stored| stored.map(unpaused).context(NO_ROLLOUT))
            .await
    }

    pub async fn abort(&self) -> Result<State> {
        self.take_over(|stored| {
            let state = stored.context(NO_ROLLOUT)?;
            match state.phase {
                Phase::Running | Phase::Paused => {
                    Ok(State { phase: Phase::RollingBack, reason: Some("it was aborted".into()), ..state })
                }
                Phase::RollingBack | Phase::RolledBack => Ok(state),
                Phase::Confirming | Phase::Done => {
                    bail!("the rollout has passed every step; roll out the old image, or use `rollout uninstall`")
                }
            }
        })
        .await
    }

    /// The driver stops at its next look, and no further node gets an order.
    pub async fn pause(&self) -> Result<State> {
        let paused = |stored: Option<State>| match stored.context(NO_ROLLOUT)? {
            state @ State {
                phase: Phase::Running | Phase::Paused,
                ..
            } => Ok(State {
                phase: Phase::Paused,
                ..state
            }),
            state => bail!(
                "the rollout cannot be paused in its phase {:?}",
                state.phase
            ),
        };
        self.store.update(paused).await
    }

    /// Brings a rollout that is under way to its end: back, unless it has passed every step.
    pub async fn end(&self) -> Result<Option<State>> {
        Ok(match self.store.load().await? {
            Some(State {
                phase: Phase::Confirming,
                ..
            }) => Some(self.resume().await?),
            Some(state) if !state.phase.is_over() => Some(self.abort().await?),
            over => over,
        })
    }

    async fn take_over_as_it_is(&self) -> Result<State> {
        self.take_over(|stored| stored.context(NO_ROLLOUT)).await
    }

    async fn take_over(&self, change: impl Fn(Option<State>) -> Result<State>) -> Result<State> {
        let cluster = self.cluster.clone();
        let store = self.store.clone();
        let listener = self.listener;
        let id = fastrand::u32(..);
        let state = store
            .update(|stored| {
                Ok(State {
                    driver: id,
                    ..change(stored)?
                })
            })
            .await?;
        driver::drive(&Run {
            cluster,
            store,
            spec: state.spec,
            id,
            listener,
        })
        .await
    }

    /// The last rollout, with its pool and any other node that has an installer.
    pub async fn status(&self) -> Result<(Option<State>, Vec<NodeStatus>)> {
        let state = self.store.load().await?;
        let mut nodes = self.cluster.nodes(INSTALLER).await?;
        if let Some(state) = &state {
            nodes.extend(
                self.cluster
                    .pool(&state.spec)
                    .await?
                    .into_iter()
                    .filter(|node| Order::of(node).is_none()),
            );
            nodes.sort_by_key(ResourceExt::name_any);
        }
        Ok((state, nodes.iter().map(NodeStatus::of).collect()))
    }

    /// Returns the number of nodes. A batch that does not come back Ready stops the rest.
    pub async fn uninstall(&self, selector: &str, batch: usize, limit: Duration) -> Result<usize> {
        let state = self.store.load().await?;
        ensure!(
            state.is_none_or(|state| state.phase.is_over()),
            "a rollout is under way; `abort` it first"
        );
        let nodes = self.cluster.nodes(&both(INSTALLER, selector)).await?;
        self.take_off(&nodes, batch, limit)
            .await
            .map(|()| nodes.len())
    }

    async fn take_off(&self, nodes: &[Node], batch: usize, limit: Duration) -> Result<()> {
        let leaving = format!("{INSTALLER},{MODE}={UNINSTALL}");
        for batch in nodes.chunks(batch) {
            let leave = |node: &Node| {
                Some(Order {
                    mode: UNINSTALL.into(),
                    trial: false,
                    ..Order::of(node)?
                })
            };
            self.cluster.order_all(batch, &leave).await?;
            let is_another = |node: &Node| {
                batch
                    .iter()
                    .all(|each| each.metadata.name != node.metadata.name)
            };
            await_nodes(&self.cluster, &leaving, limit, |node| {
                is_another(node) || is_done(node) && is_ready(node)
            })
            .await?;
            for node in batch {
                self.cluster.order(node, None).await?;
                (self.listener)(Update::Node(&node.name_any(), "uninstalled"));
            }
        }
        self.cluster.remove_unused_installers().await?;
        if self.cluster.nodes(INSTALLER).await?.is_empty() {
            self.store.remove().await?;
        }
        Ok(())
    }
}

fn unpaused(state: State) -> State {
    State {
        phase: if state.phase == Phase::Paused {
            Phase::Running
        } else {
            state.phase
        },
        ..state
    }
}
