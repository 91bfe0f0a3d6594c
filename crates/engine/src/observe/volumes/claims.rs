//! The claim that a PersistentVolume is bound to. A kubelet may read a volume only while a pod on its node has it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde_json::Value;

use planner::model::ClaimRef;

const REQUEST_TIME: Duration = Duration::from_secs(60);

/// Asks once, in the background. Without an answer, only the node hears of a stranded disk.
pub fn ask(client: kube::Client, volume: &str) -> Arc<OnceLock<ClaimRef>> {
    let answer = Arc::<OnceLock<_>>::default();
    let request =
        kube::core::Request::new("/api/v1/persistentvolumes").get(volume, &Default::default());
    let claim = answer.clone();
    let read = async move {
        let volume: Value = client.request(request.ok()?).await.ok()?;
        claim
            .set(serde_json::from_value(volume["spec"]["claimRef"].clone()).ok()?)
            .ok()
    };
    tokio::spawn(tokio::time::timeout(REQUEST_TIME, read));
    answer
}
