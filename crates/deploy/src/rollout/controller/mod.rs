//! Keeps a pool at a declared rollout, from inside the cluster.

mod declaration;
mod lifetime;
mod status;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use futures_util::future::OptionFuture;
use k8s_openapi::api::core::v1::ConfigMap;
use tokio::time::Instant;

use super::Rollout;
use super::cluster::in_time;
use super::mirror::Mirror;
use super::narrator::STALLED_AFTER;
use super::plan::{Intent, Plan};
use super::reconciler::Reconciler;
use super::spec::{Pace, Spec};
use super::state::{Phase, State};
pub use declaration::Declaration;
use engine::apiserver::brief;
use lifetime::Lifetime;
pub use status::Status;

/// An operator's `abort` or `resume` gets this long. Then the controller drives again, in case their terminal closed.
const STAND_BY: Duration = Duration::from_secs(60);
/// A reconcile with nothing to write costs no request, so deadlines are simply checked this often.
const BUSY_TICK: Duration = Duration::from_secs(1);
const IDLE_TICK: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);
const PACE_WITHOUT_STATE: Pace = Pace {
    batch: 1,
    node_timeout: Duration::from_secs(300),
};

/// Where the controller learns what is wanted.
pub enum Wanted {
    Fixed(Box<Spec>),
    /// From the chart's ConfigMap.
    ByTheChart {
        /// The controller's pod belongs to it.
        replica_set: String,
        /// None if its account is the operator's, which stays when the controller goes.
        own_account: Option<String>,
    },
}

struct Controller<'a> {
    reconciler: Reconciler<'a>,
    fixed: Option<Declaration>,
    chart: Option<(Mirror<ConfigMap, Declaration>, Lifetime)>,
    has_driven: bool,
    /// The other driver, and when it was first seen.
    rival: Option<(u32, Instant)>,
}

impl Rollout<'_> {
    pub async fn control(&self, wanted: Wanted, metrics: Option<SocketAddr>) -> Infallible {
        let mut controller = Controller {
            reconciler: Reconciler::new(self.cluster.clone(), self.id, self.listener),
            fixed: None,
            chart: None,
            has_driven: false,
            rival: None,
        };
        match wanted {
            Wanted::Fixed(spec) => controller.fixed = Some((*spec).into()),
            Wanted::ByTheChart {
                replica_set,
                own_account,
            } => {
                let mirror = Mirror::named(self.cluster.store().0, declaration::NAME);
                let lifetime = Lifetime::new(&self.cluster, replica_set, own_account);
                controller.chart = Some((mirror, lifetime));
            }
        }
        let status = Status::default();
        let _server = metrics.map(|address| tokio::spawn(status.clone().serve(address)));
        controller.run(&status).await
    }
}

