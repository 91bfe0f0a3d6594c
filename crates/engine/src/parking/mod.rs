//! Safety rule 3. The kubelet deletes a scratch volume recursively, through any mount in it. So such a volume is
//! *parked* first: renamed out of the pod's folder, with its mounts. Only this module parks one.
//!
//! | When | File | What happens |
//! |---|---|---|
//! | The gate holds the kubelet's delete | `delete` | That volume is parked for good |
//! | The proxy has stopped a sandbox | `stop` | Its pod's exposed volumes are parked |
//! | The proxy makes a sandbox or container | `start` | What a stop has parked is put back |
//! | A reconcile finds one of those missed | [`Parking::apply`] | The same |
//! | An operator restores or uninstalls | `offline` | What the kubelet still expects is put back |
//!
//! `volume` has the renames, and `placeholder` what is left in a volume's place. Parking needs neither the API server
//! nor a worker. It also works where the janitor makes no repairs, since a rename is the same in every mount namespace.

mod delete;
pub mod offline;
mod placeholder;
mod start;
mod stop;
#[cfg(test)]
mod tests;
mod volume;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow, bail};
use tokio::runtime::Handle;
use tokio::sync::watch;

use crate::config::Settings;
use crate::hooks::{Answer, VolumeHooks};
use crate::kernel::{Dir, blocking, if_present, mountinfo};
use crate::observe::Observer;
use crate::queue::{Key, WorkQueue};
use crate::report::{Attempt, EventTarget, PodRepairs, Recorder};
use crate::store::{PodLock, dirs, gate, markers};
pub use delete::at_delete;
pub use placeholder::remove_old as remove_old_placeholders;
use planner::faults::{exposed, judge};
use planner::model::{
    Action, Exposure, Finding, Layout, MountTable, Outcome, ParkProof, ParkTime, Parked, Pod,
    PodRef, Policy, Snapshot, Verdict, exposures,
};
pub use volume::release;

/// Parking is one rename, so it can go ahead beside a worker that keeps the lock.
const LOCK_WAIT: Duration = Duration::from_millis(200);

/// Its work runs on the tokio runtime on which it was made, whoever calls it.
#[derive(derive_new::new)]
pub struct Parking {
    settings: Arc<Settings>,
    /// As the operator chose it, wherever the janitor runs.
    policy: watch::Receiver<Policy>,
    observer: Arc<Observer>,
    recorder: Arc<Recorder>,
    queue: Arc<WorkQueue>,
    #[new(value = "Handle::current()")]
    runtime: Handle,
}

impl VolumeHooks for Arc<Parking> {
    async fn run_sandbox<A: Answer>(
        &self,
        pod: PodRef,
        call: impl Future<Output = A> + Send,
    ) -> Result<A> {
        start::run_sandbox(self, pod, call).await
    }

    async fn before_create_container(&self, pod: PodRef) -> Result<()> {
        start::before_create_container(self, pod).await
    }

    async fn stop_sandbox<A: Answer>(
        &self,
        id: &str,
        call: impl Future<Output = A> + Send,
    ) -> Result<A> {
        stop::stop_sandbox(self, id, call).await
    }
}

/// One pod whose volumes are about to move.
struct Locked<'a> {
    layout: &'a Layout,
    pod: &'a Pod,
    /// None if it could not be opened, which keeps no volume from being parked.
    lock: &'a mut Option<PodLock>,
}

impl Parking {
    /// Carries out a reconcile's findings for one pod, unless the pod has started or changed since its snapshot.
    pub async fn apply(&self, snapshot: &Snapshot, pod: &Pod, repairs: PodRepairs) -> Vec<Attempt> {
        let mut lock = self.lock(&pod.id.uid).await;
        if self.is_starting(&pod.id.uid, &lock)
            || lock
                .as_ref()
                .is_some_and(|lock| lock.changed_since(snapshot.now))
        {
            self.queue.add_after(Key::pod(&pod.id.uid), LOCK_WAIT);
            return Vec::new();
        }
        self.move_volumes(
            Locked {
                layout: &snapshot.layout,
                pod,
                lock: &mut lock,
            },
            repairs,
        )
        .await
    }

    /// Parks each of the pod's volumes that is exposed now, or reports it if the policy parks nothing.
    async fn park(
        &self,
        locked @ Locked { layout, pod, .. }: Locked<'_>,
        proof: ParkProof,
    ) -> Result<()> {
        let mounts = volume_mounts(layout, Some(&pod.id.uid)).await?;
        let policy = self.policy();
        let mut due = Vec::new();
        for exposure in exposures(&mounts, layout, Some(&pod.id.uid)) {
            let time = park_time(layout, &self.settings.run_dir(), &exposure)?;
            let finding = exposed::parking(pod, layout, &policy, &exposure, proof.clone(), time);
            match judge(&policy, SystemTime::now(), None, finding) {
                finding if finding.verdict == Verdict::Due => due.push(finding),
                finding => self
                    .recorder
                    .unrepaired(&EventTarget::of(Some(pod)), &finding),
            }
        }
        self.move_or_fail(locked, due).await
    }

