//! The agent sees no RunPodSandbox, and the runtime lists a sandbox only once it is complete. So a pod with no ready
//! sandbox counts as starting until something rules that out.

use std::time::SystemTime;

use planner::model::{ApiPresence, LONGEST_START, Pod};

#[derive(Clone, Copy, Debug, Default)]
pub struct UnseenStart {
    /// The kubelet begins no start for a pod that is on its way out.
    terminating_since: Option<SystemTime>,
    is_ruled_out: bool,
}

impl UnseenStart {
    pub fn may_be_under_way(&mut self, pod: &Pod, now: SystemTime) -> bool {
        if !pod.is_terminating() {
            *self = Self::default();
            return !pod.has_ready_sandbox() && !pod.teardown_begun;
        }
        let since = *self
            .terminating_since
            .get_or_insert(pod.deadline().map_or(now, |deadline| deadline.min(now)));
        let is_terminal = matches!(&pod.presence, ApiPresence::Listed(api) if api.terminal);
        // The kubelet makes a pod's cgroup before it asks for a sandbox.
        let has_no_cgroup = pod.is_gone()
            && pod
                .cgroups
                .get()
                .is_some_and(|cgroups| cgroups.all.is_empty());
        self.is_ruled_out |= pod.has_ready_sandbox() || pod.teardown_begun || is_terminal;
        !self.is_ruled_out && !has_no_cgroup && now < since + LONGEST_START
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;
    use planner::model::{ApiPod, Cgroups, Known, Origin, Task};

    const NOW: SystemTime = UNIX_EPOCH;

    fn deleted(terminal: bool) -> Pod {
        let presence = ApiPresence::Listed(ApiPod {
            deadline: Some(NOW),
            terminal,
            ..ApiPod::default()
        });
        Pod {
            presence,
            origin: Origin::Api,
            ..Pod::default()
        }
    }

    #[test]
    fn a_pod_that_was_deleted_without_a_sandbox_may_still_get_one() {
        let may_start = |pod: Pod, now| UnseenStart::default().may_be_under_way(&pod, now);
        let presence = ApiPresence::Absent {
            since: NOW,
            grace: Duration::ZERO,
            left: NOW,
        };
        let gone = Pod {
            presence,
            ..deleted(false)
        };
        assert!(
            may_start(deleted(false), NOW)
                && may_start(gone.clone(), NOW)
                && may_start(Pod::default(), NOW)
        );

        assert!(!may_start(deleted(true), NOW));
        assert!(!may_start(
            Pod {
                teardown_begun: true,
                ..deleted(false)
            },
            NOW
        ));
        assert!(!may_start(
            Pod {
                cgroups: Known::Is(Cgroups::default()),
                ..gone
            },
            NOW
        ));
        assert!(!may_start(deleted(false), NOW + LONGEST_START));
    }

    #[test]
    fn one_that_ran_when_it_was_deleted_gets_none() {
        let mut start = UnseenStart::default();
        assert!(!start.may_be_under_way(
            &Pod {
                tasks: vec![Task::default()],
                ..deleted(false)
            },
            NOW
        ));
        assert!(!start.may_be_under_way(&deleted(false), NOW));
    }
}
