//! The record of what `install` has changed on the node.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::files;

pub const INSTALL_RECORD: &str = "/var/lib/cri-janitor/install/receipt.json";

/// What `uninstall` needs to know.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InstallRecord {
    pub format: u32,
    pub listen: PathBuf,
    pub runtime_socket: PathBuf,
    /// The files that were not there before, the config file aside.
    pub created: BTreeSet<PathBuf>,
    /// The config file's text, while nobody but `install` has written it.
    pub own_config: Option<String>,
    pub kubelet_edits: Vec<Edit>,
    /// None stands for kubelet.service.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubelet_unit: Option<String>,
}

impl InstallRecord {
    pub fn load() -> Result<Option<Self>> {
        let record = files::read_json::<Self>(INSTALL_RECORD)?;
        ensure!(
            record.as_ref().is_none_or(|record| record.format == 1),
            "{INSTALL_RECORD} is from a later version"
        );
        Ok(record)
    }
}

/// A change to one of the kubelet's files. An empty text stands for no file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Edit {
    pub path: PathBuf,
    pub before: String,
    pub after: String,
}

impl Edit {
    pub fn make(&self) -> Result<()> {
        let is_unchanged = files::read_text(&self.path)?.unwrap_or_default() == self.before;
        ensure!(
            is_unchanged,
            "someone else has just changed {}; run this again",
            self.path.display()
        );
        if self.after.is_empty() {
            files::remove(&self.path)
        } else {
            files::write(&self.path, self.after.as_bytes(), 0o644)
        }
    }
}
