//! What each pod's last reconcile found.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustix::process::{Pid, test_kill_process};

use super::PodStates;
use crate::report::publisher::Diagnosed;
use planner::faults::diagnosis::{Need, Stage, first_cause, stuck_since};
use planner::model::{Cause, Finding, FindingKey, Pod, PodRef, Snapshot, Task, Verdict};

#[derive(Clone)]
pub struct StuckPod {
    pub id: PodRef,
    pub cause: Cause,
    pub need: Need,
    /// The end of its grace period.
    pub deadline: SystemTime,
    pub diagnosed: Arc<Diagnosed>,
}

pub(super) struct LastReconcile {
    at: SystemTime,
    had_api: bool,
    stage: Stage,
    /// Each with when it was first made with this verdict.
    findings: HashMap<(FindingKey, Verdict), SystemTime>,
    unchanged_since: SystemTime,
    stuck: Option<StuckPod>,
    /// The pod's own, and those that it waits for.
    processes: Vec<Pid>,
}

impl PodStates {
    /// Returns for how long the pod's stage and findings have stayed the same.
    pub fn record(&self, snapshot: &Snapshot, pod: &Pod, findings: &[Finding]) -> Duration {
        let now = snapshot.now;
        let reconciles = &mut self.memory.lock().reconciles;
        let last = reconciles.get(&pod.id.uid);
        let with_first_sighting = |finding: &Finding| {
            let key = (finding.key(), finding.verdict);
            let first = last.and_then(|last| last.findings.get(&key).copied());
            (key, first.unwrap_or(now))
        };
        let found: HashMap<_, _> = findings.iter().map(with_first_sighting).collect();
        let stage = Stage::of(snapshot, pod);
        let unchanged_since = last
            .filter(|last| last.stage == stage && last.findings == found)
            .map_or(now, |last| last.unchanged_since);
        let stuck = stuck_since(snapshot, pod).map(|deadline| StuckPod {
            id: pod.id.clone(),
            cause: first_cause(findings).unwrap_or(Cause::KubeletPending),
            need: Need::of(pod, findings),
            deadline,
            diagnosed: Diagnosed::new(snapshot, pod, findings, deadline).into(),
        });
        // A slow resync can end after a later reconcile of this pod. A time in the future shows a clock that was set back.
        if !last.is_some_and(|last| now < last.at && last.at <= SystemTime::now()) {
            let reconcile = LastReconcile {
                at: now,
                had_api: snapshot.api_error.is_none(),
                stage,
                findings: found,
                unchanged_since,
                stuck,
                processes: processes(pod, findings),
            };
            reconciles.insert(pod.id.uid.clone(), reconcile);
        }
        now.duration_since(unchanged_since).unwrap_or_default()
    }

    /// Whether the pod's last reconcile could tell if it is stuck.
    pub fn has_a_verdict(&self, uid: &str) -> bool {
        let reconciles = &self.memory.lock().reconciles;
        reconciles.get(uid).is_some_and(|last| last.had_api)
    }

    /// For how long this finding has been made, with the same verdict.
    pub fn age_of(&self, finding: &Finding, now: SystemTime) -> Duration {
        let first_sighting = || {
            let memory = self.memory.lock();
            let last = memory.reconciles.get(&finding.pod.as_ref()?.uid)?;
            let key = (finding.key(), finding.verdict);
            last.findings.get(&key).copied()
        };
        first_sighting()
            .and_then(|first| now.duration_since(first).ok())
            .unwrap_or_default()
    }

    /// In the order of their UIDs.
    pub fn stuck_pods(&self) -> Vec<StuckPod> {
        let reconciles = &self.memory.lock().reconciles;
        let stuck = reconciles.values().filter_map(|last| last.stuck.clone());
        stuck.collect()
    }

    /// The UIDs of the pods that have lost a process since the last call, or one that they waited for.
    pub fn take_exits(&self, is_polled: impl Fn(Stage) -> bool) -> Vec<String> {
        let mut uids = Vec::new();
        let reconciles = &mut self.memory.lock().reconciles;
        for (uid, last) in reconciles
            .iter_mut()
            .filter(|(_, last)| is_polled(last.stage))
        {
            let before = last.processes.len();
            last.processes.retain(|pid| test_kill_process(*pid).is_ok());
            if last.processes.len() < before {
                uids.push(uid.clone());
            }
        }
        uids
    }
}

fn processes(pod: &Pod, findings: &[Finding]) -> Vec<Pid> {
    let inits = pod.tasks.iter().filter_map(Task::pid);
    // Those that outlive their container's first process keep the pod from being finished.
    let is_stopping = pod.is_terminating() || pod.is_stop_asked();
    let members = pod.processes().iter().filter(|_| is_stopping);
    let holders = findings.iter().flat_map(|finding| &finding.holders);
    inits
        .chain(members.map(|process| process.pid))
        .chain(holders.map(|holder| holder.pid))
        .filter_map(Pid::from_raw)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Settings;
    use planner::model::{ApiPod, ApiPresence, InitProcess, Known, Layout, Origin, Policy};

    fn states() -> PodStates {
        let folder = tempfile::tempdir().unwrap();
        PodStates::new(
            &Settings::inside(folder.path()),
            crate::observe::Caller::Command,
        )
    }

    fn at(second: u64) -> Snapshot {
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(second);
        Snapshot::new(
            now,
            Policy::default(),
            Layout::at(std::path::Path::new("/kubelet")),
        )
    }

    fn running() -> Pod {
        Pod {
            id: PodRef::unnamed("u"),
            presence: ApiPresence::Listed(ApiPod::default()),
            origin: Origin::Api,
            tasks: vec![Task::default()],
            ..Pod::default()
        }
    }

    fn deleted() -> Pod {
        let deleted = ApiPod {
            deadline: Some(SystemTime::UNIX_EPOCH),
            ..ApiPod::default()
        };
        Pod {
            presence: ApiPresence::Listed(deleted),
            ..running()
        }
    }

    #[test]
    fn a_new_stage_resets_the_backoff_and_a_late_result_does_not_count() {
        let states = states();
        states.record(&at(100), &running(), &[]);
        assert_eq!(states.record(&at(160), &running(), &[]).as_secs(), 60);
        assert_eq!(states.record(&at(170), &deleted(), &[]).as_secs(), 0);
        assert_eq!(states.stuck_pods().len(), 1);
        states.record(&at(165), &running(), &[]);
        assert_eq!(states.stuck_pods().len(), 1);
    }

    #[test]
    fn an_exit_is_reported_once() {
        let states = states();
        let mut sleep = std::process::Command::new("sleep");
        let mut child = sleep.arg("60").spawn().unwrap();
        let mut pod = running();
        pod.tasks[0].init = Known::Is(InitProcess::Present(child.id().cast_signed()));
        states.record(&at(0), &pod, &[]);
        let while_it_runs = states.take_exits(|_| true);
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_eq!(while_it_runs, [""; 0]);
        assert_eq!(states.take_exits(|_| true), ["u"]);
        assert_eq!(states.take_exits(|_| true), [""; 0]);
    }
}
