//! Checks on the path of every stop, which spare a healthy pod a whole look.

use std::io;
use std::time::SystemTime;

use super::memory::KnownTask;
use super::origin::Source;
use super::{Observer, cni};
use crate::kernel::{Dir, if_present};
use crate::model::{DriverAnswer, InitProcess, MountId, NodePath, Origin, Pod, PodRef, TaskState};

impl Observer {
    /// Whether the sandbox has a stacked netns, a corrupt CNI cache file or a dead container's rootfs, or may have.
    pub fn needs_a_look_before_stop(&self, sandbox: &str) -> bool {
        let is_amiss = |KnownTask { bundle, netns_mount, .. }: &KnownTask| {
            let is_layered = |path| !mount_on(path).is_ok_and(|top| top.is_none() || top == *netns_mount);
            bundle.netns.as_ref().is_some_and(is_layered)
                || (bundle.init().is_ok_and(|init| init == InitProcess::Gone)
                    && bundle.rootfs.as_ref().is_some_and(may_be_mounted))
        };
        let tasks = self.tasks_of(sandbox);
        let corrupt = || cni::cache_files().and_then(|files| cni::corrupt(&files, sandbox, false));
        tasks.is_empty() || tasks.iter().any(is_amiss) || !corrupt().is_ok_and(|files| files.is_empty())
    }

    /// Whether the sandbox's netns, its shm or a rootfs of its containers is still there, or may be.
    pub fn has_leftovers(&self, sandbox: &str) -> bool {
        let is_left = |KnownTask { bundle, .. }: &KnownTask| {
            [&bundle.rootfs, &bundle.shm].into_iter().flatten().any(may_be_mounted)
                || bundle.netns.as_ref().is_some_and(|path| may_be_mounted(path) || path.symlink_metadata().is_ok())
        };
        let tasks = self.tasks_of(sandbox);
        tasks.is_empty() || tasks.iter().any(is_left)
    }

    fn tasks_of(&self, sandbox: &str) -> Vec<KnownTask> {
        self.memory().tasks.values().filter(|task| task.sandbox == sandbox).cloned().collect()
    }

    /// The UID of the sandbox's pod, as last seen.
    pub fn uid_of(&self, sandbox: &str) -> Option<String> {
        self.memory().tasks.get(sandbox).map(|task| task.uid.clone())
    }

    pub fn may_be_running(&self, sandbox: &str) -> bool {
        let known = self.memory().tasks.get(sandbox).cloned();
        known
            .is_none_or(|task| task.state == TaskState::Running && !matches!(task.bundle.init(), Ok(InitProcess::Gone)))
    }

    /// For the next look. `mount` is relative to the pod's folder.
    pub fn note_drivers_answer(&self, uid: &str, mount: &NodePath, answer: DriverAnswer) {
        if let Some(known) = self.memory().pods.get_mut(uid) {
            known.drivers_answers.insert(mount.clone(), (answer, SystemTime::now()));
        }
    }

    /// What is known of a pod without a look. `named` is used if the janitor has not met it yet.
    pub fn cached_pod(&self, named: PodRef) -> Pod {
        let (presence, known) = self.identify(&named.uid);
        let origin = if known.source == Source::Api { Origin::Api } else { Origin::default() };
        let id = if known.id.name.is_empty() { named } else { known.id };
        Pod { id, presence, origin, opted_out: known.opted_out, finished_since: known.finished_since, ..Pod::default() }
    }
}

/// For a path of the runtime's. It spares the mount table, which takes milliseconds to read.
fn mount_on(path: &NodePath) -> io::Result<Option<MountId>> {
    Ok(if_present(Dir::trusted_parent_of(path).and_then(|(parent, name)| parent.mount_on(name)))?.flatten())
}

fn may_be_mounted(path: &NodePath) -> bool {
    !matches!(mount_on(path), Ok(None))
}
