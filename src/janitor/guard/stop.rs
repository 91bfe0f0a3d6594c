//! Parks a pod's volumes at the last two calls before the kubelet may delete them: StopPodSandbox, and the list of
//! that one pod's sandboxes, which it makes even if there was none to stop.

use std::time::SystemTime;

use anyhow::{Result, anyhow, bail};

use super::exposed_pods;
use crate::cri::Status;
use crate::cri::api::{PodSandbox, PodSandboxState};
use crate::janitor::Janitor;
use crate::model::layout::is_plain_name;
use crate::model::{Layout, ParkProof, PodRef, printable};

/// More than a node stops at once.
const STOPS_REMEMBERED: usize = 1024;
const LISTS: usize = 3;

/// The runtime's list of sandboxes.
pub struct Listing {
    pub asked: SystemTime,
    pub sandboxes: Vec<PodSandbox>,
}

impl Listing {
    fn of(&self, uid: &str) -> impl Iterator<Item = &PodSandbox> {
        self.sandboxes.iter().filter(move |sandbox| sandbox.metadata.as_ref().is_some_and(|its| its.uid == uid))
    }

    /// The list may lag behind the stop of `stopped`.
    fn has_a_ready_one(&self, uid: &str, stopped: Option<&str>) -> bool {
        self.of(uid).any(|sandbox| sandbox.state() == PodSandboxState::SandboxReady && Some(&*sandbox.id) != stopped)
    }

    fn name(&self, uid: &str) -> PodRef {
        let named = self.of(uid).find_map(|sandbox| sandbox.metadata.clone()).unwrap_or_default();
        PodRef { uid: uid.into(), namespace: named.namespace, name: named.name }
    }
}

impl Janitor {
    pub fn sandbox_may_be_running(&self, sandbox: &str) -> bool {
        self.observer.may_be_running(sandbox)
    }

    /// An error must fail the stop, or the kubelet would go on to delete.
    pub async fn after_stop(&self, sandbox: &str, was_running: bool) -> Result<()> {
        let id = sandbox.to_owned();
        if let Err(error) = self.guarding(|janitor| janitor.park_after_stop(id)).await
            && self.guard_policy().parks()
        {
            self.note_error(sandbox, &Status::internal(format!("cri-janitor cannot park: {error:#}")));
            return Err(error);
        }
        let mut stopped = self.guard.stopped.lock();
        stopped.push_front((sandbox.into(), was_running));
        stopped.truncate(STOPS_REMEMBERED);
        Ok(())
    }

    async fn park_after_stop(self, sandbox: String) -> Result<()> {
        let Some(layout) = self.layout().await? else { return Ok(()) };
        let (remembered, mut exposed) = (self.observer.uid_of(&sandbox), exposed_pods(&layout).await?);
        exposed.retain(|uid| remembered.as_ref().is_none_or(|remembered| remembered == uid));
        if exposed.is_empty() {
            return Ok(());
        }
        let listing = self.list().await?;
        let stopped = listing.sandboxes.iter().find(|listed| listed.id.starts_with(&sandbox));
        // If nothing knows the sandbox any more, it could be any pod's that does not run.
        let owner = stopped.and_then(|stopped| stopped.metadata.as_ref()).map(|metadata| &metadata.uid);
        for uid in exposed.iter().filter(|uid| owner.is_none_or(|owner| owner == *uid)) {
            self.park_unless_running(&layout, uid, &listing, stopped.map(|stopped| &*stopped.id), false).await?;
        }
        Ok(())
    }

    /// `listing` is the caller's own, of this pod alone. An error must fail that call.
    pub async fn after_listing(&self, uid: String, listing: Listing) -> Result<()> {
        let stops: Vec<Vec<bool>> = {
            let stopped = self.guard.stopped.lock();
            let of =
                |sandbox: &PodSandbox| stopped.iter().filter(|(id, _)| *id == sandbox.id).map(|stop| stop.1).collect();
            listing.sandboxes.iter().map(of).collect()
        };
        // A sandbox that has had no stop will get one first.
        if stops.iter().any(Vec::is_empty) || listing.has_a_ready_one(&uid, None) || !is_plain_name(&uid) {
            return Ok(());
        }
        // A pod that lives on loses its sandbox before the kubelet stops it.
        let is_ending = stops.concat().contains(&true) || self.observer.cached_pod(listing.name(&uid)).is_terminating();
        let seal = is_ending && self.seals();
        let parked = self.guarding(|janitor| async move {
            let Some(layout) = janitor.layout().await? else { return Ok(()) };
            janitor.park_unless_running(&layout, &uid, &listing, None, seal).await
        });
        parked.await.or_else(|error| if self.guard_policy().parks() { Err(error) } else { Ok(()) })
    }

    /// A pod without a sandbox may be deleted without any stop.
    pub(super) async fn park_after_failed_start(self, pod: PodRef) -> Result<()> {
        let Some(layout) = self.layout().await? else { return Ok(()) };
        if !exposed_pods(&layout).await?.contains(&pod.uid) {
            return Ok(());
        }
        self.park_unless_running(&layout, &pod.uid, &self.list().await?, None, false).await
    }

    async fn park_unless_running(
        &self,
        layout: &Layout,
        uid: &str,
        first: &Listing,
        stopped: Option<&str>,
        seal: bool,
    ) -> Result<()> {
        let mut newer = None;
        for _ in 0..LISTS {
            let listing = newer.as_ref().unwrap_or(first);
            if listing.has_a_ready_one(uid, stopped) {
                return Ok(());
            }
            let mut lock = self.lock_for_parking(uid).await;
            if self.is_starting(uid, lock.as_ref()) {
                return Ok(());
            }
            if !lock.as_ref().is_some_and(|lock| lock.changed_since(listing.asked)) {
                self.park_exposed(layout, &self.observer.cached_pod(listing.name(uid)), ParkProof::Stopped, &mut lock)
                    .await?;
                if seal && lock.as_ref().is_some_and(|lock| lock.held) {
                    self.seal(layout, uid).await;
                }
                return Ok(());
            }
            // A start may have ended since the list was made.
            drop(lock);
            if !exposed_pods(layout).await?.iter().any(|exposed| exposed == uid) {
                return Ok(());
            }
            newer = Some(self.list().await?);
        }
        bail!("the pod keeps changing")
    }

    async fn list(&self) -> Result<Listing> {
        let asked = SystemTime::now();
        let listed = self.observer.client.sandboxes().await;
        let sandboxes = listed.map_err(|status| anyhow!("list the sandboxes: {}", printable(status.message())))?;
        Ok(Listing { asked, sandboxes })
    }
}
