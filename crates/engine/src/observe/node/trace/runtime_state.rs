//! Where the runtime's own files disagree with the kernel about a task that it lists as running.

use std::io;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Subject, TaskFacts};
use crate::kernel::read_file;

/// The shim passes this to every OCI runtime, unless the handler's options name another.
const DEFAULT_ROOT: &str = "/run/containerd/runc";
/// runc's and crun's.
const STATE_FILES: [&str; 2] = ["state.json", "status"];

/// containerd closes a container's FIFOs when it has read them to their end.
pub fn undrained(subject: &Subject, runtime_files: &[PathBuf]) -> Vec<String> {
    let has_a_fifo = |task: &&TaskFacts| {
        runtime_files.iter().any(|path| {
            let path = path.to_string_lossy();
            path.contains(&task.id) && (path.contains("-stdout") || path.contains("-stderr"))
        })
    };
    let ended = (subject.tasks.iter()).filter(|task| task.is_running && task.init.is_none());
    ended.filter(has_a_fifo).map(|it| it.id.clone()).collect()
}

pub fn stateless(subject: &Subject) -> io::Result<Vec<String>> {
    let mut ids = Vec::new();
    for task in (subject.tasks.iter()).filter(|task| task.is_running && task.init.is_some()) {
        if let Some(bundle) = &task.bundle
            && !has_state(bundle, &task.id)?
        {
            ids.push(task.id.clone());
        }
    }
    Ok(ids)
}

fn has_state(bundle: &Path, id: &str) -> io::Result<bool> {
    let json = |path: PathBuf| {
        let bytes = read_file(path)?.unwrap_or_default();
        io::Result::Ok(serde_json::from_slice::<Value>(&bytes).unwrap_or_default())
    };
    let options = json(bundle.join("options.json"))?;
    let root = options["root"].as_str().filter(|root| !root.is_empty());
    let state = Path::new(root.unwrap_or(DEFAULT_ROOT))
        .join("k8s.io")
        .join(id);
    for file in STATE_FILES {
        if json(state.join(file))?.is_object() {
            return Ok(true);
        }
    }
    Ok(false)
}
