//! The mount table, read while the runtime stops a sandbox, so that a healthy pod's stop need not wait for it.

use std::io;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use crate::kernel::{mountinfo, newest_mount};
use crate::model::{Layout, MountTable, exposures};

/// An old mount can be moved into a volume unseen, so a slow stop gets a fresh table.
const LASTS: Duration = Duration::from_secs(1);

pub struct Preview(Option<Reading>);

struct Reading {
    began: Instant,
    newest: u64,
    table: JoinHandle<io::Result<MountTable>>,
}

impl Preview {
    pub(super) fn begin(runtime: &Handle) -> Self {
        let read = |newest| Reading { began: Instant::now(), newest, table: runtime.spawn_blocking(mountinfo::own) };
        Self(newest_mount().map(read))
    }

    /// Whether the pod had nothing to park, and nothing has been mounted since. No unmount exposes a volume.
    pub(super) async fn rules_out_parking(self, layout: &Layout, uid: &str) -> bool {
        let Some(Reading { began, newest, table }) = self.0 else { return false };
        let Ok(Ok(table)) = table.await else { return false };
        // What was parked may have been put back.
        let is_its = |path: &[u8]| path.windows(uid.len()).any(|part| part == uid.as_bytes());
        exposures(&table, layout, Some(uid)).is_empty()
            && !table.within(&layout.parked()).any(|mount| is_its(mount.point.bytes()))
            && began.elapsed() < LASTS
            && newest_mount().is_some_and(|now| now <= newest)
    }
}
