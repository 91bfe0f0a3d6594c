//! What one look leaves for the next: facts whose sources vanish before the trouble does, and first sightings.

use std::collections::HashMap;
use std::time::{Instant, SystemTime};

use super::bundles::Bundle;
use super::origin::Source;
use crate::model::{Device, DriverAnswer, Mount, MountId, NodePath, PodRef, TaskState};

#[derive(Default)]
pub struct Memory {
    pub pods: HashMap<String, KnownPod>,
    pub tasks: HashMap<String, KnownTask>,
    /// A hung mount or shim is not asked again at every look, since each time costs the full wait.
    pub hung: HashMap<Device, Instant>,
    pub stray_netns: HashMap<NodePath, SystemTime>,
    pub runtime_unhealthy_at: Option<SystemTime>,
    pub silent_shims: HashMap<String, Instant>,
}

#[derive(Clone, Default)]
pub struct KnownPod {
    pub id: PodRef,
    pub source: Source,
    pub opted_out: bool,
    pub finished_since: Option<SystemTime>,
    pub network_mounts: Vec<Mount>,
    /// By the mount point, relative to the pod's folder.
    pub drivers_answers: HashMap<NodePath, (DriverAnswer, SystemTime)>,
}

#[derive(Clone, Default)]
pub struct KnownTask {
    pub uid: String,
    pub sandbox: String,
    pub state: TaskState,
    pub bundle: Bundle,
    pub dead_since: Option<SystemTime>,
    /// The mount of its network namespace, if that was the only one on the file.
    pub netns_mount: Option<MountId>,
}
