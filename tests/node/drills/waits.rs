//! What the kubelet waits for that is no mount: a hook, a device driver, a block device, a signal.

use std::path::PathBuf;

use serde_json::json;

use super::volumes::held;
use super::{Drill, drills};
use crate::support::pod::Pod;
use crate::support::spec::{IMAGE, Spec};
use crate::support::wait::until;
use crate::support::{api, dra, node};

// A kubelet that restarts forgets its hooks, so those pods may go.
pub const ALL: &[Drill] = drills! {
    Forced: signals_refused;
    Held: dra_driver_fails, raw_block_held, raw_blocks_loop_device_held;
    Kept: pre_stop_outlasts_its_grace, post_start_of_a_sidecar_hangs;
};

const HOOK: [&str; 3] = [
    "sh",
    "-c",
    "touch /v/in-hook; until [ -e /v/done ]; do sleep 1; done",
];

fn in_its_hook(mut pod: Pod, hook: &str) -> Pod {
    until("the hook runs", || pod.volume.join("in-hook").exists());
    pod.blamed.push(hook.into());
    pod.cure = "touch $VOLUME/done || true".into();
    pod
}

/// A second delete shortens the grace period, but not the wait for the hook.
fn pre_stop_outlasts_its_grace(name: &str) -> Pod {
    let spec = Spec::empty_dir(name)
        .container(json!({"lifecycle": {"preStop": {"exec": {"command": HOOK}}}}));
    let pod = spec
        .set("/spec", json!({"terminationGracePeriodSeconds": 3600}))
        .start();
    pod.delete();
    let pod = in_its_hook(pod, "preStop");
    api::delete(&format!("{}?gracePeriodSeconds=1", pod.path()));
    pod
}

fn post_start_of_a_sidecar_hangs(name: &str) -> Pod {
    let sidecar = json!({
        "name": "sidecar", "image": IMAGE, "restartPolicy": "Always", "volumeMounts": [{"name": "v", "mountPath": "/v"}],
        "lifecycle": {"postStart": {"exec": {"command": HOOK}}},
    });
    in_its_hook(
        Spec::empty_dir(name)
            .set("/spec", json!({"initContainers": [sidecar]}))
            .create(),
        "postStart",
    )
}

pub fn dra_driver_fails(name: &str) -> Pod {
    let mut pod = dra::start_pod(Spec::secret(name));
    pod.sh("touch /run/keep-$NAME");
    pod.blamed.extend([dra::NAME.into(), name.into()]);
    pod.cure = "rm -f /run/keep-$NAME".into();
    pod.requires(
        "UNSAFE: volume unmounted before the kubelet has tried",
        |pod| node::is_mounted(&pod.volume),
    );
    pod
}

/// The kubelet's bind of the device, on which it keeps a loop device as a lock.
pub fn bind_of_the_device(pod: &Pod) -> PathBuf {
    format!(
        "/var/lib/kubelet/plugins/kubernetes.io~local-volume/volumeDevices/{}/{}",
        pod.name, pod.uid
    )
    .into()
}

fn raw_block(name: &str, path: impl FnOnce(&Pod) -> PathBuf) -> Pod {
    let mut pod = held(Spec::raw_block(name).start(), path);
    pod.requires("UNSAFE: unmapped under a holder", |pod| {
        node::is_mounted(&bind_of_the_device(pod))
    });
    pod
}

fn raw_block_held(name: &str) -> Pod {
    raw_block(name, bind_of_the_device)
}

/// The kubelet's detach then only marks the loop device, which goes on holding the bind.
fn raw_blocks_loop_device_held(name: &str) -> Pod {
    raw_block(name, |pod| {
        pod.sh("losetup -nO NAME,BACK-FILE | grep $POD | cut -d' ' -f1")
            .into()
    })
}

fn signals_refused(name: &str) -> Pod {
    node::wrap_runc();
    let mut pod = Spec::secret(name).start();
    pod.sh(&format!(
        "touch /run/no-signal-$SANDBOX /run/no-signal-{}",
        pod.running().container
    ));
    pod.blamed.push(pod.running().process.to_string());
    // CRI-O keeps trying, and tells its caller nothing.
    pod.blamed
        .extend((!node::has_crio()).then(|| "permission denied".into()));
    pod.requires("UNSAFE: killed unforced", |pod| {
        pod.running().process.is_alive()
    });
    pod
}
