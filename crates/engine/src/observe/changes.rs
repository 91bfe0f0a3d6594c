//! Tells the agent, which sees no call, when to look: a container has exited, or the mount table has changed.
//!
//! These are only hints. If one is missed, the next sweep finds the same a few seconds later.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use prost::Message;

use crate::cri::{self, Code, Status};
use crate::kernel::{blocking, mountinfo};

const RETRY: Duration = Duration::from_secs(2);

/// CRI's own stream is not used: before containerd 2, a second reader would take events away from the kubelet.
const SUBSCRIBE: &str = "/containerd.services.events.v1.Events/Subscribe";

#[derive(Clone, Message)]
struct SubscribeRequest {
    #[prost(string, repeated, tag = "1")]
    filters: Vec<String>,
}

#[derive(Clone, Message)]
struct Envelope {
    #[prost(message, optional, tag = "4")]
    event: Option<AnyTaskExit>,
}

#[derive(Clone, Message)]
struct AnyTaskExit {
    #[prost(message, optional, tag = "2")]
    value: Option<TaskExit>,
}

#[derive(Clone, Message)]
struct TaskExit {
    #[prost(string, tag = "1")]
    container_id: String,
    /// Another than the container's for an exec, such as a probe.
    #[prost(string, tag = "2")]
    id: String,
}

/// Returns only if the runtime has no such events.
pub async fn on_each_exit(runtime_socket: &Path, exited: impl Fn()) {
    let client = cri::Client::new(runtime_socket);
    let follow = || async {
        let request = SubscribeRequest {
            filters: vec![r#"topic=="/tasks/exit""#.into()],
        };
        let mut events = client
            .stream::<Envelope>(SUBSCRIBE, tonic::Request::new(request))
            .await?;
        while let Some(envelope) = events.message().await? {
            if envelope
                .event
                .and_then(|event| event.value)
                .is_some_and(|exit| exit.id == exit.container_id)
            {
                exited();
            }
        }
        Ok::<_, Status>(())
    };
    while !follow()
        .await
        .is_err_and(|status| status.code() == Code::Unimplemented)
    {
        tokio::time::sleep(RETRY).await;
    }
}

pub async fn on_each_mount_change(changed: impl Fn()) -> io::Result<()> {
    let table = Arc::new(mountinfo::Changes::watch()?);
    loop {
        let table = table.clone();
        // In short turns, so that the thread ends soon after the agent has.
        match blocking(move || Ok(table.any(500u16.into()))).await? {
            Ok(false) | Err(Errno::EINTR) => {}
            polled => polled.map(|_| changed())?,
        }
    }
}
