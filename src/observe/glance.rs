//! The cheap part of a look: joins the runtime's lists with the mount table, the cgroups and the pods' folders.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use super::memory::KnownPod;
use super::origin::{Manifests, Source};
use super::sources::{Sources, uid_of};
use super::{Observer, cgroups, folder};
use crate::cri::api::PodSandbox;
use crate::model::evidence::{Dead, Finished};
use crate::model::layout::HANDED_BACK;
use crate::model::{
    ApiPresence, InitProcess, Known, MountTable, OPT_OUT, Pod, PodRef, Snapshot, Task, TaskState, VolumeKind, opts_out,
};

impl Observer {
    /// With `thorough`, a healthy pod's folder and cgroups are read too.
    pub(super) fn glance(&self, snapshot: &mut Snapshot, sources: &Sources, thorough: bool) {
        let mut pods: BTreeMap<_, _> = sources.uids.iter().map(|uid| (uid.as_str(), Pod::default())).collect();
        for parked in &sources.parked {
            pods.entry(&parked.uid).and_modify(|pod| pod.parked.push(parked.clone()));
        }
        self.add_tasks(snapshot, sources, &mut pods);
        let manifests = Manifests::new(&snapshot.layout.root, &self.settings.node_name);
        for (uid, pod) in &mut pods {
            let (presence, known) = self.identify(uid);
            pod.origin = manifests.origin(&known.id, known.source);
            (pod.id, pod.presence, pod.opted_out) = (known.id, presence, known.opted_out);
            (pod.starting, pod.finished_since) = (sources.starting.contains(*uid), known.finished_since);
        }
        let mut pods: Vec<_> = pods.into_values().collect();

        let mut notable: Vec<_> = pods.iter_mut().filter(|pod| thorough || is_notable(pod, &snapshot.mounts)).collect();
        cgroups::read(&snapshot.mounts, &mut notable);
        if !notable.is_empty() {
            let reader = folder::Reader::new(&snapshot.layout, &self.settings.state_dir, &snapshot.mounts);
            notable.into_iter().for_each(|pod| reader.read(pod));
        }
        for pod in &mut pods {
            self.note_first_sightings(snapshot, pod);
            self.add_drivers_answers(pod);
        }
        snapshot.pods = pods;
    }

    pub(super) fn remember_sandbox(&self, sandbox: &PodSandbox) {
        let mut memory = self.memory();
        let known = memory.pods.entry(uid_of(sandbox).into()).or_default();
        if let Some(metadata) = sandbox.metadata.clone().filter(|_| known.id.name.is_empty()) {
            known.id = PodRef { uid: metadata.uid, namespace: metadata.namespace, name: metadata.name };
            known.opted_out = sandbox.annotations.get(OPT_OUT).is_some_and(|value| opts_out(value));
        }
        if let Some(source) = sandbox.annotations.get("kubernetes.io/config.source") {
            known.source = Source::of(source);
        }
    }

    /// The API server's word is the newest: an annotation can change after the sandbox was made.
    pub(super) fn identify(&self, uid: &str) -> (ApiPresence, KnownPod) {
        let (presence, listed) = match uid.contains(HANDED_BACK) {
            // It is the janitor's own, so the API server need not be asked.
            true => (ApiPresence::Absent { since: UNIX_EPOCH, grace: Duration::ZERO, left: UNIX_EPOCH }, None),
            false => self.cluster.presence(uid),
        };
        let mut memory = self.memory();
        let known = memory.pods.entry(uid.into()).or_default();
        known.id.uid = uid.into();
        if let Some(listed) = listed {
            (known.id, known.opted_out) = (listed.id, listed.opted_out);
            known.source = match (listed.is_mirror, known.source) {
                (false, _) => Source::Api,
                (true, Source::File) => Source::File,
                (true, _) => Source::OtherStatic,
            };
        }
        (presence, known.clone())
    }

    fn note_first_sightings(&self, snapshot: &Snapshot, pod: &mut Pod) {
        let mut memory = self.memory();
        pod.finished_since = Finished::check(snapshot, pod).map(|finished| finished.since());
        if let Some(known) = memory.pods.get_mut(&pod.id.uid) {
            let mounts = snapshot.mounts.within(&snapshot.layout.pod(&pod.id.uid));
            known.network_mounts = mounts.filter(|mount| mount.is_network()).cloned().collect();
            known.finished_since = pod.finished_since;
        }
        let dead: Vec<_> = pod.tasks.iter().map(|task| Dead::check(pod, task).is_some()).collect();
        for (task, _) in pod.tasks.iter_mut().zip(dead).filter(|(_, dead)| *dead) {
            task.dead_since.get_or_insert(snapshot.now);
            memory.tasks.entry(task.id.clone()).and_modify(|known| known.dead_since = task.dead_since);
        }
    }

    fn add_drivers_answers(&self, pod: &mut Pod) {
        let Known::Is(Some(folder)) = &mut pod.folder else { return };
        let memory = self.memory();
        let Some(answers) = memory.pods.get(&pod.id.uid).map(|known| &known.drivers_answers) else { return };
        for volume in &mut folder.volumes {
            if let VolumeKind::Csi(csi) = &mut volume.kind {
                csi.answer = answers.get(&volume.relative.join("mount")).cloned();
            }
        }
    }
}

/// Anything but a pod that simply runs.
fn is_notable(pod: &Pod, mounts: &MountTable) -> bool {
    let is_odd = |task: &Task| {
        let is_mounted = [&task.rootfs, &task.shm].into_iter().flatten().any(|path| mounts.at(path).next().is_some());
        let has_ended = task.init == Known::Is(InitProcess::Gone) || task.state == TaskState::Ended;
        let has_netns = task.netns.as_ref().is_some_and(|netns| netns.exists);
        task.stop.asked.is_some() || task.stop.error.is_some() || (has_ended && (is_mounted || has_netns))
    };
    pod.is_terminating() || !pod.has_ready_sandbox() || !pod.parked.is_empty() || pod.tasks.iter().any(is_odd)
}
