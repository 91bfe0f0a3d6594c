//! Reads what `install` has left on the node, for a start that finds no config file.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::values::Config;

pub const INSTALL_RECORD: &str = "/var/lib/cri-janitor/install/receipt.json";
pub const SERVICE_RECORD: &str = "/run/cri-janitor/service.json";

fn may_exist(path: &str) -> bool {
    Path::new(path).try_exists().unwrap_or(true)
}

/// Whether `install` set this node up, or the proxy runs as the service of a package or a node image.
pub fn is_deployed() -> bool {
    may_exist(INSTALL_RECORD) || may_exist(SERVICE_RECORD) || std::env::var_os("NOTIFY_SOCKET").is_some()
}

/// What the install record knows of the config file. None if `install` did not set this node up.
pub fn recorded() -> Option<Config> {
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct InstallRecord {
        listen: Option<PathBuf>,
        runtime_socket: Option<PathBuf>,
        own_config: Option<String>,
    }
    may_exist(INSTALL_RECORD).then(|| {
        let receipt = std::fs::read(INSTALL_RECORD).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let InstallRecord { listen, runtime_socket, own_config } = receipt.unwrap_or_default();
        let written = Config::parse(own_config.unwrap_or_default().as_bytes()).unwrap_or_default();
        Config { listen, runtime_endpoint: runtime_socket, ..written }
    })
}
