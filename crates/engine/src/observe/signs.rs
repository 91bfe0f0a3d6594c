//! The few cheap reads that tell the proxy whether a sweep could find anything new. They allow no repair.

use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use nix::poll::PollTimeout;
use parking_lot::Mutex;
use rustix::process::{Pid, test_kill_process};

use crate::kernel::{if_present, mountinfo};
use crate::store::home;
use planner::model::{Layout, PendingCall, Snapshot, Task};

/// Equal from one reading to the next on a node where nothing has happened.
#[derive(Debug, PartialEq)]
pub struct Signs {
    /// How many readings have found the mount table changed or a watched process gone.
    changes: u64,
    layout: Layout,
    /// When the pods' folder, the parking lot and the quarantine last got or lost an entry.
    folders: [Option<SystemTime>; 3],
    has_api: bool,
    blocked_workers: usize,
    calls: Vec<PendingCall>,
}

#[derive(Clone, Default)]
pub struct SignReader(Arc<Mutex<Watched>>);

#[derive(Default)]
struct Watched {
    mounts: Option<mountinfo::Changes>,
    pids: Vec<Pid>,
    changes: u64,
}

impl SignReader {
    /// No call tells of a container that has died on a busy rootfs, or of a holder that has ended.
    pub fn watch_processes_of(&self, snapshot: &Snapshot) {
        let tasks = snapshot
            .pods
            .iter()
            .flat_map(|pod| &pod.tasks)
            .filter_map(Task::pid);
        let found = snapshot
            .inspection
            .get()
            .into_iter()
            .flat_map(|inspection| {
                let blocked = inspection.blocked.iter().map(|blocked| blocked.process.pid);
                inspection
                    .holders
                    .iter()
                    .map(|holder| holder.pid)
                    .chain(blocked)
            });
        self.0.lock().pids = tasks.chain(found).filter_map(Pid::from_raw).collect();
    }

    pub fn read(
        &self,
        kubelet_root: &std::path::Path,
        has_api: bool,
        blocked_workers: usize,
        calls: Vec<PendingCall>,
    ) -> io::Result<Signs> {
        let changes = self.0.lock().count_changes()?;
        let layout = home::layout(kubelet_root)?;
        let [pods, parked, quarantine] =
            [layout.pods.clone(), layout.parked(), layout.quarantine()]
                .map(|folder| if_present(folder.metadata().and_then(|folder| folder.modified())));
        Ok(Signs {
            changes,
            layout,
            folders: [pods?, parked?, quarantine?],
            has_api,
            blocked_workers,
            calls,
        })
    }
}

impl Watched {
    fn count_changes(&mut self) -> io::Result<u64> {
        let mounts = self
            .mounts
            .take()
            .map_or_else(mountinfo::Changes::watch, Ok)?;
        let has_changed = self.mounts.insert(mounts).any(PollTimeout::ZERO)?;
        self.changes +=
            u64::from(has_changed || self.pids.iter().any(|pid| test_kill_process(*pid).is_err()));
        Ok(self.changes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use planner::model::{InitProcess, Known, Pod};

    #[test]
    fn a_process_that_ends_and_a_new_folder_are_signs_and_an_unreadable_root_is_an_error() {
        let root = tempfile::tempdir().unwrap();
        let reader = SignReader::default();
        let read = || reader.read(root.path(), true, 0, Vec::new());
        let before = read().unwrap();
        std::fs::create_dir(root.path().join("pods")).unwrap();
        assert_ne!(read().unwrap().folders, before.folders);

        let mut child = std::process::Command::new("sleep")
            .arg("60")
            .spawn()
            .unwrap();
        let task = Task {
            init: Known::Is(InitProcess::Present(child.id().cast_signed())),
            ..Task::default()
        };
        let mut snapshot = Snapshot::new(SystemTime::now(), Default::default(), before.layout);
        snapshot.pods.push(Pod {
            tasks: vec![task],
            ..Pod::default()
        });
        reader.watch_processes_of(&snapshot);
        let alive = read().unwrap();
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_ne!(read().unwrap(), alive);

        assert!(
            reader
                .read(&root.path().join("absent"), true, 0, Vec::new())
                .is_err()
        );
    }
}
