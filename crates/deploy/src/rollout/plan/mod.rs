//! The rollout's decisions, as one pure function from what is wanted and what is there to what to write next.
//!
//! It remembers nothing between calls, and waits for no node. All that it knows is in the stored state and on the Nodes,
//! so a process that is killed at any point is replaced by another with the same result.

mod batch;
mod converge;
mod step;
mod test_pod;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;

use super::marks::{Marks, Progress};
use super::node::NodeView;
use super::pool::Pool;
use super::reading::Readings;
use super::spec::{Pace, Spec};
use super::state::{Phase, State};
use planner::model::Mode;
pub use step::StepStatus;
pub use test_pod::TestPod;

/// What is wanted.
#[derive(Clone, Debug)]
pub enum Intent {
    /// The pool has this rollout, and no other node keeps a rollout's proxy.
    Declared(Spec),
    /// The stored rollout goes on. Nodes outside its pool may belong to an earlier one, and are left alone.
    Stored,
    /// No node keeps a rollout's proxy.
    Withdrawn(Pace),
    /// These nodes lose the proxy, even if an operator has labelled them.
    Uninstall(Pool, Pace),
}

/// What is there.
pub struct World<'a> {
    pub now: Timestamp,
    pub state: Option<&'a State>,
    /// Sorted by name.
    pub nodes: Vec<&'a NodeView>,
    pub test_pods: &'a BTreeMap<String, TestPod>,
    /// The answer to an earlier plan's `measure`. Each is given once.
    pub readings: Option<&'a Readings>,
}

#[derive(Debug)]
pub struct NodeWrite {
    pub name: String,
    pub marks: Marks,
    pub remove_taint: bool,
}

impl NodeWrite {
    pub fn new(node: &NodeView, marks: Marks) -> Self {
        Self {
            name: node.name.clone(),
            marks,
            remove_taint: false,
        }
    }
}

/// The state is stored first, and the rest is done only if that succeeds.
#[derive(Debug, Default)]
pub struct Plan {
    pub state: Option<State>,
    pub writes: Vec<NodeWrite>,
    /// The test pods that should exist, each with its node.
    pub test_pods: BTreeMap<String, String>,
    /// The nodes to read now.
    pub measure: Vec<String>,
    pub step: Option<StepStatus>,
    /// Some node is being changed, or waits for a place in the batch.
    pub busy: bool,
    pub stalled: Option<String>,
}

/// A node, with its marks as the plan leaves them.
struct Member<'a> {
    view: &'a NodeView,
    marks: Cow<'a, Marks>,
    in_pool: bool,
    /// It is to lose the proxy.
    is_unwanted: bool,
    /// What it needs a place in the batch for.
    request: Option<batch::Request>,
}

impl Member<'_> {
    fn is_available(&self) -> bool {
        self.view.ready && !self.view.leaving
    }

    fn is_busy(&self, clock: Clock) -> bool {
        self.request.is_some() || self.marks.is_in_the_batch() && !batch::is_lost(self, clock)
    }
}

#[derive(Clone, Copy)]
struct Clock {
    now: Timestamp,
    node_timeout: Duration,
}

impl Clock {
    fn has_passed(self, limit: Duration, since: Timestamp) -> bool {
        self.now.duration_since(since).as_secs_f64() >= limit.as_secs_f64()
    }

    /// The time in which a node was down does not count against what it was asked to do.
    fn is_overdue(self, node: &NodeView, since: Timestamp) -> bool {
        self.has_passed(self.node_timeout, since.max(node.ready_changed))
    }
}

