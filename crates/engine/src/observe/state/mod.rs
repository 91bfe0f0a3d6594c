//! The one owner of what the janitor remembers of each pod: facts whose sources vanish before the fault does, what the
//! proxy has seen of calls, and what the last reconcile found. Only this module's methods change it.

mod quick_checks;
mod sightings;
mod verdicts;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;

use super::Caller;
use super::api::{Cluster, Listed};
use super::kubelet::origin::ConfigSource;
use super::kubelet::unseen_start::UnseenStart;
use super::runtime::bundles::Bundle;
use super::runtime::calls::Calls;
use crate::config::Settings;
use crate::cri::api::PodSandbox;
use crate::cri::{Failure, Status};
use crate::store::Notes;
use planner::model::{
    ApiPresence, DriverAnswer, HANDED_BACK, Labels, Mount, MountId, NodePath, OPT_OUT, Origin,
    PendingCall, Pod, PodRef, PodRules, RuntimeError, StopErrorKind, StopRecord, TaskState,
    opts_out,
};
use verdicts::LastReconcile;

pub struct PodStates {
    pub(super) caller: Caller,
    pub(super) cluster: Cluster,
    pub(super) notes: Notes,
    pub calls: Calls,
    memory: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    /// By their UIDs.
    pods: HashMap<String, KnownPod>,
    reconciles: BTreeMap<String, LastReconcile>,
    /// By their IDs.
    tasks: HashMap<String, KnownTask>,
    /// The pods with a RunPodSandbox in flight, once for each call.
    starting: Vec<String>,
    /// Those of the last reconcile.
    rules: PodRules,
}

#[derive(Clone, Default)]
pub(super) struct KnownPod {
    pub id: PodRef,
    pub source: ConfigSource,
    /// When the kubelet read the manifest of a static pod, as its newest sandbox says.
    pub config_seen: Option<SystemTime>,
    /// None if neither the API server nor the runtime has told of the pod.
    pub labels: Option<Arc<Labels>>,
    pub opted_out: bool,
    pub may_force: bool,
    pub unseen_start: UnseenStart,
    pub finished_since: Option<SystemTime>,
    pub network_mounts: Vec<Mount>,
    pub nested_on_host: Vec<NodePath>,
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

impl PodStates {
    pub(super) fn new(settings: &Settings, caller: Caller) -> Self {
        Self {
            caller,
            cluster: Cluster::new(settings),
            notes: match caller {
                Caller::Command => Notes::load_read_only(&settings.run_dir()),
                Caller::Agent | Caller::Proxy => Notes::load(&settings.run_dir()),
            },
            calls: Calls::default(),
            memory: Mutex::new(Memory {
                rules: settings.policy.rules.clone(),
                ..Memory::default()
            }),
        }
    }

    pub(super) fn set_rules(&self, rules: &PodRules) {
        self.memory.lock().rules.clone_from(rules);
    }

    pub(super) fn uids(&self) -> Vec<String> {
        self.memory.lock().pods.keys().cloned().collect()
    }

    pub(super) fn task(&self, id: &str) -> Option<KnownTask> {
        self.memory.lock().tasks.get(id).cloned()
    }

    pub(super) fn remember_task(&self, id: &str, task: KnownTask) {
        self.memory.lock().tasks.insert(id.into(), task);
    }

    /// Forgets the pods and tasks that a read of the whole node has not found.
    pub(super) fn retain(&self, uids: &BTreeSet<String>, tasks: &BTreeSet<&String>) {
        self.cluster.prune(uids);
        let mut memory = self.memory.lock();
        memory.pods.retain(|uid, _| uids.contains(uid));
        memory.reconciles.retain(|uid, _| uids.contains(uid));
        memory.tasks.retain(|id, _| tasks.contains(id));
    }

    pub(super) fn starting(&self) -> BTreeSet<String> {
        self.memory.lock().starting.iter().cloned().collect()
    }

    pub fn lasting_calls(&self) -> Vec<PendingCall> {
        self.calls.lasting(SystemTime::now())
    }

    pub(super) fn remember_sandbox(&self, sandbox: &PodSandbox) {
        let mut memory = self.memory.lock();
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
            known.source = ConfigSource::of(source);
        }
        if let Some(seen) = sandbox
            .annotations
            .get("kubernetes.io/config.seen")
            .filter(|_| known.source == ConfigSource::File)
        {
            known.config_seen = known
                .config_seen
                .max(seen.parse::<jiff::Timestamp>().ok().map(Into::into));
        }
    }

    /// What the API server says is the newest: an annotation can change after the sandbox was made.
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
        let Memory { pods, rules, .. } = &mut *self.memory.lock();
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
            known.nested_on_host = listed.nested_on_host;
            known.source = match (listed.is_mirror, known.source) {
                (false, _) => ConfigSource::Api,
                (true, ConfigSource::File) => ConfigSource::File,
                (true, _) => ConfigSource::OtherStatic,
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

    /// The UID of the sandbox's pod, as last seen.
    pub fn uid_of(&self, sandbox: &str) -> Option<String> {
        self.memory
            .lock()
            .tasks
            .get(sandbox)
            .map(|task| task.uid.clone())
    }

    /// Those that the pod had at the last reconcile.
    pub fn network_mounts(&self, uid: &str) -> Vec<Mount> {
        self.memory
            .lock()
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
        self.memory.lock().starting.push(uid.into());
    }

    pub fn start_ended(&self, uid: &str) {
        let starting = &mut self.memory.lock().starting;
        if let Some(index) = starting.iter().position(|each| each == uid) {
            starting.swap_remove(index);
        }
    }

    pub fn is_starting(&self, uid: &str) -> bool {
        self.memory.lock().starting.iter().any(|each| each == uid)
    }

    /// For the next reconcile. `mount` is relative to the pod's folder.
    pub fn note_drivers_answer(&self, uid: &str, mount: &NodePath, answer: DriverAnswer) {
        if let Some(known) = self.memory.lock().pods.get_mut(uid) {
            known
                .drivers_answers
                .insert(mount.clone(), (answer, SystemTime::now()));
        }
    }

    /// What is known of a pod without a reconcile. `named` is used if the janitor has not met it yet.
    pub fn cached_pod(&self, named: PodRef) -> Pod {
        let (presence, known) = self.identify(&named.uid);
        let origin = if known.source == ConfigSource::Api {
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