    async fn put_back(
        &self,
        locked @ Locked { layout, pod, .. }: Locked<'_>,
        parked: &[Parked],
    ) -> Result<()> {
        self.move_or_fail(
            locked,
            parked
                .iter()
                .map(|parked| exposed::putting_back(pod, layout, parked))
                .collect(),
        )
        .await
    }

    async fn move_or_fail(&self, locked: Locked<'_>, findings: Vec<Finding>) -> Result<()> {
        let findings = findings.into_iter().map(|finding| (finding, 1)).collect();
        let repairs = PodRepairs {
            target: EventTarget::of(Some(locked.pod)),
            findings,
        };
        for attempt in self.move_volumes(locked, repairs).await {
            if let Outcome::Failed(error) = attempt.outcome {
                bail!(error);
            }
        }
        Ok(())
    }

    async fn move_volumes(
        &self,
        Locked { layout, pod, lock }: Locked<'_>,
        repairs: PodRepairs,
    ) -> Vec<Attempt> {
        let actions: Vec<_> = repairs.actions().cloned().collect();
        if actions.is_empty() {
            return Vec::new();
        }
        let layout = layout.clone();
        let pod = pod.id.clone();
        let count = actions.len();
        let repairs = vec![repairs];
        if let Err(error) = self.recorder.begin(&repairs).await {
            tracing::warn!(%error, "a volume is moved without a record, since its data comes first");
        }
        let perform = move |action: &Action| match action {
            Action::Park(proof, folder, _) => volume::park(&layout, folder, proof),
            Action::PutBack(parked) => volume::put_back(&layout, &pod, parked),
            _ => Err(io::Error::other("this is no parking")),
        };
        let outcomes = blocking(move || {
            Ok(actions
                .iter()
                .map(|action| perform(action).into())
                .collect())
        })
        .await;
        let outcomes: Vec<_> =
            outcomes.unwrap_or_else(|error| vec![Outcome::Failed(error.to_string()); count]);
        if let Some(lock) = lock
            .as_mut()
            .filter(|lock| lock.held && outcomes.contains(&Outcome::Done))
        {
            let _ = lock.mark_changed();
        }
        self.recorder.end(repairs, outcomes).await
    }

    /// `work` goes on if the caller gives up, since it must not be dropped between a rename and its record.
    async fn detached<T, F>(self: &Arc<Self>, work: impl FnOnce(Arc<Self>) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.runtime
            .spawn(work(self.clone()))
            .await
            .unwrap_or_else(|_| Err(anyhow!("its guard panicked")))
    }

    fn policy(&self) -> Policy {
        self.policy.borrow().clone()
    }

    /// None on a node whose kubelet has never run.
    async fn layout(&self) -> io::Result<Option<Layout>> {
        let root = self.settings.kubelet_root.clone();
        blocking(move || if_present(dirs::layout(&root))).await
    }

    async fn lock(&self, uid: &str) -> Option<PodLock> {
        let run_dir = self.settings.run_dir();
        let uid = uid.to_owned();
        blocking(move || PodLock::take(&run_dir, &uid, LOCK_WAIT))
            .await
            .ok()
    }

    /// The lock tells of a start in another process: the proxy's, or during a reload the other proxy's.
    fn is_starting(&self, uid: &str, lock: &Option<PodLock>) -> bool {
        lock.as_ref().is_some_and(|lock| lock.is_starting)
            || self.observer.states().is_starting(uid)
    }
}

fn park_time(layout: &Layout, run_dir: &Path, exposure: &Exposure) -> io::Result<ParkTime> {
    let pod = Dir::trusted(layout.pod(exposure.uid))?;
    let markers_gone = exposure
        .volumes
        .iter()
        .filter_map(|volume| markers::gone_since_of(&pod, volume).transpose());
    Ok(ParkTime::of(
        markers_gone.collect::<io::Result<Vec<_>>>()?,
        gate::armed_since(run_dir),
    ))
}

/// Of one pod, or of all.
async fn volume_mounts(layout: &Layout, only: Option<&str>) -> io::Result<MountTable> {
    let layout = layout.clone();
    let folder = only.map(|uid| layout.pod(uid));
    blocking(move || {
        folder.map_or_else(
            || mountinfo::of_volumes(&layout),
            |it| mountinfo::of_folders(&layout, &[&it]),
        )
    })
    .await
}

/// The UIDs of the pods that have an exposed volume.
async fn exposed_pods(layout: &Layout, only: Option<&str>) -> io::Result<Vec<String>> {
    let mounts = volume_mounts(layout, only).await?;
    let mut uids: Vec<_> = exposures(&mounts, layout, only)
        .iter()
        .map(|exposure| exposure.uid.to_owned())
        .collect();
    uids.dedup();
    Ok(uids)
}
