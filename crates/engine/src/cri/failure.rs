//! The one table of the runtimes' error texts. From here on an error is an enum.

use tonic::{Code, Status};

/// Why a runtime failed a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Failure {
    /// The code is NotFound.
    NotFound,
    /// Docker does not know the ID, under a code that the kubelet does not take for NotFound.
    NoSuchContainer,
    /// The file that pins the network namespace is busy, stale or no namespace.
    NetnsFile,
    /// Docker's shim could not read the pod's address with `nsenter`.
    Nsenter,
    /// libcni cannot parse its cached result, so every CNI DEL fails.
    CniCache,
    /// A CNI plugin cannot parse something, which may be a file of its own.
    CniParse,
    /// CNI DEL failed for another reason.
    CniDel,
    /// The sandbox's shm cannot be unmounted.
    Shm,
    /// A rootfs or another of the runtime's mounts is busy.
    BusyMount,
    /// The runtime lost its connection to the shim.
    LostShim,
    /// crun has deleted a container's state, and the shim does not take crun's words for "no such container".
    LostState,
    /// runc could not send a signal to a container.
    Signal,
    /// A list is larger than gRPC is set to carry.
    TooLarge,
    /// An earlier removal is still at work: do not retry in parallel.
    RemovalInProgress,
    /// A container did not end in time. On containerd a busy rootfs looks like this too.
    StopTimeout,
    /// The runtime is down or still starting.
    Unavailable,
    Other,
}

/// A row matches if the message holds all of its texts, in lower case. The first match wins, so a cause stands
/// above the texts that wrap it.
const TEXTS: &[(Failure, &[&str])] = &[
    // libcni, in every runtime
    (Failure::CniCache, &["cached result"]),
    (Failure::CniCache, &["cached network"]),
    // The CNI plugins, on a file that is no longer a mount
    (Failure::NetnsFile, &["unknown fs magic"]),
    // containerd
    (Failure::NetnsFile, &["check network namespace closed"]),
    (Failure::NetnsFile, &["failed to remove network namespace"]),
    (
        Failure::NetnsFile,
        &["failed to check sandbox network namespace"],
    ),
    (
        Failure::NetnsFile,
        &["network namespace", "is not fully closed"],
    ),
    // CRI-O. Its "failed to remove netns path" is not here: that follows a failed CNI DEL, which still needs the file.
    (Failure::NetnsFile, &["unable to remove managed namespaces"]),
    // Go's JSON decoder, in a plugin's DEL
    (
        Failure::CniParse,
        &["failed (delete)", "unexpected end of json input"],
    ),
    (Failure::CniParse, &["failed (delete)", "invalid character"]),
    // containerd; CRI-O twice; dockershim and cri-dockerd
    (Failure::CniDel, &["failed to destroy network for"]),
    (Failure::CniDel, &["network teardown failed for"]),
    (Failure::CniDel, &["stop pod network"]),
    (Failure::CniDel, &["failed to teardown pod"]),
    // dockershim and cri-dockerd
    (Failure::Nsenter, &["nsenter"]),
    (Failure::Nsenter, &["failed on the status hook"]),
    (Failure::Nsenter, &["invalid network status for"]),
    (Failure::Nsenter, &["device \"eth0\" does not exist"]),
    // containerd; then any runtime
    (Failure::Shm, &["failed to cleanup sandbox files"]),
    (Failure::Shm, &["unmount shm"]),
    (Failure::Shm, &["unmount", "/shm"]),
    (Failure::BusyMount, &["device or resource busy"]),
    (Failure::BusyMount, &["failed rootfs umount"]),
    // containerd's shim, quoting crun
    (
        Failure::LostState,
        &[
            "unknown error after kill",
            "/status`: no such file or directory",
        ],
    ),
    // runc; containerd's shim; Docker; gRPC
    (Failure::Signal, &["unable to signal init"]),
    (Failure::Signal, &["unknown error after kill"]),
    (
        Failure::Signal,
        &["cannot kill container", "permission denied"],
    ),
    (
        Failure::Signal,
        &["cannot stop container", "permission denied"],
    ),
    (Failure::TooLarge, &["message larger than max"]),
    // containerd, then Docker
    (Failure::LostShim, &["ttrpc: closed"]),
    (Failure::RemovalInProgress, &["already in removing state"]),
    (
        Failure::RemovalInProgress,
        &["removal of container", "already in progress"],
    ),
    (
        Failure::StopTimeout,
        &["an error occurs during waiting for container"],
    ),
    (Failure::StopTimeout, &["wait sandbox container"]),
    (Failure::StopTimeout, &["did not receive an exit event"]),
    (Failure::StopTimeout, &["operation timeout"]),
    (Failure::StopTimeout, &["context deadline exceeded"]),
    // Docker. It stands last because it is answered with success, and may be joined to another error.
    (Failure::NoSuchContainer, &["no such container"]),
];

