//! Copies of each CSI volume's `vol_data.json`, without which the kubelet cannot unmount it.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::kernel::Durability;
use crate::kernel::{Dir, if_present, read_file};
use planner::model::{CSI, Layout, VOL_DATA, VolData};

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
struct Saved {
    /// Each volume's file, by the name of its folder.
    volumes: BTreeMap<String, String>,
}

pub fn parse(bytes: &[u8]) -> Option<VolData> {
    serde_json::from_slice(bytes)
        .ok()
        .filter(|data: &VolData| !data.driver_name.is_empty())
}

/// The file in a volume's folder. None if it is lost or broken.
pub fn read(dir: &Dir, volume: &Path) -> io::Result<Option<VolData>> {
    Ok(if_present(dir.read(volume.join(VOL_DATA)))?.and_then(|bytes| parse(&bytes)))
}

/// Copies the pod's files that are whole, and keeps the earlier copy of any other.
pub fn save(state_dir: &Path, layout: &Layout, uid: &str) -> io::Result<()> {
    let Some(csi) =
        if_present(Dir::trusted(&layout.pods)?.open(Path::new(uid).join("volumes").join(CSI)))?
    else {
        return Ok(());
    };
    let before = load(state_dir, uid)?;
    let mut volumes = before.clone();
    for name in csi.folders()? {
        let whole = if_present(csi.read(Path::new(&name).join(VOL_DATA)))?
            .filter(|bytes| parse(bytes).is_some());
        volumes.extend(
            name.into_string()
                .ok()
                .zip(whole.and_then(|bytes| String::from_utf8(bytes).ok())),
        );
    }
    if volumes == before {
        return Ok(());
    }
    super::private_dir(state_dir)?;
    super::private_dir(&folder(state_dir))?.write(
        uid,
        &super::encode(&Saved { volumes })?,
        Durability::Synced,
    )
}

pub fn load(state_dir: &Path, uid: &str) -> io::Result<BTreeMap<String, String>> {
    let saved = read_file(folder(state_dir).join(uid))?
        .and_then(|bytes| super::decode::<Saved>(&bytes).ok());
    Ok(saved.unwrap_or_default().volumes)
}

/// Removes the copies of pods whose folders are gone.
pub fn prune(state_dir: &Path, layout: &Layout) {
    // At boot the kubelet's disk may not be mounted yet.
    let (Ok(saved), Ok(pods)) = (Dir::trusted(folder(state_dir)), Dir::trusted(&layout.pods))
    else {
        return;
    };
    for entry in saved.entries().unwrap_or_default() {
        if !entry.name.as_encoded_bytes().starts_with(b".")
            && pods.has(&entry.name).is_ok_and(|has| !has)
        {
            let _ = saved.remove_file(&entry.name);
        }
    }
}

fn folder(state_dir: &Path) -> PathBuf {
    state_dir.join("vol-data")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_emptied_file_does_not_replace_its_copy() {
        let node = tempfile::tempdir().unwrap();
        let layout = Layout::at(node.path());
        let state = node.path().join("state");
        let volume = layout.pod("u").join("volumes").join(CSI).join("pv");
        std::fs::create_dir_all(&volume).unwrap();
        let whole = r#"{"driverName":"d","volumeHandle":"h"}"#;
        for content in [whole, ""] {
            std::fs::write(volume.join(VOL_DATA), content).unwrap();
            save(&state, &layout, "u").unwrap();
        }
        prune(&state, &layout);
        assert_eq!(load(&state, "u").unwrap()["pv"], whole);
        let format_1 = serde_json::json!({"format": 1, "volumes": {"pv": whole}});
        assert_eq!(
            serde_json::from_slice::<serde_json::Value>(
                &std::fs::read(state.join("vol-data/u")).unwrap()
            )
            .unwrap(),
            format_1
        );
    }
}
