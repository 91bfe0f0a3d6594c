//! The kubelet's warnings about a pod, from the API server. They stand in for its log.
//!
//! A kubelet's credentials may not read events. The agent's pod has a token that may, and a command can be given one.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use k8s_openapi::api::core::v1::Event;
use kube::Resource;
use kube::api::ListParams;
use parking_lot::Mutex;
use serde_json::Value;

use crate::apiserver::client::with_token;
use crate::apiserver::lenient::LenientJson;
use crate::config::Settings;
use crate::kubelet::log::without_secrets;
use crate::observe::api::Cluster;
use planner::model::{PodRef, is_plain_word};

/// For all pods together.
const WAIT: Duration = Duration::from_secs(3);
/// A list of events reads all of a namespace's, so the pause between two for one pod doubles, within this range.
const PAUSE: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];
/// The others tell of a start, or quote a hook or a probe.
const OF_A_TEARDOWN: [&str; 2] = ["FailedKillPod", "FailedSync"];

#[derive(Clone)]
struct Asked {
    again: Instant,
    pause: Duration,
    messages: Vec<String>,
}

/// By the pod's UID.
#[derive(Default)]
pub struct KubeletEvents(Mutex<HashMap<String, Asked>>);

impl KubeletEvents {
    /// Oldest first, as of the last [`Self::refresh`].
    pub fn of(&self, uid: &str) -> Vec<String> {
        self.0
            .lock()
            .get(uid)
            .map(|asked| asked.messages.clone())
            .unwrap_or_default()
    }

    pub async fn refresh(&self, pods: &[PodRef], settings: &Settings, cluster: &Cluster) {
        self.0
            .lock()
            .retain(|_, asked| asked.again.elapsed() < PAUSE[1]);
        let _ = tokio::time::timeout(WAIT, self.ask_about(pods, settings, cluster)).await;
    }

    async fn ask_about(&self, pods: &[PodRef], settings: &Settings, cluster: &Cluster) {
        for pod in pods
            .iter()
            .filter(|pod| is_plain_word(&pod.uid) && !pod.namespace.is_empty())
        {
            let last = self.0.lock().get(&pod.uid).cloned();
            if last
                .as_ref()
                .is_some_and(|last| last.again > Instant::now())
            {
                continue;
            }
            let pause = last
                .as_ref()
                .map_or(PAUSE[0], |last| PAUSE[1].min(last.pause * 2));
            let mut asked = Asked {
                again: Instant::now() + pause,
                pause,
                messages: last.map_or(Vec::new(), |it| it.messages),
            };
            // Noted first, so that a request which is cut off counts too.
            self.0.lock().insert(pod.uid.clone(), asked.clone());
            match messages(settings, cluster, pod).await {
                Ok(messages) => asked.messages = messages,
                Err(error) => tracing::debug!(
                    error = format!("{error:#}"),
                    "the pod's events cannot be read"
                ),
            }
            self.0.lock().insert(pod.uid.clone(), asked);
        }
    }
}

async fn messages(settings: &Settings, cluster: &Cluster, pod: &PodRef) -> Result<Vec<String>> {
    let kubelets = cluster
        .link()
        .borrow()
        .clone()
        .map_err(|error| anyhow!(error))?;
    let client = match &settings.token_file {
        Some(token) => with_token(&settings.kubeconfig, token).await?,
        None => kubelets,
    };
    let fields = format!("type=Warning,source=kubelet,involvedObject.uid={}", pod.uid);
    let url = Event::url_path(&(), Some(&pod.namespace));
    let request = kube::core::Request::new(url).list(&ListParams::default().fields(&fields))?;
    // Typed decoding would let one odd event fail the list.
    let LenientJson(list) = client.request(request).await?;
    let is_of_a_teardown = |event: &&Value| {
        OF_A_TEARDOWN
            .iter()
            .any(|reason| event["reason"] == *reason)
    };
    let all = list["items"].as_array().into_iter().flatten();
    let mut events: Vec<_> = all.filter(is_of_a_teardown).collect();
    events.sort_by_key(|event| event["lastTimestamp"].as_str());
    Ok(events
        .iter()
        .filter_map(|event| without_secrets(event["message"].as_str()?))
        .collect())
}
