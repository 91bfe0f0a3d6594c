//! A disk that is still staged, mounted or mapped although no pod on the node uses it.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Holder, Known, NodePath, PodRef, Process};

#[derive(Clone, Debug)]
pub struct StrandedVolume {
    /// Its staging mount, or the bind of its raw device.
    pub path: NodePath,
    pub state: Stranded,
    /// The name of its PersistentVolume. Known only if a pod was seen to use it.
    pub name: Option<String>,
    pub claim: Option<ClaimRef>,
    /// When it was first found unused.
    pub since: SystemTime,
    pub users: Known<DiskUsers>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stranded {
    Staged,
    /// Its staging mount is gone, and its filesystem is not.
    Unstaged,
    /// A raw block volume.
    Mapped,
}

/// A PersistentVolumeClaim.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ClaimRef {
    pub uid: String,
    pub namespace: String,
    pub name: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DiskUsers {
    pub mounts: Vec<OtherMount>,
    pub holders: Vec<Holder>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OtherMount {
    pub point: NodePath,
    /// One in its mount namespace, unless that is the host's.
    pub process: Option<Process>,
    pub pod: Option<PodRef>,
}
