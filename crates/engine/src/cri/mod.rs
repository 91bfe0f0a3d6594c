//! The subset of CRI messages that the janitor reads, a client for its own calls, and the runtimes' error texts.
//! Relayed calls do not pass through here.

mod client;
pub mod containerd;
mod failure;
mod method;

pub use client::{Client, Verbosity};
pub use failure::Failure;
pub use method::Method;
pub use tonic::{Code, Status};

/// The subset of CRI in `proto/cri.proto`.
pub mod api {
    include!(concat!(env!("OUT_DIR"), "/cri.rs"));
}

/// The largest message that the proxy decodes. CRI-O sends up to 80 MiB; the relay itself has no limit.
pub const MAX_MESSAGE: usize = 80 << 20;

impl api::PodSandbox {
    /// Its pod's.
    pub fn uid(&self) -> &str {
        self.metadata.as_ref().map_or("", |metadata| &metadata.uid)
    }
}

impl api::Container {
    /// Its pod's, by its label: Docker keeps a container whose sandbox was removed.
    pub fn uid(&self) -> &str {
        self.labels.get(UID_LABEL).map_or("", String::as_str)
    }
}

pub const UID_LABEL: &str = "io.kubernetes.pod.uid";
