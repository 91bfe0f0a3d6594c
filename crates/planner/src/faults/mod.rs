//! The planner: pure functions from a snapshot to findings. It does no I/O and reads no clock. A new kind of fault is
//! one file, and one line in a list here.

mod advice;
mod block_device;
mod blocked;
pub mod chain;
mod cni;
mod csi;
pub mod diagnosis;
mod dra;
mod driver;
pub mod exposed;
mod flags;
pub mod force_deleted;
mod frozen;
mod growth;
mod hook;
mod hung_mount;
mod hung_shim;
mod kill;
mod large_list;
mod leaked;
mod lost_container;
mod lost_process;
mod netns;
mod orphaned_folder;
mod orphans;
mod pending;
mod propagated;
mod propagation;
mod read_only;
mod runtime_mounts;
pub mod schedule;
mod scratch;
mod signal;
mod stranded;
#[cfg(test)]
mod tests;
mod tree;
mod underlying_files;
mod unreadable;
mod volume_mounts;
pub mod warning;

use std::fmt::Display;
use std::time::SystemTime;

use crate::model::{
    Action, Actor, Cause, Finding, Holder, Mode, NodePath, OPT_OUT, Pod, PodRef, Policy, Remedy,
    Snapshot, Verdict,
};

/// In the order in which their actions run: a volume is parked before anything in it is unmounted.
const POD_FAULTS: [fn(&Snapshot, &Pod) -> Vec<Finding>; 22] = [
    exposed::find,
    large_list::find,
    frozen::find,
    hung_mount::find,
    hung_shim::find,
    signal::find,
    lost_process::find,
    runtime_mounts::find,
    netns::find,
    cni::find,
    dra::find,
    propagated::find,
    volume_mounts::find,
    block_device::find,
    leaked::find,
    flags::find,
    underlying_files::find,
    csi::find,
    scratch::find,
    orphaned_folder::find,
    read_only::find,
    unreadable::find,
];

const NODE_FAULTS: [fn(&Snapshot) -> Vec<Finding>; 5] = [
    orphans::find,
    stranded::find,
    growth::find,
    large_list::find_on_node,
    unreadable::find_on_node,
];

#[cfg(test)]
fn plan(snapshot: &Snapshot) -> Vec<Finding> {
    let of_pods = snapshot.pods.iter().flat_map(|pod| plan_pod(snapshot, pod));
    of_pods.chain(plan_node(snapshot)).collect()
}

/// What concerns no one pod. The snapshot must have every pod.
pub fn plan_node(snapshot: &Snapshot) -> Vec<Finding> {
    NODE_FAULTS
        .iter()
        .flat_map(|find| find(snapshot))
        .map(|finding| judge(&snapshot.policy, snapshot.now, None, finding))
        .collect()
}

pub fn plan_pod(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let mut findings: Vec<_> = POD_FAULTS
        .iter()
        .flat_map(|find| find(snapshot, pod))
        .collect();
    findings.extend(pending::find(snapshot, pod, &findings));
    chain::refine(snapshot, pod, &mut findings);
    findings
        .into_iter()
        .map(|finding| judge(&snapshot.policy, snapshot.now, Some(pod), finding))
        .collect()
}

/// Gives a finding its verdict.
pub fn judge(policy: &Policy, now: SystemTime, pod: Option<&Pod>, finding: Finding) -> Finding {
    let mode = pod.map_or(policy.mode, |pod| policy.mode_for(pod));
    let verdict = match &finding.remedy {
        Remedy::Manual { .. } => Verdict::Manual,
        // Whatever the policy has become, a running pod needs its volumes.
        Remedy::Act {
            action: Action::PutBack(_),
            ..
        } => Verdict::Due,
        Remedy::Act { action, .. } if policy.disabled.contains(&action.repair()) => {
            Verdict::SwitchedOff
        }
        Remedy::Act { action, .. }
            if pod.is_some_and(|pod| pod.opted_out) && !action.is_guard() =>
        {
            Verdict::OptedOut
        }
        Remedy::Act { action, .. } if action.least_mode() == Mode::Force && mode != Mode::Force => {
            Verdict::NeedsForce
        }
        Remedy::Act { action, .. }
            if action.needs_an_operator() && policy.actor != Actor::Operator =>
        {
            Verdict::NeedsForce
        }
        Remedy::Act { not_before, .. } if *not_before > now => Verdict::Waiting,
        // What parks in `observe` mode must also let go, or the scratch would fill the disk.
        Remedy::Act {
            action: Action::Park(..) | Action::Release(..),
            ..
        } if policy.parks() => Verdict::Due,
        Remedy::Act { .. } if policy.mode == Mode::Observe => Verdict::Observed,
        Remedy::Act { .. } => Verdict::Due,
    };
    let will_be_due =
        verdict == Verdict::Due || (verdict == Verdict::Waiting && policy.mode != Mode::Observe);
    Finding {
        verdict,
        is_automatic: will_be_due && policy.actor == Actor::Daemon,
        ..finding
    }
}

/// A finding that still lacks its remedy.
struct Fault(Finding);

impl Fault {
    fn new(pod: Option<&Pod>, cause: Cause, path: Option<&NodePath>, detail: String) -> Self {
        Self(Finding {
            pod: pod.map(|pod| pod.id.clone()),
            claim: None,
            cause,
            path: path.cloned(),
            detail,
            holders: Vec::new(),
            remedy: Remedy::Manual {
                advice: String::new(),
                command: None,
            },
            verdict: Verdict::Manual,
            is_automatic: false,
        })
    }

    fn at(pod: &Pod, cause: Cause, path: &NodePath, detail: String) -> Self {
        Self::new(Some(pod), cause, Some(path), detail)
    }

    fn held_by(mut self, holders: &[&Holder]) -> Self {
        self.0.holders = holders.iter().map(|holder| (*holder).clone()).collect();
        self.0.holders.sort_by_key(|holder| holder.pid);
        self.0.holders.dedup_by_key(|holder| holder.pid);
        if !holders.is_empty() {
            self.0.detail += &format!(", held by {}", first_few(&self.0.holders));
        }
        self
    }

    /// Names the pods that hold the repair back only because they are skipped.
    fn vetoed_by<'a>(mut self, skipped: impl IntoIterator<Item = &'a PodRef>) -> Self {
        let names = first_few(skipped);
        if !names.is_empty() {
            self.0.detail += &format!(
                "; the repair would reach {names}, which {OPT_OUT} or a skip rule protects"
            );
        }
        self
    }

    fn act(self, action: Action, not_before: SystemTime) -> Finding {
        Finding {
            remedy: Remedy::Act { action, not_before },
            ..self.0
        }
    }

    fn manual(self, advice: impl Into<String>) -> Finding {
        self.by_hand((advice.into(), None))
    }

    fn by_hand(self, (advice, command): (impl Into<String>, Option<String>)) -> Finding {
        Finding {
            remedy: Remedy::Manual {
                advice: advice.into(),
                command,
            },
            ..self.0
        }
    }
}

/// The first three, since an event holds only a kilobyte.
pub fn first_few<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    let mut items = items.into_iter();
    let first = items
        .by_ref()
        .take(3)
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(", ");
    match items.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}
