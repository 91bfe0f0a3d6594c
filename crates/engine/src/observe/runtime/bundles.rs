//! Where each runtime keeps a task's PID file, rootfs, shm and netns.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::kernel::{IoContext, if_present, process, read_file};
use planner::model::{InitProcess, Layout, MountTable, NodePath, Runtime, Task, TaskState};

const DOCKER_ROOT: &str = "/var/lib/docker";
const IMAGE_VOLUMES: &[u8] = b"/io.containerd.grpc.v1.cri/image-volumes";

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
    pub fn init(&self) -> io::Result<InitProcess> {
        Ok(match self.init {
            None => InitProcess::Invisible,
            Some((pid, Some(started)))
                if process::stat(pid)?.is_some_and(|now| now.process.started == started) =>
            {
                InitProcess::Present(pid)
            }
            Some(_) => InitProcess::Gone,
        })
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
    /// The folders of image volumes, by the ID of their sandbox.
    image_volumes: HashMap<&'a OsStr, &'a Path>,
    socket_dir: &'a Path,
}

impl<'a> Finder<'a> {
    pub fn new(
        runtime: Runtime,
        runtime_socket: &'a Path,
        layout: &Layout,
        mounts: &'a MountTable,
    ) -> Self {
        let mut named = HashMap::<_, &NodePath>::new();
        for point in mounts.all().iter().map(|mount| &mount.point) {
            let is_named = point.bytes().ends_with(b"/rootfs") || point.bytes().ends_with(b"/shm");
            let is_the_kubelets =
                point.starts_with(&layout.root) || point.starts_with(&layout.pods);
            let Some(name) = point.file_name().filter(|_| is_named && !is_the_kubelets) else {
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
        let mut image_volumes = HashMap::<_, &Path>::new();
        for folder in mounts.all().iter().filter_map(|mount| mount.point.parent()) {
            let is_named = folder
                .parent()
                .is_some_and(|all| all.as_os_str().as_encoded_bytes().ends_with(IMAGE_VOLUMES));
            let Some(id) = folder
                .file_name()
                .filter(|_| is_named && !folder.starts_with(&layout.pods))
            else {
                continue;
            };
            let shortest = image_volumes.entry(id).or_insert(folder);
            *shortest = std::cmp::min_by_key(*shortest, folder, |path| path.as_os_str().len());
        }
        Self {
            runtime,
            named,
            image_volumes,
            socket_dir: runtime_socket.parent().unwrap_or(runtime_socket),
        }
    }

    pub fn image_volumes(&self, sandbox: &str) -> Option<NodePath> {
        self.image_volumes
            .get(OsStr::new(sandbox))
            .map(NodePath::from)
    }

    /// A read that fails leaves `known` as it was, to be tried again at the next reconcile.
    pub fn complete(&self, known: &mut Bundle, task: &Task, handler: &str) -> io::Result<()> {
        let id = task.id.as_str();
        let is_sandbox = task.is_sandbox();
        let state = task.state;
        // Docker lists a sandbox that has yet to start like one that has ended.
        let has_started_since = state == TaskState::Running && known.read_in != Some(state);
        if state == TaskState::Created || (known.read_in.is_some() && !has_started_since) {
            return Ok(());
        }
        let mounted = |name: &str| {
            self.named
                .get(&(id.as_ref(), name.as_ref()))
                .map(|point| (*point).clone())
        };
        let rootfs = mounted("rootfs");
        let shm = mounted("shm").filter(|_| is_sandbox);
        let beside = [&rootfs, &shm]
            .into_iter()
            .flatten()
            .filter_map(|point| Some(point.parent()?.into()));
        let folders: Vec<PathBuf> = beside
            .chain(self.runtime.bundle_folders(self.socket_dir, id))
            .collect();
        let mut bundle = Bundle {
            rootfs,
            shm,
            read_in: Some(state),
            ..known.clone()
        };
        for dir in folders {
            let spec = read_file(dir.join("config.json"))?
                .and_then(|spec| serde_json::from_slice::<Spec>(&spec).ok());
            let Some(spec) = spec else { continue };
            if !self.runtime.has_rootfs_in_bundle() && spec.root.path.is_absolute() {
                bundle.rootfs = resolved(&spec.root.path)?;
            }
            let network = spec
                .linux
                .namespaces
                .iter()
                .find(|namespace| namespace.r#type == "network");
            bundle.netns = network
                .filter(|_| is_sandbox)
                .map_or(Ok(None), |network| netns_file(&network.path))?;
            bundle.init = if is_on_the_host(&dir, handler)? {
                first_process(&dir, id, state)?
            } else {
                None
            };
            break;
        }
        if self.runtime.has_docker_metadata() {
            from_docker(&mut bundle, id, is_sandbox)?;
        }
        *known = bundle;
        Ok(())
    }
}

/// A VM or gVisor shows the host nothing that tells whether a container lives.
fn is_on_the_host(bundle: &Path, handler: &str) -> io::Result<bool> {
    let shim = text(&bundle.join("shim-binary-path"))?;
    let runtime = text(&bundle.join("runtime"))?;
    let names = format!("{handler} {runtime}").to_lowercase();
    let is_runc_shim = shim.is_empty()
        || Path::new(&shim)
            .file_name()
            .is_some_and(|name| name.to_string_lossy().contains("runc"));
    Ok(is_runc_shim
        && !["kata", "gvisor", "runsc", "krun", "vm"]
            .iter()
            .any(|name| names.contains(name)))
}

/// Empty if there is no such file.
fn text(path: &Path) -> io::Result<String> {
    Ok(
        String::from_utf8_lossy(&read_file(path)?.unwrap_or_default())
            .trim()
            .into(),
    )
}

fn first_process(
    bundle: &Path,
    id: &str,
    state: TaskState,
) -> io::Result<Option<(i32, Option<u64>)>> {
    let files = [
        text(&bundle.join("init.pid"))?,
        text(&bundle.join("pidfile"))?,
    ];
    let Some(pid) = files.iter().find_map(|pid| pid.parse().ok()) else {
        return Ok(None);
    };
    let stat = process::stat(pid)?;
    // An ended task's PID file can be old enough for the PID to be someone else's.
    let is_its = state != TaskState::Ended
        || process::cgroups(pid)?.is_some_and(|cgroups| cgroups.contains(id));
    Ok(Some((
        pid,
        stat.filter(|_| is_its).map(|stat| stat.process.started),
    )))
}

/// Docker's rootfs and netns have names of their own, and a stopped container has no bundle.
fn from_docker(bundle: &mut Bundle, id: &str, is_sandbox: bool) -> io::Result<()> {
    let from_shm = bundle.shm.as_ref().and_then(|shm| shm.ancestors().nth(4));
    let from_rootfs = bundle
        .rootfs
        .as_ref()
        .and_then(|rootfs| rootfs.ancestors().nth(3));
    let root = from_shm
        .or(from_rootfs)
        .unwrap_or(Path::new(DOCKER_ROOT))
        .to_owned();
    let layer = text(
        &root
            .join("image/overlay2/layerdb/mounts")
            .join(id)
            .join("mount-id"),
    )?;
    if !layer.is_empty() {
        bundle.rootfs = resolved(&root.join("overlay2").join(layer).join("merged"))?;
    }
    if is_sandbox {
        let config = text(&root.join("containers").join(id).join("config.v2.json"))?;
        let config: serde_json::Value = serde_json::from_str(&config).unwrap_or_default();
        // The key of a host-network container is the host's own namespace.
        let key = config["NetworkSettings"]["SandboxKey"]
            .as_str()
            .filter(|key| !key.ends_with("/default"));
        bundle.netns = key.map_or(Ok(None), |key| netns_file(key.as_ref()))?;
    }
    Ok(())
}

pub fn netns_file(path: &Path) -> io::Result<Option<NodePath>> {
    if path.is_absolute() && !path.starts_with("/proc") {
        resolved(path)
    } else {
        Ok(None)
    }
}

/// As the mount table spells it: `/var/run` is `/run`. The last part is a mount point, and is not looked at.
fn resolved(path: &Path) -> io::Result<Option<NodePath>> {
    let Some((parent, name)) = path.parent().zip(path.file_name()) else {
        return Ok(None);
    };
    Ok(if_present(parent.canonicalize())
        .doing("find", NodePath::from(parent))?
        .map(|parent| parent.join(name).into()))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use planner::model::Mount;

    fn sandbox(state: TaskState) -> Task {
        Task {
            id: "abc".into(),
            sandbox: "abc".into(),
            state,
            ..Task::default()
        }
    }

    /// A CRI-O sandbox whose process has the given PID.
    fn crio_bundle(pid: u32, handler: &str, state: TaskState) -> (Bundle, tempfile::TempDir) {
        let storage = tempfile::tempdir().unwrap();
        let userdata = storage.path().join("overlay-containers/abc/userdata");
        let layer = storage.path().join("overlay/l");
        for dir in [&userdata, &layer] {
            fs::create_dir_all(dir).unwrap();
        }
        let network = serde_json::json!({"type": "network", "path": storage.path().join("uuid")});
        let spec = serde_json::json!({"root": {"path": layer.join("merged")}, "linux": {"namespaces": [network]}});
        fs::write(userdata.join("config.json"), spec.to_string()).unwrap();
        fs::write(userdata.join("pidfile"), pid.to_string()).unwrap();
        let mounts = vec![Mount {
            point: userdata.join("shm").into(),
            ..Mount::default()
        }]
        .into();
        let mut bundle = Bundle::default();
        let layout = Layout::at("/k");
        let finder = Finder::new(Runtime::CriO, Path::new("/"), &layout, &mounts);
        finder
            .complete(&mut bundle, &sandbox(state), handler)
            .unwrap();
        (bundle, storage)
    }

    #[test]
    fn crios_paths_are_found() {
        let (bundle, storage) = crio_bundle(std::process::id(), "", TaskState::Running);
        assert_eq!(
            bundle.rootfs,
            Some(storage.path().join("overlay/l/merged").into())
        );
        assert_eq!(bundle.netns, Some(storage.path().join("uuid").into()));
        assert_eq!(
            bundle.init().unwrap(),
            InitProcess::Present(std::process::id().cast_signed())
        );
    }

    #[test]
    fn a_sandbox_that_was_seen_before_its_start_is_read_again() {
        let mut bundle = Bundle::default();
        let mounts = vec![Mount {
            point: "/run/abc/shm".into(),
            ..Mount::default()
        }];
        for (mounts, state) in [(Vec::new(), TaskState::Ended), (mounts, TaskState::Running)] {
            let layout = Layout::at("/k");
            let mounts = mounts.into();
            let finder = Finder::new(Runtime::Docker, Path::new("/"), &layout, &mounts);
            finder.complete(&mut bundle, &sandbox(state), "").unwrap();
        }
        assert_eq!(bundle.shm, Some("/run/abc/shm".into()));
    }

    #[test]
    fn a_missing_process_proves_nothing_about_a_vm() {
        let no_such_pid = 1 << 30;
        assert_eq!(
            crio_bundle(no_such_pid, "", TaskState::Running)
                .0
                .init()
                .unwrap(),
            InitProcess::Gone
        );
        assert_eq!(
            crio_bundle(no_such_pid, "kata-qemu", TaskState::Running)
                .0
                .init()
                .unwrap(),
            InitProcess::Invisible
        );
    }

    #[test]
    fn an_ended_tasks_pid_may_be_someone_elses() {
        assert_eq!(
            crio_bundle(std::process::id(), "", TaskState::Ended)
                .0
                .init()
                .unwrap(),
            InitProcess::Gone
        );
    }
}
