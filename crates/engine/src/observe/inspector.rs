//! The costly part of a reconcile, for pods that are overdue: who holds their mounts, what other namespaces have of them,
//! and what does not answer. Whatever could block runs in a worker.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant, SystemTime};

use futures_util::future::join_all;

use super::node::inspect::{Request, Subject};
use super::node::prober::Prober;
use super::node::reader::Reader;
use super::runtime::client::RuntimeClient;
use super::runtime::shims;
use super::scope::{Depth, Scope, Selection};
use super::state::PodStates;
use crate::kernel::{Role, Workers};
use planner::model::{
    GraceExpired, HOUSEKEEPING, Inspection, Known, Layout, Mode, Mount, Parked, Pod, PodRef, Shim,
    Snapshot, Task, VolumeKind, needs_inspection_from,
};

const INSPECTION_TIME: Duration = Duration::from_secs(8);
const WRITE_TIME: Duration = Duration::from_secs(1);

pub struct Inspector<'a> {
    pub states: &'a PodStates,
    pub runtime: &'a RuntimeClient,
    pub prober: &'a Prober,
    pub workers: &'a Workers,
    pub reader: &'a Reader,
}

impl Inspector<'_> {
    pub async fn inspect(&self, snapshot: &mut Snapshot, scope: &Scope) {
        let is_troubled = |pod: &Pod| {
            let is_ending =
                pod.is_terminating() || pod.tasks.iter().any(|task| task.dead_since.is_some());
            needs_inspection_from(snapshot, pod).is_some_and(|from| from <= snapshot.now)
                || matches!(scope.pods, Selection::Pod(_))
                // Its diagnosis must say whether a force delete is safe, even if only a finalizer is left.
                || pod.is_stuck(snapshot.now)
                || (scope.depth == Depth::Thorough && is_ending)
        };
        let troubled: Vec<_> = (0..snapshot.pods.len())
            .filter(|index| scope.covers(&snapshot.pods[*index]))
            .filter(|index| is_troubled(&snapshot.pods[*index]))
            .collect();
        if troubled.is_empty() {
            return;
        }
        snapshot.terminating_users = self.terminating_users(snapshot, &troubled);
        snapshot.skipped_pods = self.skipped_pods();
        snapshot.inspection = self.find_holders(snapshot, &troubled).await;
        let pods = || troubled.iter().map(|index| &snapshot.pods[*index]);
        let (probes, disk_error, shims, kubelet_running, drivers) = tokio::join!(
            join_all(pods().map(|pod| self.prober.probe(snapshot, pod))),
            async {
                let slot = self
                    .workers
                    .slot(Role::Disk, "")
                    .filter(|_| pods().any(|pod| pod.is_stuck(snapshot.now)))?;
                slot.run(&snapshot.layout.pods, 1, WRITE_TIME)
                    .await
                    .finished
                    .pop()?
            },
            self.shims(snapshot, &troubled),
            self.is_kubelet_running(&snapshot.layout),
            async {
                let waits_for_a_driver = |pod: &Pod| {
                    let is_late = pod
                        .finished_since
                        .is_some_and(|since| since + HOUSEKEEPING <= snapshot.now);
                    let has_csi = pod
                        .volumes()
                        .iter()
                        .any(|volume| matches!(volume.kind, VolumeKind::Csi(_)));
                    is_late
                        && (has_csi
                            || pod
                                .block_devices
                                .iter()
                                .any(|device| device.csi_driver.is_some()))
                };
                if pods().any(waits_for_a_driver) {
                    self.states.cluster.csi_drivers().await
                } else {
                    None
                }
            },
        );
        snapshot.health = probes.into_iter().flatten().collect();
        snapshot.kubelet_running = kubelet_running;
        snapshot.csi_drivers = drivers;
        snapshot.disk_error = disk_error;
        for (pod, task, shim) in shims {
            snapshot.pods[pod].tasks[task].shim = Some(shim);
        }
    }

    async fn find_holders(&self, snapshot: &Snapshot, troubled: &[usize]) -> Known<Inspection> {
        let mut request = Request {
            all_uids: self.known_uids().into_iter().collect(),
            ..Request::default()
        };
        for pod in troubled.iter().map(|index| &snapshot.pods[*index]) {
            request.members.extend(
                pod.processes()
                    .iter()
                    .map(|process| (process.pid, pod.id.uid.clone())),
            );
            let of_tasks = pod
                .tasks
                .iter()
                .flat_map(Task::names)
                .filter_map(|name| Some(name.to_str()?.to_owned()));
            request.subjects.push(Subject {
                uid: pod.id.uid.clone(),
                names: of_tasks
                    .chain(pod.parked.iter().map(Parked::name))
                    .chain([pod.id.uid.clone()])
                    .collect(),
                is_grace_expired: GraceExpired::check(snapshot, pod).is_some(),
                mounts: snapshot
                    .mounts
                    .in_trees(snapshot.all_trees(pod))
                    .iter()
                    .map(|mount| mount.id)
                    .collect(),
                pod_dirs: if pod.finished_since.is_some() {
                    snapshot.pod_dirs(pod)
                } else {
                    Vec::new()
                },
            });
        }
        let subject = fastrand::u64(..).to_string();
        // Many pods that stop at once each bring a reconcile, and most inspections take milliseconds.
        let deadline = Instant::now() + INSPECTION_TIME;
        let slot = loop {
            match self.workers.slot(Role::Inspect, &subject) {
                Some(slot) => break slot,
                None if Instant::now() < deadline => {
                    tokio::time::sleep(Duration::from_millis(50)).await
                }
                None => {
                    return Known::Failed(
                        "every worker that searches for holders is blocked".into(),
                    );
                }
            }
        };
        let mut replies = slot
            .run::<Result<Inspection, String>>(&request, 1, INSPECTION_TIME)
            .await;
        let ended_early = || {
            Err(replies
                .error
                .map(|error| error.to_string())
                .unwrap_or_default())
        };
        let mut inspection = match replies.finished.pop().unwrap_or_else(ended_early) {
            Ok(inspection) => inspection,
            Err(error) => return Known::Failed(format!("the search for holders failed: {error}")),
        };
        let of_holders = inspection.holders.iter_mut().map(|it| &mut it.pod);
        let of_namespaces = inspection.namespaces.iter_mut().map(|it| &mut it.pod);
        for pod in of_holders.chain(of_namespaces).flatten() {
            *pod = self.states.identify(&pod.uid).1.id;
        }
        Known::Is(inspection)
    }

    /// Each shim with the indices of its pod and task. One that is not found is never called hung.
    async fn shims(&self, snapshot: &Snapshot, troubled: &[usize]) -> Vec<(usize, usize, Shim)> {
        let is_stopping =
            |pod: &Pod| GraceExpired::check(snapshot, pod).is_some() || pod.is_stop_asked();
        let pods = troubled
            .iter()
            .map(|index| (*index, &snapshot.pods[*index]))
            .filter(|(_, pod)| is_stopping(pod));
        // CRI-O calls a container ended even if its hung shim has not collected the process.
        let is_unended = |task: &Task| task.is_unended() || task.pid().is_some();
        let unended: Vec<_> = pods
            .filter(|(_, pod)| pod.tasks.iter().any(is_unended))
            .collect();
        if unended.is_empty() {
            return Vec::new();
        }
        let ids: HashSet<_> = unended
            .iter()
            .flat_map(|(_, pod)| &pod.tasks)
            .map(|task| task.id.clone())
            .collect();
        let found = match snapshot.runtime.uses_conmon() {
            true => Vec::new(),
            false => self
                .reader
                .run(move || shims::find(|id| ids.contains(id)))
                .await
                .unwrap_or_default(),
        };
        let tasks = unended
            .iter()
            .flat_map(|(index, pod)| pod.tasks.iter().enumerate().map(|task| (*index, task)));
        let asked = tasks.filter_map(|(pod, (index, task))| {
            let process = match (snapshot.runtime.uses_conmon(), task.pid()) {
                (true, Some(pid)) => shims::conmon_of(pid).ok()??,
                _ => found
                    .iter()
                    .find(|shim| shim.id == task.id)?
                    .process
                    .clone(),
            };
            Some(async move {
                let can_ask = snapshot.runtime.verbose_status_asks_shim()
                    && task.is_sandbox()
                    && !is_held_up(snapshot, task);
                let hung = matches!(process.state, 'T' | 't')
                    || (can_ask && self.runtime.is_shim_silent(&task.id).await);
                (pod, index, Shim { process, hung })
            })
        });
        join_all(asked).await
    }

    async fn is_kubelet_running(&self, layout: &Layout) -> bool {
        // In k3s it is part of another program, and at its start it has no socket yet.
        let is_absent = |error: io::Error| {
            matches!(
                error.kind(),
                ErrorKind::NotFound | ErrorKind::ConnectionRefused
            )
        };
        !tokio::net::UnixStream::connect(layout.root.join("pod-resources/kubelet.sock"))
            .await
            .is_err_and(is_absent)
            || self
                .reader
                .run(|| Ok(!crate::kernel::process::named("kubelet")?.is_empty()))
                .await
                .unwrap_or(true)
    }

    fn known_uids(&self) -> BTreeSet<String> {
        let listed = self.states.cluster.listed();
        self.states.uids().into_iter().chain(listed).collect()
    }

    fn skipped_pods(&self) -> Vec<PodRef> {
        let pods = self
            .known_uids()
            .into_iter()
            .map(|uid| self.states.cached_pod(PodRef::unnamed(uid)));
        let is_leaving = |pod: &Pod| pod.is_terminating() || pod.finished_since.is_some();
        pods.filter(|pod| pod.opted_out && is_leaving(pod))
            .map(|pod| pod.id)
            .collect()
    }

    fn terminating_users(
        &self,
        snapshot: &Snapshot,
        pods: &[usize],
    ) -> HashMap<String, Option<SystemTime>> {
        let theirs = pods
            .iter()
            .flat_map(|index| snapshot.remote_mounts(&snapshot.pods[*index]));
        let devices: HashSet<_> = theirs
            .filter(|(_, mount)| mount.is_network())
            .map(|(_, mount)| mount.device)
            .collect();
        let shared = snapshot
            .mounts
            .within(&snapshot.layout.pods)
            .filter(|mount| devices.contains(&mount.device));
        let uids: HashSet<_> = shared.flat_map(Mount::pod_uids).collect();
        let users = uids
            .into_iter()
            .map(|uid| self.states.cached_pod(PodRef::unnamed(uid)));
        let leaving = users.filter(Pod::is_terminating);
        // A rule that lets one pod be forced must not cost another its writes.
        let policy = &snapshot.policy;
        let is_spared = |pod: &Pod| {
            pod.opted_out || !policy.rules.force.is_empty() && policy.mode_for(pod) == Mode::Repair
        };
        leaving
            .map(|pod| {
                (
                    pod.id.uid.clone(),
                    GraceExpired::time(&pod).filter(|_| !is_spared(&pod)),
                )
            })
            .collect()
    }
}

/// A shim answers nothing while it tries to unmount a dead task's busy rootfs, and asking would only delay that repair.
fn is_held_up(snapshot: &Snapshot, task: &Task) -> bool {
    let holders = snapshot
        .inspection
        .get()
        .into_iter()
        .flat_map(|inspection| &inspection.holders);
    let mut held = holders.filter_map(|holder| snapshot.mounts.get(holder.mount));
    task.dead_since.is_some() && held.any(|mount| task.rootfs.as_ref() == Some(&mount.point))
}
