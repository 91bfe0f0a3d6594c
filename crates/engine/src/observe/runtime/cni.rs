//! Reads libcni's cache files, which name each sandbox's network and netns, and tells which are corrupt. Some plugins
//! keep such files of their own.

use std::io;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::kernel::{if_present, list_folder, read_file};
use planner::model::NodePath;

/// containerd and CRI-O use the first, Docker's shims the second.
const CACHES: [&str; 2] = ["/var/lib/cni/results", "/var/lib/cni/cache/results"];

pub fn cache_files() -> io::Result<Vec<PathBuf>> {
    Ok(CACHES
        .iter()
        .map(list_folder)
        .collect::<io::Result<Vec<_>>>()?
        .concat())
}

/// The files are named `NETWORK-SANDBOX-INTERFACE`.
pub fn of<'a>(files: &'a [PathBuf], sandbox: &str) -> impl Iterator<Item = &'a PathBuf> {
    let part = format!("-{sandbox}-");
    files.iter().filter(move |file| {
        file.file_name()
            .is_some_and(|name| name.to_string_lossy().contains(&part))
    })
}

pub fn corrupt(files: &[PathBuf], sandbox: &str) -> io::Result<Vec<NodePath>> {
    let mut corrupt = Vec::new();
    for file in of(files, sandbox) {
        corrupt.extend(
            read_file(file)?
                .filter(|bytes| !is_whole(bytes))
                .map(|_| NodePath::from(file)),
        );
    }
    Ok(corrupt)
}

fn is_whole(bytes: &[u8]) -> bool {
    serde_json::from_slice::<Value>(bytes)
        .is_ok_and(|cache| cache["kind"].is_string() || cache["cniVersion"].is_string())
}

/// The sandbox's files in the plugins' own folders that hold nothing, or JSON that breaks off.
pub fn damaged_plugin_files(sandbox: &str) -> io::Result<Vec<NodePath>> {
    let is_a_plugins = |path: &PathBuf| {
        !["results", "cache", "networks", "bin"]
            .iter()
            .any(|name| path.ends_with(name))
    };
    let mut pending: Vec<_> = list_folder("/var/lib/cni")?
        .into_iter()
        .filter(is_a_plugins)
        .map(|path| (path, 0))
        .collect();
    let mut damaged = Vec::new();
    while let Some((path, depth)) = pending.pop() {
        let is_its = path
            .file_name()
            .is_some_and(|name| name.to_string_lossy().contains(sandbox));
        let kind = if_present(path.symlink_metadata())?.map(|file| file.file_type());
        if depth < 2 && kind.is_some_and(|kind| kind.is_dir()) {
            pending.extend(
                list_folder(&path)?
                    .into_iter()
                    .map(|below| (below, depth + 1)),
            );
        } else if is_its
            && kind.is_some_and(|kind| kind.is_file())
            && read_file(&path)?.is_some_and(|bytes| is_damaged(&bytes))
        {
            damaged.push(path.into());
        }
    }
    Ok(damaged)
}

fn is_damaged(bytes: &[u8]) -> bool {
    matches!(bytes.first(), None | Some(0 | b'{' | b'['))
        && serde_json::from_slice::<Value>(bytes).is_err()
}

pub struct Attachment {
    pub sandbox: String,
    pub network: String,
    pub netns: Option<NodePath>,
    pub of_a_pod: bool,
}

/// Those of the files that are whole.
pub fn attachments<'a>(
    files: impl IntoIterator<Item = &'a PathBuf>,
) -> io::Result<Vec<Attachment>> {
    files
        .into_iter()
        .filter_map(|file| attachment(file).transpose())
        .collect()
}

fn attachment(file: &Path) -> io::Result<Option<Attachment>> {
    let cache: Value = read_file(file)?
        .and_then(|bytes| serde_json::from_slice(&bytes).ok())
        .unwrap_or_default();
    let netns =
        netns_in(&cache).map_or(Ok(None), |path| super::bundles::netns_file(path.as_ref()))?;
    let of_a_pod = cache["cniArgs"]
        .as_array()
        .into_iter()
        .flatten()
        .any(|pair| pair[0] == "K8S_POD_INFRA_CONTAINER_ID");
    let names = cache["containerId"]
        .as_str()
        .zip(cache["networkName"].as_str());
    Ok(names.map(|(sandbox, network)| Attachment {
        sandbox: sandbox.into(),
        network: network.into(),
        netns,
        of_a_pod,
    }))
}

/// Before containerd 2, libcni records it only as part of the plugins' result.
fn netns_in(cache: &Value) -> Option<&str> {
    let interfaces = cache["result"]["interfaces"]
        .as_array()
        .into_iter()
        .flatten();
    let mut paths = [&cache["netns"]]
        .into_iter()
        .chain(interfaces.map(|it| &it["sandbox"]));
    // For a VM, a plugin gives an ID in its place.
    paths.find_map(|path| path.as_str().filter(|path| path.starts_with('/')))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plugins_file_that_is_no_json_at_all_is_not_damaged() {
        assert!([&b""[..], b"\0\0", b"[{\"a"].into_iter().all(is_damaged));
        assert!(![&b"{}"[..], b"[]", b"10.0.0.7"].into_iter().any(is_damaged));
    }

    #[test]
    fn an_old_cache_names_the_netns_in_its_result() {
        let interfaces =
            serde_json::json!([{"name": "cni0"}, {"sandbox": "vm"}, {"sandbox": "/run/netns/a"}]);
        let cache = serde_json::json!({"result": {"interfaces": interfaces}});
        assert_eq!(netns_in(&cache), Some("/run/netns/a"));
    }

    #[test]
    fn what_a_crash_leaves_is_corrupt() {
        assert!(is_whole(br#"{"kind":"cniCacheV1"}"#) && is_whole(br#"{"cniVersion":"0.3.1"}"#));
        for left in [&b""[..], b"\0\0\0", br#"{"kind":"cniCa"#, b"null", b"{}"] {
            assert!(!is_whole(left), "{left:?}");
        }
    }
}
