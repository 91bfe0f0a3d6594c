//! A look at the mount table while the runtime stops a sandbox, so that a healthy pod's stop need not wait for one.

use std::time::{Duration, Instant};

use tokio::task::JoinHandle;

use super::Janitor;
use crate::kernel::{mountinfo, newest_mount};
use crate::model::{Layout, MountTable, exposures};

/// An old mount can be moved into a volume unseen, so a slow stop gets a fresh table.
const LASTS: Duration = Duration::from_secs(1);

pub struct Preview {
    began: Instant,
    newest: u64,
    is_clear: JoinHandle<bool>,
}

impl Preview {
    /// None if the sandbox is unknown, or the kernel cannot tell whether the table still holds.
    pub(super) fn begin(janitor: &Janitor, sandbox: &str) -> Option<Self> {
        let (uid, observer) = (janitor.observer.uid_of(sandbox)?, janitor.observer.clone());
        let (began, newest) = (Instant::now(), newest_mount()?);
        let look = move || match (mountinfo::own(), observer.layout()) {
            (Ok(table), Ok(layout)) => is_clear(&table, &layout, &uid),
            _ => false,
        };
        Some(Self { began, newest, is_clear: janitor.runtime.spawn_blocking(look) })
    }

    /// Whether the pod had nothing to park, and nothing has been mounted since. No unmount exposes a volume.
    pub(super) async fn rules_out_parking(self) -> bool {
        self.is_clear.await.unwrap_or(false)
            && self.began.elapsed() < LASTS
            && newest_mount().is_some_and(|now| now <= self.newest)
    }
}

/// What is parked counts too: it may be put back during the stop, by a rename that makes no new mount.
fn is_clear(table: &MountTable, layout: &Layout, uid: &str) -> bool {
    let is_its = |path: &[u8]| path.windows(uid.len()).any(|part| part == uid.as_bytes());
    exposures(table, layout, Some(uid)).is_empty()
        && !table.within(&layout.parked()).any(|mount| is_its(mount.point.bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Mount, NodePath, Parked};

    #[test]
    fn a_pod_is_clear_only_with_nothing_exposed_and_nothing_parked() {
        let (layout, volume) = (Layout { root: "/k".into() }, NodePath::from("kubernetes.io~empty-dir/v"));
        let parked = Parked { uid: "ours".into(), time: 1, put_back: true, origin: volume.clone() };
        for folder in [layout.pod("ours").join("volumes").join(volume), layout.parked().join(parked.name())] {
            let root = Mount { id: 1, point: "/".into(), ..Mount::default() };
            let table = vec![root, Mount { id: 2, parent: 1, point: folder.join("in"), ..Mount::default() }].into();
            assert!(!is_clear(&table, &layout, "ours"), "{folder}");
            assert!(is_clear(&table, &layout, "another"), "{folder}");
        }
    }
}
