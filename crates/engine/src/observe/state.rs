//! What one pass leaves for the next, and what the proxy has seen of calls.
//!
//! It answers the quick questions on the path of every stop, which spare a healthy pod a whole pass. For those it reads
//! a few of the runtime's files, and makes no call.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::{Mutex, MutexGuard};

use super::api::{Cluster, Listed};
use super::kubelet::origin::Source;
use super::kubelet::unseen_start::UnseenStart;
use super::runtime::bundles::Bundle;
use super::runtime::calls::Calls;
use super::runtime::cni;
use crate::cri::api::PodSandbox;
use crate::cri::{Failure, Status};
use crate::kernel::{Dir, if_present};
use crate::store::Notes;
use planner::model::{
    ApiPresence, DriverAnswer, HANDED_BACK, InitProcess, Labels, Mount, MountId, NodePath, OPT_OUT,
    Origin, Pod, PodRef, PodRules, RuntimeError, StopErrorKind, StopRecord, TaskState, opts_out,
};

#[derive(derive_new::new)]
pub struct Cache {
    pub(super) cluster: Cluster,
    pub(super) notes: Notes,
    #[new(default)]
    pub calls: Calls,
    #[new(default)]
    memory: Mutex<Memory>,
}

/// Facts whose sources vanish before the fault does, and first sightings.
#[derive(Default)]
pub(super) struct Memory {
    pub pods: HashMap<String, KnownPod>,
    pub tasks: HashMap<String, KnownTask>,
    pub stray_netns: HashMap<NodePath, SystemTime>,
    /// The pods with a RunPodSandbox in flight, once for each call.
    pub starting: Vec<String>,
    /// Those of the last pass.
    pub rules: PodRules,
}

#[derive(Clone, Default)]
pub(super) struct KnownPod {
    pub id: PodRef,
    pub source: Source,
    /// When the kubelet read the manifest of a static pod, as its newest sandbox says.
    pub config_seen: Option<SystemTime>,
    /// None if neither the API server nor the runtime has told of the pod.
    pub labels: Option<Arc<Labels>>,
    pub opted_out: bool,
    pub may_force: bool,
    pub unseen_start: UnseenStart,
    pub finished_since: Option<SystemTime>,
    pub network_mounts: Vec<Mount>,
    /// The binds of its tmpfs volumes on the host's own folders.
    pub propagated: Vec<Mount>,
    /// By the mount point, relative to the pod's folder.
    pub drivers_answers: HashMap<NodePath, (DriverAnswer, SystemTime)>,
}

#[derive(Clone, Default)]
pub(super) struct KnownTask {
    pub uid: String,
    pub sandbox: String,
    pub state: TaskState,
    pub bundle: Bundle,
    pub dead_since: Option<SystemTime>,
    /// The mount of its network namespace, if that was the only one on the file.
    pub netns_mount: Option<MountId>,
}

