//! Carries out every repair but parking: unmounts, moves, thaws and kills. It deletes no data.
//!
//! All of it runs in a worker process, except the calls to a CSI driver and to the runtime, which touch no path.

mod abort;
mod cgroup;
pub mod collect;
pub mod driver;
mod folders;
mod network;
mod prune;
mod unmount;

use std::io;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::kernel::process::kill_exactly;
use crate::parking;
use crate::store::{PodLock, moves};
use planner::model::{Action, KillPlan, Layout, Outcome, PodRef};

const LOCK_WAIT: Duration = Duration::from_secs(2);

#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    pub layout: Layout,
    pub run_dir: PathBuf,
    /// When the reconcile began that these actions come from.
    pub observed: SystemTime,
    pub pods: Vec<PodActions>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PodActions {
    /// None for the node's own leftovers.
    pub pod: Option<PodRef>,
    pub actions: Vec<Action>,
}

/// Replies once for each action. One that fails does not hold back the next.
pub fn work(job: Job, reply: &mut dyn FnMut(Outcome)) {
    for planned in &job.pods {
        let pod = planned.pod.clone().unwrap_or_default();
        let mut lock = planned
            .pod
            .as_ref()
            .map(|pod| PodLock::take(&job.run_dir, &pod.uid, LOCK_WAIT))
            .transpose();
        for action in &planned.actions {
            reply(match &mut lock {
                Ok(Some(lock)) if lock.is_starting || lock.changed_since(job.observed) => {
                    Outcome::Unneeded
                }
                Ok(Some(lock)) if !lock.held && !action.frees_a_worker() => {
                    Outcome::Failed("another repair of this pod has not ended".into())
                }
                Ok(lock) => perform(&job.layout, &pod, lock.as_mut(), action).into(),
                Err(error) => Outcome::Failed(error.to_string()),
            });
        }
    }
}

fn perform(
    layout: &Layout,
    pod: &PodRef,
    lock: Option<&mut PodLock>,
    action: &Action,
) -> io::Result<bool> {
    let uid = pod.uid.as_str();
    if action.uid().is_some_and(|proven| proven != uid) {
        return Err(io::Error::other("its proof is about another pod"));
    }
    match action {
        Action::Park(..) | Action::PutBack(_) | Action::AskDriver(..) | Action::Collect(_) => {
            Err(io::Error::other("no work for a worker"))
        }
        Action::UnmountVolume(_, plan) => {
            if let Some(lock) = lock {
                unmount::mark_bare(layout, uid, lock, plan)?;
            }
            unmount::run(layout, uid, plan)
        }
        Action::UnmountRootfs(_, plan)
        | Action::UnmountShm(_, plan)
        | Action::UnmountLeaked(_, plan)
        | Action::UnmountPropagated(_, plan) => unmount::run(layout, uid, plan),
        Action::Abort(_, plan) => abort::run(layout, plan),
        Action::CollapseNetns(_, path) => network::clear_netns(path, network::Keep::Namespace),
        Action::RemoveNetns(_, path) => network::clear_netns(path, network::Keep::Nothing),
        Action::MoveCniCache(_, path, id) => network::move_cache(layout, pod, path, id),
        Action::ReleaseLease(_, path, sandbox) => network::release_lease(path, sandbox),
        Action::Quarantine(_, relative, id) => folders::quarantine(layout, pod, relative, id),
        Action::ClearFlags(_) => folders::clear_flags(layout, uid),
        Action::HandBack(_, relative) => {
            moves::hand_back(layout, uid, &layout.pod(uid).join(relative))
        }
        Action::Release(_, parked) => parking::release(layout, parked),
        Action::RestoreVolData(_, volume, content) => {
            folders::restore_vol_data(layout, uid, volume, content)
        }
        Action::Prune(..) => prune::run(layout, uid),
        Action::Thaw(_, cgroups) => cgroup::thaw(cgroups),
        Action::Kill(_, plan) => cgroup::kill(plan),
        Action::EndHook(_, cgroups) => cgroup::kill(&KillPlan {
            cgroups: cgroups.clone(),
            ..KillPlan::default()
        }),
        Action::KillUnstarted(_, processes) => cgroup::kill_unstarted(processes),
        Action::KillOrphanedShim(_, shim) => kill_exactly(shim),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use planner::model::Gone;
    use planner::model::{ApiPresence, Cgroups, Finished, Known, Origin, Pod, Snapshot};

    #[test]
    fn a_proof_allows_nothing_on_another_pod() {
        let root = tempfile::tempdir().unwrap();
        let snapshot = Snapshot::new(
            SystemTime::now(),
            Default::default(),
            Layout::at(root.path()),
        );
        let pod = |uid: &str| Pod {
            id: PodRef::unnamed(uid),
            presence: ApiPresence::Absent {
                since: snapshot.now,
                grace: Duration::ZERO,
                left: snapshot.now,
            },
            origin: Origin::Api,
            cgroups: Known::Is(Cgroups::default()),
            ..Pod::default()
        };
        let action = Action::Prune(
            Finished::check(&snapshot, &pod("a")).unwrap(),
            Gone::check(&pod("a")).unwrap(),
        );
        for (uid, stays) in [("b", true), ("a", false)] {
            std::fs::create_dir_all(snapshot.layout.pod(uid)).unwrap();
            assert_eq!(
                perform(&snapshot.layout, &pod(uid).id, None, &action).is_err(),
                stays
            );
            assert_eq!(snapshot.layout.pod(uid).exists(), stays);
        }
    }
}
