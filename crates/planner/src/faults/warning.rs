//! Which findings are worth a warning.

use std::time::{Duration, SystemTime};

use crate::model::{
    Cause, Finding, HOUSEKEEPING, Pod, Remedy, STUCK_AFTER, UNMOUNT_TRIES, Verdict,
};

/// What a reconcile did beside its plan.
pub struct Progress {
    /// A due repair waits for a worker or for the rate limit.
    pub is_backlogged: bool,
    /// How long ago the finding's pod was last repaired.
    pub since_last_repair: Option<Duration>,
    /// How long ago a reconcile first made this finding.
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
        // A single reconcile can catch the kubelet between two steps of a teardown.
        (Verdict::Waiting, _) => {
            is_stuck && is_stalled && is_awaited && progress.since_first_seen >= UNMOUNT_TRIES
        }
        // A reconcile during an abort sees a task on its way out, and one just after a stop sees the kubelet at work.
        _ if matches!(
            finding.cause,
            Cause::BlockedTask
                | Cause::BlockingProcess
                | Cause::DeviceClaim
                | Cause::BusyBlockDevice
        ) || finding.cause.awaits_kubelet() =>
        {
            is_stuck && is_stalled
        }
        _ => is_stuck,
    }
}
