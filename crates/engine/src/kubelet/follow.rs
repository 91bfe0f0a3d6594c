//! Follows the kubelet through its starts. Each may bring another node name, root folder or runtime endpoint.

use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::sync::watch;

use super::{EndpointSource, Kubelet, same_socket};
use crate::kernel::{blocking, process};
use planner::model::Process;

const POLL: Duration = Duration::from_secs(1);

/// One start of the kubelet.
#[derive(Clone, Debug)]
pub struct Start {
    process: Process,
    /// The socket that it calls. None if its files have changed since, or cannot be read.
    pub endpoint: Option<PathBuf>,
}

impl Start {
    pub fn uses(&self, socket: &Path) -> bool {
        self.endpoint
            .as_ref()
            .is_some_and(|endpoint| same_socket(endpoint, socket))
    }

    pub fn bypasses(&self, socket: &Path) -> bool {
        self.endpoint.is_some() && !self.uses(socket)
    }

    fn find() -> Option<Self> {
        let kubelet = Kubelet::find().ok()??;
        let process = process::stat(kubelet.pid.cast_signed()).ok()??.process;
        let is_current = |source: &EndpointSource| {
            let is_a_real_flag = *source == EndpointSource::Flag && kubelet.k3s_files.is_empty();
            is_a_real_flag
                || kubelet
                    .is_older_than_its_files()
                    .is_ok_and(|is_older| !is_older)
        };
        let endpoint = kubelet
            .endpoint()
            .ok()
            .filter(|(_, source)| is_current(source))
            .map(|(socket, _)| socket);
        Some(Self { process, endpoint })
    }

    fn has_ended(&self) -> bool {
        process::stat(self.process.pid)
            .is_ok_and(|now| now.is_none_or(|now| now.process.started != self.process.started))
    }
}

/// The latest start, which stays while the kubelet is down. It is followed for as long as the result has a receiver.
pub fn follow() -> watch::Receiver<Option<Start>> {
    let (latest, receiver) = watch::channel(Start::find());
    tokio::spawn(async move {
        while !latest.is_closed() {
            tokio::time::sleep(POLL).await;
            let has_ended = latest.borrow().as_ref().is_none_or(Start::has_ended);
            if has_ended && let Ok(Some(start)) = blocking(|| Ok(Start::find())).await {
                latest.send_replace(Some(start));
            }
        }
    });
    receiver
}
