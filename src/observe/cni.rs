//! libcni's cache of each attachment's result.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::model::NodePath;

/// containerd and CRI-O use the first, Docker's shims the second.
const CACHES: [&str; 2] = ["/var/lib/cni/results", "/var/lib/cni/cache/results"];

pub fn cache_files() -> Vec<PathBuf> {
    CACHES.iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path()).collect()
}

/// The files are named `NETWORK-SANDBOX-INTERFACE`.
pub fn of<'a>(files: &'a [PathBuf], sandbox: &str) -> impl Iterator<Item = &'a PathBuf> {
    let part = format!("-{sandbox}-");
    files
        .iter()
        .filter(move |file| file.file_name().and_then(|name| name.to_str()).is_some_and(|name| name.contains(&part)))
}

/// `refused`: the runtime has failed on one of the sandbox's files, without saying on which.
pub fn corrupt(files: &[PathBuf], sandbox: &str, refused: bool) -> Vec<NodePath> {
    let is_corrupt = |file: &&PathBuf| fs::read(file).is_ok_and(|bytes| !is_whole(&bytes));
    let corrupt: Vec<_> = of(files, sandbox).filter(is_corrupt).map(NodePath::from).collect();
    if corrupt.is_empty() && refused { of(files, sandbox).map(NodePath::from).collect() } else { corrupt }
}

fn is_whole(bytes: &[u8]) -> bool {
    serde_json::from_slice::<Value>(bytes)
        .is_ok_and(|cache| cache["kind"].is_string() || cache["cniVersion"].is_string())
}

pub struct Attachment {
    pub sandbox: String,
    pub network: String,
    /// Older versions of libcni do not record it.
    pub netns: Option<NodePath>,
    pub of_a_pod: bool,
}

pub fn attachment(file: &Path) -> Option<Attachment> {
    let cache: Value = serde_json::from_slice(&fs::read(file).ok()?).ok()?;
    let mut arguments = cache["cniArgs"].as_array().into_iter().flatten();
    Some(Attachment {
        sandbox: cache["containerId"].as_str()?.into(),
        network: cache["networkName"].as_str()?.into(),
        netns: cache["netns"].as_str().and_then(|path| super::bundles::netns_file(path.as_ref())),
        of_a_pod: arguments.any(|pair| pair[0] == "K8S_POD_INFRA_CONTAINER_ID"),
    })
}

#[cfg(test)]
mod tests {
    use super::is_whole;

    #[test]
    fn what_a_crash_leaves_is_corrupt() {
        assert!(is_whole(br#"{"kind":"cniCacheV1"}"#) && is_whole(br#"{"cniVersion":"0.3.1"}"#));
        for left in [&b""[..], b"\0\0\0", br#"{"kind":"cniCa"#, b"null", b"{}"] {
            assert!(!is_whole(left), "{left:?}");
        }
    }
}
