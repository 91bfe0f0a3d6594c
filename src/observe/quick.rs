//! Checks on the path of every stop, which spare a healthy pod a whole look.

use super::{Observer, cni, exists};
use crate::model::{Init, MountTable, Pod, PodRef};

impl Observer {
    /// Whether the sandbox has a stacked netns, a corrupt CNI cache file or a dead container's rootfs, or may have.
    pub fn needs_a_look_before_stop(&self, sandbox: &str, mounts: &MountTable) -> bool {
        let tasks: Vec<_> = self
            .memory()
            .tasks
            .values()
            .filter(|task| task.sandbox == sandbox)
            .map(|task| task.bundle.clone())
            .collect();
        let is_amiss = |bundle: &super::bundles::Bundle| {
            let netns = bundle.netns.iter().flat_map(|path| mounts.trees_within(path));
            let is_layered =
                netns.into_iter().any(|base| base.fs_type != "nsfs" || mounts.children(base.id).next().is_some());
            is_layered
                || (bundle.rootfs.as_ref().is_some_and(|path| mounts.at(path).next().is_some())
                    && bundle.init() == Init::Gone)
        };
        tasks.is_empty() || tasks.iter().any(is_amiss) || !cni::corrupt(&cni::cache_files(), sandbox, false).is_empty()
    }

    /// Whether the sandbox's netns, its shm or a rootfs of its containers is still there, or may be.
    pub fn has_leftovers(&self, sandbox: &str, mounts: &MountTable) -> bool {
        let memory = self.memory();
        let mut tasks =
            memory.tasks.values().filter(|task| task.sandbox == sandbox).map(|task| &task.bundle).peekable();
        tasks.peek().is_none()
            || tasks.any(|bundle| {
                [&bundle.rootfs, &bundle.shm].into_iter().flatten().any(|path| mounts.within(path).next().is_some())
                    || bundle.netns.as_ref().is_some_and(|path| exists(mounts, path))
            })
    }

    /// The UID of the sandbox's pod, as last seen.
    pub fn uid_of(&self, sandbox: &str) -> Option<String> {
        self.memory().tasks.get(sandbox).map(|task| task.uid.clone())
    }

    /// What is known of a pod without a look. `named` is used if the janitor has not met it yet.
    pub fn sketch(&self, named: PodRef) -> Pod {
        let (standing, known) = self.identify(&named.uid);
        Pod { id: if known.id.name.is_empty() { named } else { known.id }, standing, ..Pod::default() }
    }
}
