//! When to reconcile again, which follows from the plan.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use crate::model::{
    Cause, Finding, GraceExpired, HOUSEKEEPING, HUNG_LASTS, Pod, Remedy, Snapshot, Verdict,
    needs_inspection_from,
};

const RESYNC_INTERVAL: Duration = Duration::from_secs(30);
/// Longer than that, so that a resync queues the pod in time.
const FAR_OFF: Duration = RESYNC_INTERVAL.saturating_mul(2);
const QUICK_POLL: Duration = Duration::from_millis(300);
const URGENT_RESYNC: Duration = Duration::from_secs(5);
/// The kubelet's own retries back off as far.
const LONGEST_BACKOFF: Duration = Duration::from_secs(120);

/// None if nothing is expected of the pod, which is then left to its triggers and the resync.
///
/// `unchanged_for` is how long its stage and findings have stayed the same.
pub fn next_reconcile(
    snapshot: &Snapshot,
    pod: &Pod,
    findings: &[Finding],
    unchanged_for: Duration,
) -> Option<SystemTime> {
    let overdue_from = needs_inspection_from(snapshot, pod);
    let deadlines = findings
        .iter()
        .map(not_before)
        .chain([overdue_from, GraceExpired::time(pod), pod.stuck_from()])
        .flatten()
        .filter(|time| *time > snapshot.now);
    let is_in_trouble =
        !findings.is_empty() || overdue_from.is_some_and(|from| from <= snapshot.now);
    let quiet_for = since_last_step(snapshot, pod, overdue_from)
        .into_iter()
        .chain(is_in_trouble.then_some(unchanged_for))
        .min();
    let backoff = quiet_for.map(|quiet_for| (quiet_for / 2).clamp(QUICK_POLL, LONGEST_BACKOFF));
    let next = deadlines
        .chain(backoff.map(|wait| snapshot.now + wait))
        .min()?;
    // The resync skips a queued pod, so only one in trouble may wait in the queue for long.
    (is_in_trouble || next <= snapshot.now + FAR_OFF).then_some(next)
}

/// Nothing announces that a cgroup has emptied or that the kubelet has tried, so a pod is polled after each step.
fn since_last_step(
    snapshot: &Snapshot,
    pod: &Pod,
    overdue_from: Option<SystemTime>,
) -> Option<Duration> {
    let is_stopping = pod.is_terminating() && pod.finished_since.is_none();
    let steps = pod.tasks.iter().flat_map(|task| {
        let asked = task.stop.asked;
        let killed = asked.and_then(|asked| asked.checked_add(task.stop.grace));
        [asked, killed, task.dead_since.filter(|_| is_stopping)]
    });
    steps
        .chain([overdue_from])
        .flatten()
        .filter_map(|time| snapshot.now.duration_since(time).ok())
        .min()
}

/// `findings` are the node's own.
pub fn next_resync(snapshot: &Snapshot, findings: &[Finding]) -> SystemTime {
    let mut orphans = snapshot.orphans.get().into_iter().flatten();
    let is_settling =
        orphans.any(|orphan| orphan.since + snapshot.policy.patience * 2 > snapshot.now);
    let wait = if is_settling || snapshot.list_overflow.is_some() {
        URGENT_RESYNC
    } else {
        RESYNC_INTERVAL
    };
    findings
        .iter()
        .filter_map(not_before)
        .filter(|time| *time > snapshot.now)
        .fold(snapshot.now + wait, SystemTime::min)
}

/// A command cannot tell since when a pod has been gone. If the runtime still lists it, that may be only a moment, and
/// the kubelet's next housekeeping will remove its folder.
pub fn may_be_cleaned_up_soon(snapshot: &Snapshot, findings: &[Finding]) -> bool {
    let orphans = findings
        .iter()
        .filter(|finding| finding.cause == Cause::OrphanedFolder);
    let orphans: HashSet<_> = orphans
        .filter_map(|finding| Some(&finding.pod.as_ref()?.uid))
        .collect();
    snapshot.kubelet_running
        && snapshot
            .pods
            .iter()
            .any(|pod| !pod.tasks.is_empty() && orphans.contains(&pod.id.uid))
}

/// How long a command would have to wait for more to do. None if nothing is to be expected.
pub fn wait_for_more(
    snapshot: &Snapshot,
    findings: &[Finding],
    since_last_repair: Option<Duration>,
    now: SystemTime,
) -> Option<Duration> {
    let waiting = findings
        .iter()
        .filter(|finding| finding.verdict == Verdict::Waiting)
        .filter_map(not_before);
    // What was just cleared gives the kubelet something to do, which may leave the last step to this command.
    let awaits_kubelet = snapshot.kubelet_running
        && since_last_repair.is_some_and(|ago| ago < HOUSEKEEPING * 2)
        && findings.iter().any(|finding| {
            finding.cause.awaits_kubelet() || finding.cause == Cause::AbsentCsiDriver
        });
    // What was found hung before a repair is taken to be so for a while yet.
    let may_be_outdated = since_last_repair.is_some_and(|ago| ago <= HUNG_LASTS)
        && findings
            .iter()
            .any(|finding| matches!(finding.cause, Cause::HungMount | Cause::HungShim));
    let poll = (awaits_kubelet || may_be_outdated).then_some(QUICK_POLL);
    waiting
        .map(|time| time.duration_since(now).unwrap_or_default())
        .chain(poll)
        .min()
}

fn not_before(finding: &Finding) -> Option<SystemTime> {
    match finding.remedy {
        Remedy::Act { not_before, .. } => Some(not_before),
        Remedy::Manual { .. } => None,
    }
}
