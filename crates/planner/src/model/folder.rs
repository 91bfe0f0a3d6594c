//! A pod's folder and the volumes in it.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::NodePath;

/// The pod's folder, seen without entering any mount.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Folder {
    pub volumes: Vec<Volume>,
    /// Unmounted mount points that are not empty, and what lies beside a CSI volume's, relative to the folder.
    pub underlying_files: Vec<NodePath>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Volume {
    /// `volumes/PLUGIN/NAME`
    pub relative: NodePath,
    pub kind: VolumeKind,
}

#[derive(Clone, Debug, Default, Serialize)]
pub enum VolumeKind {
    Scratch {
        /// When the kubelet began to tear it down, at the latest.
        marker_gone: Option<SystemTime>,
    },
    Csi(CsiVolume),
    #[default]
    Other,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct CsiVolume {
    pub data: Option<VolData>,
    /// A copy of `vol_data.json`, looked for only when the file is lost.
    pub saved: Option<String>,
    pub has_mount_point: bool,
    /// Its disk is still mounted for the node.
    pub staged: bool,
    /// What the driver last told the janitor of this volume, and when.
    pub answer: Option<(DriverAnswer, SystemTime)>,
}

/// How the janitor's own NodeUnpublishVolume ended. Nothing else shows whether a driver is at work on a mount.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum DriverAnswer {
    /// The call has not ended.
    Pending,
    Done,
    /// It is at work, or may be: it said so, ran out of time, or could not be asked.
    Busy(String),
    /// It has tried, and failed.
    Failed(String),
    Absent,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VolData {
    pub driver_name: String,
    pub volume_handle: String,
}
