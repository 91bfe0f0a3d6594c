//! When the next pass is worth making, and which findings are worth a warning. Both follow from one plan.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use crate::model::{
    ApiPresence, Cause, Doomed, FIRST_TURN, Finding, HOUSEKEEPING, HUNG_LASTS, Known, Pod, Remedy,
    STUCK_AFTER, Snapshot, Task, TaskState, Verdict, needs_inspection_from,
};

const QUICK_POLL: Duration = Duration::from_millis(300);

/// What a pass did beside its plan.
pub struct Progress {
    /// A due repair waits for a worker or for the rate limit.
    pub is_backlogged: bool,
    /// How long ago the finding's pod was last repaired.
    pub since_last_repair: Option<Duration>,
    /// How long ago a pass first made this finding.
    pub since_first_seen: Duration,
}

pub fn is_worth_a_warning(
    now: SystemTime,
    pod: Option<&Pod>,
    finding: &Finding,
    progress: Progress,
) -> bool {
    let is_stuck = pod.is_none_or(|pod| pod.stuck_from().is_some_and(|from| from <= now));
    // After a repair or a step of teardown the kubelet needs a moment to go on.
    let is_stalled = pod.is_none_or(|pod| {
        let mut steps = pod
            .tasks
            .iter()
            .filter_map(|task| task.dead_since)
            .chain(pod.finished_since)
            .chain(pod.reported_ended());
        steps.all(|step| step + HOUSEKEEPING <= now)
            && progress
                .since_last_repair
                .is_none_or(|ago| ago >= STUCK_AFTER)
    });
    // The folder of a pod that is gone keeps nobody waiting.
    let is_awaited = pod.is_some_and(|pod| !pod.is_gone());
    match (finding.verdict, &finding.remedy) {
        (Verdict::Observed, _) => true,
        (Verdict::SwitchedOff | Verdict::OptedOut, Remedy::Act { not_before, .. }) => {
            is_stuck || *not_before <= now
        }
        // Otherwise its outcome will tell.
        (Verdict::Due, _) => is_stuck && progress.is_backlogged && is_awaited,
        // A single pass can catch the kubelet between two steps of a teardown.
        (Verdict::Waiting, _) => {
            is_stuck && is_stalled && is_awaited && progress.since_first_seen >= FIRST_TURN
        }
        // A pass during an abort sees a task on its way out, and one just after a stop sees the kubelet at work.
        _ if matches!(
            finding.cause,
            Cause::BlockedTask | Cause::DeviceClaim | Cause::BusyBlockDevice
        ) || finding.cause.is_kubelets_turn() =>
        {
            is_stuck && is_stalled
        }
        _ => is_stuck,
    }
}

/// When a repair falls due, or a pod becomes overdue, doomed or stuck.
pub fn next_change(snapshot: &Snapshot, findings: &[Finding]) -> Option<SystemTime> {
    let of_pod = |pod| {
        [
            needs_inspection_from(snapshot, pod),
            Doomed::time(pod),
            pod.stuck_from(),
        ]
    };
    let times = findings
        .iter()
        .map(not_before)
        .chain(snapshot.pods.iter().flat_map(of_pod));
    times.flatten().filter(|time| *time > snapshot.now).min()
}

/// Nothing announces that a container has died or that the kubelet has tried, so what is recent is polled.
pub fn poll_interval(snapshot: &Snapshot) -> Option<Duration> {
    let stops = snapshot
        .pods
        .iter()
        .flat_map(|pod| &pod.tasks)
        .map(|task| &task.stop);
    let stops = stops.flat_map(|stop| {
        [
            stop.asked,
            stop.asked.and_then(|asked| asked.checked_add(stop.grace)),
        ]
    });
    let times = stops
        .chain(
            snapshot
                .pods
                .iter()
                .map(|pod| needs_inspection_from(snapshot, pod)),
        )
        .flatten();
    match times
        .filter_map(|time| snapshot.now.duration_since(time).ok())
        .min()?
        .as_secs()
    {
        0..4 => Some(QUICK_POLL),
        4..30 => Some(Duration::from_secs(1)),
        _ => None,
    }
}

/// Whether every pod simply runs or has ended whole, so that time alone can bring nothing up.
pub fn is_calm(snapshot: &Snapshot, findings: &[Finding]) -> bool {
    let is_calm = |pod: &Pod| {
        let is_settled =
            |task: &Task| matches!(task.init, Known::Is(_)) && task.state != TaskState::Created;
        let runs =
            pod.has_ready_sandbox() && !pod.is_terminating() && pod.manifest_changed.is_none();
        (runs || (pod.finished_since.is_some() && pod.deadline().is_none()))
            && pod.presence != ApiPresence::Unknown
            && !pod.starting
            && pod.tasks.iter().all(is_settled)
            && needs_inspection_from(snapshot, pod).is_none()
    };
    findings.is_empty() && snapshot.api_error.is_none() && snapshot.pods.iter().all(is_calm)
}

/// Whether a stray was found so lately that it is about to be settled.
pub fn has_new_strays(snapshot: &Snapshot) -> bool {
    let mut strays = snapshot.strays.get().into_iter().flatten();
    strays.any(|stray| stray.since + snapshot.policy.patience * 2 > snapshot.now)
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
    let is_kubelets_turn = snapshot.kubelet_running
        && since_last_repair.is_some_and(|ago| ago < HOUSEKEEPING * 2)
        && findings.iter().any(|finding| {
            finding.cause.is_kubelets_turn() || finding.cause == Cause::AbsentCsiDriver
        });
    // What was found hung before a repair is taken to be so for a while yet.
    let may_be_outdated = since_last_repair.is_some_and(|ago| ago <= HUNG_LASTS)
        && findings
            .iter()
            .any(|finding| matches!(finding.cause, Cause::HungMount | Cause::HungShim));
    let poll = (is_kubelets_turn || may_be_outdated).then_some(QUICK_POLL);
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
