//! Whose scratch volume each bind on the host's own folders shows. Once the kubelet has unmounted a tmpfs volume, or
//! has removed its pod's folder, nothing else tells.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::kernel::{Dir, Durability, if_present};
use planner::model::{Mount, MountTable};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostBind {
    pub uid: String,
    /// The lowest of its stack, which is the last to go.
    pub mount: Mount,
    /// The runtime made it, and so nobody keeps files by it: it had copies, or the pod's spec explains it.
    pub is_by_product: bool,
}

impl HostBind {
    /// The kernel reuses IDs and devices, so the place must match too.
    pub fn is_in(&self, mounts: &MountTable) -> bool {
        let old = &self.mount;
        mounts.get(old.id).is_some_and(|new| {
            (new.device, &new.point, &new.fs_type) == (old.device, &old.point, &old.fs_type)
        })
    }

    /// A gate and its janitor both write, so no record replaces another.
    fn name(&self) -> String {
        format!("{},{},{}", self.uid, self.mount.id, self.is_by_product)
    }

    pub fn save(&self, run_dir: &Path) -> io::Result<()> {
        let record = super::encode(self)?;
        super::private_dir(&folder(run_dir))?.write(self.name(), &record, Durability::Cached)
    }

    pub fn forget(&self, run_dir: &Path) -> io::Result<()> {
        Dir::trusted(folder(run_dir))?.remove_file(self.name())
    }
}

fn folder(run_dir: &Path) -> PathBuf {
    run_dir.join("host-binds")
}

/// A record that cannot be read leaves its bind mounted, as on a stock node.
pub fn list(run_dir: &Path) -> io::Result<Vec<HostBind>> {
    let Some(dir) = if_present(Dir::trusted(folder(run_dir)))? else {
        return Ok(Vec::new());
    };
    let records = dir.entries()?.into_iter();
    Ok(records
        .filter_map(|entry| super::decode(&dir.read(&entry.name).ok()?).ok())
        .collect())
}
