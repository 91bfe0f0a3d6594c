//! Whether one pod is sure to be kept by a kubelet that has just started.

use k8s_openapi::api::core::v1 as core;

use super::Observer;
use super::origin::{Manifests, Source};
use crate::apiserver::kube_client;
use crate::model::{ApiPresence, Layout, Origin, Pod};

impl Observer {
    pub async fn is_sure_to_live_on(&self, layout: &Layout, pod: &Pod) -> bool {
        match (&pod.presence, self.identify(&pod.id.uid).1.source) {
            (ApiPresence::Listed(_), _) => !pod.is_terminating(),
            (_, source @ (Source::File | Source::OtherStatic)) => {
                let (root, id) = (layout.root.clone(), pod.id.clone());
                let origin =
                    self.blocking(move |it| Ok(Manifests::new(&root, &it.settings.node_name).origin(&id, source)));
                origin.await.is_ok_and(|origin| origin == Origin::Static { manifest_gone: false })
            }
            (ApiPresence::Unknown, _) if !pod.id.name.is_empty() => self.is_in_the_api(pod).await.unwrap_or(false),
            _ => false,
        }
    }

    /// Asked by name, which works without the watch and under a wrong node name.
    async fn is_in_the_api(&self, pod: &Pod) -> anyhow::Result<bool> {
        let client = kube_client(&self.settings.kubeconfig).await?;
        let found = kube::Api::<core::Pod>::namespaced(client, &pod.id.namespace).get_metadata(&pod.id.name).await?;
        Ok(found.metadata.uid.as_ref() == Some(&pod.id.uid) && found.metadata.deletion_timestamp.is_none())
    }
}
