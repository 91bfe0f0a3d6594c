//! Puts a pod's volumes back before its sandbox or one of its containers is made.

use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::first_failure;
use crate::cri::{Code, Status};
use crate::faults::exposed;
use crate::janitor::repair::PodRepairs;
use crate::janitor::{Janitor, blocking};
use crate::kernel::{Dir, mountinfo};
use crate::model::layout::is_plain_name;
use crate::model::{ApiPresence, Layout, Parked, Pod, PodRef};
use crate::report::EventTarget;
use crate::store::lock::{self, PodLock};
use crate::store::{parked, vol_data};

const START_WAIT: Duration = Duration::from_secs(5);

/// A RunPodSandbox in flight. It holds the pod's lock, and if no sandbox can come of it the volumes are parked again.
pub struct Start {
    janitor: Janitor,
    pod: PodRef,
    lock: Option<PodLock>,
    may_succeed: bool,
}

impl Start {
    /// A runtime may finish a sandbox whose caller has given up, so only its own refusal rules one out.
    pub async fn sending<R>(mut self, call: impl Future<Output = R>, status: fn(&R) -> Result<(), &Status>) -> R {
        self.may_succeed = true;
        let reply = call.await;
        let is_cut_off =
            |status: &Status| matches!(status.code(), Code::Cancelled | Code::DeadlineExceeded | Code::Unavailable);
        self.may_succeed = status(&reply).err().is_none_or(is_cut_off);
        reply
    }
}

impl Drop for Start {
    fn drop(&mut self) {
        // A list that was made during the start must not be taken to show that the pod has no sandbox.
        if let Some(mut lock) = self.lock.take() {
            // Not on this thread, which is the relay's.
            self.janitor.runtime.spawn_blocking(move || lock.mark_changed());
        }
        let mut starting = self.janitor.observer.starting.lock();
        let index = starting.iter().position(|uid| *uid == self.pod.uid);
        index.map(|index| starting.swap_remove(index));
        self.janitor.alarm.ring_in(Duration::from_millis(300));
        if !self.may_succeed {
            self.janitor.runtime.spawn(self.janitor.clone().park_after_failed_start(self.pod.clone()));
        }
    }
}

impl Janitor {
    pub async fn before_start(&self, pod: PodRef) -> Result<Option<Start>> {
        self.guarding(|janitor| janitor.begin_start(pod)).await
    }

    async fn begin_start(self, pod: PodRef) -> Result<Option<Start>> {
        let (true, Some(layout)) = (is_plain_name(&pod.uid), self.layout().await?) else { return Ok(None) };
        self.observer.starting.lock().push(pod.uid.clone());
        let mut start = Start { janitor: self.clone(), pod: pod.clone(), lock: None, may_succeed: false };
        let pod = self.observer.cached_pod(pod);
        let was_never_finished = matches!(pod.presence, ApiPresence::Listed(_)) && !pod.is_terminating();
        let (run_dir, place, uid) = (self.observer.settings.run_dir(), layout.clone(), pod.id.uid.clone());
        let prepare = move || {
            let lock = match PodLock::take(&run_dir, &uid, START_WAIT) {
                Ok(lock) => Some(mark_starting(&place, lock)?),
                // The lock's record is all that tells whether a repair has unmounted a volume.
                Err(error) if !was_never_finished && lock::may_exist(&run_dir, &uid) => return Err(error),
                Err(_) => None,
            };
            Ok((lock, parked::going_back(&place, &uid)?))
        };
        let (lock, parked) = blocking(prepare).await?;
        start.lock = lock;
        self.put_back(&layout, &pod, &parked, &mut start.lock).await?;
        let state_dir = self.observer.settings.state_dir.clone();
        tokio::task::spawn_blocking(move || vol_data::save(&state_dir, &layout, &pod.id.uid));
        Ok(Some(start))
    }

    /// A container can come with no RunPodSandbox before it: in a sandbox whose start was cut off, or in a pod that
    /// was parked when the kubelet started.
    pub async fn before_container(&self, pod: PodRef) -> Result<()> {
        self.guarding(|janitor| async move {
            let Some(layout) = janitor.layout().await? else { return Ok(()) };
            let (place, uid) = (layout.clone(), pod.uid.clone());
            let parked = blocking(move || parked::going_back(&place, &uid)).await?;
            if parked.is_empty() {
                return Ok(());
            }
            let (pod, mut lock) = (janitor.observer.cached_pod(pod.clone()), janitor.lock_for_parking(&pod.uid).await);
            janitor.put_back(&layout, &pod, &parked, &mut lock).await?;
            let sub_paths = Path::new(&pod.id.uid).join("volume-subpaths");
            let has_sub_paths = blocking(move || Dir::trusted(&layout.pods)?.has(sub_paths)).await?;
            ensure!(!has_sub_paths, "a subPath was prepared while its volume was parked; the next try finds it back");
            Ok(())
        })
        .await
    }

    async fn put_back(&self, layout: &Layout, pod: &Pod, parked: &[Parked], lock: &mut Option<PodLock>) -> Result<()> {
        let findings = parked.iter().map(|parked| (exposed::putting_back(pod, layout, parked), 1)).collect();
        first_failure(
            self.move_volumes(layout, pod, PodRepairs { target: EventTarget::of(Some(pod)), findings }, lock).await,
        )
    }
}

/// Refuses a start on folders whose volumes a repair has unmounted: the pod would write to the node's disk.
fn mark_starting(layout: &Layout, mut lock: PodLock) -> io::Result<PodLock> {
    if !lock.record.bare.is_empty() {
        let (mounts, pods) = (mountinfo::of_volumes(layout)?, Dir::trusted(&layout.pods)?);
        for path in &lock.record.bare {
            let is_there = path.strip_prefix(&layout.pods).map_or(Ok(false), |relative| pods.has(relative))?;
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
