//! Starts and deletes the pods of a real kubelet.

use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::ListParams;
use serde_json::{Value, json};

pub struct Pods {
    api: Api<Pod>,
    running: usize,
}

impl Pods {
    pub async fn connect() -> Result<Self> {
        Ok(Self {
            api: Api::default_namespaced(kube::Client::try_default().await?),
            running: 0,
        })
    }

    pub async fn start(&mut self, numbers: Range<usize>) -> Result<()> {
        self.start_with(numbers, json!({}), None).await.map(drop)
    }

    /// Returns where the node has each pod's emptyDir.
    pub async fn start_with(
        &mut self,
        numbers: Range<usize>,
        annotations: Value,
        empty_dir: Option<Value>,
    ) -> Result<Vec<PathBuf>> {
        let volumes = Vec::from_iter(
            empty_dir
                .iter()
                .map(|it| json!({"name": "v", "emptyDir": it})),
        );
        let mounts = Vec::from_iter(
            empty_dir
                .iter()
                .map(|_| json!({"name": "v", "mountPath": "/v"})),
        );
        let container =
            json!({"name": "main", "image": "localhost/busybox:1", "volumeMounts": mounts});
        let mut folders = Vec::new();
        for number in numbers {
            let pod = serde_json::from_value(json!({
                "metadata": {"name": format!("pod-{number}"), "annotations": annotations},
                "spec": {"nodeName": "node", "containers": [container], "volumes": volumes},
            }))?;
            let uid = self
                .api
                .create(&Default::default(), &pod)
                .await?
                .metadata
                .uid
                .context("no UID")?;
            folders.push(
                format!("/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~empty-dir/v").into(),
            );
            self.running += 1;
            // Hundreds at once would run into the kubelet's deadlines.
            if self.running.is_multiple_of(55) {
                self.await_count(self.running, "status.phase=Running")
                    .await?;
            }
        }
        self.await_count(self.running, "status.phase=Running")
            .await
            .map(|()| folders)
    }

    pub async fn delete(&mut self, number: usize) -> Result<()> {
        self.running -= 1;
        Ok(self
            .api
            .delete(&format!("pod-{number}"), &Default::default())
            .await
            .map(drop)?)
    }

    pub async fn await_gone(&self, number: usize) -> Result<()> {
        self.await_count(0, &format!("metadata.name=pod-{number}"))
            .await
    }

    pub async fn await_count(&self, count: usize, fields: &str) -> Result<()> {
        let began = Instant::now();
        while self
            .api
            .list_metadata(&ListParams::default().fields(fields))
            .await?
            .items
            .len()
            != count
        {
            ensure!(
                began.elapsed() < Duration::from_secs(600),
                "there are not {count} pods with {fields}"
            );
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        Ok(())
    }
}
