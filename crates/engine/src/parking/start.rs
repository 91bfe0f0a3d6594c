//! Puts a pod's volumes back before its sandbox or one of its containers is made. An error here must fail that call.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::{Locked, Parking};
use crate::hooks::Answer;
use crate::kernel::{Dir, blocking, mountinfo};
use crate::queue::Key;
use crate::store::lock::{self, PodLock};
use crate::store::{parked, vol_data};
use planner::model::{ApiPresence, Layout, PodRef, is_plain_name};

const START_WAIT: Duration = Duration::from_secs(5);

pub async fn run_sandbox<A: Answer>(
    parking: &Arc<Parking>,
    pod: PodRef,
    call: impl Future<Output = A>,
) -> Result<A> {
    let _start = parking
        .detached(|parking| Start::begin(parking, pod))
        .await?;
    Ok(call.await)
}

/// A container can come with no RunPodSandbox before it: in a sandbox whose start was cut off.
pub async fn before_create_container(parking: &Arc<Parking>, pod: PodRef) -> Result<()> {
    let work = |parking: Arc<Parking>| async move {
        let Some(layout) = parking.layout().await? else {
            return Ok(());
        };
        let place = layout.clone();
        let uid = pod.uid.clone();
        let parked = blocking(move || parked::going_back(&place, &uid)).await?;
        if parked.is_empty() {
            return Ok(());
        }
        let pod = parking.observer.states().cached_pod(pod);
        let mut lock = parking.lock(&pod.id.uid).await;
        parking
            .put_back(
                Locked {
                    layout: &layout,
                    pod: &pod,
                    lock: &mut lock,
                },
                &parked,
            )
            .await?;
        let sub_paths = Path::new(&pod.id.uid).join("volume-subpaths");
        let has_sub_paths = blocking(move || Dir::trusted(&layout.pods)?.has(sub_paths)).await?;
        ensure!(
            !has_sub_paths,
            "a subPath was prepared while its volume was parked; the next try finds it back"
        );
        Ok(())
    };
    parking.detached(work).await
}

/// A RunPodSandbox in flight. It holds the pod's lock.
struct Start {
    parking: Arc<Parking>,
    uid: String,
    lock: Option<PodLock>,
}

impl Start {
    async fn begin(parking: Arc<Parking>, pod: PodRef) -> Result<Option<Self>> {
        let (true, Some(layout)) = (is_plain_name(&pod.uid), parking.layout().await?) else {
            return Ok(None);
        };
        parking.observer.states().start_began(&pod.uid);
        let mut start = Self {
            parking: parking.clone(),
            uid: pod.uid.clone(),
            lock: None,
        };
        let pod = parking.observer.states().cached_pod(pod);
        let was_never_finished =
            matches!(pod.presence, ApiPresence::Listed(_)) && !pod.is_terminating();
        let run_dir = parking.settings.run_dir();
        let place = layout.clone();
        let uid = pod.id.uid.clone();
        let prepare = move || {
            let lock = match PodLock::take(&run_dir, &uid, START_WAIT) {
                Ok(lock) => Some(mark_starting(&place, lock)?),
                // The lock's record is all that tells whether a repair has unmounted a volume.
                Err(error) if !was_never_finished && lock::may_exist(&run_dir, &uid) => {
                    return Err(error);
                }
                Err(_) => None,
            };
            Ok((lock, parked::going_back(&place, &uid)?))
        };
        let (lock, parked) = blocking(prepare).await?;
        start.lock = lock;
        parking
            .put_back(
                Locked {
                    layout: &layout,
                    pod: &pod,
                    lock: &mut start.lock,
                },
                &parked,
            )
            .await?;
        let state_dir = parking.settings.state_dir.clone();
        tokio::task::spawn_blocking(move || vol_data::save(&state_dir, &layout, &pod.id.uid));
        Ok(Some(start))
    }
}

impl Drop for Start {
    fn drop(&mut self) {
        let parking = &self.parking;
        // A list that was made during the start must not be taken to show that the pod has no sandbox.
        if let Some(mut lock) = self.lock.take() {
            // Not on this thread, which is the relay's.
            parking.runtime.spawn_blocking(move || lock.mark_changed());
        }
        parking.observer.states().start_ended(&self.uid);
        parking.queue.add(Key::pod(&self.uid));
    }
}

/// Refuses a start on folders whose volumes a repair has unmounted: the pod would write to the node's disk.
fn mark_starting(layout: &Layout, mut lock: PodLock) -> io::Result<PodLock> {
    if !lock.record.bare.is_empty() {
        let mounts = mountinfo::of_volumes(layout)?;
        let pods = Dir::trusted(&layout.pods)?;
        for path in &lock.record.bare {
            let is_there = path
                .strip_prefix(&layout.pods)
                .map_or(Ok(false), |relative| pods.has(relative))?;
            if !lock.held || (is_there && !mounts.is_mount_point(path)) {
                let advice = "Restart the kubelet, which mounts it again";
                return Err(io::Error::other(format!(
                    "{path} was unmounted when this pod had finished. {advice}"
                )));
            }
        }
    }
    lock.record.bare.clear();
    lock.announce_start()?;
    // Without the record the flock still orders this start, so a full disk does not keep the pod down.
    let _ = lock.mark_changed();
    Ok(lock)
}
