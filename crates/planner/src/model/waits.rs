//! What the kubelet can wait for that is no mount: a hook, a device driver, a block device, a call to the runtime.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::NodePath;

/// A container's lifecycle hook. Its command or URL may hold a secret, and is not kept.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Hook {
    pub container: String,
    pub event: HookEvent,
    pub handler: HookHandler,
    /// The ID of the container, if the pod's status shows it as running. It does not until postStart has ended.
    pub reported_running: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display)]
#[strum(serialize_all = "camelCase")]
pub enum HookEvent {
    PostStart,
    PreStop,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display)]
#[strum(serialize_all = "camelCase")]
pub enum HookHandler {
    Exec,
    HttpGet { is_to_the_pod: bool },
    Sleep,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ContainerImage {
    pub container: String,
    pub image: String,
    /// The kubelet pulls it even if the node has it.
    pub is_always_pulled: bool,
}

/// A ResourceClaim that the kubelet holds prepared for a pod, with one of its DRA drivers.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct DeviceClaim {
    pub name: String,
    pub driver: String,
    /// None if that could not be told.
    pub driver_runs: Option<bool>,
}

/// A bind of a raw block volume's device file, which the kubelet or a CSI driver made for one pod.
#[derive(Clone, Debug, Default, Serialize)]
pub struct BlockDevice {
    pub path: NodePath,
    pub csi_driver: Option<String>,
}

/// A call of the kubelet's that the runtime has not answered.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PendingCall {
    pub method: String,
    /// The ID of a container or a sandbox, or the UID of a pod.
    pub subject: String,
    pub since: SystemTime,
}
