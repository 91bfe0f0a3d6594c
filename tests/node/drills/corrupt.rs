//! Mounts that answer with an error or double, image volumes, and a CNI plugin's own file.

use nix::errno::Errno;
use serde_json::json;

use super::volumes::held;
use super::{Drill, drills};
use crate::support::csi::Backing;
use crate::support::pod::Pod;
use crate::support::spec::{IMAGE, Spec};
use crate::support::{failing, node};

pub const ALL: &[Drill] = drills! {
    Repaired: volume_answers_eio, volume_answers_eacces, volume_answers_ehostdown, busy_image_volume,
        mount_in_image_volume, empty_plugin_file, empty_dir_doubles, memory_volume_doubles,
        secret_is_bound_once;
};

fn failing_volume(name: &str, errno: Errno) -> Pod {
    let mut pod = Spec::csi(name, Backing::Wary).start();
    pod.sh("umount $VOLUME");
    failing::mount_at(&pod.volume, errno);
    pod.blamed.push(std::io::Error::from(errno).to_string());
    pod
}

fn volume_answers_eio(name: &str) -> Pod {
    failing_volume(name, Errno::EIO)
}

fn volume_answers_eacces(name: &str) -> Pod {
    failing_volume(name, Errno::EACCES)
}

fn volume_answers_ehostdown(name: &str) -> Pod {
    failing_volume(name, Errno::EHOSTDOWN)
}

const IMAGE_VOLUME: &str = "/run/containerd/io.containerd.grpc.v1.cri/image-volumes/$SANDBOX/*";

fn busy_image_volume(name: &str) -> Pod {
    held(Spec::image_volume(name).start(), |pod| {
        pod.sh(&format!("ls {IMAGE_VOLUME}/bin/busybox")).into()
    })
}

fn mount_in_image_volume(name: &str) -> Pod {
    let mut pod = Spec::image_volume(name).start();
    pod.make_disk();
    pod.sh(&format!("mount --bind $DISK {IMAGE_VOLUME}/tmp"));
    pod.blamed.push("image volume".into());
    pod
}

fn empty_plugin_file(name: &str) -> Pod {
    node::chain_obstructive_cni_plugin();
    let mut pod = Spec::secret(name).start();
    pod.sh("mkdir -p /var/lib/cni/obstructive; : >/var/lib/cni/obstructive/$SANDBOX");
    pod.blamed.extend([
        format!("/var/lib/cni/obstructive/{}", pod.running().sandbox),
        "item".into(),
    ]);
    pod
}

/// The volume is mounted inside a Bidirectional hostPath, so each container's start doubles its copies on the host.
fn in_a_host_path(name: &str, spec: Spec, containers: &[&str]) -> Pod {
    crate::support::spec::make_disk(name);
    let mount =
        |name, path| json!({"name": name, "mountPath": path, "mountPropagation": "Bidirectional"});
    let container = |name: &&str| {
        let mounts = [mount("host", "/host"), mount("v", "/host/sub")];
        json!({"name": name, "image": IMAGE, "volumeMounts": mounts, "securityContext": {"privileged": true}})
    };
    let host = json!({"name": "host", "hostPath": {"path": format!("{}/{name}", node::DISKS)}});
    let volumes = json!([spec.manifest["spec"]["volumes"][0], host]);
    let containers = Vec::from_iter(containers.iter().map(container));
    let mut pod = spec
        .set(
            "/spec",
            json!({"volumes": volumes, "containers": containers}),
        )
        .start();
    assert!(
        node::mounts_with(&format!("{name}/sub ")).len() >= containers.len(),
        "nothing propagates"
    );
    pod.may_leave("copies on the host", |pod| {
        !pod.disk.join("sub/precious").exists()
    });
    pod.blamed.push(format!("{}/sub", pod.disk.display()));
    pod
}

fn empty_dir_doubles(name: &str) -> Pod {
    in_a_host_path(name, Spec::empty_dir(name), &["a", "b"])
}

pub fn memory_volume_doubles(name: &str) -> Pod {
    in_a_host_path(name, Spec::memory(name), &["a", "b"])
}

fn secret_is_bound_once(name: &str) -> Pod {
    in_a_host_path(name, Spec::secret(name), &["a"])
}
