//! Turns what a reconcile has done into lines for the operator and events for the cluster.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::cluster::{Notice, Reason};
use super::compare::Comparison;
use super::marks::{Goal, Marks, Test};
use super::node::NodeView;
use super::node_status::{NodeStatus, needs_attention, progress};
use super::plan::{Plan, StepStatus};
use super::state::{Phase, State};

/// A zone that goes down makes one event, and not one for each node.
const NAME_NODES_EVERY: Duration = Duration::from_secs(30);

/// A watch that is made again, or one request that fails, is no stall.
pub const STALLED_AFTER: Duration = Duration::from_secs(30);

/// What the operator is told along the way.
pub enum Update<'a> {
    Stage(StepStatus),
    Node(&'a str, &'a str),
    Soaking {
        elapsed: Duration,
        of: Duration,
        comparison: &'a Comparison,
    },
    Compared(&'a Comparison),
    Note(&'a str),
}

pub type Listener<'a> = &'a dyn Fn(Update);

struct Trouble {
    text: String,
    since: Instant,
    is_announced: bool,
}

pub struct Narrator<'a> {
    listener: Listener<'a>,
    step: Option<(String, usize)>,
    trouble: Option<Trouble>,
    named: BTreeSet<String>,
    named_at: Option<Instant>,
    /// The events that are still to be written.
    pub notices: Vec<Notice>,
}

impl<'a> Narrator<'a> {
    pub fn new(listener: Listener<'a>) -> Self {
        Self {
            listener,
            step: None,
            trouble: None,
            named: BTreeSet::new(),
            named_at: None,
            notices: Vec::new(),
        }
    }

    pub fn note(&self, text: &str) {
        (self.listener)(Update::Note(text));
    }

    pub fn node(&self, name: &str, news: &str) {
        (self.listener)(Update::Node(name, news));
    }

    fn announce(&mut self, reason: Reason, message: String) {
        self.note(&message);
        self.notices.push(Notice { reason, message });
    }

    /// Logs each new trouble, and returns for how long there has been some.
    pub fn trouble(&mut self, text: Option<&str>) -> Option<Duration> {
        let Some(text) = text else {
            self.trouble = None;
            return None;
        };
        let trouble = self.trouble.get_or_insert_with(|| Trouble {
            text: String::new(),
            since: Instant::now(),
            is_announced: false,
        });
        let lasted = trouble.since.elapsed();
        let is_new = std::mem::replace(&mut trouble.text, text.into()) != text;
        if lasted >= STALLED_AFTER && !std::mem::replace(&mut trouble.is_announced, true) {
            self.announce(
                Reason::RolloutStalled,
                format!("The rollout stands still: {text}"),
            );
        } else if is_new {
            self.note(&format!("Trying again soon: {text}"));
        }
        Some(lasted)
    }

    pub fn planned(&mut self, old: Option<&State>, plan: &Plan) {
        let Some(state) = &plan.state else {
            return;
        };
        let old_place = old.map(|old| (old.phase, old.stage, &old.spec.image));
        let has_moved = old_place != Some((state.phase, state.stage, &state.spec.image));
        let is_judged =
            old.is_some_and(|old| old.comparison != state.comparison || old.baseline.is_some());
        if let Some(comparison) = state.comparison.as_ref().filter(|_| has_moved && is_judged) {
            (self.listener)(Update::Compared(comparison));
        }
        if let Some(step) = plan.step {
            let identity = Some((state.spec.installer(), step.number));
            if std::mem::replace(&mut self.step, identity) != self.step {
                (self.listener)(Update::Stage(step));
            }
        }
        if old.map(|old| old.phase) != Some(state.phase) {
            if state.phase.has_failed() {
                self.step = None;
                self.announce(Reason::RolloutFailed, state.summary());
            } else if state.phase != Phase::Paused {
                self.announce(Reason::RolloutProgressing, state.summary());
            }
        }
        let began = state.baseline.as_ref().and_then(|it| it.soak_began);
        if let Some((began, comparison)) = began.zip(state.comparison.as_ref()) {
            (self.listener)(Update::Soaking {
                elapsed: Timestamp::now().duration_since(began).unsigned_abs(),
                of: Duration::from_secs(state.spec.soak_seconds),
                comparison,
            });
        }
    }

    pub fn wrote(&self, old: &NodeView, new: &Marks) {
        let was = &old.marks;
        let is_restored = was.is_on_trial() && new.desired == was.before && was.mode().is_none()
            || was.is_on_trial() && new.desired.is_none();
        let news = match &new.desired {
            None if was.goal() == Some(&Goal::Uninstall) => "uninstalled",
            _ if is_restored => "as it was before",
            _ if new.change.attempt > was.change.attempt => "is installed again",
            _ if new.change.test == Some(Test::Passed) && was.change.test != new.change.test => {
                "a test pod started and went away"
            }
            Some(desired) if was.desired.is_none() && !desired.trial => "gets the pool's version",
            _ => return,
        };
        self.node(&old.name, news);
    }

    pub fn lowered(&mut self, nodes: usize) {
        if nodes > 0 {
            self.announce(
                Reason::ModeLowered,
                format!("Lowered the mode on {nodes} nodes"),
            );
        }
    }

    /// Names each node once for as long as it needs attention.
    pub fn name_nodes<'n>(&mut self, nodes: impl Iterator<Item = &'n NodeView>) {
        let troubled: Vec<_> = nodes.filter(|it| needs_attention(progress(it))).collect();
        self.named
            .retain(|name| troubled.iter().any(|node| node.name == *name));
        if self
            .named_at
            .is_some_and(|at| at.elapsed() < NAME_NODES_EVERY)
        {
            return;
        }
        let new = troubled
            .into_iter()
            .filter(|it| self.named.insert(it.name.clone()));
        let lines: Vec<_> = new.map(|node| NodeStatus::of(node).line()).collect();
        if !lines.is_empty() {
            self.named_at = Some(Instant::now());
            let message = format!("Going on without these nodes. {}", lines.join("; "));
            self.announce(Reason::NodesNotConverged, message);
        }
    }
}
