//! Follows a stuck pod's wait to its end: from the step that its teardown is in, to what that waits for, and so on.
//!
//! The named faults are shortcuts to common ends. Where they only know a symptom, the end of the chain replaces it.

mod conditions;
mod processes;
mod walk;

use super::advice::Advice;
use super::diagnosis::Stage;
use super::{Fault, lost_container, pending};
use crate::model::{
    Action, Cause, Finding, GraceExpired, HOUSEKEEPING, Known, Pod, Service, Snapshot, Trace,
    Traced, Waiter,
};
pub(super) use conditions::unrecorded;
use walk::Links;

/// The first that applies is the chain. What the kernel shows comes before what is inferred.
const LEADS: [fn(Traced) -> Option<Chain>; 9] = [
    processes::halted_kubelet,
    processes::halted_shim,
    processes::dying,
    processes::helper,
    processes::blocked_shim,
    processes::undrained_output,
    processes::service,
    conditions::unwritable_disk,
    conditions::image_pull,
];

pub struct Chain<'a> {
    /// What waits, in a sentence without its full stop.
    pub step: String,
    links: Option<Links<'a>>,
    cause: Cause,
    advice: Advice,
}

impl<'a> Chain<'a> {
    /// None if nothing is seen to hold the pod, or its grace period lasts.
    pub fn of(snapshot: &'a Snapshot, pod: &'a Pod) -> Option<Self> {
        GraceExpired::check(snapshot, pod)?;
        conditions::kubelet_down(snapshot).or_else(|| Self::behind_the_kubelet(snapshot, pod))
    }

    fn behind_the_kubelet(snapshot: &'a Snapshot, pod: &'a Pod) -> Option<Self> {
        let traced = Traced::check(snapshot, pod);
        traced
            .and_then(|traced| LEADS.iter().find_map(|lead| lead(traced)))
            .or_else(|| conditions::api_refusal(snapshot, pod))
    }

    /// Each process in turn, with what it does.
    pub fn links(&self) -> impl Iterator<Item = (&'a Waiter, String)> {
        self.links.iter().flat_map(Links::clauses)
    }

    fn finding(self, snapshot: &Snapshot, pod: &Pod) -> Finding {
        let detail = match self.links {
            Some(links) => format!(
                "{}: {links}{}",
                self.step,
                pending::unanswered(snapshot, pod).unwrap_or_default()
            ),
            None => self.step,
        };
        Fault::new(Some(pod), self.cause, None, detail).by_hand(self.advice)
    }
}

/// What holds a runtime that does not answer. Without its lists there is no pod to begin with.
pub fn of_the_runtime(trace: &Trace) -> Option<String> {
    let mut runtimes = trace.services(Service::Runtime);
    runtimes.find_map(|runtime| {
        let wait = runtime.waits.iter().find(|wait| wait.kind.is_a_block())?;
        Some(Links::through(trace, runtime, wait).to_string())
    })
}

/// Whether a shim that does not answer is only waiting too.
pub(super) fn leads_past_the_shim(traced: Traced) -> bool {
    let leads = [processes::helper, processes::blocked_shim, processes::dying];
    processes::halted_shim(traced).is_none() && leads.iter().any(|lead| lead(traced).is_some())
}

/// Whether a trace could change what is said or done about the pod. It takes a snapshot that has none.
pub fn needs_a_trace(snapshot: &Snapshot, pod: &Pod) -> bool {
    let is_stuck = is_stuck(snapshot, pod);
    // A node can have thousands of folders of pods that are gone.
    let is_over = pod.finished_since.is_some() && (pod.is_gone() || !is_stuck);
    if is_over || GraceExpired::check(snapshot, pod).is_none() {
        return false;
    }
    super::plan_pod(snapshot, pod).iter().any(|finding| {
        finding.cause == Cause::HungShim
            || matches!(finding.action(), Some(Action::Kill(..)))
            || (is_stuck && is_a_symptom(finding))
    })
}

/// Also a pod that has left the API.
fn is_stuck(snapshot: &Snapshot, pod: &Pod) -> bool {
    GraceExpired::check(snapshot, pod).is_some()
        && pod.stuck_from().is_some_and(|from| from <= snapshot.now)
}

/// It says that something waits, but not what for.
fn is_a_symptom(finding: &Finding) -> bool {
    use Cause::*;
    matches!(
        finding.cause,
        BlockedTask
            | CniDelFails
            | RuntimeError
            | LifecycleHook
            | StillRunning
            | CsiMountLeft
            | CsiUnpublishPending
            | AwaitingRetry
            | KubeletPending
    )
}

/// Puts the end of the chain in place of the symptoms among a pod's findings.
pub(super) fn refine(snapshot: &Snapshot, pod: &Pod, findings: &mut Vec<Finding>) {
    if !is_stuck(snapshot, pod) {
        return;
    }
    if let Some(down) = conditions::kubelet_down(snapshot) {
        // The other findings stay, since their repairs need no kubelet.
        if needs_the_kubelet(snapshot, pod, findings) {
            findings.push(down.finding(snapshot, pod));
        }
        return;
    }
    let is_a_shortcut =
        |finding: &Finding| !is_a_symptom(finding) && finding.cause <= Cause::StillRunning;
    // What a repair has just freed needs a moment to end.
    let is_settling = pod
        .repaired
        .is_some_and(|(at, _)| at + HOUSEKEEPING > snapshot.now);
    if is_settling || !findings.iter().any(is_a_symptom) || findings.iter().any(is_a_shortcut) {
        return;
    }
    let chain = Chain::behind_the_kubelet(snapshot, pod);
    // A hook is a wait of the kubelet's own, which only a process that is seen to wait rules out.
    let is_in_a_hook = findings.iter().any(|it| it.cause == Cause::LifecycleHook);
    let end = match chain {
        Some(chain) if chain.links.is_some() || !is_in_a_hook => Some(chain.finding(snapshot, pod)),
        _ if is_in_a_hook => return,
        _ => lost_container::find(snapshot, pod),
    };
    match end {
        Some(end) => {
            let has_a_repair = |it: &Finding| it.action().is_some_and(|it| !it.needs_an_operator());
            findings.retain(|finding| !is_a_symptom(finding) || has_a_repair(finding));
            findings.push(end);
        }
        None => (findings.iter_mut())
            .filter(|it| matches!(it.cause, Cause::StillRunning | Cause::KubeletPending))
            .for_each(|finding| finding.detail += &how_far(snapshot, pod)),
    }
}

/// Not if only a finalizer is left, nor if the pod has left the API.
fn needs_the_kubelet(snapshot: &Snapshot, pod: &Pod, findings: &[Finding]) -> bool {
    let is_done = Stage::of(snapshot, pod) == Stage::RemovingFromApi
        && findings.iter().any(|it| it.cause == Cause::Finalizer);
    pod.is_stuck(snapshot.now) && !is_done
}

/// A further sentence, for a chain with no known end.
fn how_far(snapshot: &Snapshot, pod: &Pod) -> String {
    match &snapshot.trace {
        Known::Failed(error) => format!(". What that waits for could not be read: {error}"),
        _ if Traced::check(snapshot, pod).is_some() => {
            let unrecorded = unrecorded(pod)
                .map(|task| format!(". The runtime has not recorded that {task} has ended"));
            format!(
                "{}. The kernel shows no process, lock or disk that it waits for",
                unrecorded.unwrap_or_default()
            )
        }
        _ => String::new(),
    }
}
