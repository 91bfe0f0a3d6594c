//! Removes an orphaned pod folder, as far as it holds only empty folders and the kubelet's own metadata.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::path::Path;

use crate::kernel::{Dir, Kind};
use planner::model::{CSI, EMPTY_DIR, VOL_DATA};

/// The depth of `volumes/PLUGIN/NAME/mount` and of a subPath, below which nothing is metadata.
const DEEPEST: usize = 4;

pub fn run(layout: &planner::model::Layout, uid: &str) -> io::Result<bool> {
    let pods = Dir::trusted(&layout.pods)?;
    let folder = pods.open(uid)?;
    if let Some(plugin) = folder.try_open(Path::new("volumes").join(EMPTY_DIR))? {
        crate::parking::remove_old_placeholders(&plugin, |_| true)?;
    }
    let removed = clear(&folder, Path::new(""));
    match pods.remove_empty(uid) {
        // The kubelet removes the rest once `volumes` is gone.
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty && removed > 0 => Ok(true),
        emptied => emptied.map(|()| true),
    }
}

fn clear(dir: &Dir, relative: &Path) -> usize {
    let mut removed = 0;
    for entry in dir.entries().unwrap_or_default() {
        let relative = relative.join(&entry.name);
        if entry.kind == Kind::Dir {
            let below = dir
                .open(&entry.name)
                .ok()
                .filter(|_| relative.iter().count() < DEEPEST);
            removed += below.map_or(0, |below| clear(&below, &relative));
            removed += usize::from(dir.remove_empty(&entry.name).is_ok());
        } else if entry.kind == Kind::File && is_metadata(dir, &entry.name, &relative) {
            removed += usize::from(dir.remove_file(&entry.name).is_ok());
        }
    }
    removed
}

fn is_metadata(dir: &Dir, name: &OsStr, relative: &Path) -> bool {
    let parts: Vec<_> = relative
        .iter()
        .map(|part| part.to_str().unwrap_or_default())
        .collect();
    match parts[..] {
        ["etc-hosts" | "userns"] | ["containers", _, _] | ["plugins", _, _, "ready"] => true,
        ["volumes", CSI, _, VOL_DATA] => true,
        // The mount point of a subPath that is a file.
        ["volume-subpaths", _, _, _] => dir.read(name).is_ok_and(|bytes| bytes.is_empty()),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use planner::model::Layout;

    #[test]
    fn only_metadata_goes() {
        let root = tempfile::tempdir().unwrap();
        let layout = Layout::at(root.path());
        let metadata = [
            "etc-hosts",
            "containers/c/1a",
            "volumes/kubernetes.io~csi/a/vol_data.json",
        ];
        let data = [
            "volumes/kubernetes.io~csi/b/mount/vol_data.json",
            "volumes/kubernetes.io~nfs/c/ready",
            "volume-subpaths/d/c/0",
            "notes",
        ];
        for file in metadata
            .iter()
            .chain(&data)
            .map(|file| layout.pod("u").join(file))
        {
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, "x").unwrap();
        }
        assert!(run(&layout, "u").unwrap());
        assert!(
            !metadata
                .iter()
                .any(|file| layout.pod("u").join(file).exists())
        );
        assert!(data.iter().all(|file| layout.pod("u").join(file).exists()));
        assert!(
            run(&layout, "u")
                .unwrap_err()
                .to_string()
                .contains("not empty")
        );
    }
}