pub fn plan(intent: &Intent, world: &World) -> Plan {
    let mut state = match (intent, world.state.cloned()) {
        (Intent::Declared(spec), Some(state)) => Some(state.aimed_at(spec)),
        (Intent::Declared(spec), None) => Some(State::new(spec.clone(), None)),
        (_, state) => state,
    };
    let (pace, mut rollout) = match (intent, &mut state) {
        (Intent::Withdrawn(pace) | Intent::Uninstall(_, pace), _) => (*pace, None),
        (Intent::Declared(spec), state) => (spec.pace(), state.as_mut()),
        (Intent::Stored, Some(state)) => (state.spec.pace(), Some(state)),
        (Intent::Stored, None) => return Plan::default(),
    };
    let clock = Clock {
        now: world.now,
        node_timeout: pace.node_timeout,
    };
    let spec = rollout.as_deref().map(|state| &state.spec);
    let mut members: Vec<_> = (world.nodes.iter())
        .map(|view| member(view, intent, spec))
        .collect();
    for member in &mut members {
        batch::track(member, clock);
    }

    let mut plan = Plan::default();
    if let Some(state) = rollout
        .as_deref_mut()
        .filter(|it| it.phase == Phase::Running)
    {
        step::advance(state, &mut members, world, clock, &mut plan);
    }
    converge::request_changes(rollout.as_deref(), &mut members, clock);
    if rollout.as_ref().is_some_and(|it| it.phase == Phase::Paused) {
        members.iter_mut().for_each(|member| member.request = None);
    }
    let blocked = batch::admit(&mut members, pace.batch, clock);
    plan.stalled = blocked.or(plan.stalled);
    plan.busy = members.iter().any(|member| member.is_busy(clock));

    if let Some(state) = rollout {
        let is_ending = |member: &Member| {
            member.is_busy(clock)
                && (member.marks.is_on_trial() || member.marks.change.ends_a_trial)
        };
        if !members.iter().any(is_ending) {
            state.phase = match state.phase {
                Phase::Confirming => Phase::Done,
                Phase::RollingBack => Phase::RolledBack,
                phase => phase,
            };
        }
    }
    if let Some(state) = &mut state {
        state.stalled.clone_from(&plan.stalled);
    }
    plan.writes = members
        .into_iter()
        .filter_map(|it| write(it, clock))
        .collect();
    plan.state = state;
    plan
}

/// The off switch alone, which is safe for a process that does not drive the rollout.
pub fn lower(nodes: &[&NodeView], max: Mode) -> Vec<NodeWrite> {
    let too_high =
        (nodes.iter()).filter(|it| it.marks.is_from_a_rollout() && it.marks.exceeds(max));
    let lowered = too_high.map(|node| {
        let mut marks = node.marks.clone();
        marks.lower_to(max);
        NodeWrite::new(node, marks)
    });
    lowered.collect()
}

/// Also applies the off switch, which needs no place in the batch.
fn member<'a>(view: &'a NodeView, intent: &Intent, spec: Option<&Spec>) -> Member<'a> {
    let in_pool = spec.is_some_and(|spec| spec.selector.contains(view));
    let is_ours = view.marks.is_from_a_rollout();
    let is_unwanted = match intent {
        Intent::Declared(_) | Intent::Withdrawn(_) => is_ours && !in_pool,
        Intent::Stored => false,
        Intent::Uninstall(pool, _) => view.marks.desired.is_some() && pool.contains(view),
    };
    let max = match spec {
        _ if is_unwanted => Mode::Observe,
        Some(spec) if in_pool && is_ours => spec.last_mode(),
        _ => Mode::Force,
    };
    let mut marks = Cow::Borrowed(&view.marks);
    if marks.exceeds(max) {
        marks.to_mut().lower_to(max);
    }
    Member {
        view,
        marks,
        in_pool,
        is_unwanted,
        request: None,
    }
}

fn write(member: Member, clock: Clock) -> Option<NodeWrite> {
    let view = member.view;
    // A node that the rollout cannot serve in time is better off working without the proxy.
    let remove_taint = view.ready
        && view.has_startup_taint()
        && (clock.is_overdue(view, Timestamp::MIN)
            || member.marks.progress() == Some(Progress::Done)
            || !member.is_busy(clock) && !member.marks.change.held);
    let is_changed = matches!(&member.marks, Cow::Owned(marks) if *marks != view.marks);
    (is_changed || remove_taint).then(|| NodeWrite {
        name: view.name.clone(),
        marks: member.marks.into_owned(),
        remove_taint,
    })
}
