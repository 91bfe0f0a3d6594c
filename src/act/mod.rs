//! The only code that changes a pod. All of it runs in a worker process, but for parking, which must not wait for
//! one, and the question to a CSI driver, which touches no path.

mod abort;
mod cgroup;
pub mod driver;
mod folders;
mod network;
pub mod parking;
mod placeholder;
mod prune;
pub mod restore;
pub mod seal;
mod unmount;

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::kernel::process::kill_exactly;
use crate::model::{Action, Layout, Outcome, PodRef};
use crate::store::lock::PodLock;

const LOCK_WAIT: Duration = Duration::from_secs(2);

#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    pub layout: Layout,
    pub run_dir: PathBuf,
    /// When the look began that these actions come from.
    pub observed: SystemTime,
    pub orders: Vec<Order>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    /// None for the node's own leftovers.
    pub pod: Option<PodRef>,
    pub actions: Vec<Action>,
}

/// Replies once for each action. One that fails does not hold back the next.
pub fn work(job: Job, reply: &mut dyn FnMut(Outcome)) {
    for order in &job.orders {
        let pod = order.pod.clone().unwrap_or_default();
        let mut lock = order.pod.as_ref().map(|pod| PodLock::take(&job.run_dir, &pod.uid, LOCK_WAIT)).transpose();
        for action in &order.actions {
            reply(match &mut lock {
                Ok(Some(lock)) if lock.record.starting || lock.changed_since(job.observed) => Outcome::Unneeded,
                Ok(Some(lock)) if !lock.held && !action.frees_a_worker() => {
                    Outcome::Failed("another repair of this pod has not ended".into())
                }
                Ok(lock) => outcome(perform(&job.layout, &pod, lock.as_mut(), action)),
                Err(error) => Outcome::Failed(error.to_string()),
            });
        }
    }
}

/// `result` says whether anything was changed.
pub fn outcome(result: io::Result<bool>) -> Outcome {
    match result {
        Ok(true) => Outcome::Done,
        Ok(false) => Outcome::Unneeded,
        Err(error) if error.kind() == ErrorKind::NotFound => Outcome::Unneeded,
        Err(error) => Outcome::Failed(error.to_string()),
    }
}

pub fn perform(layout: &Layout, pod: &PodRef, lock: Option<&mut PodLock>, action: &Action) -> io::Result<bool> {
    let uid = pod.uid.as_str();
    match action {
        Action::Park(proof, folder) => parking::park(layout, uid, folder, proof),
        Action::PutBack(parked) => parking::put_back(layout, pod, parked),
        Action::AskDriver(..) => Err(io::Error::other("a worker does not live long enough to wait for a driver")),
        Action::UnmountVolume(_, plan) => {
            lock.map(|lock| unmount::mark_bare(layout, uid, lock, plan)).transpose()?;
            unmount::run(layout, plan)
        }
        Action::UnmountRootfs(_, plan) | Action::UnmountShm(_, plan) | Action::UnmountLeaked(_, plan) => {
            unmount::run(layout, plan)
        }
        Action::Abort(_, plan) => abort::run(layout, plan),
        Action::CollapseNetns(_, path) => network::clear_netns(path, true),
        Action::RemoveNetns(_, path) => network::clear_netns(path, false),
        Action::MoveCniCache(_, path) => network::move_cache(layout, pod, path),
        Action::ReleaseLease(_, path, sandbox) => network::release_lease(path, sandbox),
        Action::Quarantine(_, relative) => folders::quarantine(layout, pod, relative),
        Action::ClearFlags(_) => folders::clear_flags(layout, uid),
        Action::HandBack(_, relative) => folders::hand_back(layout, uid, &layout.pod(uid).join(relative)),
        Action::Release(_, parked) => parking::release(layout, parked),
        Action::RestoreVolData(_, volume, content) => folders::restore_vol_data(layout, uid, volume, content),
        Action::Prune(..) => prune::run(layout, uid),
        Action::Thaw(_, cgroups) => cgroup::thaw(cgroups),
        Action::Kill(_, cgroups, shims) => cgroup::kill(cgroups, shims),
        Action::KillStrayShim(_, shim) => kill_exactly(shim),
    }
}
