//! The costly part of a look, for pods in trouble: holders, other namespaces, and what does not answer.

use std::collections::HashSet;
use std::time::{Duration, Instant, SystemTime};

use futures_util::future::join_all;

use super::inspect::{Request, Subject};
use super::{Observer, shims};
use crate::cri::Code;
use crate::kernel::worker::Role;
use crate::model::evidence::Doomed;
use crate::model::layout::HANDED_BACK;
use crate::model::timing::{FIRST_TURN, HOUSEKEEPING, ROOTFS_TURN};
use crate::model::{Inspection, Known, Pod, Runtime, Shim, Snapshot, Task, TaskState, VolumeKind};

const INSPECTION_TIME: Duration = Duration::from_secs(8);
const WRITE_TIME: Duration = Duration::from_secs(1);
const SHIM_TIME: Duration = Duration::from_secs(2);
/// How long what was found hung is taken to be so without asking again.
pub(super) const HUNG_LASTS: Duration = Duration::from_secs(5);

/// From when the pod has something left that a healthy pod would not have. None if it has nothing.
pub fn needs_inspection_from(snapshot: &Snapshot, pod: &Pod) -> Option<SystemTime> {
    let finished = pod.finished_since.and_then(|since| {
        let trees = snapshot.volume_trees(pod);
        if trees.iter().any(|base| snapshot.mounts.children(base.id).next().is_some()) {
            return Some(since);
        }
        let has_volumes = !pod.volumes().is_empty() || !pod.parked.is_empty() || !trees.is_empty();
        let lingers = pod.is_gone() && pod.seen_folder().is_some();
        let wait = if pod.id.uid.contains(HANDED_BACK) { HOUSEKEEPING * 2 } else { HOUSEKEEPING };
        has_volumes.then_some(since + FIRST_TURN).or(lingers.then_some(pod.orphaned_since(since) + wait))
    });
    let doomed = Doomed::time(pod).filter(|_| pod.finished_since.is_none()).map(|since| since + FIRST_TURN);
    let tasks = pod.tasks.iter().flat_map(|task| {
        let is_mounted = task.rootfs.as_ref().is_some_and(|rootfs| snapshot.mounts.at(rootfs).next().is_some());
        // CRI-O keeps the rootfs of every ended container mounted.
        let is_usual = snapshot.runtime == Runtime::CriO && task.stop.asked.is_none() && !pod.is_terminating();
        let has_shm = task.shm.as_ref().is_some_and(|shm| snapshot.mounts.at(shm).next().is_some());
        [
            task.dead_since.filter(|_| has_shm && task.stop.succeeded),
            task.dead_since.filter(|_| is_mounted && !is_usual).map(|since| since + ROOTFS_TURN),
            task.stop.error.as_ref().map(|_| SystemTime::UNIX_EPOCH),
            task.stop.asked.and_then(|asked| asked.checked_add(task.stop.grace + HOUSEKEEPING)),
        ]
    });
    tasks.chain([finished, doomed]).flatten().min()
}

impl Observer {
    /// With `thorough`, every pod that has anything dead or leaving is inspected, without the usual waits.
    pub(super) async fn deepen(&self, snapshot: &mut Snapshot, thorough: bool, named: bool) {
        let is_troubled = |pod: &Pod| match needs_inspection_from(snapshot, pod) {
            Some(from) if from <= snapshot.now => true,
            _ => {
                named || (thorough && (pod.is_terminating() || pod.tasks.iter().any(|task| task.dead_since.is_some())))
            }
        };
        let troubled: Vec<_> = (0..snapshot.pods.len()).filter(|index| is_troubled(&snapshot.pods[*index])).collect();
        if troubled.is_empty() {
            return;
        }
        snapshot.terminating_users = self.terminating_users(snapshot, &troubled);
        snapshot.inspection = self.inspect(snapshot, &troubled).await;
        let pods = || troubled.iter().map(|index| &snapshot.pods[*index]);
        let (probes, disk_error, shims, kubelet_running, drivers) = tokio::join!(
            join_all(pods().map(|pod| self.probe(snapshot, pod))),
            async {
                let slot =
                    self.workers.slot(Role::Disk, "").filter(|_| pods().any(|pod| pod.is_stuck(snapshot.now)))?;
                slot.run(&snapshot.layout.pods, 1, WRITE_TIME).await.finished.pop()?
            },
            self.shims(snapshot, &troubled),
            self.is_kubelet_running(&snapshot.layout),
            async {
                let waits_for_a_driver = |pod: &Pod| {
                    let is_late = pod.finished_since.is_some_and(|since| since + HOUSEKEEPING <= snapshot.now);
                    is_late && pod.volumes().iter().any(|volume| matches!(volume.kind, VolumeKind::Csi(_)))
                };
                if pods().any(waits_for_a_driver) { self.cluster.csi_drivers().await } else { None }
            },
        );
        snapshot.health = probes.into_iter().flatten().collect();
        (snapshot.kubelet_running, snapshot.csi_drivers, snapshot.disk_error) = (kubelet_running, drivers, disk_error);
        for (pod, task, shim) in shims {
            snapshot.pods[pod].tasks[task].shim = Some(shim);
        }
    }

