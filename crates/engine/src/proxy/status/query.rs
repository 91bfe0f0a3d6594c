//! One call about one sandbox or container, and what else the runtime can be asked about it.

use std::time::Duration;

use prost::Message;

use super::memory::{Kind, MAX_ID, Subject};
use crate::cri::Method;
use crate::cri::api::*;
use crate::proxy::{Next, Reply, Unary};

pub struct StatusQuery {
    pub subject: Subject,
    pub verbose: bool,
    pub unary: Unary,
    pub next: Next,
}

/// What a list made just now says.
pub enum Listed {
    Absent,
    Sandbox(Box<PodSandbox>),
    Container(ContainerState),
    /// The list failed, or is not about exactly this ID.
    Unclear,
}

impl Listed {
    pub fn not_running(&self) -> bool {
        match self {
            Self::Absent => true,
            Self::Sandbox(sandbox) => sandbox.state == PodSandboxState::SandboxNotready as i32,
            Self::Container(ContainerState::ContainerCreated | ContainerState::ContainerExited) => {
                true
            }
            Self::Container(_) | Self::Unclear => false,
        }
    }
}

impl StatusQuery {
    /// The subject, and whether the request is verbose.
    pub fn parse(kind: Kind, unary: &Unary) -> Option<(Subject, bool)> {
        // The ID is the first field of all six requests, and `verbose` the second of both status requests.
        let (id, verbose) = if asks_status(unary.call.method) {
            unary
                .decode()
                .map(|request: ContainerStatusRequest| (request.container_id, request.verbose))?
        } else {
            (
                unary.decode::<RemoveContainerRequest>()?.container_id,
                false,
            )
        };
        (1..=MAX_ID).contains(&id.len()).then(|| {
            (
                Subject {
                    kind,
                    id: id.into(),
                },
                verbose,
            )
        })
    }

    pub fn method(&self) -> Method {
        self.unary.call.method
    }

    pub fn asks_status(&self) -> bool {
        asks_status(self.method())
    }

    pub async fn send(&self) -> Reply {
        self.unary.send(&self.next).await
    }

    pub async fn fresh_list(&self, limit: Duration) -> Listed {
        let id = self.subject.id.to_string();
        let entries: Option<Vec<_>> = match self.subject.kind {
            Kind::Sandbox => {
                let request = ListPodSandboxRequest {
                    filter: Some(PodSandboxFilter {
                        id,
                        ..Default::default()
                    }),
                };
                let entry =
                    |sandbox: PodSandbox| (sandbox.id.clone(), Listed::Sandbox(sandbox.into()));
                let list = self
                    .call::<ListPodSandboxResponse>(Method::ListPodSandbox, &request, limit)
                    .await;
                list.map(|list| list.items.into_iter().map(entry).collect())
            }
            Kind::Container => {
                let request = ListContainersRequest {
                    filter: Some(ContainerFilter {
                        id,
                        ..Default::default()
                    }),
                };
                let entry = |it: Container| {
                    (
                        it.id,
                        it.state
                            .try_into()
                            .map_or(Listed::Unclear, Listed::Container),
                    )
                };
                let list = self
                    .call::<ListContainersResponse>(Method::ListContainers, &request, limit)
                    .await;
                list.map(|list| list.containers.into_iter().map(entry).collect())
            }
        };
        let Some(mut entries) = entries else {
            return Listed::Unclear;
        };
        // Runtimes take a prefix for an ID.
        entries.retain(|(id, _)| id.starts_with(&*self.subject.id));
        match entries.pop() {
            None => Listed::Absent,
            Some((id, entry)) if id == *self.subject.id && entries.is_empty() => entry,
            Some(_) => Listed::Unclear,
        }
    }

    pub async fn runtime_name(&self, limit: Duration) -> Option<String> {
        let request = VersionRequest {
            version: "0.1.0".into(),
        };
        Some(
            self.call::<VersionResponse>(Method::Version, &request, limit)
                .await?
                .runtime_name,
        )
    }

    async fn call<R: Message + Default>(
        &self,
        method: Method,
        request: &impl Message,
        limit: Duration,
    ) -> Option<R> {
        let reply = Box::pin(
            self.unary
                .sibling(method, request)
                .with_timeout(limit)
                .send(&self.next),
        );
        tokio::time::timeout(limit, reply).await.ok()?.decode()
    }
}

fn asks_status(method: Method) -> bool {
    matches!(method, Method::PodSandboxStatus | Method::ContainerStatus)
}
