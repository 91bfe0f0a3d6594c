//! Reads libcni's cache files, which name each sandbox's network and netns, and tells which are corrupt.

use std::io;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::kernel::{list_folder, read_file};
use crate::model::NodePath;

/// containerd and CRI-O use the first, Docker's shims the second.
const CACHES: [&str; 2] = ["/var/lib/cni/results", "/var/lib/cni/cache/results"];

pub fn cache_files() -> io::Result<Vec<PathBuf>> {
    Ok(CACHES.iter().map(list_folder).collect::<io::Result<Vec<_>>>()?.concat())
}

/// The files are named `NETWORK-SANDBOX-INTERFACE`.
pub fn of<'a>(files: &'a [PathBuf], sandbox: &str) -> impl Iterator<Item = &'a PathBuf> {
    let part = format!("-{sandbox}-");
    files.iter().filter(move |file| file.file_name().is_some_and(|name| name.to_string_lossy().contains(&part)))
}

/// `refused`: the runtime has failed on one of the sandbox's files, without saying on which.
pub fn corrupt(files: &[PathBuf], sandbox: &str, refused: bool) -> io::Result<Vec<NodePath>> {
    let mut corrupt = Vec::new();
    for file in of(files, sandbox) {
        corrupt.extend(read_file(file)?.filter(|bytes| !is_whole(bytes)).map(|_| NodePath::from(file)));
    }
    Ok(if corrupt.is_empty() && refused { of(files, sandbox).map(NodePath::from).collect() } else { corrupt })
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

/// Those of the files that are whole.
pub fn attachments<'a>(files: impl IntoIterator<Item = &'a PathBuf>) -> io::Result<Vec<Attachment>> {
    files.into_iter().filter_map(|file| attachment(file).transpose()).collect()
}

fn attachment(file: &Path) -> io::Result<Option<Attachment>> {
    let cache: Value = read_file(file)?.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
    let netns = cache["netns"].as_str().map_or(Ok(None), |path| super::bundles::netns_file(path.as_ref()))?;
    let of_a_pod =
        cache["cniArgs"].as_array().into_iter().flatten().any(|pair| pair[0] == "K8S_POD_INFRA_CONTAINER_ID");
    let names = cache["containerId"].as_str().zip(cache["networkName"].as_str());
    Ok(names.map(|(sandbox, network)| Attachment { sandbox: sandbox.into(), network: network.into(), netns, of_a_pod }))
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