impl Failure {
    pub fn classify(code: Code, message: &str) -> Self {
        let message = message.to_ascii_lowercase();
        let by_text = TEXTS
            .iter()
            .find(|(_, texts)| texts.iter().all(|text| message.contains(text)));
        match (code, by_text.map(|(failure, _)| *failure)) {
            (Code::NotFound, None | Some(Self::NoSuchContainer)) => Self::NotFound,
            (Code::Unknown, Some(Self::NoSuchContainer)) => Self::NoSuchContainer,
            (_, Some(failure)) if failure != Self::NoSuchContainer => failure,
            (Code::DeadlineExceeded, _) => Self::StopTimeout,
            (Code::Unavailable, _) => Self::Unavailable,
            _ => Self::Other,
        }
    }

    pub fn of(status: &Status) -> Self {
        Self::classify(status.code(), status.message())
    }
}

#[cfg(test)]
mod tests {
    use super::Failure::*;
    use super::*;

    #[test]
    fn the_cause_wins_over_what_wraps_it() {
        let cases = [
            ("Error: No such container: 3f2a", NoSuchContainer),
            (
                "Error response from daemon: No such container: 3f2a",
                NoSuchContainer,
            ),
            (
                "failed to get sandbox ip: check network namespace closed: remove netns: unlinkat \
                 /var/run/netns/cni-1: device or resource busy",
                NetnsFile,
            ),
            (
                "failed to destroy network for sandbox \"a\": failed (delete): unknown FS magic on \"/x\": 1",
                NetnsFile,
            ),
            (
                "failed to destroy network for sandbox \"a\": failed to get network \"n\" cached result: EOF",
                CniCache,
            ),
            (
                "failed to destroy network for sandbox \"a\": context deadline exceeded",
                CniDel,
            ),
            (
                "networkPlugin cni failed to teardown pod \"a_b\" network: no such container",
                CniDel,
            ),
            (
                "unexpected command output nsenter: cannot open : No such file or directory",
                Nsenter,
            ),
            (
                "failed to unmount \"/run/containerd/io.containerd.grpc.v1.cri/sandboxes/a/shm\": busy",
                Shm,
            ),
            (
                "failed to stop container \"a\": failed to kill container \"a\": ttrpc: closed",
                LostShim,
            ),
            (
                "failed to kill container \"a\": unknown error after kill: crun did not terminate successfully: exit \
                 status 1: error opening file `/run/containerd/runc/k8s.io/a/status`: No such file or directory",
                LostState,
            ),
            (
                "unknown error after kill: runc did not terminate successfully: permission denied",
                Signal,
            ),
            (
                "failed to destroy network for sandbox \"a\": failed (delete): unexpected end of JSON input",
                CniParse,
            ),
            (
                "grpc: trying to send message larger than max (18003 vs. 16777)",
                TooLarge,
            ),
            (
                "removal of container a is already in progress",
                RemovalInProgress,
            ),
            (
                "failed to get checkpoint for sandbox \"a\": checkpoint is not found",
                Other,
            ),
        ];
        for (message, failure) in cases {
            assert_eq!(
                Failure::classify(Code::Unknown, message),
                failure,
                "{message}"
            );
        }
    }

    /// Nested as CRI-O's source nests them. The second and third are from releases of 2025.
    #[test]
    fn crios_errors_are_known() {
        let teardown = "failed to destroy network for pod sandbox k8s_a(b): error removing pod from CNI network";
        let cases = [
            (
                "unable to remove managed namespaces: removing namespaces encountered the following errors \
                 [unable to unmount /var/run/netns/a: device or resource busy]",
                NetnsFile,
            ),
            (
                &format!(
                    "{teardown}: stat netns path \"/var/run/netns/a\": no such file or directory"
                ),
                CniDel,
            ),
            (
                &format!("{teardown}: failed to remove netns path: device or resource busy"),
                CniDel,
            ),
            (
                "stop pod network: network teardown failed for pod sandbox k8s_a(b): exit status 1",
                CniDel,
            ),
            (
                "unable to unmount SHM: unable to unmount /run/a/userdata/shm: device or resource busy",
                Shm,
            ),
            (
                "failed to delete container a in pod sandbox b: unlinkat /merged: device or resource busy",
                BusyMount,
            ),
            (
                "failed to stop infra container for pod sandbox b: context deadline exceeded",
                StopTimeout,
            ),
            (
                "StopPodSandbox failed as the sandbox is not created: b",
                Other,
            ),
        ];
        for (message, failure) in cases {
            assert_eq!(
                Failure::classify(Code::Unknown, message),
                failure,
                "{message}"
            );
        }
    }

    #[test]
    fn the_code_decides_where_no_text_does() {
        assert_eq!(
            Failure::classify(Code::NotFound, "No such container: a"),
            NotFound
        );
        assert_eq!(
            Failure::classify(Code::Internal, "No such container: a"),
            Other
        );
        assert_eq!(Failure::classify(Code::DeadlineExceeded, ""), StopTimeout);
        assert_eq!(
            Failure::classify(Code::Unavailable, "server is not initialized yet"),
            Unavailable
        );
    }
}
