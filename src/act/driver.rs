//! Asks a CSI driver to unpublish a volume, as the kubelet does. The call may be repeated at will, and its end is the
//! only sign that the driver is done: a FUSE daemon can upload for minutes while its mount looks idle.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use prost::Message;
use tokio::net::UnixStream;

use crate::cri::{Client, Code, Status};
use crate::kernel::list_folder;
use crate::model::{DriverAnswer, VolData, printable};

/// The kubelet's own. A driver may take a shorter one for a reason to give its upload up.
const UNPUBLISH_TIME: Duration = Duration::from_secs(120);
const INFO_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Message)]
struct PluginInfo {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(string, tag = "2")]
    name: String,
    /// Empty if it is the socket that gave this answer.
    #[prost(string, tag = "3")]
    endpoint: String,
}

#[derive(Clone, Message)]
struct Unpublish {
    #[prost(string, tag = "1")]
    volume_id: String,
    #[prost(string, tag = "2")]
    target_path: String,
}

/// Both paths are spelled as the kubelet spells them, which is how the driver knows the mount.
pub async fn unpublish(kubelet_root: &Path, volume: &VolData, target: &Path) -> DriverAnswer {
    let driver = match find(&kubelet_root.join("plugins_registry"), &volume.driver_name).await {
        Ok(Some(socket)) => Client::new(&socket),
        Ok(None) => return DriverAnswer::Absent,
        Err(error) => return DriverAnswer::Busy(printable(format!("it could not be asked: {error}"))),
    };
    let request = Unpublish { volume_id: volume.volume_handle.clone(), target_path: target.to_string_lossy().into() };
    let text = |status: &Status| printable(status.message().chars().take(300).collect::<String>());
    match driver.call_path("/csi.v1.Node/NodeUnpublishVolume", request, UNPUBLISH_TIME).await {
        Ok(()) => DriverAnswer::Done,
        Err(status) if may_be_at_work(&status) => DriverAnswer::Busy(text(&status)),
        Err(status) => DriverAnswer::Failed(text(&status)),
    }
}

/// Aborted is CSI's word for an operation that is still pending. An error with a source is not the driver's own.
fn may_be_at_work(status: &Status) -> bool {
    use Code::{Aborted, Cancelled, DeadlineExceeded, ResourceExhausted, Unavailable};
    matches!(status.code(), Aborted | Cancelled | DeadlineExceeded | ResourceExhausted | Unavailable)
        || std::error::Error::source(status).is_some()
}

/// None only if every plugin that runs has given another name.
async fn find(registry: &Path, name: &str) -> io::Result<Option<PathBuf>> {
    let mut doubt = None;
    for socket in list_folder(registry)? {
        if !listens(&socket).await? {
            continue;
        }
        let info = Client::new(&socket).call_path("/pluginregistration.Registration/GetInfo", (), INFO_TIME).await;
        match info {
            Ok(PluginInfo { kind, name: its_name, endpoint }) if kind == "CSIPlugin" && its_name == name => {
                let endpoint = endpoint.trim_start_matches("unix://");
                let socket = if endpoint.is_empty() { socket } else { endpoint.into() };
                return Ok(listens(&socket).await?.then_some(socket));
            }
            Err(status) if status.code() != Code::Unimplemented => doubt = Some(io::Error::other(status.message())),
            _ => {}
        }
    }
    doubt.map_or(Ok(None), Err)
}

async fn listens(socket: &Path) -> io::Result<bool> {
    match UnixStream::connect(socket).await {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => Ok(false),
        connected => connected.map(|_| true),
    }
}
