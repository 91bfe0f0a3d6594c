//! Parks a pod's volumes before a successful StopPodSandbox returns. An error here must fail that call.
//!
//! It needs nothing of the kernel but a rename, so it also guards a node that can have no gate.

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Result, anyhow, bail};

use super::{Locked, Parking, exposed_pods};
use crate::cri::Status;
use crate::cri::api::{PodSandbox, PodSandboxState};
use crate::hooks::Answer;
use crate::kernel::{blocking, mountinfo};
use crate::store::dirs;
use planner::model::{
    Layout, ParkProof, Pod, PodRef, Stopped, Task, TaskState, exposures, printable,
};

const LISTS: usize = 3;

struct Listing {
    asked: SystemTime,
    sandboxes: Vec<PodSandbox>,
}

pub async fn stop_sandbox<A: Answer>(
    parking: &Arc<Parking>,
    id: &str,
    call: impl Future<Output = A>,
) -> Result<A> {
    let answer = call.await;
    if answer.has_ended()
        && !has_nothing_exposed(parking, id).await
        && let Err(error) = parking
            .detached(|parking| park_its_pod(parking, id.to_owned()))
            .await
        && parking.policy().parks()
    {
        let status = Status::internal(format!("cri-janitor cannot park: {error:#}"));
        parking.observer.states().note_stop_error(id, &status);
        return Err(error);
    }
    Ok(answer)
}

/// Nearly every stop ends here, without a wait for the janitor's thread. False if it cannot be told.
async fn has_nothing_exposed(parking: &Parking, sandbox: &str) -> bool {
    let Some(uid) = parking.observer.states().uid_of(sandbox) else {
        return false;
    };
    let root = parking.settings.kubelet_root.clone();
    let check = move || {
        let layout = dirs::layout(&root)?;
        Ok(exposures(
            &mountinfo::of_folders(&layout, &[&layout.pod(&uid)])?,
            &layout,
            Some(&uid),
        )
        .is_empty())
    };
    blocking(check).await.unwrap_or(false)
}

async fn park_its_pod(parking: Arc<Parking>, sandbox: String) -> Result<()> {
    let Some(layout) = parking.layout().await? else {
        return Ok(());
    };
    let exposed = exposed_pods(
        &layout,
        parking.observer.states().uid_of(&sandbox).as_deref(),
    )
    .await?;
    if exposed.is_empty() {
        return Ok(());
    }
    let listing = list(&parking).await?;
    let stopped = listing
        .sandboxes
        .iter()
        .find(|listed| listed.id.starts_with(&sandbox));
    // If nothing knows the sandbox any more, it could be any pod's that does not run.
    let owner = stopped
        .and_then(|stopped| stopped.metadata.as_ref())
        .map(|metadata| &metadata.uid);
    for uid in exposed
        .iter()
        .filter(|uid| owner.is_none_or(|owner| owner == *uid))
    {
        park_if_stopped(
            &parking,
            &layout,
            uid,
            &listing,
            stopped.map(|stopped| &*stopped.id),
        )
        .await?;
    }
    Ok(())
}

async fn park_if_stopped(
    parking: &Parking,
    layout: &Layout,
    uid: &str,
    first: &Listing,
    just_stopped: Option<&str>,
) -> Result<()> {
    let mut newer = None;
    for _ in 0..LISTS {
        let listing = newer.as_ref().unwrap_or(first);
        let mut pod = as_listed(parking, uid, listing, just_stopped);
        if pod.has_ready_sandbox() {
            return Ok(());
        }
        let mut lock = parking.lock(uid).await;
        pod.starting = parking.is_starting(uid, &lock);
        let Some(stopped) = Stopped::check(&pod) else {
            return Ok(());
        };
        if !lock
            .as_ref()
            .is_some_and(|lock| lock.changed_since(listing.asked))
        {
            return parking
                .park(
                    Locked {
                        layout,
                        pod: &pod,
                        lock: &mut lock,
                    },
                    ParkProof::Stopped(stopped),
                )
                .await;
        }
        // A start may have ended since the list was made.
        drop(lock);
        if exposed_pods(layout, Some(uid)).await?.is_empty() {
            return Ok(());
        }
        newer = Some(list(parking).await?);
    }
    bail!("the pod keeps changing")
}

/// The pod with its listed sandboxes. The list may lag behind the stop of `just_stopped`.
fn as_listed(parking: &Parking, uid: &str, listing: &Listing, just_stopped: Option<&str>) -> Pod {
    let sandboxes = listing
        .sandboxes
        .iter()
        .filter(|sandbox| sandbox.uid() == uid);
    let task = |sandbox: &PodSandbox| {
        let is_ready =
            sandbox.state() == PodSandboxState::SandboxReady && Some(&*sandbox.id) != just_stopped;
        let state = if is_ready {
            TaskState::Running
        } else {
            TaskState::Ended
        };
        Task {
            id: sandbox.id.clone(),
            sandbox: sandbox.id.clone(),
            state,
            ..Task::default()
        }
    };
    let named = sandboxes
        .clone()
        .find_map(|sandbox| sandbox.metadata.clone())
        .unwrap_or_default();
    let id = PodRef {
        uid: uid.into(),
        namespace: named.namespace,
        name: named.name,
    };
    Pod {
        tasks: sandboxes.map(task).collect(),
        ..parking.observer.states().cached_pod(id)
    }
}

async fn list(parking: &Parking) -> Result<Listing> {
    let asked = SystemTime::now();
    let listed = parking.observer.runtime().sandboxes().await;
    let sandboxes =
        listed.map_err(|status| anyhow!("list the sandboxes: {}", printable(status.message())))?;
    Ok(Listing { asked, sandboxes })
}
