//! What each node of the pool is to the current step.

use crate::rollout::marks::{DesiredState, Progress, Test};
use crate::rollout::plan::{Clock, Member};

/// What a node of the pool is to this step.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// A canary that is installed, tested and Ready.
    Healthy,
    /// A canary that is being installed or tested.
    Arriving,
    /// A canary that has just gone down. It is not replaced before its host has had time to say why.
    Doubtful,
    /// A canary that says nothing about the version: down for long, unfit, silent or about to go.
    Dropped,
    Candidate,
    /// It has had the version since an earlier rollout.
    Finished,
    /// It is on its way back from another trial.
    Returning,
    Unavailable,
}

/// The pool's nodes with their roles, in the sequence in which they become canaries.
pub struct Roster<'a, 'b>(pub Vec<(Role, &'b mut Member<'a>)>);

impl<'a> Roster<'a, '_> {
    pub fn count(&self, roles: &[Role]) -> usize {
        self.with(roles).count()
    }

    pub fn with(&self, roles: &[Role]) -> impl Iterator<Item = &Member<'a>> {
        let chosen = self.0.iter().filter(|(role, _)| roles.contains(role));
        chosen.map(|(_, member)| &**member)
    }

    pub fn names(&self, roles: &[Role]) -> impl Iterator<Item = &'a str> {
        self.with(roles).map(|member| member.view.name.as_str())
    }
}

pub const ACTIVE: [Role; 3] = [Role::Healthy, Role::Arriving, Role::Doubtful];
pub const CANARIES: [Role; 4] = [Role::Healthy, Role::Arriving, Role::Doubtful, Role::Dropped];
pub const OTHERS: [Role; 3] = [Role::Candidate, Role::Finished, Role::Unavailable];

/// Whether the node is on trial with this version, in this mode or a higher one.
pub fn is_on(member: &Member, trial: &DesiredState) -> bool {
    has_version(member, trial) && member.marks.mode() >= trial.mode()
}

pub fn has_version(member: &Member, trial: &DesiredState) -> bool {
    (member.marks.desired.as_ref()).is_some_and(|desired| {
        desired.trial && desired.mode().is_some() && desired.installer == trial.installer
    })
}

pub fn role(member: &Member, trial: &DesiredState, end: &DesiredState, clock: Clock) -> Role {
    let Member { view, marks, .. } = member;
    let is_stuck = marks.change.held || marks.progress() == Some(Progress::Stranded);
    if is_on(member, trial) {
        match (marks.progress(), marks.change.test) {
            _ if view.leaving || marks.has_failed() => Role::Dropped,
            _ if !view.ready && clock.is_overdue(view, view.ready_changed) => Role::Dropped,
            _ if !view.ready => Role::Doubtful,
            (Some(Progress::Waiting), _) => Role::Arriving,
            _ if is_stuck => Role::Dropped,
            (Some(Progress::Drifted), _) | (_, Some(Test::Rejected)) => Role::Dropped,
            (Some(Progress::Done), Some(Test::Passed)) => Role::Healthy,
            _ => Role::Arriving,
        }
    } else if !member.is_available() || is_stuck && marks.is_on_trial() {
        Role::Unavailable
    } else if has_version(member, trial) {
        if marks.has_failed() {
            Role::Unavailable
        } else {
            Role::Candidate
        }
    } else if marks.is_on_trial() {
        Role::Returning
    } else if marks.desired.as_ref() == Some(end) && !marks.has_failed() {
        Role::Finished
    } else if marks.is_in_the_batch() || marks.change.removing {
        Role::Unavailable
    } else {
        Role::Candidate
    }
}
