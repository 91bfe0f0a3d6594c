//! Whether the filesystems that a teardown writes to still take writes. It writes nothing itself.

use std::path::{Path, PathBuf};

use nix::sys::statvfs::{FsFlags, statvfs};

use crate::kernel::mountinfo;
use planner::model::{Unwritable, UnwritableDisk};

/// Beside those in which the runtime has a database open.
const OF_THE_RUNTIME: [&str; 5] = [
    "/var/lib/containers/storage",
    "/var/lib/docker",
    "/run/containerd",
    "/run",
    "/var/lib/cni",
];
const TOO_FEW_BYTES: u64 = 64 << 10;
/// ext4 counts as free some blocks that not even root can have.
const UNUSABLE_BYTES: u64 = 32 << 20;
const TOO_FEW_INODES: u64 = 2;

/// The runtime's come first.
pub fn unwritable(kubelet_root: &Path, runtime_files: &[PathBuf]) -> Vec<UnwritableDisk> {
    let is_a_database = |file: &&PathBuf| file.extension().is_some_and(|it| it == "db");
    let databases = runtime_files.iter().filter(is_a_database);
    // containerd gives each plugin a folder in its root.
    let roots = databases.filter_map(|file| file.ancestors().nth(2));
    let of_the_runtime = roots.chain(OF_THE_RUNTIME.map(Path::new));
    let of_the_kubelet = [kubelet_root, Path::new("/var/log/pods")];
    let folders = (of_the_runtime.map(|folder| (folder, true)))
        .chain(of_the_kubelet.map(|folder| (folder, false)));
    let disk = |(folder, is_the_runtimes): (&Path, bool)| {
        Some(UnwritableDisk {
            why: why(folder)?,
            mount_point: mountinfo::own()
                .ok()?
                .resolve(&folder.canonicalize().ok()?)?
                .point
                .clone(),
            folder: folder.into(),
            is_the_runtimes,
        })
    };
    folders.filter_map(disk).collect()
}

fn why(folder: &Path) -> Option<Unwritable> {
    let disk = statvfs(folder).ok()?;
    let bytes = |blocks: u64| blocks.saturating_mul(disk.fragment_size());
    let is_full = bytes(disk.blocks_available()) < TOO_FEW_BYTES
        && bytes(disk.blocks_free()) < UNUSABLE_BYTES;
    // A filesystem with no limit reports a total of zero.
    if disk.flags().contains(FsFlags::ST_RDONLY) {
        Some(Unwritable::ReadOnly)
    } else if disk.blocks() > 0 && is_full {
        Some(Unwritable::NoSpace)
    } else if disk.files() > 0 && disk.files_free() < TOO_FEW_INODES {
        Some(Unwritable::NoInodes)
    } else {
        None
    }
}
