//! With no proxy to see a stop fail, the runtime's error is only in the kubelet's `FailedKillPod` event.

use std::time::Duration;

use k8s_openapi::api::core::v1::Event;
use kube::api::ListParams;

use super::cluster::Cluster;
use crate::cri::{Code, Failure};
use crate::model::{PodRef, RuntimeError, Snapshot, StopErrorKind, is_plain_word};

/// For all pods together. The node's own state decides what is safe; the event only adds the words.
const WAIT: Duration = Duration::from_secs(3);

/// A kubelet's credentials may not read events, so this needs `--kubeconfig` with wider ones.
pub async fn add_errors(cluster: &Cluster, snapshot: &mut Snapshot) {
    let Ok(client) = cluster.link().borrow().clone() else { return };
    let Snapshot { pods, mounts, .. } = snapshot;
    let add = async {
        for pod in pods.iter_mut().filter(|pod| pod.deadline().is_some() && is_plain_word(&pod.id.uid)) {
            let unexplained = |task: &&crate::model::Task| task.stop.error.is_none() && pod.awaits_cni(mounts, task);
            let waiting: Vec<_> = pod.sandboxes().filter(unexplained).map(|task| task.id.clone()).collect();
            if waiting.is_empty() {
                continue;
            }
            let Ok(messages) = messages(&client, &pod.id).await else { return };
            for task in pod.tasks.iter_mut().filter(|task| waiting.contains(&task.id)) {
                let is_its = |text: &&String| {
                    text.contains(&task.id) && Failure::classify(Code::Unknown, text) == Failure::CniDel
                };
                task.stop.error = messages.iter().rfind(is_its).map(|text| RuntimeError::new(StopErrorKind::Cni, text));
            }
        }
    };
    let _ = tokio::time::timeout(WAIT, add).await;
}

async fn messages(client: &kube::Client, pod: &PodRef) -> kube::Result<Vec<String>> {
    let filter = ListParams::default().fields(&format!("reason=FailedKillPod,involvedObject.uid={}", pod.uid));
    let events = kube::Api::<Event>::namespaced(client.clone(), &pod.namespace).list(&filter).await?;
    Ok(events.items.into_iter().filter_map(|event| event.message).collect())
}
