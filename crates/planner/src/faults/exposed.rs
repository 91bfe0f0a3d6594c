//! Mounts in or on a scratch volume, which the kubelet would delete through; and volumes that were parked for that.

use std::time::UNIX_EPOCH;

use super::{Fault, first_few};
use crate::model::{
    Action, ApiPresence, Cause, Exposure, Finding, Finished, Layout, Origin, ParkProof, ParkTime,
    Parked, Pod, Policy, Snapshot, Stopped, TaskState, VolumeKind, exposures,
};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let layout = &snapshot.layout;
    // Whatever is not known of its processes, the kubelet may go on to delete.
    let has_stopped = pod.is_terminating()
        && pod
            .tasks
            .iter()
            .all(|task| task.state != TaskState::Running);
    let stopped = Stopped::check(pod)
        .filter(|_| has_stopped)
        .map(ParkProof::Stopped);
    if let Some(proof) = Finished::check(snapshot, pod)
        .map(ParkProof::Finished)
        .or(stopped)
    {
        let park = |exposure: &Exposure| {
            let time = park_time(snapshot, pod, exposure);
            // A gate parks it at the delete itself. Until then a helper may still unmount it by its path.
            (snapshot.guarded_since.is_none() || time == ParkTime::Late)
                .then(|| parking(pod, layout, &snapshot.policy, exposure, proof.clone(), time))
        };
        return exposures(&snapshot.mounts, layout, Some(&pod.id.uid))
            .iter()
            .filter_map(park)
            .collect();
    }
    let is_wanted = pod.presence != ApiPresence::Unknown
        || pod.origin
            == Origin::Static {
                manifest_gone: false,
            };
    let runs_on = is_wanted && !pod.is_terminating() && pod.has_ready_sandbox() && !pod.starting;
    let describe = |parked: &Parked| {
        match parked.goes_back() {
            true if runs_on => Some(putting_back(pod, layout, parked)),
            true => Some(is_parked(pod, layout, parked).manual(
                "It is put back when the pod starts again, and released when the API server says that it is over",
            )),
            false => snapshot.mounts.has_any_within(&parked.path(layout)).then(|| {
                is_parked(pod, layout, parked)
                    .manual("Its mounts are removed when the API server says that the pod is over")
            }),
        }
    };
    pod.parked.iter().rev().filter_map(describe).collect()
}

fn park_time(snapshot: &Snapshot, pod: &Pod, exposure: &Exposure) -> ParkTime {
    let exposed = pod.volumes().iter().filter(|volume| {
        exposure
            .volumes
            .iter()
            .any(|it| volume.relative.ends_with(it))
    });
    let markers_gone = exposed.filter_map(|volume| match volume.kind {
        VolumeKind::Scratch { marker_gone } => marker_gone,
        _ => None,
    });
    ParkTime::of(markers_gone, snapshot.guarded_since)
}

pub fn parking(
    pod: &Pod,
    layout: &Layout,
    policy: &Policy,
    exposure: &Exposure,
    proof: ParkProof,
    time: ParkTime,
) -> Finding {
    let mounts = first_few(
        exposure
            .mounts
            .iter()
            .rev()
            .map(|mount| format!("{} ({})", mount.point, mount.fs_type)),
    );
    let relative = std::path::Path::new("volumes").join(&exposure.folder);
    let detail = match (time, policy.parks()) {
        (ParkTime::Late, _) => {
            format!(
                "The kubelet has begun to delete through the mount at {mounts}, so its files may be gone already"
            )
        }
        (ParkTime::InTime, false) => format!(
            "Nothing keeps the kubelet from deleting through the mount at {mounts}, so its files may be gone already"
        ),
        (ParkTime::InTime, true) => {
            format!("The kubelet would delete the files in the mount at {mounts}")
        }
    };
    Fault::at(
        pod,
        Cause::ExposedMount,
        &layout.pod(&pod.id.uid).join(relative),
        detail,
    )
    .act(
        Action::Park(proof, exposure.folder.clone(), time),
        UNIX_EPOCH,
    )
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
        format!(
            "The pod's {} is parked at {path}, as item {}",
            parked.relative(),
            parked.id()
        ),
    )
}
