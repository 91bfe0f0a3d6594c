//! The cheap part of a look: joins the runtime's lists with the mount table, the cgroups and the pods' folders.

use std::collections::{BTreeMap, HashMap};

use super::bundles::Finder;
use super::memory::{KnownPod, KnownTask};
use super::origin::{Manifests, Source};
use super::sources::{Sources, uid_of, uid_of_container};
use super::{Observer, cgroups, cni, folder};
use crate::cri::api::{Container, ContainerState, PodSandbox, PodSandboxState};
use crate::model::evidence::{Dead, Finished};
use crate::model::{
    Init, MountTable, Netns, OPT_OUT, Pod, PodRef, Snapshot, Standing, Task, TaskState, Trouble, opts_out,
};
use crate::store::notes::Note;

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
            let (standing, known) = self.identify(uid);
            pod.origin = manifests.origin(&known.id, known.source);
            (pod.id, pod.standing, pod.opted_out) = (known.id, standing, known.opted_out);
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
        }
        snapshot.pods = pods;
    }

    fn add_tasks(&self, snapshot: &Snapshot, sources: &Sources, pods: &mut BTreeMap<&str, Pod>) {
        let finder = Finder::new(snapshot.runtime, &self.settings.runtime_socket, &snapshot.layout, &snapshot.mounts);
        let mut cache_files = None;
        let by_id: HashMap<_, _> = sources.sandboxes.iter().map(|sandbox| (&sandbox.id, sandbox)).collect();
        let sandboxes = sources.sandboxes.iter().map(|sandbox| {
            let state =
                if sandbox.state() == PodSandboxState::SandboxReady { TaskState::Running } else { TaskState::Ended };
            (Some(sandbox), uid_of(sandbox), &sandbox.id, &sandbox.id, "", state)
        });
        let containers = sources.containers.iter().map(|container| {
            let sandbox = by_id.get(&container.pod_sandbox_id).copied();
            let name = container.metadata.as_ref().map_or("", |metadata| &metadata.name);
            let uid = sandbox.map_or_else(|| uid_of_container(container), uid_of);
            (sandbox, uid, &container.id, &container.pod_sandbox_id, name, state_of(container))
        });
        for (sandbox, uid, id, sandbox_id, name, state) in sandboxes.chain(containers) {
            let Some(pod) = pods.get_mut(uid).filter(|_| crate::model::layout::is_plain_name(id)) else { continue };
            let is_sandbox = id == sandbox_id;
            let mut known = self.memory().tasks.get(id).cloned().unwrap_or_else(|| KnownTask {
                uid: uid.into(),
                sandbox: sandbox_id.clone(),
                ..KnownTask::default()
            });
            finder.complete(
                &mut known.bundle,
                id,
                is_sandbox,
                state,
                sandbox.map_or("", |sandbox| &sandbox.runtime_handler),
            );
            let Note { netns: noted, mut stop } = sources.notes.get(id).cloned().unwrap_or_default();
            // Whatever became of the call, the container has ended. Only a busy mount can still be in the way.
            let is_busy = stop.error.as_ref().is_some_and(|error| error.about == Trouble::BusyMount);
            if !is_sandbox && state == TaskState::Ended && !is_busy {
                stop = Default::default();
            }
            let init = known.bundle.init();
            known.dead_since.take_if(|_| matches!(init, Init::Present(_)));
            let mut task = Task {
                id: id.clone(),
                sandbox: sandbox_id.clone(),
                name: name.into(),
                state,
                init,
                dead_since: known.dead_since,
                rootfs: known.bundle.rootfs.clone(),
                shm: known.bundle.shm.clone(),
                stop,
                ..Task::default()
            };
            if let Some(sandbox) = sandbox.filter(|_| is_sandbox) {
                self.remember_sandbox(sandbox);
                let is_ending = state == TaskState::Ended || task.stop != Default::default() || self.is_deleted(uid);
                let files = is_ending.then(|| &*cache_files.get_or_insert_with(cni::cache_files));
                let cached = || cni::of(files?, id).find_map(|file| cni::attachment(file)?.netns);
                let path = known.bundle.netns.clone().or(noted).or_else(cached);
                self.notes.update(id, |note| note.netns.clone_from(&path));
                known.netns_mount = path.as_ref().and_then(|path| match snapshot.mounts.trees_within(path)[..] {
                    [only] if only.fs_type == "nsfs" && snapshot.mounts.children(only.id).next().is_none() => {
                        Some(only.id)
                    }
                    _ => None,
                });
                task.netns = path.map(|path| Netns { exists: super::exists(&snapshot.mounts, &path), path });
                let refused = task.failed_on(Trouble::CniCache).is_some();
                task.corrupt_cni_cache = files.map(|files| cni::corrupt(files, id, refused)).unwrap_or_default();
            }
            self.memory().tasks.insert(id.clone(), known);
            pod.tasks.push(task);
        }
    }

    fn is_deleted(&self, uid: &str) -> bool {
        match self.cluster.standing(uid).0 {
            Standing::Listed(pod) => pod.deadline.is_some(),
            standing => matches!(standing, Standing::Absent { .. }),
        }
    }

    fn remember_sandbox(&self, sandbox: &PodSandbox) {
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
    pub(super) fn identify(&self, uid: &str) -> (Standing, KnownPod) {
        let (standing, listed) = self.cluster.standing(uid);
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
        (standing, known.clone())
    }

    fn note_first_sightings(&self, snapshot: &Snapshot, pod: &mut Pod) {
        let mut memory = self.memory();
        pod.finished_since = Finished::check(snapshot, pod).map(|finished| finished.since());
        memory.pods.entry(pod.id.uid.clone()).and_modify(|known| known.finished_since = pod.finished_since);
        let dead: Vec<_> = pod.tasks.iter().map(|task| Dead::check(pod, task).is_some()).collect();
        for (task, _) in pod.tasks.iter_mut().zip(dead).filter(|(_, dead)| *dead) {
            task.dead_since.get_or_insert(snapshot.now);
            memory.tasks.entry(task.id.clone()).and_modify(|known| known.dead_since = task.dead_since);
        }
    }
}

/// Anything but a pod that simply runs.
fn is_notable(pod: &Pod, mounts: &MountTable) -> bool {
    let is_odd = |task: &Task| {
        let is_mounted = [&task.rootfs, &task.shm].into_iter().flatten().any(|path| mounts.at(path).next().is_some());
        let has_ended = task.init == Init::Gone || task.state == TaskState::Ended;
        let has_netns = task.netns.as_ref().is_some_and(|netns| netns.exists);
        task.stop.asked.is_some() || task.stop.error.is_some() || (has_ended && (is_mounted || has_netns))
    };
    pod.is_leaving() || !pod.has_ready_sandbox() || !pod.parked.is_empty() || pod.tasks.iter().any(is_odd)
}

fn state_of(container: &Container) -> TaskState {
    match ContainerState::try_from(container.state) {
        Ok(ContainerState::ContainerCreated) => TaskState::Created,
        Ok(ContainerState::ContainerRunning) => TaskState::Running,
        Ok(ContainerState::ContainerExited) => TaskState::Ended,
        Ok(ContainerState::ContainerUnknown) | Err(_) => TaskState::Unknown,
    }
}
