//! Mounts in or on a scratch volume, which the kubelet would delete through; and volumes that were parked for that.

use std::time::UNIX_EPOCH;

use super::{Fault, first_few};
use crate::model::{
    Action, ApiPresence, Cause, Exposure, Finding, Finished, Gone, Layout, Origin, ParkProof, Parked, ParkedAs, Pod,
    Policy, Snapshot, Stopped, VolumeKind, exposures,
};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let layout = &snapshot.layout;
    // Whatever is not known of its processes, the kubelet may go on to delete.
    let stopped = Stopped::check(pod).filter(|_| pod.is_terminating());
    let proof = (Finished::check(snapshot, pod).map(ParkProof::Finished))
        .or_else(|| Gone::check(pod).map(ParkProof::Gone))
        .or(stopped.map(ParkProof::Stopped));
    if let Some(proof) = proof {
        let exposed = exposures(&snapshot.mounts, layout, Some(&pod.id.uid));
        let park = |exposure| parking(pod, layout, &snapshot.policy, exposure, proof.clone());
        return exposed.iter().map(park).collect();
    }
    let is_wanted = pod.presence != ApiPresence::Unknown || pod.origin == Origin::Static { manifest_gone: false };
    let runs_on = is_wanted && !pod.is_terminating() && pod.has_ready_sandbox() && !pod.starting;
    let describe =
        |parked: &Parked| match parked.kind {
            _ if runs_on && parked.goes_back() => Some(putting_back(pod, layout, parked)),
            ParkedAs::Parked => Some(is_parked(pod, layout, parked).manual(
                "It is put back when the pod starts again, and released when the API server says that it is over",
            )),
            ParkedAs::Sealed | ParkedAs::Displaced => None,
        };
    pod.parked.iter().rev().filter_map(describe).collect()
}

pub fn parking(pod: &Pod, layout: &Layout, policy: &Policy, exposure: &Exposure, proof: ParkProof) -> Finding {
    let mounts = first_few(exposure.mounts.iter().rev().map(|mount| format!("{} ({})", mount.point, mount.fs_type)));
    let relative = std::path::Path::new("volumes").join(&exposure.folder);
    let is_too_late = (pod.volumes().iter().filter(|volume| volume.relative.starts_with(&relative)))
        .any(|volume| matches!(volume.kind, VolumeKind::Scratch { marker_gone: Some(_) }));
    let detail = match (is_too_late, policy.parks()) {
        (true, _) => {
            format!("The kubelet has begun to delete through the mount at {mounts}, so its files may be gone already")
        }
        (false, false) => format!(
            "Nothing keeps the kubelet from deleting through the mount at {mounts}, so its files may be gone already"
        ),
        (false, true) => format!("The kubelet would delete the files in the mount at {mounts}"),
    };
    Fault::at(pod, Cause::ExposedMount, &layout.pod(&pod.id.uid).join(relative), detail)
        .act(Action::Park(proof, exposure.folder.clone()), UNIX_EPOCH)
}

pub fn putting_back(pod: &Pod, layout: &Layout, parked: &Parked) -> Finding {
    is_parked(pod, layout, parked).act(Action::PutBack(parked.clone()), UNIX_EPOCH)
}

fn is_parked(pod: &Pod, layout: &Layout, parked: &Parked) -> Fault {
    let path = parked.path(layout);
    Fault::at(
        pod,
        Cause::ParkedVolume,
        &path,
        format!("The pod's {} is parked at {path}, as item {}", parked.relative(), parked.id()),
    )
}
