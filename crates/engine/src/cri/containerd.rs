//! Lists containerd's containers and sandboxes one by one, for when they no longer fit into one reply of CRI's.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use prost::Message;
use serde::Deserialize;
use tonic::metadata::MetadataValue;
use tonic::{Code, Request, Status};

use super::Client;
use super::Verbosity;
use super::api::{Container, ContainerState, PodSandbox, PodSandboxState};

const LIST_STREAM: &str = "/containerd.services.containers.v1.Containers/ListStream";
const STATUS_TIME: Duration = Duration::from_secs(10);
const STREAM_TIME: Duration = Duration::from_secs(120);

#[derive(Clone, Message)]
struct Listed {
    #[prost(message, optional, tag = "1")]
    container: Option<Record>,
}

#[derive(Clone, Message)]
struct Record {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(message, optional, tag = "5")]
    spec: Option<AnySpec>,
}

#[derive(Clone, Message)]
struct AnySpec {
    #[prost(bytes, tag = "2")]
    json: Vec<u8>,
}

#[derive(Deserialize)]
struct Spec {
    #[serde(default)]
    annotations: HashMap<String, String>,
}

pub async fn one_by_one(client: &Client) -> Result<(Vec<PodSandbox>, Vec<Container>), Status> {
    // What runs is asked for in CRI's own way too, since a sandbox in a VM has no record here.
    let ready = unless(
        Code::ResourceExhausted,
        client
            .sandboxes_in(Some(PodSandboxState::SandboxReady))
            .await,
    )?;
    let running = unless(
        Code::ResourceExhausted,
        client
            .containers_in(Some(ContainerState::ContainerRunning))
            .await,
    )?;
    let mut sandboxes: BTreeMap<_, _> = ready
        .into_iter()
        .flatten()
        .map(|it| (it.id.clone(), it))
        .collect();
    let mut containers: BTreeMap<_, _> = running
        .into_iter()
        .flatten()
        .map(|it| (it.id.clone(), it))
        .collect();
    let late = || Status::deadline_exceeded("containerd does not list its containers");
    for (id, sandbox) in tokio::time::timeout(STREAM_TIME, records(client))
        .await
        .map_err(|_| late())??
    {
        if id != sandbox {
            let reply = unless(
                Code::NotFound,
                client
                    .container_status(&id, Verbosity::Plain, STATUS_TIME)
                    .await,
            )?;
            let Some(it) = reply.and_then(|reply| reply.status) else {
                continue;
            };
            let container = Container {
                id: it.id,
                pod_sandbox_id: sandbox,
                metadata: it.metadata,
                state: it.state,
                created_at: it.created_at,
                labels: it.labels,
                ..<_>::default()
            };
            containers.insert(id, container);
        } else {
            let reply = unless(
                Code::NotFound,
                client
                    .sandbox_status(&id, Verbosity::Plain, STATUS_TIME)
                    .await,
            )?;
            let Some(it) = reply.and_then(|reply| reply.status) else {
                continue;
            };
            sandboxes.insert(
                id,
                PodSandbox {
                    id: it.id,
                    metadata: it.metadata,
                    state: it.state,
                    created_at: it.created_at,
                    labels: it.labels,
                    annotations: it.annotations,
                    runtime_handler: it.runtime_handler,
                },
            );
        }
    }
    Ok((
        sandboxes.into_values().collect(),
        containers.into_values().collect(),
    ))
}

/// The ID of each that CRI made, with that of its sandbox.
async fn records(client: &Client) -> Result<Vec<(String, String)>, Status> {
    let mut request = Request::new(());
    request
        .metadata_mut()
        .insert("containerd-namespace", MetadataValue::from_static("k8s.io"));
    let mut stream = client.stream::<Listed>(LIST_STREAM, request).await?;
    let mut records = Vec::new();
    while let Some(listed) = stream.message().await? {
        let Some(Record {
            id,
            spec: Some(spec),
        }) = listed.container
        else {
            continue;
        };
        let unreadable = |_| Status::internal(format!("the spec of container {id} is no JSON"));
        let mut spec: Spec = serde_json::from_slice(&spec.json).map_err(unreadable)?;
        records.extend(
            spec.annotations
                .remove("io.kubernetes.cri.sandbox-id")
                .map(|sandbox| (id, sandbox)),
        );
    }
    Ok(records)
}

fn unless<T>(code: Code, reply: Result<T, Status>) -> Result<Option<T>, Status> {
    match reply {
        Err(status) if status.code() == code => Ok(None),
        reply => reply.map(Some),
    }
}
