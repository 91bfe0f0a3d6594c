//! Joins each sandbox and container that the runtime lists with its files on the node.

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::{Path, PathBuf};

use super::bundles::Finder;
use super::cni;
use crate::cri::api::{Container, ContainerState, PodSandbox, PodSandboxState};
use crate::kernel::mountinfo;
use crate::observe::first_reads::FirstReads;
use crate::observe::state::{KnownTask, PodStates};
use crate::store::Note;
use planner::model::{
    ApiPresence, InitProcess, Known, MountTable, Netns, NodePath, Pod, Snapshot, StopErrorKind,
    Task, TaskState, is_plain_name,
};

/// Listed once for a reconcile, and only if a sandbox is ending.
type CacheFiles = OnceCell<io::Result<Vec<PathBuf>>>;

pub fn add_tasks(
    states: &PodStates,
    socket: &Path,
    snapshot: &Snapshot,
    reads: &FirstReads,
    pods: &mut BTreeMap<&str, Pod>,
) {
    let finder = Finder::new(snapshot.runtime, socket, &snapshot.layout, &snapshot.mounts);
    let cache_files = CacheFiles::new();
    let by_id: HashMap<_, _> = reads
        .lists
        .sandboxes
        .iter()
        .map(|sandbox| (&sandbox.id, sandbox))
        .collect();
    let sandboxes = reads.lists.sandboxes.iter().map(|sandbox| {
        let state = if sandbox.state() == PodSandboxState::SandboxReady {
            TaskState::Running
        } else {
            TaskState::Ended
        };
        (
            Some(sandbox),
            sandbox.uid(),
            &sandbox.id,
            &sandbox.id,
            "",
            state,
            sandbox.created_at,
        )
    });
    let containers = reads.lists.containers.iter().map(|container| {
        let sandbox = by_id.get(&container.pod_sandbox_id).copied();
        let name = container
            .metadata
            .as_ref()
            .map_or("", |metadata| &metadata.name);
        let uid = sandbox.map_or_else(|| container.uid(), PodSandbox::uid);
        (
            sandbox,
            uid,
            &container.id,
            &container.pod_sandbox_id,
            name,
            state_of(container),
            container.created_at,
        )
    });
    for (sandbox, uid, id, sandbox_id, name, state, created) in sandboxes.chain(containers) {
        let Some(pod) = pods.get_mut(uid).filter(|_| is_plain_name(id)) else {
            continue;
        };
        let is_sandbox = id == sandbox_id;
        let mut known = states.task(id).unwrap_or_else(|| KnownTask {
            uid: uid.into(),
            sandbox: sandbox_id.clone(),
            ..KnownTask::default()
        });
        let Note {
            netns: noted,
            mut stop,
            ..
        } = reads.notes.get(id).cloned().unwrap_or_default();
        // Whatever became of the call, the container has ended. Only a busy mount can still be in the way.
        let is_busy = stop
            .error
            .as_ref()
            .is_some_and(|error| error.kind == StopErrorKind::BusyMount);
        if !is_sandbox && state == TaskState::Ended && !is_busy {
            stop = Default::default();
        }
        let mut task = Task {
            id: id.clone(),
            sandbox: sandbox_id.clone(),
            name: name.into(),
            state,
            created,
            stop,
            ..Task::default()
        };
        if let Some(sandbox) = sandbox.filter(|_| is_sandbox) {
            states.remember_sandbox(sandbox);
        }
        let handler = sandbox.map_or("", |sandbox| &sandbox.runtime_handler);
        let read = || {
            finder.complete(&mut known.bundle, &task, handler)?;
            if is_sandbox {
                add_network(
                    states,
                    &mut task,
                    &mut known,
                    noted,
                    &snapshot.mounts,
                    &cache_files,
                )?;
            }
            known.bundle.init()
        };
        task.init = read().into();
        if matches!(
            task.init,
            Known::Is(InitProcess::Present(_)) | Known::Failed(_)
        ) {
            known.dead_since = None;
        }
        known.state = state;
        task.rootfs = known.bundle.rootfs.clone();
        task.shm = known.bundle.shm.clone();
        task.dead_since = known.dead_since;
        task.image_volumes = finder.image_volumes(id);
        states.remember_task(id, known);
        pod.tasks.push(task);
    }
}

fn add_network(
    states: &PodStates,
    sandbox: &mut Task,
    known: &mut KnownTask,
    noted: Option<NodePath>,
    mounts: &MountTable,
    cache_files: &CacheFiles,
) -> io::Result<()> {
    let is_ending = sandbox.state == TaskState::Ended
        || sandbox.stop != Default::default()
        || is_deleted(states, &known.uid);
    let files = match is_ending.then(|| cache_files.get_or_init(cni::cache_files)) {
        Some(Ok(files)) => files.as_slice(),
        Some(Err(error)) => return Err(io::Error::other(error.to_string())),
        None => &[],
    };
    let path = match known.bundle.netns.clone().or(noted) {
        None => cni::attachments(cni::of(files, &sandbox.id))?
            .into_iter()
            .find_map(|attachment| attachment.netns),
        path => path,
    };
    states
        .notes
        .update(&sandbox.id, |note| note.netns.clone_from(&path));
    known.netns_mount = path
        .as_ref()
        .and_then(|path| match mounts.trees_within(path)[..] {
            [only] if only.fs_type == "nsfs" && !mounts.has_children(only) => Some(only.id),
            _ => None,
        });
    if let Some(path) = path {
        sandbox.netns = Some(Netns {
            exists: mountinfo::exists(mounts, &path)?,
            path,
        });
    }
    sandbox.has_cni_cache = cni::of(files, &sandbox.id).next().is_some();
    sandbox.corrupt_cni_cache = cni::corrupt(files, &sandbox.id)?;
    // The runtime has failed on one of the sandbox's files, without saying on which.
    if sandbox.corrupt_cni_cache.is_empty() && sandbox.failed_on(StopErrorKind::CniCache).is_some()
    {
        sandbox.corrupt_cni_cache = cni::of(files, &sandbox.id).map(NodePath::from).collect();
    }
    if sandbox.has_cni_cache && (sandbox.state == TaskState::Ended || sandbox.stop.error.is_some())
    {
        sandbox.damaged_plugin_files = cni::damaged_plugin_files(&sandbox.id)?;
    }
    Ok(())
}

fn is_deleted(states: &PodStates, uid: &str) -> bool {
    match states.cluster.presence(uid).0 {
        ApiPresence::Listed(pod) => pod.deadline.is_some(),
        presence => matches!(presence, ApiPresence::Absent { .. }),
    }
}

fn state_of(container: &Container) -> TaskState {
    match ContainerState::try_from(container.state) {
        Ok(ContainerState::ContainerCreated) => TaskState::Created,
        Ok(ContainerState::ContainerRunning) => TaskState::Running,
        Ok(ContainerState::ContainerExited) => TaskState::Ended,
        Ok(ContainerState::ContainerUnknown) | Err(_) => TaskState::Unknown,
    }
}
