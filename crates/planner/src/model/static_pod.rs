//! Tells when the kubelet has dropped a static pod, which no deletion in the API shows.
//!
//! A changed manifest proves nothing by itself, since the pod stays if only a comment has changed. Nor does a stop,
//! which a failed probe brings too. It takes both. The API server is not needed: it may be this very pod.

use std::time::{Duration, SystemTime};

use super::{Pod, Task, TaskState, VolumeKind};

/// The kubelet reads its manifests every 20 s, and a preStop hook may come before the stop.
const REACTS_WITHIN: Duration = Duration::from_secs(60);

impl Pod {
    /// The end of the grace period of a static pod that was replaced or removed.
    pub(super) fn static_deadline(&self) -> Option<SystemTime> {
        let changed = self.manifest_changed.filter(|_| !self.starting)?;
        if self.teardown_begun && !self.has_ready_sandbox() {
            let begun = self
                .volumes()
                .iter()
                .filter_map(|volume| match volume.kind {
                    VolumeKind::Scratch { marker_gone } => marker_gone,
                    _ => None,
                });
            return Some(begun.fold(changed, Ord::max));
        }
        // The kubelet sends SIGKILL only when the grace period is over.
        let is_killed = |task: &Task| {
            self.processes()
                .iter()
                .any(|it| it.dying && Some(it.pid) == task.pid())
        };
        let end_of = |task: &Task| match task.stop.asked {
            Some(asked) if (changed..changed + REACTS_WITHIN).contains(&asked) => {
                asked.checked_add(task.stop.grace)
            }
            asked => is_killed(task).then(|| asked.map_or(changed, |asked| asked.max(changed))),
        };
        let running = self
            .tasks
            .iter()
            .filter(|task| !task.is_sandbox() && task.state == TaskState::Running);
        let of_containers = running
            .map(end_of)
            .collect::<Option<Vec<_>>>()
            .and_then(|ends| ends.into_iter().max());
        // An older sandbox is stopped for the garbage collection, while the pod lives on.
        let newest = self.sandboxes().max_by_key(|sandbox| sandbox.created);
        of_containers.or_else(|| newest?.stop.asked.filter(|asked| *asked >= changed))
    }
}
