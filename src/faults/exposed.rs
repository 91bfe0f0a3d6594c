//! Mounts in or on a scratch volume, which the kubelet would delete through; and volumes that were parked for that.

use std::time::UNIX_EPOCH;

use super::{Fault, some_of};
use crate::model::evidence::{Finished, Gone};
use crate::model::{
    Action, Cause, Exposure, Finding, Layout, Origin, ParkProof, Parked, Pod, Snapshot, Standing, exposures,
};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let layout = &snapshot.layout;
    let finished = Finished::check(snapshot, pod).map(ParkProof::Finished);
    if let Some(proof) = finished.or_else(|| Gone::check(pod).map(ParkProof::Gone)) {
        let exposed = exposures(&snapshot.mounts, layout, Some(&pod.id.uid));
        return exposed.iter().map(|exposure| parking(pod, layout, exposure, proof.clone())).collect();
    }
    let lives_on = !pod.is_leaving() && (pod.standing != Standing::Unknown || pod.origin != Origin::Api);
    let describe = |parked| match lives_on && pod.has_ready_sandbox() && !pod.starting {
        true => putting_back(pod, layout, parked),
        false => is_parked(pod, layout, parked)
            .manual("It is put back when the pod starts again, and released when the API server says that it is over"),
    };
    pod.parked.iter().filter(|parked| parked.put_back).map(describe).collect()
}

pub fn parking(pod: &Pod, layout: &Layout, exposure: &Exposure, proof: ParkProof) -> Finding {
    let mounts = some_of(exposure.mounts.iter().rev().map(|mount| format!("{} ({})", mount.point, mount.fs_type)));
    let folder = layout.pod(&pod.id.uid).join("volumes").join(&exposure.folder);
    Fault::at(pod, Cause::ExposedMount, &folder, format!("The kubelet would delete the files in the mount at {mounts}"))
        .act(Action::Park(proof, exposure.folder.clone()), UNIX_EPOCH)
}

pub fn putting_back(pod: &Pod, layout: &Layout, parked: &Parked) -> Finding {
    is_parked(pod, layout, parked).act(Action::PutBack(parked.clone()), UNIX_EPOCH)
}

fn is_parked(pod: &Pod, layout: &Layout, parked: &Parked) -> Fault {
    let path = parked.path(layout);
    Fault::at(pod, Cause::ParkedVolume, &path, format!("The pod's {} is parked at {path}", parked.relative()))
}
