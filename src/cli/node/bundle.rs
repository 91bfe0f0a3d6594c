//! `explain --bundle`: all that a maintainer needs in order to add a rule for a pod.
//!
//! It holds the planner's own view of the pod, into which no environment value, command line, annotation, mount option
//! or volume's content is ever read.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::json;

use crate::cli::output::print;
use planner::model::{Inspected, Pod, Snapshot};

/// Returns the file, unless that was the standard output.
pub fn write(
    to: Option<PathBuf>,
    report: &impl Serialize,
    snapshot: &Snapshot,
    pod: &Pod,
) -> Result<Option<PathBuf>> {
    let seen = Inspected::check(snapshot, pod);
    let copies = seen.into_iter().flat_map(Inspected::copies);
    let bundle = json!({
        "format": 1,
        "version": env!("CARGO_PKG_VERSION"),
        "time": jiff::Timestamp::try_from(snapshot.now)?,
        "kernel": nix::sys::utsname::uname()?.release().to_string_lossy(),
        "runtime": format!("{:?}", snapshot.runtime),
        "kubeletRunning": snapshot.kubelet_running,
        "csiDrivers": snapshot.csi_drivers,
        "layout": snapshot.layout,
        "explain": report,
        "pod": pod,
        "mounts": snapshot.mounts.in_trees(snapshot.all_trees(pod)),
        "copies": Vec::from_iter(copies.map(|(namespace, mount)| json!({"process": namespace.process, "mount": mount}))),
        "blocked": Vec::from_iter(seen.into_iter().flat_map(Inspected::blocked)),
    });
    let path = to.unwrap_or_else(|| format!("cri-janitor-{}.json", pod.id.uid).into());
    if path == Path::new("-") {
        print(&format!("{bundle:#}"));
        return Ok(None);
    }
    let file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&path);
    let written = file.and_then(|mut file| writeln!(file, "{bundle:#}"));
    written.with_context(|| {
        format!(
            "write {} (nothing is overwritten; --bundle=FILE names another)",
            path.display()
        )
    })?;
    Ok(Some(std::path::absolute(path)?))
}