    async fn inspect(&self, snapshot: &Snapshot, troubled: &[usize]) -> Known<Inspection> {
        let mut request = Request { all_uids: self.memory().pods.keys().cloned().collect(), ..Request::default() };
        for pod in troubled.iter().map(|index| &snapshot.pods[*index]) {
            request.members.extend(pod.processes().iter().map(|process| (process.pid, pod.id.uid.clone())));
            let trees = snapshot.volume_trees(pod).into_iter().chain(snapshot.runtime_trees(pod));
            let aliased = snapshot.aliased_trees(pod).into_iter().map(|(copy, _)| copy);
            let of_tasks =
                pod.tasks.iter().flat_map(|task| task.names()).filter_map(|name| Some(name.to_str()?.to_owned()));
            request.subjects.push(Subject {
                uid: pod.id.uid.clone(),
                names: of_tasks
                    .chain(pod.parked.iter().map(|parked| parked.name()))
                    .chain([pod.id.uid.clone()])
                    .collect(),
                mounts: trees
                    .chain(aliased)
                    .flat_map(|base| snapshot.mounts.unmount_order(base))
                    .map(|mount| mount.id)
                    .collect(),
                pod_dirs: if pod.finished_since.is_some() { snapshot.pod_dirs(pod) } else { Vec::new() },
            });
        }
        let subject = fastrand::u64(..).to_string();
        // Many pods that stop at once each bring a look, and most inspections take milliseconds.
        let deadline = Instant::now() + INSPECTION_TIME;
        let slot = loop {
            match self.workers.slot(Role::Inspect, &subject) {
                Some(slot) => break slot,
                None if Instant::now() < deadline => tokio::time::sleep(Duration::from_millis(50)).await,
                None => return Known::Failed("every worker that searches for holders is blocked".into()),
            }
        };
        let mut replies = slot.run::<Result<Inspection, String>>(&request, 1, INSPECTION_TIME).await;
        let ended_early = || Err(replies.error.map(|error| error.to_string()).unwrap_or_default());
        let mut inspection = match replies.finished.pop().unwrap_or_else(ended_early) {
            Ok(inspection) => inspection,
            Err(error) => return Known::Failed(format!("the search for holders failed: {error}")),
        };
        for pod in inspection.holders.iter_mut().filter_map(|holder| holder.pod.as_mut()) {
            *pod = self.identify(&pod.uid).1.id;
        }
        Known::Is(inspection)
    }

    /// Each shim with the indices of its pod and task. One that is not found is never called hung.
    async fn shims(&self, snapshot: &Snapshot, troubled: &[usize]) -> Vec<(usize, usize, Shim)> {
        let is_stopping = |pod: &Pod| {
            Doomed::check(snapshot, pod).is_some() || pod.tasks.iter().any(|task| task.stop.asked.is_some())
        };
        let pods = troubled.iter().map(|index| (*index, &snapshot.pods[*index])).filter(|(_, pod)| is_stopping(pod));
        // CRI-O calls a container ended even if its hung shim has not collected the process.
        let is_unended = |task: &Task| task.state != TaskState::Ended || task.pid().is_some();
        let unended: Vec<_> = pods.filter(|(_, pod)| pod.tasks.iter().any(is_unended)).collect();
        if unended.is_empty() {
            return Vec::new();
        }
        let ids: HashSet<_> = unended.iter().flat_map(|(_, pod)| &pod.tasks).map(|task| task.id.clone()).collect();
        let found = match snapshot.runtime {
            Runtime::CriO => Vec::new(),
            _ => self.blocking(move |_| shims::find(|id| ids.contains(id))).await.unwrap_or_default(),
        };
        let tasks = unended
            .iter()
            .flat_map(|(index, pod)| pod.tasks.iter().enumerate().map(move |(task, each)| (*index, task, each)));
        let asked = tasks.filter_map(|(pod, index, task)| {
            let process = match (snapshot.runtime, task.pid()) {
                (Runtime::CriO, Some(pid)) => shims::conmon_of(pid).ok()??,
                _ => found.iter().find(|shim| shim.id == task.id)?.process.clone(),
            };
            Some(async move {
                let can_ask = snapshot.runtime == Runtime::Containerd && task.is_sandbox();
                let hung = matches!(process.state, 'T' | 't') || (can_ask && self.is_silent(&task.id).await);
                (pod, index, Shim { process, hung })
            })
        });
        join_all(asked).await
    }

    /// Only a verbose status asks the shim. Plain ones before and during it show that the runtime itself is not slow.
    async fn is_silent(&self, sandbox: &str) -> bool {
        if self.memory().silent_shims.get(sandbox).is_some_and(|found| found.elapsed() < HUNG_LASTS) {
            return true;
        }
        let is_prompt = || async { self.client.sandbox_status(sandbox, false, SHIM_TIME / 4).await.is_ok() };
        let times_out = || async {
            let status = self.client.sandbox_status(sandbox, true, SHIM_TIME).await;
            status.is_err_and(|status| status.code() == Code::DeadlineExceeded)
        };
        let meanwhile = async {
            tokio::time::sleep(SHIM_TIME / 2).await;
            is_prompt().await
        };
        let is_silent = is_prompt().await && {
            let mut times_out = std::pin::pin!(times_out());
            tokio::select! {
                _ = &mut times_out => false,
                is_prompt = meanwhile => is_prompt && times_out.await,
            }
        };
        self.memory().silent_shims.extend(is_silent.then(|| (sandbox.into(), Instant::now())));
        is_silent
    }
}
