//! Safety rule 3 on the call path: park before a stop returns, put back before a start. It needs neither the API
//! server nor a worker.

use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};

use super::repair::{Attempt, Errand};
use super::{Janitor, blocking};
use crate::act::{self, parking};
use crate::cri::api::{PodSandbox, PodSandboxState};
use crate::faults::{exposed, judge};
use crate::kernel::{Dir, if_present, mountinfo};
use crate::model::layout::is_plain_name;
use crate::model::{Action, Finding, Layout, Outcome, ParkProof, Pod, PodRef, Snapshot, Verdict, exposures, printable};
use crate::report::Audience;
use crate::store::journal::{self, Entry};
use crate::store::{self, lock::PodLock};

/// Parking is one rename, so it can go ahead beside a worker that keeps the lock.
const PARK_WAIT: Duration = Duration::from_millis(200);
const START_WAIT: Duration = Duration::from_secs(5);

/// A RunPodSandbox in flight. It holds the pod's lock, and unless it succeeds the volumes are parked again.
pub struct Start {
    janitor: Janitor,
    pod: PodRef,
    lock: Option<PodLock>,
    pub succeeded: bool,
}

impl Drop for Start {
    fn drop(&mut self) {
        self.lock = None;
        let mut starting = self.janitor.observer.starting.lock();
        let index = starting.iter().position(|uid| *uid == self.pod.uid);
        index.map(|index| starting.swap_remove(index));
        self.janitor.alarm.ring_in(Duration::from_millis(300));
        if !self.succeeded {
            // A pod without a sandbox may be deleted without any stop.
            let (janitor, pod) = (self.janitor.clone(), self.pod.clone());
            self.janitor.runtime.spawn(async move {
                if janitor.is_well_placed().await {
                    let _ = janitor.park_unless_running(pod, None).await;
                }
            });
        }
    }
}

impl Janitor {
    pub(super) async fn put_back_for_start(self, pod: PodRef) -> Result<Option<Start>> {
        let (true, Some(layout)) = (is_plain_name(&pod.uid), if_present(self.observer.layout())?) else {
            return Ok(None);
        };
        self.observer.starting.lock().push(pod.uid.clone());
        let mut start = Start { janitor: self.clone(), pod: pod.clone(), lock: None, succeeded: false };
        let (settings, place, uid) = (self.observer.settings.clone(), layout.clone(), pod.uid.clone());
        let prepare = move || {
            let lock = PodLock::take(&settings.run_dir(), &uid, START_WAIT)
                .ok()
                .map(|lock| begin_start(&place, lock))
                .transpose()?;
            let mut parked = store::parked::list(&place)?;
            parked.retain(|parked| parked.uid == uid && parked.put_back);
            Ok((lock, parked))
        };
        let (lock, parked) = blocking(prepare).await?;
        start.lock = lock;
        let sketch = self.observer.sketch(pod.clone());
        // Newest first, since a plugin's folder may have been parked after one of its volumes.
        let findings = parked.iter().rev().map(|parked| (exposed::putting_back(&sketch, &layout, parked), 1)).collect();
        first_failure(
            self.guard(&layout, &sketch.id, Errand { audience: Audience::of(Some(&sketch)), findings }).await,
        )?;
        let state_dir = self.observer.settings.state_dir.clone();
        tokio::task::spawn_blocking(move || store::vol_data::save(&state_dir, &layout, &pod.uid));
        Ok(Some(start))
    }

    pub(super) async fn park_after_stop(&self, sandbox: &str) -> Result<()> {
        let Some(layout) = if_present(self.observer.layout())? else { return Ok(()) };
        let remembered = self.observer.uid_of(sandbox);
        let mounts = blocking(mountinfo::own).await?;
        let exposed: BTreeSet<_> =
            exposures(&mounts, &layout, None).iter().map(|exposure| exposure.uid.to_owned()).collect();
        if exposed.is_empty() || remembered.as_ref().is_some_and(|uid| !exposed.contains(uid)) {
            return Ok(());
        }
        let listed = self.sandboxes().await?;
        let stopped = listed.iter().find(|listed| listed.id.starts_with(sandbox));
        let owner = remembered.or_else(|| Some(stopped?.metadata.clone()?.uid));
        // If nothing knows the sandbox any more, it could be any pod's that does not run.
        for uid in exposed.into_iter().filter(|uid| owner.as_ref().is_none_or(|owner| owner == uid)) {
            let named = listed
                .iter()
                .filter_map(|sandbox| sandbox.metadata.clone())
                .find(|metadata| metadata.uid == uid)
                .unwrap_or_default();
            let pod = PodRef { uid, namespace: named.namespace, name: named.name };
            self.park_unless_running(pod, stopped.map(|stopped| stopped.id.as_str())).await?;
        }
        Ok(())
    }

