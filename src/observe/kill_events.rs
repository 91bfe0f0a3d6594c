//! With no proxy to see a stop fail, the runtime's error is only in the kubelet's `FailedKillPod` event.
//!
//! A kubelet's credentials may not read events. The agent's pod has a token that may, and a command can be given one.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use k8s_openapi::api::core::v1::Event;
use kube::api::ListParams;
use parking_lot::Mutex;

use super::cache::stop_error_kind;
use super::cluster::Cluster;
use crate::apiserver::client::with_token;
use crate::config::Settings;
use crate::cri::{Code, Failure};
use crate::model::{FIRST_TURN, Pod, PodRef, RuntimeError, Snapshot, StopErrorKind, Task, is_plain_word};

/// For all pods together. The node's own state decides what is safe; the event only says where to look.
const WAIT: Duration = Duration::from_secs(3);
/// A list of events reads all of a namespace's, so the pause between two for one pod doubles, within this range.
const PAUSE: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];

#[derive(Clone)]
struct Asked {
    again: Instant,
    pause: Duration,
    /// Oldest first.
    messages: Vec<String>,
}

/// By the pod's UID.
#[derive(Default)]
pub struct KillEvents(Mutex<HashMap<String, Asked>>);

impl KillEvents {
    pub async fn add_errors(&self, settings: &Settings, cluster: &Cluster, snapshot: &mut Snapshot) {
        let Snapshot { pods, mounts, now, .. } = snapshot;
        let is_late = |pod: &Pod| {
            let is_long_dead = |task: &Task| task.dead_since.is_some_and(|since| since + FIRST_TURN <= *now);
            let has_passed =
                pod.deadline().is_some_and(|end| end + FIRST_TURN <= *now || pod.tasks.iter().all(is_long_dead));
            let is_stopping = pod.has_ready_sandbox() || pod.sandboxes().any(|sandbox| pod.awaits_cni(mounts, sandbox));
            has_passed && is_stopping && is_plain_word(&pod.id.uid)
        };
        let late: Vec<_> = pods.iter().filter(|pod| is_late(pod)).map(|pod| pod.id.clone()).collect();
        self.0.lock().retain(|_, asked| asked.again.elapsed() < PAUSE[1]);
        let _ = tokio::time::timeout(WAIT, self.ask_about(&late, settings, cluster)).await;

        let asked = self.0.lock();
        for pod in pods.iter_mut().filter(|pod| late.contains(&pod.id)) {
            let messages = asked.get(&pod.id.uid).map_or(&[][..], |asked| &asked.messages);
            for task in pod.tasks.iter_mut().filter(|task| task.stop.error.is_none()) {
                // A pod's last event tells of all that failed in the kubelet's last try.
                let Some(text) = messages.last().filter(|text| text.contains(&task.id)) else { continue };
                let kind = stop_error_kind(Failure::classify(Code::Unknown, text));
                let kind = kind.filter(|kind| task.is_sandbox() || *kind != StopErrorKind::Cni);
                task.stop.error = kind.map(|kind| RuntimeError::new(kind, text));
            }
        }
    }

    async fn ask_about(&self, pods: &[PodRef], settings: &Settings, cluster: &Cluster) {
        for pod in pods {
            let last = self.0.lock().get(&pod.uid).cloned();
            if last.as_ref().is_some_and(|last| last.again > Instant::now()) {
                continue;
            }
            let pause = last.as_ref().map_or(PAUSE[0], |last| PAUSE[1].min(last.pause * 2));
            let mut asked =
                Asked { again: Instant::now() + pause, pause, messages: last.map_or(Vec::new(), |it| it.messages) };
            // Noted first, so that a request which is cut off counts too.
            self.0.lock().insert(pod.uid.clone(), asked.clone());
            match messages(settings, cluster, pod).await {
                Ok(messages) => asked.messages = messages,
                Err(error) => tracing::debug!(error = format!("{error:#}"), "the pod's events cannot be read"),
            }
            self.0.lock().insert(pod.uid.clone(), asked);
        }
    }
}

async fn messages(settings: &Settings, cluster: &Cluster, pod: &PodRef) -> Result<Vec<String>> {
    let kubelets = cluster.link().borrow().clone().map_err(|error| anyhow!(error))?;
    let client = match &settings.token_file {
        Some(token) => with_token(&settings.kubeconfig, token).await?,
        None => kubelets,
    };
    let fields = format!("reason=FailedKillPod,source=kubelet,involvedObject.uid={}", pod.uid);
    let events = kube::Api::<Event>::namespaced(client, &pod.namespace);
    let mut events = events.list(&ListParams::default().fields(&fields)).await?.items;
    events.sort_by_key(|event| event.last_timestamp.clone());
    Ok(events.into_iter().filter_map(|event| event.message).collect())
}
