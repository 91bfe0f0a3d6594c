//! The quick questions on the path of every stop, which spare a healthy pod a whole reconcile. They read a few of the
//! runtime's files, and make no call.

use std::io;

use super::{KnownTask, PodStates};
use crate::kernel::{Dir, if_present};
use crate::observe::runtime::cni;
use planner::model::{InitProcess, MountId, NodePath};

impl PodStates {
    /// Whether the sandbox has a stacked netns, a corrupt CNI cache file or a dead container's rootfs, or may have.
    pub fn needs_repair_before_stop(&self, sandbox: &str) -> bool {
        let is_amiss = |task: &KnownTask| {
            let bundle = &task.bundle;
            let is_layered =
                |path| !mount_on(path).is_ok_and(|top| top.is_none() || top == task.netns_mount);
            bundle.netns.as_ref().is_some_and(is_layered)
                || (bundle.init().is_ok_and(|init| init == InitProcess::Gone)
                    && bundle.rootfs.as_ref().is_some_and(may_be_mounted))
        };
        let tasks = self.tasks_of(sandbox);
        let corrupt = || cni::cache_files().and_then(|files| cni::corrupt(&files, sandbox));
        tasks.is_empty()
            || tasks.iter().any(is_amiss)
            || !corrupt().is_ok_and(|files| files.is_empty())
    }

    /// Whether the sandbox's netns, its shm or a rootfs of its containers is still there, or may be.
    pub fn has_leftovers(&self, sandbox: &str) -> bool {
        let is_left = |KnownTask { bundle, .. }: &KnownTask| {
            [&bundle.rootfs, &bundle.shm]
                .into_iter()
                .flatten()
                .any(may_be_mounted)
                || bundle
                    .netns
                    .as_ref()
                    .is_some_and(|path| may_be_mounted(path) || path.symlink_metadata().is_ok())
        };
        let tasks = self.tasks_of(sandbox);
        tasks.is_empty() || tasks.iter().any(is_left)
    }

    fn tasks_of(&self, sandbox: &str) -> Vec<KnownTask> {
        self.memory
            .lock()
            .tasks
            .values()
            .filter(|task| task.sandbox == sandbox)
            .cloned()
            .collect()
    }
}

/// For a path of the runtime's. It spares the mount table, which takes milliseconds to read.
fn mount_on(path: &NodePath) -> io::Result<Option<MountId>> {
    Ok(
        if_present(Dir::trusted_parent_of(path).and_then(|(parent, name)| parent.mount_on(name)))?
            .flatten(),
    )
}

fn may_be_mounted(path: &NodePath) -> bool {
    !matches!(mount_on(path), Ok(None))
}
