//! Everything in which the three runtimes behave differently. No other file asks which one it is.
//!
//! Their error texts are in `cri/failure.rs`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::timing::ROOTFS_UNMOUNT;

/// containerd's shim gives up on a busy rootfs after 2.5 s.
const SHIMS_LAST_TRY: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Runtime {
    #[default]
    Containerd,
    CriO,
    Docker,
}

impl Runtime {
    /// From the name in its Version reply.
    pub fn from_name(name: &str) -> Self {
        match name {
            "docker" => Self::Docker,
            "cri-o" => Self::CriO,
            _ => Self::Containerd,
        }
    }

    /// The usual places of a task's OCI bundle.
    pub fn bundle_folders(self, socket_dir: &Path, id: &str) -> Vec<PathBuf> {
        let (states, namespace) = match self {
            Self::CriO => {
                return vec![
                    format!("/run/containers/storage/overlay-containers/{id}/userdata").into(),
                ];
            }
            // MicroK8s and k0s keep the state in a folder beside the socket.
            Self::Containerd => (
                vec![
                    socket_dir.into(),
                    socket_dir.join("containerd"),
                    "/run/containerd".into(),
                ],
                "k8s.io",
            ),
            Self::Docker => (
                ["/run/containerd", "/run/docker/containerd/daemon"]
                    .map(PathBuf::from)
                    .into(),
                "moby",
            ),
        };
        let shims = [
            "io.containerd.runtime.v2.task",
            "io.containerd.runtime.v1.linux",
        ];
        states
            .iter()
            .flat_map(|state| shims.map(|shim| state.join(shim).join(namespace).join(id)))
            .collect()
    }

    /// The others mount it in their image store, and name that path in the bundle's spec.
    pub fn has_rootfs_in_bundle(self) -> bool {
        self == Self::Containerd
    }

    /// Docker names a task's layer and netns in files of its own.
    pub fn has_docker_metadata(self) -> bool {
        self == Self::Docker
    }

    /// CRI-O's shim is conmon, the parent of the one container that it serves.
    pub fn uses_conmon(self) -> bool {
        self == Self::CriO
    }

    /// Whether a verbose PodSandboxStatus waits for the shim, and so shows that it hangs.
    pub fn verbose_status_asks_shim(self) -> bool {
        self == Self::Containerd
    }

    /// Whether its socket also serves containerd's own API, which lists containers one by one.
    pub fn streams_its_containers(self) -> bool {
        self == Self::Containerd
    }

    /// Whether a stopped task's rootfs and shm may stay mounted until it is removed.
    pub fn keeps_mounts_until_removal(self) -> bool {
        self == Self::CriO
    }

    /// How long after a task's death its rootfs may be unmounted. None if it is the runtime's to keep.
    pub fn rootfs_wait(
        self,
        is_busy: bool,
        is_stop_asked: bool,
        patience: Duration,
    ) -> Option<Duration> {
        match (self, is_busy) {
            (Self::Containerd, true) => Some(ROOTFS_UNMOUNT),
            (Self::Containerd, false) => Some(SHIMS_LAST_TRY),
            (_, true) if is_stop_asked => Some(Duration::ZERO),
            (Self::CriO, true) => Some(patience),
            // Docker mounts it again for `docker cp`, however long ago the container died.
            (Self::Docker, true) | (_, false) => None,
        }
    }

    /// Whether a stopped sandbox's netns file in this state was left behind.
    pub fn has_left_netns(self, exists: bool, is_mounted: bool) -> bool {
        match self {
            Self::Containerd => exists,
            // Docker collects the empty files later.
            Self::Docker => is_mounted,
            // It may keep the namespace until the removal.
            Self::CriO => false,
        }
    }
}
