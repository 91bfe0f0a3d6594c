//! Lays out what pods leave on a node: API objects, folders, bundles and mounts. They have no processes of their own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use k8s_cri::v1::*;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use serde_json::json;

use super::runtime::Script;

const PODS: &str = "/var/lib/kubelet/pods";
const BUNDLES: &str = "/run/containerd/io.containerd.runtime.v2.task/k8s.io";
/// The folder that every mount shows.
const SOURCE: &str = "/run/source";

pub struct Node {
    uids: Vec<String>,
    orphans: usize,
}

impl Node {
    pub fn new() -> Result<Self> {
        let is_test_node = std::env::var_os("NODE_DIR")
            .is_some_and(|dir| Path::new(&dir).join("lib/kubelet").exists());
        ensure!(
            is_test_node && !Path::new(PODS).exists(),
            "this runs only inside a fresh test node: see benches/run"
        );
        fs::create_dir_all(SOURCE)?;
        Ok(Self {
            uids: vec![],
            orphans: 0,
        })
    }

    /// Brings the number of pods up to `count`. Each has one container and four mounts.
    pub fn run_pods(&mut self, count: usize, script: &Script) -> Result<()> {
        let spec = json!({"nodeName": "node", "containers": [{"name": "main", "image": "localhost/busybox:1"}]});
        let pod = |n| json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": format!("pod-{n}")}, "spec": spec});
        let items: Vec<_> = (self.uids.len()..count).map(pod).collect();
        fs::write(
            "/run/pods.json",
            json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string(),
        )?;
        let arguments = [
            "create",
            "--validate=false",
            "-f",
            "/run/pods.json",
            "-o",
            "jsonpath={.metadata.uid} ",
        ];
        let created = Command::new("kubectl").args(arguments).output()?;
        for uid in String::from_utf8(created.stdout)?.split_whitespace() {
            self.start_pod(uid, script)?;
        }
        ensure!(
            self.uids.len() == count,
            "kubectl failed: {}",
            String::from_utf8_lossy(&created.stderr)
        );
        Ok(())
    }

    fn start_pod(&mut self, uid: &str, script: &Script) -> Result<()> {
        let number = self.uids.len();
        let [sandbox, container] = [0, 1].map(|kind| format!("{:064x}", 2 * number + kind));
        bind(
            &Path::new(PODS)
                .join(uid)
                .join("volumes/kubernetes.io~projected/kube-api-access"),
        )?;
        bind(
            &Path::new("/run/containerd/io.containerd.grpc.v1.cri/sandboxes")
                .join(&sandbox)
                .join("shm"),
        )?;
        for bundle in [&sandbox, &container].map(|id| Path::new(BUNDLES).join(id)) {
            bind(&bundle.join("rootfs"))?;
            fs::write(bundle.join("config.json"), "{}")?;
            fs::write(bundle.join("init.pid"), std::process::id().to_string())?;
        }
        let name = format!("pod-{number}");
        let metadata = Some(PodSandboxMetadata {
            name,
            uid: uid.into(),
            namespace: "default".into(),
            attempt: 0,
        });
        let annotations = [("kubernetes.io/config.source".into(), "api".into())].into();
        let mut script = script.lock().unwrap();
        let state = ContainerState::ContainerRunning.into();
        script.sandboxes.items.push(PodSandbox {
            id: sandbox.clone(),
            metadata,
            annotations,
            ..Default::default()
        });
        let container = Container {
            id: container,
            pod_sandbox_id: sandbox,
            state,
            ..Default::default()
        };
        script.containers.containers.push(container);
        self.uids.push(uid.into());
        Ok(())
    }

    /// Does `work` while the node has `count` mounts, the further ones being the pods' subPaths at `below`.
    pub fn with_mounts<T>(
        &self,
        count: usize,
        below: &str,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let present = fs::read_to_string("/proc/self/mountinfo")?.lines().count();
        let point = |(number, uid)| {
            PathBuf::from(format!(
                "{PODS}/{uid}/volume-subpaths/data/main/{below}{number}"
            ))
        };
        let points: Vec<_> = (present..count)
            .zip(self.uids.iter().cycle())
            .map(point)
            .collect();
        points.iter().try_for_each(|point| bind(point))?;
        let result = work();
        for point in &points {
            umount2(point, MntFlags::MNT_DETACH)?;
            fs::remove_dir(point)?;
        }
        result
    }

    /// Folders as a reboot leaves them, each with a file where its persistent volume was mounted.
    pub fn plant_orphans(&mut self, count: usize) -> Result<Vec<PathBuf>> {
        let plant = |number| {
            let folder = Path::new(PODS).join(format!("00000000-0000-4000-8000-{number:012}"));
            let volume = folder.join("volumes/kubernetes.io~csi/pv");
            fs::create_dir_all(volume.join("mount"))?;
            fs::write(volume.join("mount/file"), "the only copy")?;
            let data = json!({"driverName": "gone.example", "volumeHandle": format!("{number}"), "specVolID": "pv"});
            fs::write(volume.join("vol_data.json"), data.to_string())?;
            Ok(folder)
        };
        self.orphans += count;
        (self.orphans - count..self.orphans).map(plant).collect()
    }
}

fn bind(point: &Path) -> Result<()> {
    fs::create_dir_all(point)?;
    Ok(mount(
        Some(SOURCE),
        point,
        None::<&str>,
        MsFlags::MS_BIND,
        None::<&str>,
    )?)
}
