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

    fn save(&self, run_dir: &Path) -> io::Result<()> {
        let record = super::encode(self)?;
        super::private_dir(&folder(run_dir))?.write(self.name(), &record, Durability::Cached)
    }

    fn forget(&self, run_dir: &Path) -> io::Result<()> {
        if_present(Dir::trusted(folder(run_dir))?.remove_file(self.name())).map(drop)
    }
}

/// Saves what is new in `seen`, and forgets the binds that are gone. `recorded` must have been read before `mounts`.
pub fn update(
    run_dir: &Path,
    recorded: &[HostBind],
    mounts: &MountTable,
    seen: impl IntoIterator<Item = HostBind>,
) -> io::Result<()> {
    let gone = recorded.iter().filter(|bind| !bind.is_in(mounts));
    let new = seen.into_iter().filter(|bind| !recorded.contains(bind));
    // One that fails does not keep the others from being tried.
    gone.map(|bind| bind.forget(run_dir))
        .chain(new.map(|bind| bind.save(run_dir)))
        .fold(Ok(()), Result::and)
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

#[cfg(test)]
mod tests {
    use super::*;

    fn bind(id: u32) -> HostBind {
        HostBind {
            uid: "u".into(),
            mount: Mount {
                id,
                ..Mount::default()
            },
            is_by_product: false,
        }
    }

    #[test]
    fn a_record_that_cannot_be_written_is_an_error_and_the_rest_is_done() {
        let run_dir = tempfile::tempdir().unwrap();
        let run_dir = run_dir.path();
        let mounts = vec![bind(2).mount, bind(3).mount].into();
        update(run_dir, &[], &mounts, [bind(1)]).unwrap();
        std::fs::create_dir(folder(run_dir).join(bind(2).name())).unwrap();

        assert!(update(run_dir, &[bind(1)], &mounts, [bind(2), bind(3)]).is_err());
        assert_eq!(list(run_dir).unwrap(), [bind(3)]);
        // The other writer has forgotten the first, and the second is not written again.
        update(run_dir, &[bind(1), bind(2)], &mounts, [bind(2)]).unwrap();
    }
}
