//! What the runtime made for a pod.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::shell::{Process, bash, output, sh};
use super::wait::eventually;
use super::{cri, node};

#[derive(Clone)]
pub struct Running {
    pub container: String,
    pub sandbox: String,
    pub ip: String,
    /// The pod's cgroup, relative to a hierarchy's root.
    pub cgroup: PathBuf,
    pub rootfs: PathBuf,
    pub shm: PathBuf,
    pub netns: PathBuf,
    pub lease: PathBuf,
    pub process: Process,
    /// CRI-O starts none for most pods.
    pub pause: Option<Process>,
    pub shim: Process,
}

impl Running {
    pub fn find(container: &str, ip: &str) -> Self {
        let path = |value: &Value| PathBuf::from(value.as_str().unwrap());
        let find = |list: &Value, key: &str, value: &str| {
            list.as_array()
                .unwrap()
                .iter()
                .find(|item| item[key] == value)
                .cloned()
                .unwrap()
        };
        let own = config(container);
        let (sandbox, netns);
        if node::has_docker() {
            let inspect =
                |id: &str, field| sh(&format!("docker inspect -f '{{{{{field}}}}}' {id}"));
            sandbox = inspect(
                container,
                r#"index .Config.Labels "io.kubernetes.sandbox.id""#,
            );
            netns = inspect(&sandbox, ".NetworkSettings.SandboxKey").into();
        } else {
            sandbox = own["annotations"][if node::has_crio() {
                "io.kubernetes.cri-o.SandboxID"
            } else {
                "io.kubernetes.cri.sandbox-id"
            }]
            .as_str()
            .unwrap()
            .to_owned();
            netns =
                path(&find(&config(&sandbox)["linux"]["namespaces"], "type", "network")["path"]);
        }
        let process = first_process(container).unwrap();
        Self {
            container: container.into(),
            ip: ip.into(),
            cgroup: pod_cgroup(own["linux"]["cgroupsPath"].as_str().unwrap()),
            rootfs: rootfs_of(container),
            shm: path(&find(&own["mounts"], "destination", "/dev/shm")["source"]),
            netns: Path::new("/run").join(netns.strip_prefix("/var/run").unwrap()),
            lease: Path::new("/var/lib/cni/networks/pods").join(ip),
            process,
            pause: first_process(&sandbox),
            shim: process.parent(),
            sandbox,
        }
    }

    /// As a crash would, if it has a process, and else behind the proxy's back.
    pub fn end_sandbox(&self) {
        let Some(pause) = self.pause else {
            return cri::stop_sandbox(node::runtime_socket(), &self.sandbox);
        };
        pause.kill();
        eventually(|| {
            match output(&mut bash(&format!(
                "ps -L -o pid,ppid,stat,wchan:30,cmd -p {pause}"
            ))) {
                Ok(state) => Err(format!("the sandbox's process has not gone:\n{state}")),
                Err(_) => Ok(()),
            }
        });
    }

    pub fn has_lease(&self) -> bool {
        fs::read_to_string(&self.lease).is_ok_and(|owner| owner.contains(&self.sandbox))
    }

    pub fn leftovers(&self) -> [(&'static str, bool); 6] {
        [
            (
                "the sandbox's mounts",
                !node::mounts_with(&self.sandbox).is_empty(),
            ),
            ("the rootfs", node::is_mounted(&self.rootfs)),
            // Docker collects the bare file by itself, a minute later.
            (
                "the netns",
                if node::has_docker() {
                    node::is_mounted(&self.netns)
                } else {
                    self.netns.exists()
                },
            ),
            ("the lease", self.has_lease()),
            ("the process", self.process.is_alive()),
            ("the shim", self.shim.is_alive()),
        ]
    }
}

/// With systemd a container's is `SLICE:PREFIX:ID`, and each dash in a slice's name is one more level.
fn pod_cgroup(containers: &str) -> PathBuf {
    let Some((slice, _)) = containers.split_once(':') else {
        return Path::new(containers).parent().unwrap().into();
    };
    let parents = slice
        .match_indices('-')
        .map(|(at, _)| format!("{}.slice", &slice[..at]));
    ["/".into()]
        .into_iter()
        .chain(parents)
        .chain([slice.into()])
        .collect()
}

pub fn rootfs_of(id: &str) -> PathBuf {
    bundle(id).join(config(id)["root"]["path"].as_str().unwrap())
}

fn config(id: &str) -> Value {
    serde_json::from_slice(&fs::read(bundle(id).join("config.json")).unwrap()).unwrap()
}

fn bundle(id: &str) -> PathBuf {
    if node::has_crio() {
        return format!("/run/containers/storage/overlay-containers/{id}/userdata").into();
    }
    let namespace = if node::has_docker() { "moby" } else { "k8s.io" };
    format!("/run/containerd/io.containerd.runtime.v2.task/{namespace}/{id}").into()
}

fn first_process(id: &str) -> Option<Process> {
    let file = bundle(id).join(if node::has_crio() {
        "pidfile"
    } else {
        "init.pid"
    });
    file.exists().then(|| Process::from_file(file))
}
