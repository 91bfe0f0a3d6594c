//! Safety rule 3 on the call path: park before the kubelet can delete, put back before a pod can start.
//!
//! The guard needs neither the API server nor a worker. It also works where the janitor makes no repairs: a rename is
//! the same in every mount namespace, and a deleted file cannot be made up for later.

mod kubelet_start;
mod sealed;
mod start;
mod stop;

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow, bail};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::repair::{Attempt, PodRepairs};
use super::{Janitor, blocking};
use crate::act;
use crate::faults::{exposed, judge};
use crate::kernel::{if_present, mountinfo};
use crate::model::{Finding, Layout, MountTable, Outcome, ParkProof, Pod, Policy, Snapshot, Verdict, exposures};
use crate::observe::resolve_layout;
use crate::report::EventTarget;
use crate::store::action_log::Entry;
use crate::store::lock::PodLock;
pub use start::Start;
pub use stop::Listing;

/// Parking is one rename, so it can go ahead beside a worker that keeps the lock.
const PARK_WAIT: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Memory {
    /// The sandboxes that were stopped last, each with whether it ran until then.
    stopped: Mutex<VecDeque<(String, bool)>>,
    /// The PID of the last kubelet that was seen to start.
    kubelet: Mutex<Option<i32>>,
    sealed: Notify,
}

impl Janitor {
    /// What the operator chose, wherever the janitor runs.
    fn guard_policy(&self) -> Policy {
        self.configured.lock().clone()
    }

    /// None on a node whose kubelet has never run.
    async fn layout(&self) -> io::Result<Option<Layout>> {
        let observer = self.observer.clone();
        blocking(move || if_present(resolve_layout(&observer.settings))).await
    }

    /// `work` goes on if the caller gives up, and a panic in it fails the call.
    async fn guarding<T, F>(&self, work: impl FnOnce(Self) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.on_own_thread(work).await.unwrap_or_else(|| Err(anyhow!("its guard panicked")))
    }

    /// Parks each of the pod's volumes that is exposed now, or reports it if the policy parks nothing.
    async fn park_exposed(
        &self,
        layout: &Layout,
        pod: &Pod,
        proof: ParkProof,
        lock: &mut Option<PodLock>,
    ) -> Result<()> {
        let (mounts, policy) = (volume_mounts(layout).await?, self.guard_policy());
        let mut repairs_of_pod = PodRepairs { target: EventTarget::of(Some(pod)), findings: Vec::new() };
        for exposure in exposures(&mounts, layout, Some(&pod.id.uid)) {
            match judge(
                &policy,
                SystemTime::now(),
                None,
                exposed::parking(pod, layout, &policy, &exposure, proof.clone()),
            ) {
                finding if finding.verdict == Verdict::Due => repairs_of_pod.findings.push((finding, 1)),
                finding => self.reporter.unrepaired(&repairs_of_pod.target, &finding),
            }
        }
        first_failure(self.move_volumes(layout, pod, repairs_of_pod, lock).await)
    }

    pub(super) async fn guard_as_planned(
        &self,
        snapshot: &Snapshot,
        pod: &Pod,
        repairs_of_pod: PodRepairs,
    ) -> Vec<Attempt> {
        let mut lock = self.lock_for_parking(&pod.id.uid).await;
        if self.is_starting(&pod.id.uid, lock.as_ref())
            || lock.as_ref().is_some_and(|lock| lock.changed_since(snapshot.now))
        {
            self.alarm.ring_in(PARK_WAIT);
            return Vec::new();
        }
        self.move_volumes(&snapshot.layout, pod, repairs_of_pod, &mut lock).await
    }

    async fn move_volumes(
        &self,
        layout: &Layout,
        pod: &Pod,
        repairs_of_pod: PodRepairs,
        lock: &mut Option<PodLock>,
    ) -> Vec<Attempt> {
        if repairs_of_pod.findings.is_empty() {
            return Vec::new();
        }
        let findings: Vec<_> = repairs_of_pod.findings.iter().map(|(finding, _)| finding.clone()).collect();
        let (layout, pod, action_log, count) =
            (layout.clone(), pod.id.clone(), self.action_log.clone(), findings.len());
        let rename = move || {
            if let Err(error) = action_log.append(findings.iter().map(Entry::intent)) {
                tracing::warn!(%error, "a volume is moved without a record, since its data comes first");
            }
            let actions = findings.iter().filter_map(Finding::action);
            Ok(actions.map(|action| act::outcome(act::perform(&layout, &pod, None, action))).collect::<Vec<_>>())
        };
        let outcomes = blocking(rename).await.unwrap_or_else(|error| vec![Outcome::Failed(error.to_string()); count]);
        if let Some(lock) = lock.as_mut().filter(|lock| lock.held && outcomes.contains(&Outcome::Done)) {
            let _ = lock.mark_changed();
        }
        self.conclude(vec![repairs_of_pod], outcomes).await
    }

    async fn lock_for_parking(&self, uid: &str) -> Option<PodLock> {
        let (run_dir, uid) = (self.observer.settings.run_dir(), uid.to_owned());
        blocking(move || PodLock::take(&run_dir, &uid, PARK_WAIT)).await.ok()
    }

    /// The lock tells of a start in another process: the proxy's, or during a reload the other proxy's.
    fn is_starting(&self, uid: &str, lock: Option<&PodLock>) -> bool {
        lock.is_some_and(|lock| lock.record.starting)
            || self.observer.starting.lock().iter().any(|starting| starting == uid)
    }
}

async fn volume_mounts(layout: &Layout) -> io::Result<MountTable> {
    let layout = layout.clone();
    blocking(move || mountinfo::of_volumes(&layout)).await
}

/// The UIDs of the pods that have an exposed volume.
async fn exposed_pods(layout: &Layout) -> io::Result<Vec<String>> {
    let mounts = volume_mounts(layout).await?;
    let mut uids: Vec<_> = exposures(&mounts, layout, None).iter().map(|exposure| exposure.uid.to_owned()).collect();
    uids.dedup();
    Ok(uids)
}

fn first_failure(attempts: Vec<Attempt>) -> Result<()> {
    for attempt in attempts {
        if let Outcome::Failed(error) = attempt.outcome {
            bail!(error);
        }
    }
    Ok(())
}
