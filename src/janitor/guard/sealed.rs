//! Seals an ending pod's emptyDirs, and hands each back once the kubelet has been through its teardown. Every healthy
//! pod passes through this, so it leaves no event and no line in the action log.

use std::io;
use std::time::{Duration, Instant};

use crate::act::seal;
use crate::janitor::{Janitor, blocking};
use crate::model::{Layout, ParkedAs, Repair};
use crate::store::parked;

/// The kubelet tears a volume down within about this of its last call.
const FIRST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(5);

impl Janitor {
    /// Only a janitor that can repair seals anything, since a sealed folder may get a mount that must come off.
    pub(super) fn seals(&self) -> bool {
        let policy = self.guard_policy();
        policy.parks() && !policy.disabled.contains(&Repair::Folders) && self.may_repair()
    }

    /// What cannot be sealed is no worse off than without the janitor, so a failure fails no call.
    pub(super) async fn seal(&self, layout: &Layout, uid: &str) {
        let (layout, uid) = (layout.clone(), uid.to_owned());
        let sealed = blocking(move || seal::seal(&layout, &uid)).await;
        if sealed.inspect_err(|error| tracing::warn!(%error, "an emptyDir was not sealed")).unwrap_or(true) {
            self.guard.sealed.notify_one();
        }
    }

    /// It begins with what an earlier process has left.
    pub(in crate::janitor) async fn release_sealed_for_ever(self) {
        let mut last_sealed = Instant::now();
        loop {
            let any_left = self.release_sealed().await.unwrap_or(true);
            let wait =
                if any_left { (last_sealed.elapsed() / 4).clamp(FIRST_WAIT, LONGEST_WAIT) } else { Duration::MAX };
            if tokio::time::timeout(wait, self.guard.sealed.notified()).await.is_ok() {
                last_sealed = Instant::now();
            }
        }
    }

    /// Says whether any is left.
    async fn release_sealed(&self) -> io::Result<bool> {
        let Some(layout) = self.layout().await? else { return Ok(false) };
        let release = move || {
            let sealed = parked::list(&layout)?.into_iter().filter(|parked| parked.kind == ParkedAs::Sealed);
            let kept: Vec<_> = sealed.filter(|sealed| !seal::release(&layout, sealed).unwrap_or(false)).collect();
            Ok(!kept.is_empty())
        };
        blocking(release).await
    }
}
