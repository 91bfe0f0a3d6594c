//! Finds a CSI or DRA driver among the sockets by which plugins register with the kubelet.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use prost::Message;
use tokio::net::UnixStream;

use crate::cri::{Client, Code};
use crate::kernel::list_folder;

pub const CSI: &str = "CSIPlugin";
pub const DRA: &str = "DRAPlugin";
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

/// None only if every plugin that runs has given another name.
pub async fn find(kubelet_root: &Path, wanted: &str, name: &str) -> io::Result<Option<PathBuf>> {
    let mut doubt = None;
    for socket in list_folder(kubelet_root.join("plugins_registry"))? {
        if !listens(&socket).await? {
            continue;
        }
        let info = Client::new(&socket)
            .call_path("/pluginregistration.Registration/GetInfo", (), INFO_TIME)
            .await;
        match info {
            Ok(PluginInfo {
                kind,
                name: its_name,
                endpoint,
            }) if kind == wanted && its_name == name => {
                let endpoint = endpoint.trim_start_matches("unix://");
                let socket = if endpoint.is_empty() {
                    socket
                } else {
                    endpoint.into()
                };
                return Ok(listens(&socket).await?.then_some(socket));
            }
            Err(status) if status.code() != Code::Unimplemented => {
                doubt = Some(io::Error::other(status.message()))
            }
            _ => {}
        }
    }
    doubt.map_or(Ok(None), Err)
}

async fn listens(socket: &Path) -> io::Result<bool> {
    match UnixStream::connect(socket).await {
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::NotFound | ErrorKind::ConnectionRefused
            ) =>
        {
            Ok(false)
        }
        connected => connected.map(|_| true),
    }
}
