//! Reads what `install` has left on the node, for a start that finds no config file.

use std::path::Path;

use super::values::Config;
use crate::store::install::{INSTALL_RECORD, InstallRecord};

pub const SERVICE_RECORD: &str = "/run/cri-janitor/service.json";

fn may_exist(path: &str) -> bool {
    Path::new(path).try_exists().unwrap_or(true)
}

/// Whether `install` set this node up, or the proxy runs as the service of a package or a node image.
pub fn is_deployed() -> bool {
    may_exist(INSTALL_RECORD)
        || may_exist(SERVICE_RECORD)
        || std::env::var_os("NOTIFY_SOCKET").is_some()
}

/// What the install record knows of the config file. None if `install` did not set this node up.
pub fn recorded() -> Option<Config> {
    may_exist(INSTALL_RECORD).then(|| {
        let Ok(Some(record)) = InstallRecord::load() else {
            return Config::default();
        };
        let written =
            Config::parse(record.own_config.unwrap_or_default().as_bytes()).unwrap_or_default();
        Config {
            listen: Some(record.listen),
            runtime_endpoint: Some(record.runtime_socket),
            ..written
        }
    })
}