    async fn park_unless_running(&self, pod: PodRef, stopped: Option<&str>) -> Result<()> {
        let layout = self.observer.layout()?;
        let lock = self.lock_for_parking(&pod.uid).await;
        let mounts = blocking(mountinfo::own).await?;
        let exposed = exposures(&mounts, &layout, Some(&pod.uid));
        if exposed.is_empty() {
            return Ok(());
        }
        // Listed under the lock, so that no start can end in between.
        let runs = self.sandboxes().await?.iter().any(|sandbox| {
            let is_its = sandbox.metadata.as_ref().is_some_and(|metadata| metadata.uid == pod.uid);
            is_its && sandbox.state() == PodSandboxState::SandboxReady && Some(sandbox.id.as_str()) != stopped
        });
        if runs || self.is_starting(&pod.uid, lock.as_ref()) {
            return Ok(());
        }
        let sketch = self.observer.sketch(pod);
        let mut errand = Errand { audience: Audience::of(Some(&sketch)), findings: Vec::new() };
        for exposure in &exposed {
            let finding = exposed::parking(&sketch, &layout, exposure, ParkProof::Stopped);
            match judge(&self.policy(), SystemTime::now(), None, finding) {
                finding if finding.verdict == Verdict::Due => errand.findings.push((finding, 1)),
                finding => self.reporter.standing(&errand.audience, &finding),
            }
        }
        first_failure(self.guard_under(lock, &layout, &sketch.id, errand).await)
    }

    pub(super) async fn guard_as_planned(&self, snapshot: &Snapshot, pod: &Pod, errand: Errand) -> Vec<Attempt> {
        let lock = self.lock_for_parking(&pod.id.uid).await;
        if self.is_starting(&pod.id.uid, lock.as_ref())
            || lock.as_ref().is_some_and(|lock| lock.changed_since(snapshot.now))
        {
            self.alarm.ring_in(PARK_WAIT);
            return Vec::new();
        }
        self.guard_under(lock, &snapshot.layout, &pod.id, errand).await
    }

    async fn guard_under(&self, lock: Option<PodLock>, layout: &Layout, pod: &PodRef, errand: Errand) -> Vec<Attempt> {
        let attempts = self.guard(layout, pod, errand).await;
        if let Some(mut lock) =
            lock.filter(|lock| lock.held && attempts.iter().any(|attempt| attempt.outcome == Outcome::Done))
        {
            let _ = lock.mark_changed();
        }
        attempts
    }

    async fn guard(&self, layout: &Layout, pod: &PodRef, errand: Errand) -> Vec<Attempt> {
        if errand.findings.is_empty() {
            return Vec::new();
        }
        let findings: Vec<_> = errand.findings.iter().map(|(finding, _)| finding.clone()).collect();
        let (layout, pod, state_dir, count) =
            (layout.clone(), pod.clone(), self.observer.settings.state_dir.clone(), findings.len());
        let rename = move || {
            if let Err(error) = journal::append(&state_dir, findings.iter().map(Entry::intent)) {
                tracing::warn!(%error, "a volume is moved without a record, since its data comes first");
            }
            let perform = |finding: &Finding| match finding.action() {
                Some(Action::Park(_, folder)) => parking::park(&layout, &pod.uid, folder),
                Some(Action::PutBack(parked)) => parking::put_back(&layout, &pod, parked),
                _ => Ok(false),
            };
            Ok(findings.iter().map(perform).map(act::outcome).collect())
        };
        let outcomes = blocking(rename).await.unwrap_or_else(|error| vec![Outcome::Failed(error.to_string()); count]);
        self.conclude(vec![errand], outcomes).await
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

    async fn sandboxes(&self) -> Result<Vec<PodSandbox>> {
        let listed = self.observer.client.sandboxes().await;
        listed.map_err(|status| anyhow::anyhow!("list the sandboxes: {}", printable(status.message())))
    }
}

/// Refuses a start on folders whose volumes a repair has unmounted: the pod would write to the node's disk.
fn begin_start(layout: &Layout, mut lock: PodLock) -> io::Result<PodLock> {
    if !lock.record.bare.is_empty() {
        let (mounts, pods) = (mountinfo::own()?, Dir::trusted(layout.pods())?);
        for path in &lock.record.bare {
            let is_there = path.strip_prefix(layout.pods()).is_ok_and(|relative| pods.has(relative));
            if !lock.held || (is_there && mounts.at(path).next().is_none()) {
                let advice = "Restart the kubelet, which mounts it again";
                return Err(io::Error::other(format!("{path} was unmounted when this pod had finished. {advice}")));
            }
        }
    }
    lock.record.bare.clear();
    lock.record.starting = true;
    // Without the record the flock still orders this start, so a full disk does not keep the pod down.
    let _ = lock.mark_changed();
    Ok(lock)
}

fn first_failure(attempts: Vec<Attempt>) -> Result<()> {
    for attempt in attempts {
        if let Outcome::Failed(error) = attempt.outcome {
            bail!(error);
        }
    }
    Ok(())
}
