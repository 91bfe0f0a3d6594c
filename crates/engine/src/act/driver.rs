//! Asks a CSI driver to unpublish a volume, as the kubelet does. The call may be repeated at will, and its end is the
//! only proof that the driver is done: a FUSE daemon can upload for minutes while its mount looks idle.

use std::path::Path;
use std::time::Duration;

use prost::Message;

use crate::cri::{Client, Code, Status};
use crate::kubelet::plugins;
use planner::model::{DriverAnswer, VolData, printable};

/// The kubelet's own. A driver may take a shorter one for a reason to give its upload up.
const UNPUBLISH_TIME: Duration = Duration::from_secs(120);

#[derive(Clone, Message)]
struct Unpublish {
    #[prost(string, tag = "1")]
    volume_id: String,
    #[prost(string, tag = "2")]
    target_path: String,
}

/// Both paths are spelled as the kubelet spells them, which is how the driver knows the mount.
pub async fn unpublish(kubelet_root: &Path, volume: &VolData, target: &Path) -> DriverAnswer {
    let driver = match plugins::find(kubelet_root, plugins::CSI, &volume.driver_name).await {
        Ok(Some(socket)) => Client::new(&socket),
        Ok(None) => return DriverAnswer::Absent,
        Err(error) => {
            return DriverAnswer::Busy(printable(format!("it could not be asked: {error}")));
        }
    };
    let request = Unpublish {
        volume_id: volume.volume_handle.clone(),
        target_path: target.to_string_lossy().into(),
    };
    let text = |status: &Status| printable(status.message().chars().take(300).collect::<String>());
    match driver
        .call_path("/csi.v1.Node/NodeUnpublishVolume", request, UNPUBLISH_TIME)
        .await
    {
        Ok(()) => DriverAnswer::Done,
        Err(status) if may_be_at_work(&status) => DriverAnswer::Busy(text(&status)),
        Err(status) => DriverAnswer::Failed(text(&status)),
    }
}

/// Aborted is CSI's word for an operation that is still pending. An error with a source is not the driver's own.
fn may_be_at_work(status: &Status) -> bool {
    use Code::{Aborted, Cancelled, DeadlineExceeded, ResourceExhausted, Unavailable};
    matches!(
        status.code(),
        Aborted | Cancelled | DeadlineExceeded | ResourceExhausted | Unavailable
    ) || std::error::Error::source(status).is_some()
}
