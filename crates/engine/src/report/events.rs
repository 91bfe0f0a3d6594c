//! Writes core/v1 Events, the only kind that a node's credentials may, off the call path.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use tokio::sync::{Mutex, Semaphore};

use super::{Link, shortened};
use planner::model::{Cause, ClaimRef, PodRef};

const COMPONENT: &str = "cri-janitor";
const CAUSE_ANNOTATION: &str = "cri-janitor/cause";
const QUEUE: usize = 256;
const LONGEST_MESSAGE: usize = 1024;
const TRIES: u32 = 3;

/// Each variant's name is the event's reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reason {
    Repaired,
    RepairFailed,
    WouldRepair,
    TeardownBlocked,
    RepairsPaused,
    RelayOnly,
    ConfigUnusable,
    FilesMayBeLost,
    GuardOff,
    ProxyBypassed,
    SweepsFailing,
    JanitorMissing,
    FreeRequested,
}

#[derive(Clone)]
pub struct Event {
    /// None for the node.
    pub pod: Option<PodRef>,
    /// In place of the node.
    pub claim: Option<ClaimRef>,
    pub reason: Reason,
    pub cause: Option<Cause>,
    pub message: String,
}

/// Each event holds a place until it is written. The lock is fair, so they are written in order.
pub struct Queue(Arc<Mutex<(Link, String)>>, Arc<Semaphore>);

impl Queue {
    pub fn new(node_name: String, link: Link) -> Self {
        Self(
            Mutex::new((link, node_name)).into(),
            Semaphore::new(QUEUE).into(),
        )
    }

    /// With the queue full the event is dropped; the log has it.
    pub fn push(&self, event: Event) {
        let Ok(place) = self.1.clone().try_acquire_owned() else {
            return;
        };
        let writer = self.0.clone().lock_owned();
        tokio::spawn(async move { (write(&mut *writer.await, event).await, place) });
    }

    pub async fn drained(&self) {
        let _ = self.1.acquire_many(QUEUE as u32).await;
    }
}

/// For a process that has no link to the API server.
pub async fn write_once(client: kube::Client, node_name: &str, event: Event) {
    let link = tokio::sync::watch::Sender::new(Ok(client));
    write(&mut (link.subscribe(), node_name.into()), event).await;
}

async fn write((link, node_name): &mut (Link, String), mut event: Event) {
    for _ in 0..TRIES {
        let Some(client) = super::client(link).await else {
            return;
        };
        let object = build(node_name, &event);
        let api = kube::Api::namespaced(
            client,
            object.metadata.namespace.as_deref().unwrap_or_default(),
        );
        match tokio::time::timeout(super::API_TIME, api.create(&Default::default(), &object)).await
        {
            Ok(Ok(_)) => return,
            // A namespace that is being deleted takes no new events, and is where pods are often stuck.
            Ok(Err(kube::Error::Api(status)))
                if matches!(status.code, 403 | 404) && event.pod.is_some() =>
            {
                event.message = super::naming(event.pod.take().as_ref(), &event.message);
            }
            failed => {
                tracing::debug!(error = ?failed.map(Result::err), "an event was not written");
                tokio::time::sleep(Duration::from_secs(2)).await;
            }
        }
    }
}

fn build(node_name: &str, event: &Event) -> core::Event {
    let now = jiff::Timestamp::now();
    // `kubectl describe node` looks for the name in place of the UID, which is how the kubelet writes it.
    let (kind, namespace, name, uid) = match (&event.pod, &event.claim) {
        (None, Some(claim)) => (
            "PersistentVolumeClaim",
            Some(claim.namespace.clone()),
            claim.name.as_str(),
            claim.uid.as_str(),
        ),
        (Some(pod), _) => (
            "Pod",
            Some(pod.namespace.clone()),
            pod.name.as_str(),
            pod.uid.as_str(),
        ),
        (None, None) => ("Node", None, node_name, node_name),
    };
    let prefix: String = name.chars().take(200).collect();
    core::Event {
        metadata: ObjectMeta {
            name: Some(format!(
                "{}.{:x}",
                prefix.trim_end_matches(['.', '-']),
                now.as_nanosecond()
            )),
            namespace: Some(namespace.clone().unwrap_or_else(|| "default".into())),
            annotations: event
                .cause
                .map(|cause| [(CAUSE_ANNOTATION.into(), cause.to_string())].into()),
            ..ObjectMeta::default()
        },
        involved_object: core::ObjectReference {
            api_version: Some("v1".into()),
            kind: Some(kind.into()),
            namespace,
            name: Some(name.into()),
            uid: Some(uid.into()),
            ..Default::default()
        },
        type_: Some(
            if matches!(event.reason, Reason::Repaired | Reason::FreeRequested) {
                "Normal"
            } else {
                "Warning"
            }
            .into(),
        ),
        reason: Some(format!("{:?}", event.reason)),
        message: Some(shortened(&event.message, LONGEST_MESSAGE)),
        source: Some(core::EventSource {
            component: Some(COMPONENT.into()),
            host: Some(node_name.into()),
        }),
        reporting_component: Some(COMPONENT.into()),
        reporting_instance: Some(node_name.into()),
        first_timestamp: Some(Time(now)),
        last_timestamp: Some(Time(now)),
        count: Some(1),
        ..Default::default()
    }
}
