//! Safety rule 3. The kubelet deletes a scratch volume recursively, through any mount in it. So such a volume is
//! *parked* first: renamed out of the pod's folder, with its mounts. Only this module moves one.
//!
//! | When | File | What happens |
//! |---|---|---|
//! | A sandbox has stopped | `stop` | Its pod's exposed volumes are parked, and its small emptyDirs `seal`ed |
//! | A kubelet has started | `kubelet_start` | The exposed volumes of each pod that it may not keep are parked |
//! | The agent hears of a deletion | `deletion` | That pod's exposed volumes are parked |
//! | A sandbox or container is made | `start` | Its pod's volumes are put back |
//! | A pass finds one of those missed | [`Parking::apply`] | The same |
//! | An operator restores or uninstalls | `offline` | What the kubelet still expects is put back |
//!
//! `volume` has the renames, and `placeholder` what is left in a volume's place. Parking needs neither the API server
//! nor a worker. It also works where the janitor makes no repairs, since a rename is the same in every mount namespace.

pub mod deletion;
mod kubelet_start;
pub mod offline;
mod placeholder;
mod seal;
pub mod start;
mod stop;
#[cfg(test)]
mod tests;
mod volume;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, anyhow, bail};
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};

use crate::config::Settings;
use crate::faults::{exposed, judge};
use crate::kernel::{blocking, if_present, mountinfo};
use crate::model::{
    Action, Finding, Layout, MountTable, Outcome, ParkProof, Parked, Pod, Policy, Repair, Snapshot, Stopped, Verdict,
    exposures,
};
use crate::observe::Observer;
use crate::report::{Attempt, EventTarget, PodRepairs, Recorder};
use crate::store::{PodLock, home};
use crate::timer::SweepTimer;
pub use kubelet_start::KubeletStarts;
pub use placeholder::remove as remove_placeholders;
pub use stop::Stops;
pub use volume::release;

/// Parking is one rename, so it can go ahead beside a worker that keeps the lock.
const LOCK_WAIT: Duration = Duration::from_millis(200);
/// The kubelet tears a volume down within about this of its last call.
const FIRST_RELEASE: Duration = Duration::from_millis(100);
const LONGEST_BETWEEN_RELEASES: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Permissions {
    /// What the operator chose, wherever the janitor runs.
    pub policy: Policy,
    /// Only a janitor that can repair seals anything, since a sealed folder may get a mount that must come off.
    pub may_repair: bool,
}

/// Its work runs on the tokio runtime on which it was made, whoever calls it.
#[derive(derive_new::new)]
pub struct Parking {
    settings: Arc<Settings>,
    permissions: watch::Receiver<Permissions>,
    observer: Arc<Observer>,
    recorder: Arc<Recorder>,
    timer: Arc<SweepTimer>,
    #[new(default)]
    sealed: Notify,
    #[new(value = "Handle::current()")]
    runtime: Handle,
}

/// One pod whose volumes are about to move.
struct Locked<'a> {
    layout: &'a Layout,
    pod: &'a Pod,
    /// None if it could not be opened, which keeps no volume from being parked.
    lock: &'a mut Option<PodLock>,
}

impl Parking {
    /// Carries out a pass's findings for one pod, unless the pod has started or changed since its snapshot.
    pub async fn apply(&self, snapshot: &Snapshot, pod: &Pod, repairs: PodRepairs) -> Vec<Attempt> {
        let mut lock = self.lock(&pod.id.uid).await;
        if self.is_starting(&pod.id.uid, &lock) || lock.as_ref().is_some_and(|lock| lock.changed_since(snapshot.now)) {
            self.timer.sweep_within(LOCK_WAIT);
            return Vec::new();
        }
        self.move_volumes(Locked { layout: &snapshot.layout, pod, lock: &mut lock }, repairs).await
    }

    /// Hands each sealed emptyDir to the kubelet after its teardown, beginning with what an earlier process has left.
    pub async fn release_sealed_for_ever(self: Arc<Self>) {
        let mut last_sealed = Instant::now();
        loop {
            let any_left = match self.layout().await {
                Ok(Some(layout)) => blocking(move || seal::release_all(&layout)).await.unwrap_or(true),
                unread => unread.is_err(),
            };
            let wait = match any_left {
                true => (last_sealed.elapsed() / 4).clamp(FIRST_RELEASE, LONGEST_BETWEEN_RELEASES),
                false => Duration::MAX,
            };
            if tokio::time::timeout(wait, self.sealed.notified()).await.is_ok() {
                last_sealed = Instant::now();
            }
        }
    }