impl Cache {
    pub(super) fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock()
    }

    pub(super) fn remember_sandbox(&self, sandbox: &PodSandbox) {
        let mut memory = self.memory();
        let known = memory.pods.entry(sandbox.uid().into()).or_default();
        let id = sandbox.metadata.clone().map(|it| PodRef {
            uid: it.uid,
            namespace: it.namespace,
            name: it.name,
        });
        // Another name can only have come from a forged mirror.
        if let Some(id) = id.filter(|id| *id != known.id) {
            known.id = id;
            known.labels = Some(Arc::new(sandbox.labels.clone().into_iter().collect()));
            known.opted_out = sandbox
                .annotations
                .get(OPT_OUT)
                .is_some_and(|value| opts_out(value));
        }
        if let Some(source) = sandbox.annotations.get("kubernetes.io/config.source") {
            known.source = Source::of(source);
        }
        if let Some(seen) = sandbox
            .annotations
            .get("kubernetes.io/config.seen")
            .filter(|_| known.source == Source::File)
        {
            known.config_seen = known
                .config_seen
                .max(seen.parse::<jiff::Timestamp>().ok().map(Into::into));
        }
    }

    /// The API server's word is the newest: an annotation can change after the sandbox was made.
    pub(super) fn identify(&self, uid: &str) -> (ApiPresence, KnownPod) {
        let (presence, listed) = match uid.contains(HANDED_BACK) {
            // It is the janitor's own, so the API server need not be asked.
            true => (
                ApiPresence::Absent {
                    since: UNIX_EPOCH,
                    grace: Duration::ZERO,
                    left: UNIX_EPOCH,
                },
                None,
            ),
            false => self.cluster.presence(uid),
        };
        let Memory { pods, rules, .. } = &mut *self.memory();
        let known = pods.entry(uid.into()).or_default();
        known.id.uid = uid.into();
        // Any tenant can make a mirror, so it must bear the name that the pod is known by.
        let is_its_own = |listed: &Listed| {
            !listed.is_mirror || known.id.name.is_empty() || known.id == listed.id
        };
        if let Some(listed) = listed.filter(is_its_own) {
            known.id = listed.id;
            known.labels = Some(listed.labels);
            known.opted_out = listed.opted_out;
            known.source = match (listed.is_mirror, known.source) {
                (false, _) => Source::Api,
                (true, Source::File) => Source::File,
                (true, _) => Source::OtherStatic,
            };
        }
        let namespace = &known.id.namespace;
        let labels = known.labels.as_deref();
        let is_skipped = !uid.contains(HANDED_BACK) && rules.skips(namespace, labels);
        let opted_out = is_skipped || (known.opted_out && !rules.ignores_annotation);
        let may_force = rules.forces(namespace, labels);
        (
            presence,
            KnownPod {
                opted_out,
                may_force,
                ..known.clone()
            },
        )
    }

    /// Whether the sandbox has a stacked netns, a corrupt CNI cache file or a dead container's rootfs, or may have.
    pub fn needs_repair_before_stop(&self, sandbox: &str) -> bool {
        let is_amiss = |KnownTask {
                            bundle,
                            netns_mount,
                            ..
                        }: &KnownTask| {
            let is_layered =
                |path| !mount_on(path).is_ok_and(|top| top.is_none() || top == *netns_mount);
            bundle.netns.as_ref().is_some_and(is_layered)
                || (bundle.init().is_ok_and(|init| init == InitProcess::Gone)
                    && bundle.rootfs.as_ref().is_some_and(may_be_mounted))
        };
        let tasks = self.tasks_of(sandbox);
        let corrupt = || cni::cache_files().and_then(|files| cni::corrupt(&files, sandbox, false));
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
        self.memory()
            .tasks
            .values()
            .filter(|task| task.sandbox == sandbox)
            .cloned()
            .collect()
    }

    /// The UID of the sandbox's pod, as last seen.
    pub fn uid_of(&self, sandbox: &str) -> Option<String> {
        self.memory()
            .tasks
            .get(sandbox)
            .map(|task| task.uid.clone())
    }

    /// Those that the pod had at the last pass.
    pub fn network_mounts(&self, uid: &str) -> Vec<Mount> {
        self.memory()
            .pods
            .get(uid)
            .map(|known| known.network_mounts.clone())
            .unwrap_or_default()
    }

    /// Keeps the runtime's error for the planner. False for an error that says nothing about the task.
    pub fn note_stop_error(&self, task: &str, status: &Status) -> bool {
        let Some(kind) = stop_error_kind(Failure::of(status)) else {
            return false;
        };
        self.update_stop(task, |stop| {
            stop.asked.get_or_insert_with(SystemTime::now);
            stop.error = Some(RuntimeError::new(kind, status.message()));
        });
        true
    }

    pub fn update_stop(&self, task: &str, change: impl FnOnce(&mut StopRecord)) {
        self.notes.update(task, |note| change(&mut note.stop));
    }

    /// Counts a RunPodSandbox as in flight, until [`Self::start_ended`].
    pub fn start_began(&self, uid: &str) {
        self.memory().starting.push(uid.into());
    }

    pub fn start_ended(&self, uid: &str) {
        let starting = &mut self.memory().starting;
        if let Some(index) = starting.iter().position(|each| each == uid) {
            starting.swap_remove(index);
        }
    }

    pub fn is_starting(&self, uid: &str) -> bool {
        self.memory().starting.iter().any(|each| each == uid)
    }

    /// For the next pass. `mount` is relative to the pod's folder.
    pub fn note_drivers_answer(&self, uid: &str, mount: &NodePath, answer: DriverAnswer) {
        if let Some(known) = self.memory().pods.get_mut(uid) {
            known
                .drivers_answers
                .insert(mount.clone(), (answer, SystemTime::now()));
        }
    }

    /// What is known of a pod without a pass. `named` is used if the janitor has not met it yet.
    pub fn cached_pod(&self, named: PodRef) -> Pod {
        let (presence, known) = self.identify(&named.uid);
        let origin = if known.source == Source::Api {
            Origin::Api
        } else {
            Origin::default()
        };
        let id = if known.id.name.is_empty() {
            named
        } else {
            known.id
        };
        let KnownPod {
            opted_out,
            may_force,
            finished_since,
            ..
        } = known;
        Pod {
            id,
            presence,
            origin,
            opted_out,
            may_force,
            finished_since,
            ..Pod::default()
        }
    }
}

/// None for an error that says nothing about the task.
pub(super) fn stop_error_kind(failure: Failure) -> Option<StopErrorKind> {
    Some(match failure {
        Failure::Unavailable
        | Failure::RemovalInProgress
        | Failure::NotFound
        | Failure::NoSuchContainer
        | Failure::TooLarge => {
            return None;
        }
        Failure::NetnsFile => StopErrorKind::NetnsFile,
        Failure::CniCache => StopErrorKind::CniCache,
        Failure::CniParse => StopErrorKind::CniParse,
        Failure::Signal => StopErrorKind::Signal,
        Failure::CniDel => StopErrorKind::Cni,
        Failure::Shm | Failure::BusyMount => StopErrorKind::BusyMount,
        Failure::LostState => StopErrorKind::LostState,
        Failure::Nsenter | Failure::LostShim | Failure::StopTimeout | Failure::Other => {
            StopErrorKind::Other
        }
    })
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
