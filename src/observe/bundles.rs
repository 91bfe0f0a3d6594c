//! Where each runtime keeps a task's PID file, rootfs, shm and netns.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::kernel::process;
use crate::model::{Init, Layout, MountTable, NodePath, Runtime, TaskState};

const DOCKER_ROOT: &str = "/var/lib/docker";

/// What does not change while a task exists. It outlives the files that it was read from.
#[derive(Clone, Debug, Default)]
pub struct Bundle {
    pub rootfs: Option<NodePath>,
    pub shm: Option<NodePath>,
    pub netns: Option<NodePath>,
    /// Its PID, and its start time if it was seen alive.
    init: Option<(i32, Option<u64>)>,
    /// The task's state when all this was read.
    read_in: Option<TaskState>,
}

impl Bundle {
    pub fn init(&self) -> Init {
        match self.init {
            None => Init::Invisible,
            Some((pid, started))
                if started.is_some() && process::stat(pid).map(|stat| stat.process.started) == started =>
            {
                Init::Present(pid)
            }
            Some(_) => Init::Gone,
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    root: SpecPath,
    linux: Linux,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Linux {
    namespaces: Vec<SpecPath>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SpecPath {
    r#type: String,
    path: PathBuf,
}

pub struct Finder<'a> {
    runtime: Runtime,
    /// The mounts named `rootfs` or `shm`, by the folders above them. State folders can be moved; these names stay.
    named: HashMap<(&'a OsStr, &'a OsStr), &'a NodePath>,
    socket_dir: &'a Path,
}

impl<'a> Finder<'a> {
    pub fn new(runtime: Runtime, runtime_socket: &'a Path, layout: &Layout, mounts: &'a MountTable) -> Self {
        let mut named = HashMap::<_, &NodePath>::new();
        for point in mounts.all().iter().map(|mount| &mount.point) {
            let is_named = point.bytes().ends_with(b"/rootfs") || point.bytes().ends_with(b"/shm");
            let Some(name) = point.file_name().filter(|_| is_named && !point.starts_with(&layout.root)) else {
                continue;
            };
            for above in point.iter().rev().skip(1).take(2) {
                // A longer path is a copy under some bind of the host's root.
                let shortest = named.entry((above, name)).or_insert(point);
                if point.bytes().len() < shortest.bytes().len() {
                    *shortest = point;
                }
            }
        }
        Self { runtime, named, socket_dir: runtime_socket.parent().unwrap_or(runtime_socket) }
    }

    pub fn complete(&self, bundle: &mut Bundle, id: &str, is_sandbox: bool, state: TaskState, handler: &str) {
        // Docker lists a sandbox that has yet to start like one that has ended.
        let has_started_since = state == TaskState::Running && bundle.read_in != Some(state);
        if state == TaskState::Created || (bundle.read_in.is_some() && !has_started_since) {
            return;
        }
        let mounted = |name: &str| self.named.get(&(id.as_ref(), name.as_ref())).map(|point| (*point).clone());
        bundle.rootfs = mounted("rootfs");
        bundle.shm = mounted("shm").filter(|_| is_sandbox);
        let beside =
            [&bundle.rootfs, &bundle.shm].into_iter().flatten().filter_map(|point| Some(point.parent()?.into()));
        let found = beside.chain(self.usual_folders(id)).find_map(|dir: PathBuf| {
            let spec: Spec = serde_json::from_slice(&fs::read(dir.join("config.json")).ok()?).ok()?;
            Some((dir, spec))
        });
        if let Some((dir, spec)) = found {
            if self.runtime != Runtime::Containerd && spec.root.path.is_absolute() {
                bundle.rootfs = resolved(&spec.root.path);
            }
            let network = spec.linux.namespaces.iter().find(|namespace| namespace.r#type == "network");
            bundle.netns = network.filter(|_| is_sandbox).and_then(|network| netns_file(&network.path));
            bundle.init = first_process(&dir, id, state).filter(|_| is_on_the_host(&dir, handler));
        }
        if self.runtime == Runtime::Docker {
            from_docker(bundle, id, is_sandbox);
        }
        bundle.read_in = Some(state);
    }

    fn usual_folders(&self, id: &str) -> Vec<PathBuf> {
        let (states, namespace) = match self.runtime {
            Runtime::CriO => return vec![format!("/run/containers/storage/overlay-containers/{id}/userdata").into()],
            Runtime::Containerd => ([self.socket_dir, Path::new("/run/containerd")], "k8s.io"),
            Runtime::Docker => (["/run/containerd", "/run/docker/containerd/daemon"].map(Path::new), "moby"),
        };
        let shims = ["io.containerd.runtime.v2.task", "io.containerd.runtime.v1.linux"];
        states.iter().flat_map(|state| shims.map(|shim| state.join(shim).join(namespace).join(id))).collect()
    }
}

/// A VM or gVisor shows the host nothing that tells whether a container lives.
fn is_on_the_host(bundle: &Path, handler: &str) -> bool {
    let read = |file| fs::read_to_string(bundle.join(file)).unwrap_or_default();
    let (shim, names) = (read("shim-binary-path"), format!("{handler} {}", read("runtime")).to_lowercase());
    let is_runc_shim =
        shim.is_empty() || Path::new(&shim).file_name().is_some_and(|name| name.to_string_lossy().contains("runc"));
    is_runc_shim && !["kata", "gvisor", "runsc", "krun", "vm"].iter().any(|name| names.contains(name))
}

fn first_process(bundle: &Path, id: &str, state: TaskState) -> Option<(i32, Option<u64>)> {
    let pid = ["init.pid", "pidfile"]
        .iter()
        .find_map(|file| fs::read_to_string(bundle.join(file)).ok()?.trim().parse().ok())?;
    // An ended task's PID file can be old enough for the PID to be someone else's.
    let stat = process::stat(pid).filter(|_| state != TaskState::Ended || process::cgroups(pid).contains(id));
    Some((pid, stat.map(|stat| stat.process.started)))
}

/// Docker's rootfs and netns have names of their own, and a stopped container has no bundle.
fn from_docker(bundle: &mut Bundle, id: &str, is_sandbox: bool) {
    let from_shm = bundle.shm.as_ref().and_then(|shm| shm.ancestors().nth(4));
    let from_rootfs = bundle.rootfs.as_ref().and_then(|rootfs| rootfs.ancestors().nth(3));
    let root = from_shm.or(from_rootfs).unwrap_or(Path::new(DOCKER_ROOT)).to_owned();
    if let Ok(layer) = fs::read_to_string(root.join("image/overlay2/layerdb/mounts").join(id).join("mount-id")) {
        bundle.rootfs = resolved(&root.join("overlay2").join(layer.trim()).join("merged"));
    }
    if is_sandbox {
        let config = fs::read(root.join("containers").join(id).join("config.v2.json")).unwrap_or_default();
        let config: serde_json::Value = serde_json::from_slice(&config).unwrap_or_default();
        // The key of a host-network container is the host's own namespace.
        let key = config["NetworkSettings"]["SandboxKey"].as_str().filter(|key| !key.ends_with("/default"));
        bundle.netns = key.and_then(|key| netns_file(key.as_ref()));
    }
}

pub fn netns_file(path: &Path) -> Option<NodePath> {
    (path.is_absolute() && !path.starts_with("/proc")).then(|| resolved(path))?
}

/// As the mount table spells it: `/var/run` is `/run`. The last part is a mount point, and is not looked at.
fn resolved(path: &Path) -> Option<NodePath> {
    Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?).into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Mount;

    /// A CRI-O sandbox whose process has the given PID.
    fn crio_bundle(pid: u32, handler: &str, state: TaskState) -> (Bundle, tempfile::TempDir) {
        let storage = tempfile::tempdir().unwrap();
        let (userdata, layer) =
            (storage.path().join("overlay-containers/abc/userdata"), storage.path().join("overlay/l"));
        for dir in [&userdata, &layer] {
            fs::create_dir_all(dir).unwrap();
        }
        let network = serde_json::json!({"type": "network", "path": storage.path().join("uuid")});
        let spec = serde_json::json!({"root": {"path": layer.join("merged")}, "linux": {"namespaces": [network]}});
        fs::write(userdata.join("config.json"), spec.to_string()).unwrap();
        fs::write(userdata.join("pidfile"), pid.to_string()).unwrap();
        let mounts = vec![Mount { point: userdata.join("shm").into(), ..Mount::default() }].into();
        let mut bundle = Bundle::default();
        Finder::new(Runtime::CriO, Path::new("/"), &Layout { root: "/k".into() }, &mounts).complete(
            &mut bundle,
            "abc",
            true,
            state,
            handler,
        );
        (bundle, storage)
    }

    #[test]
    fn crios_paths_are_found() {
        let (bundle, storage) = crio_bundle(std::process::id(), "", TaskState::Running);
        assert_eq!(bundle.rootfs, Some(storage.path().join("overlay/l/merged").into()));
        assert_eq!(bundle.netns, Some(storage.path().join("uuid").into()));
        assert_eq!(bundle.init(), Init::Present(std::process::id().cast_signed()));
    }

    #[test]
    fn a_sandbox_that_was_seen_before_its_start_is_read_again() {
        let (mut bundle, mounts) =
            (Bundle::default(), vec![Mount { point: "/run/abc/shm".into(), ..Mount::default() }]);
        for (mounts, state) in [(Vec::new(), TaskState::Ended), (mounts, TaskState::Running)] {
            let (layout, mounts) = (Layout { root: "/k".into() }, mounts.into());
            Finder::new(Runtime::Docker, Path::new("/"), &layout, &mounts).complete(
                &mut bundle,
                "abc",
                true,
                state,
                "",
            );
        }
        assert_eq!(bundle.shm, Some("/run/abc/shm".into()));
    }

    #[test]
    fn a_missing_process_proves_nothing_about_a_vm() {
        let no_such_pid = 1 << 30;
        assert_eq!(crio_bundle(no_such_pid, "", TaskState::Running).0.init(), Init::Gone);
        assert_eq!(crio_bundle(no_such_pid, "kata-qemu", TaskState::Running).0.init(), Init::Invisible);
    }

    #[test]
    fn an_ended_tasks_pid_may_be_someone_elses() {
        assert_eq!(crio_bundle(std::process::id(), "", TaskState::Ended).0.init(), Init::Gone);
    }
}