    /// Parks each of the pod's volumes that is exposed now, or reports it if the policy parks nothing.
    async fn park(&self, locked @ Locked { layout, pod, .. }: Locked<'_>, proof: ParkProof) -> Result<()> {
        let (mounts, policy) = (volume_mounts(layout, Some(&pod.id.uid)).await?, self.policy());
        let mut due = Vec::new();
        for exposure in exposures(&mounts, layout, Some(&pod.id.uid)) {
            let finding = exposed::parking(pod, layout, &policy, &exposure, proof.clone());
            match judge(&policy, SystemTime::now(), None, finding) {
                finding if finding.verdict == Verdict::Due => due.push(finding),
                finding => self.recorder.unrepaired(&EventTarget::of(Some(pod)), &finding),
            }
        }
        self.move_or_fail(locked, due).await
    }

    async fn put_back(&self, locked @ Locked { layout, pod, .. }: Locked<'_>, parked: &[Parked]) -> Result<()> {
        self.move_or_fail(locked, parked.iter().map(|parked| exposed::putting_back(pod, layout, parked)).collect())
            .await
    }

    /// What cannot be sealed is no worse off than without the janitor, so a failure fails no call.
    async fn seal(&self, layout: &Layout, stopped: Stopped) {
        let Permissions { policy, may_repair } = self.permissions.borrow().clone();
        if !may_repair || !policy.parks() || policy.disabled.contains(&Repair::Folders) {
            return;
        }
        let layout = layout.clone();
        match blocking(move || seal::seal(&layout, &stopped)).await {
            Ok(false) => return,
            Ok(true) => {}
            Err(error) => tracing::warn!(%error, "an emptyDir was not sealed"),
        }
        self.sealed.notify_one();
    }

    async fn move_or_fail(&self, locked: Locked<'_>, findings: Vec<Finding>) -> Result<()> {
        let findings = findings.into_iter().map(|finding| (finding, 1)).collect();
        let repairs = PodRepairs { target: EventTarget::of(Some(locked.pod)), findings };
        for attempt in self.move_volumes(locked, repairs).await {
            if let Outcome::Failed(error) = attempt.outcome {
                bail!(error);
            }
        }
        Ok(())
    }

    async fn move_volumes(&self, Locked { layout, pod, lock }: Locked<'_>, repairs: PodRepairs) -> Vec<Attempt> {
        let actions: Vec<_> = repairs.actions().cloned().collect();
        if actions.is_empty() {
            return Vec::new();
        }
        let (layout, pod, count, repairs) = (layout.clone(), pod.id.clone(), actions.len(), vec![repairs]);
        if let Err(error) = self.recorder.begin(&repairs).await {
            tracing::warn!(%error, "a volume is moved without a record, since its data comes first");
        }
        let perform = move |action: &Action| match action {
            Action::Park(proof, folder) => volume::park(&layout, folder, proof),
            Action::PutBack(parked) => volume::put_back(&layout, &pod, parked),
            _ => Err(io::Error::other("this is no parking")),
        };
        let outcomes = blocking(move || Ok(actions.iter().map(|action| perform(action).into()).collect())).await;
        let outcomes: Vec<_> = outcomes.unwrap_or_else(|error| vec![Outcome::Failed(error.to_string()); count]);
        if let Some(lock) = lock.as_mut().filter(|lock| lock.held && outcomes.contains(&Outcome::Done)) {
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
        self.runtime.spawn(work(self.clone())).await.unwrap_or_else(|_| Err(anyhow!("its guard panicked")))
    }

    fn policy(&self) -> Policy {
        self.permissions.borrow().policy.clone()
    }

    /// None on a node whose kubelet has never run.
    async fn layout(&self) -> io::Result<Option<Layout>> {
        let root = self.settings.kubelet_root.clone();
        blocking(move || if_present(home::layout(&root))).await
    }

    async fn lock(&self, uid: &str) -> Option<PodLock> {
        let (run_dir, uid) = (self.settings.run_dir(), uid.to_owned());
        blocking(move || PodLock::take(&run_dir, &uid, LOCK_WAIT)).await.ok()
    }

    /// The lock tells of a start in another process: the proxy's, or during a reload the other proxy's.
    fn is_starting(&self, uid: &str, lock: &Option<PodLock>) -> bool {
        lock.as_ref().is_some_and(|lock| lock.record.starting) || self.observer.cache().is_starting(uid)
    }
}

/// Of one pod, or of all.
async fn volume_mounts(layout: &Layout, only: Option<&str>) -> io::Result<MountTable> {
    let (layout, folder) = (layout.clone(), only.map(|uid| layout.pod(uid)));
    blocking(move || folder.map_or_else(|| mountinfo::of_volumes(&layout), |it| mountinfo::of_folders(&layout, &[&it])))
        .await
}

/// The UIDs of the pods that have an exposed volume.
async fn exposed_pods(layout: &Layout, only: Option<&str>) -> io::Result<Vec<String>> {
    let mounts = volume_mounts(layout, only).await?;
    let mut uids: Vec<_> = exposures(&mounts, layout, only).iter().map(|exposure| exposure.uid.to_owned()).collect();
    uids.dedup();
    Ok(uids)
}
