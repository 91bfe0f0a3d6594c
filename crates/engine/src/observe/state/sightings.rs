//! Joins a pod, as it was just read, with what is remembered of it: since when it is finished, and its tasks dead.

use std::time::SystemTime;

use super::PodStates;
use planner::model::{Dead, Finished, Known, Pod, Snapshot, VolumeKind};

impl PodStates {
    pub(in crate::observe) fn note_first_sightings(&self, snapshot: &Snapshot, pod: &mut Pod) {
        let mut memory = self.memory.lock();
        if let Some(known) = memory
            .pods
            .get_mut(&pod.id.uid)
            .filter(|_| snapshot.sees_no_calls)
        {
            pod.starting = known.unseen_start.may_be_under_way(pod, snapshot.now);
        }
        pod.finished_since = Finished::check(snapshot, pod).map(|finished| finished.since());
        if let Some(known) = memory.pods.get_mut(&pod.id.uid) {
            let mounts = snapshot.mounts.within(&snapshot.layout.pod(&pod.id.uid));
            known.network_mounts = mounts.filter(|mount| mount.is_network()).cloned().collect();
            known.finished_since = pod.finished_since;
        }
        let dead: Vec<_> = pod
            .tasks
            .iter()
            .map(|task| Dead::check(pod, task).is_some())
            .collect();
        for (task, _) in pod.tasks.iter_mut().zip(dead).filter(|(_, dead)| *dead) {
            task.dead_since.get_or_insert(snapshot.now);
            if let Some(known) = memory.tasks.get_mut(&task.id) {
                known.dead_since = task.dead_since;
            }
        }
    }

    pub(in crate::observe) fn add_drivers_answers(&self, pod: &mut Pod) {
        let Known::Is(Some(folder)) = &mut pod.folder else {
            return;
        };
        let memory = self.memory.lock();
        let Some(answers) = memory
            .pods
            .get(&pod.id.uid)
            .map(|known| &known.drivers_answers)
        else {
            return;
        };
        for volume in &mut folder.volumes {
            if let VolumeKind::Csi(csi) = &mut volume.kind {
                csi.answer = answers.get(&volume.relative.join("mount")).cloned();
            }
        }
    }

    /// For a command, which has worked out that the pod finished before it was first seen.
    pub(in crate::observe) fn backdate(&self, uid: &str, finished_since: SystemTime) {
        if let Some(known) = self.memory.lock().pods.get_mut(uid) {
            known.finished_since = Some(finished_since);
        }
    }
}