impl Controller<'_> {
    async fn run(&mut self, status: &Status) -> Infallible {
        let mut tick = BUSY_TICK;
        loop {
            self.wait(tick).await;
            let outcome = self.pass().await;
            let plan = outcome.as_ref().ok().and_then(Option::as_ref);
            let state = self.reconciler.state().ok().flatten();
            let is_idle = plan.is_some_and(|plan| !plan.busy && plan.writes.is_empty())
                && state.as_ref().is_some_and(|it| it.phase != Phase::Running);
            tick = if is_idle { IDLE_TICK } else { BUSY_TICK };

            let trouble = match &outcome {
                Ok(Some(plan)) => plan.stalled.clone(),
                Ok(None) => state.as_ref().and_then(|state| state.stalled.clone()),
                Err(error) => Some(brief(error)),
            };
            let lasted = self.reconciler.narrator.trouble(trouble.as_deref());
            let trouble = trouble.filter(|_| lasted >= Some(STALLED_AFTER));
            if self.reconciler.is_current().unwrap_or(true) {
                status.show(state.as_ref(), self.reconciler.nodes());
                status.end_pass(trouble.as_deref(), &outcome);
            }
            self.reconciler.publish_events().await;
            if outcome.is_err() {
                tokio::time::sleep(RETRY).await;
            }
        }
    }

    async fn wait(&mut self, limit: Duration) {
        let declaration = self.chart.as_mut().map(|(mirror, _)| mirror.changed());
        tokio::select! {
            () = self.reconciler.wait(limit) => {}
            Some(()) = OptionFuture::from(declaration) => {}
        }
    }

    /// Returns None if it has not reconciled, and nothing is wrong.
    async fn pass(&mut self) -> Result<Option<Plan>> {
        let declaration = match &self.chart {
            None => self.fixed.clone(),
            Some((mirror, _)) if !mirror.is_current()? => return Ok(None),
            Some((mirror, _)) => mirror.get(declaration::NAME).cloned(),
        };
        // The off switch comes first, and no other failure holds it up.
        let lowered = match declaration.as_ref().and_then(|it| it.mode) {
            Some(max) => self.reconciler.lower(max).await,
            None => Ok(()),
        };
        let plan = match declaration {
            Some(declaration) => self.follow(declaration).await,
            None => self.withdraw().await,
        };
        lowered.and(plan)
    }

    async fn follow(&mut self, declaration: Declaration) -> Result<Option<Plan>> {
        let secured = match &mut self.chart {
            Some((_, lifetime)) => in_time(lifetime.secure()).await,
            None => Ok(()),
        };
        if !self.reconciler.is_current()? || self.stands_by()? {
            return Ok(None);
        }
        // With values that cannot be used, the last good ones hold.
        let last_good = self.reconciler.state()?.map(|state| state.spec);
        let Some(mut spec) = declaration.spec.clone().ok().or(last_good) else {
            bail!(declaration.spec.err().unwrap_or_default());
        };
        if let Some(max) = declaration.mode {
            spec.lower_to(max);
        }
        let plan = self.drive(&Intent::Declared(spec)).await?;
        declaration.spec.map_err(|error| anyhow!(error))?;
        secured.map(|()| plan)
    }

    /// The chart no longer declares the proxy. The controller takes it off every node, and then removes itself.
    async fn withdraw(&mut self) -> Result<Option<Plan>> {
        let Some((_, lifetime)) = &mut self.chart else {
            return Ok(None);
        };
        if lifetime.is_over()
            || !in_time(lifetime.is_withdrawn()).await?
            || !self.reconciler.is_current()?
            || self.stands_by()?
        {
            return Ok(None);
        }
        let state = self.reconciler.state()?;
        let pace = state.map_or(PACE_WITHOUT_STATE, |state| state.spec.pace());
        let plan = self.drive(&Intent::Withdrawn(pace)).await?;
        let is_clean = !self.reconciler.has_installers()
            && !self
                .reconciler
                .nodes()
                .any(|it| it.marks.is_from_a_rollout());
        if let Some((_, lifetime)) = self.chart.as_mut().filter(|_| is_clean) {
            self.reconciler
                .narrator
                .note("No node has the proxy, so the controller removes itself");
            in_time(lifetime.end()).await?;
        }
        Ok(plan)
    }

    async fn drive(&mut self, intent: &Intent) -> Result<Option<Plan>> {
        let plan = self.reconciler.reconcile(intent).await;
        let is_own = |state: State| state.driver == self.reconciler.id;
        self.has_driven |= self.reconciler.state()?.is_some_and(is_own);
        plan
    }

    /// A controller that has just started takes over at once, since its predecessor is on its way out.
    fn stands_by(&mut self) -> Result<bool> {
        let driver = self.reconciler.state()?.map_or(0, |state| state.driver);
        if !self.has_driven || driver == 0 || driver == self.reconciler.id {
            self.rival = None;
            return Ok(false);
        }
        self.rival.take_if(|(rival, _)| *rival != driver);
        let (_, since) = self.rival.get_or_insert_with(|| (driver, Instant::now()));
        Ok(since.elapsed() < STAND_BY)
    }
}
