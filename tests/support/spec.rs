//! Manifests of pods with one container `c` and one volume `v`, mounted at /v.

use std::cell::RefCell;
use std::fs;

use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::csi::{self, Backing};
use super::node::DISKS;
use super::pod::Pod;
use super::shell::sh;
use super::{TOKIO, api, runner};

pub const IMAGE: &str = "localhost/busybox:1";

/// Pods take turns to start, so that the wait for one does not grow with the size of its suite.
static STARTING: Semaphore = Semaphore::const_new(8);

thread_local! {
    static COMMON: RefCell<Value> = RefCell::new(json!({}));
}

/// Sets these fields in the spec of each pod that this thread makes from now on.
pub fn for_every_pod(fields: Value) {
    COMMON.set(fields);
}

pub struct Spec {
    pub manifest: Value,
    /// The volume's folder below the pod's `volumes`.
    folder: String,
}

impl Spec {
    fn new(name: &str, volume: Value, folder: String) -> Self {
        runner::show_logs_about(&format!("/{name}\""));
        let container = json!({"name": "c", "image": IMAGE, "volumeMounts": [{"name": "v", "mountPath": "/v"}]});
        let manifest = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {
            "nodeName": "node", "terminationGracePeriodSeconds": 2, "volumes": [{"name": "v"}], "containers": [container],
        }});
        Self { manifest, folder }
            .set("/spec/volumes/0", volume)
            .set("/spec", COMMON.with_borrow(Clone::clone))
    }

    /// A secret with the one file `key`.
    pub fn secret(name: &str) -> Self {
        let secret = json!({"metadata": {"name": name}, "stringData": {"key": "value"}});
        api::create("/api/v1/namespaces/default/secrets", &secret);
        Self::new(
            name,
            json!({"secret": {"secretName": name}}),
            "kubernetes.io~secret/v".into(),
        )
    }

    pub fn config_map(name: &str) -> Self {
        let map = json!({"metadata": {"name": name}, "data": {"key": "value"}});
        api::create("/api/v1/namespaces/default/configmaps", &map);
        Self::new(
            name,
            json!({"configMap": {"name": name}}),
            "kubernetes.io~configmap/v".into(),
        )
    }

    pub fn empty_dir(name: &str) -> Self {
        Self::new(
            name,
            json!({"emptyDir": {}}),
            "kubernetes.io~empty-dir/v".into(),
        )
    }

    pub fn memory(name: &str) -> Self {
        Self::empty_dir(name).set("/spec/volumes/0/emptyDir", json!({"medium": "Memory"}))
    }

    /// A persistent volume with the file `sub/precious`.
    pub fn csi(name: &str, backing: Backing) -> Self {
        csi::start();
        make_disk(name);
        if backing == Backing::Block {
            sh(&format!(
                "mkfs.ext4 -q -d {DISKS}/{name} {DISKS}/{name}.img 16M"
            ));
        }
        Self::bind_claim(
            name,
            json!({"csi": {"driver": csi::NAME, "volumeHandle": csi::handle(backing, name)}}),
        );
        Self::claim(name, name)
    }

    /// A pod on a volume of the kubelet's own NFS plugin.
    pub fn nfs(name: &str, server: &str, path: &str, options: &str) -> Self {
        Self::bind_claim(
            name,
            json!({"nfs": {"server": server, "path": path}, "mountOptions": [options]}),
        );
        Self {
            folder: format!("kubernetes.io~nfs/{name}"),
            ..Self::claim(name, name)
        }
    }

    /// A raw block volume at /dev/disk, which is a local one on a loop device.
    pub fn raw_block(name: &str) -> Self {
        let device = sh(&format!(
            "cd {DISKS}; echo precious >{name}.raw; truncate -s 1M {name}.raw; losetup -f --show $PWD/{name}.raw"
        ));
        let here = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["node"]}]});
        let affinity = json!({"required": {"nodeSelectorTerms": [here]}});
        Self::bind_claim(
            name,
            json!({"local": {"path": device}, "volumeMode": "Block", "nodeAffinity": affinity}),
        );
        let container = json!({"volumeMounts": [], "volumeDevices": [{"name": "v", "devicePath": "/dev/disk"}]});
        Self {
            folder: String::new(),
            ..Self::claim(name, name)
        }
        .container(container)
    }

    /// The test image as an image volume.
    pub fn image_volume(name: &str) -> Self {
        Self::new(
            name,
            json!({"image": {"reference": IMAGE, "pullPolicy": "Never"}}),
            String::new(),
        )
    }

    fn bind_claim(name: &str, mut volume: Value) {
        let size = json!({"storage": "1Gi"});
        let modes = json!(["ReadWriteOnce"]);
        let claims = "/api/v1/namespaces/default/persistentvolumeclaims";
        let claim = json!({"metadata": {"name": name}, "spec": {
            "accessModes": modes, "resources": {"requests": size}, "volumeName": name, "storageClassName": "",
            "volumeMode": volume["volumeMode"],
        }});
        let claim = api::create(claims, &claim);
        volume["accessModes"] = modes;
        volume["capacity"] = size;
        volume["claimRef"] =
            json!({"namespace": "default", "name": name, "uid": claim["metadata"]["uid"]});
        api::create(
            "/api/v1/persistentvolumes",
            &json!({"metadata": {"name": name}, "spec": volume}),
        );
        // No controller manager runs to bind it.
        api::patch(
            &format!("{claims}/{name}/status"),
            &json!({"status": {"phase": "Bound", "capacity": volume["capacity"]}}),
        );
    }

    /// A further pod on the volume that `csi` made for another.
    pub fn claim(name: &str, claim: &str) -> Self {
        let volume = json!({"persistentVolumeClaim": {"claimName": claim}});
        Self::new(name, volume, format!("kubernetes.io~csi/{claim}/mount"))
    }

    /// Sets fields of the object at a JSON pointer.
    pub fn set(mut self, pointer: &str, fields: Value) -> Self {
        let Value::Object(fields) = fields else {
            panic!("{fields} is no object")
        };
        self.manifest
            .pointer_mut(pointer)
            .and_then(Value::as_object_mut)
            .unwrap()
            .extend(fields);
        self
    }

    pub fn container(self, fields: Value) -> Self {
        self.set("/spec/containers/0", fields)
    }

    pub fn script(self, script: &str) -> Self {
        self.container(json!({"command": ["sh", "-c", script]}))
    }

    /// With the usual two seconds of grace, a loaded node can make any pod overdue.
    pub fn unhurried(self) -> Self {
        self.set("/spec", json!({"terminationGracePeriodSeconds": 120}))
    }

    pub fn sub_path(self, path: &str) -> Self {
        self.set(
            "/spec/containers/0/volumeMounts/0",
            json!({"subPath": path}),
        )
    }

    /// What the container mounts in the volume reaches the host.
    pub fn bidirectional(self) -> Self {
        self.container(json!({"securityContext": {"privileged": true}}))
            .set(
                "/spec/containers/0/volumeMounts/0",
                json!({"mountPropagation": "Bidirectional"}),
            )
    }

    /// A Job's pod, which completes when the file `done` is in its volume.
    pub fn until_done(self) -> Self {
        self.script("trap exit TERM; until [ -e /v/done ]; do sleep 0.3 & wait; done")
            .set("/spec", json!({"restartPolicy": "Never"}))
    }

    /// The kubelet evicts the pod if its emptyDir outgrows that.
    pub fn limited_to_a_mebibyte(self) -> Self {
        self.set("/spec/volumes/0/emptyDir", json!({"sizeLimit": "1Mi"}))
    }

    /// Adds a volume, mounted at /NAME.
    pub fn with_volume(mut self, name: &str, mut volume: Value) -> Self {
        let mut add = |list, item| {
            self.manifest
                .pointer_mut(list)
                .and_then(Value::as_array_mut)
                .unwrap()
                .push(item)
        };
        volume["name"] = name.into();
        add("/spec/volumes", volume);
        add(
            "/spec/containers/0/volumeMounts",
            json!({"name": name, "mountPath": format!("/{name}")}),
        );
        self
    }

    /// Adds a second volume that cannot be mounted until that folder of the host exists.
    pub fn waiting_for(self, folder: &str) -> Self {
        self.with_volume(
            "gate",
            json!({"hostPath": {"path": folder, "type": "Directory"}}),
        )
    }

    /// Creates the pod, without waiting for it to run.
    #[track_caller]
    pub fn create(self) -> Pod {
        let created = api::create(api::PODS, &self.manifest);
        self.with_uid(created["metadata"]["uid"].as_str().unwrap())
    }

    /// The pod that the kubelet made of this manifest.
    pub fn with_uid(&self, uid: &str) -> Pod {
        Pod::new(
            self.manifest["metadata"]["name"].as_str().unwrap(),
            uid,
            &self.folder,
        )
    }

    /// Creates the pod, and waits until it is ready.
    #[track_caller]
    pub fn start(self) -> Pod {
        let is_persistent = self.folder.starts_with("kubernetes.io~csi");
        let _turn = TOKIO.block_on(STARTING.acquire());
        let mut pod = self.create();
        pod.await_ready();
        if is_persistent && pod.disk.exists() {
            pod.keeps(pod.disk.join("sub/precious"));
        }
        pod
    }
}

pub fn make_disk(name: &str) {
    fs::create_dir_all(format!("{DISKS}/{name}/sub")).unwrap();
    fs::write(format!("{DISKS}/{name}/sub/precious"), "precious").unwrap();
}
