//! Whether a CSI driver is still at work on a mount. A FUSE daemon exits with its mount, and its cache goes with it.

use std::time::Duration;

use super::{Fault, advice};
use crate::model::{
    Action, Cause, DriverAnswer, Finding, Finished, Health, Mount, Origin, PathKind, Pod, Snapshot,
    UNMOUNT_TRIES, VolumeKind, printable,
};

const ASK_AGAIN_AFTER: Duration = Duration::from_secs(30);

pub fn has_a_daemon(snapshot: &Snapshot, mount: &Mount) -> bool {
    mount.is_fuse() && snapshot.health(mount) != Some(Health::Dead)
}

/// What a corrupt mount does, as a clause.
pub fn failure(snapshot: &Snapshot, mount: &Mount) -> Option<String> {
    let Health::Failing(errno) = snapshot.health(mount)? else {
        return None;
    };
    Some(format!(
        "answers with {}",
        std::io::Error::from_raw_os_error(errno)
    ))
}

/// Why the mount is still its driver's. None if it is no driver's, or the driver is done with it.
pub fn claim(
    snapshot: &Snapshot,
    pod: &Pod,
    finished: &Finished,
    mount: &Mount,
) -> Option<Finding> {
    let place = pod
        .relative(&mount.point)
        .filter(|place| PathKind::of(place) == PathKind::DriverVolume)?;
    if snapshot.health(mount) == Some(Health::Dead) {
        return None;
    }
    let failing = failure(snapshot, mount)
        .map(|failure| format!(", which {failure},"))
        .unwrap_or_default();
    let fault = |cause, what: &str| {
        Fault::at(
            pod,
            cause,
            &mount.point,
            format!("The {mount}{failing} {what}"),
        )
    };
    if pod.folder.get().is_none() {
        let fault = fault(Cause::CsiMountLeft, "has not been unmounted by its driver");
        return Some(
            fault.manual("It stays until the pod's folder can be read, which names the driver"),
        );
    }
    let volume = pod
        .volumes()
        .iter()
        .find(|volume| place.starts_with(&volume.relative));
    let csi = volume.and_then(|volume| {
        if let VolumeKind::Csi(csi) = &volume.kind {
            Some(csi)
        } else {
            None
        }
    });
    // A static pod can come back, and a call that is still pending would then unpublish its new mount.
    let Some((csi, data)) = csi
        .and_then(|csi| Some((csi, csi.data.as_ref()?)))
        .filter(|_| pod.origin == Origin::Api)
    else {
        return has_a_daemon(snapshot, mount).then(|| {
            fault(Cause::CsiMountLeft, "has a daemon that still runs, and no driver that could be asked about it")
                .by_hand((
                    "The daemon may hold writes that it has not uploaded. Once it holds none, unmount it",
                    advice::on_path("umount", &mount.point),
                ))
        });
    };
    let driver = printable(&data.driver_name);
    let ask = Action::AskDriver(finished.clone(), place, data.clone());
    let waits = |why: &str| {
        fault(
            Cause::CsiUnpublishPending,
            &format!("waits for the CSI driver {driver}, {why}"),
        )
    };
    let Some((answer, at)) = &csi.answer else {
        let fault = fault(
            Cause::CsiMountLeft,
            &format!("has not been unmounted by its driver {driver}"),
        );
        return Some(fault.act(
            ask,
            finished.since() + snapshot.policy.patience.max(UNMOUNT_TRIES),
        ));
    };
    let why = match answer {
        DriverAnswer::Done => return None,
        DriverAnswer::Failed(_) | DriverAnswer::Absent if !has_a_daemon(snapshot, mount) => {
            return None;
        }
        // The driver has failed on the very error that makes Kubernetes unmount it.
        DriverAnswer::Failed(_) if matches!(snapshot.health(mount), Some(Health::Failing(_))) => {
            return None;
        }
        DriverAnswer::Pending => {
            let advice = "The driver keeps the mount for as long as that takes. Its log tells what it is doing";
            return Some(waits("which is still at work on it").manual(advice));
        }
        DriverAnswer::Busy(text) => format!("which may still be at work on it: {text}"),
        DriverAnswer::Failed(text) => {
            format!("which fails while the mount's daemon still runs: {text}")
        }
        DriverAnswer::Absent => "which does not run, though the mount's daemon does".into(),
    };
    Some(waits(&why).act(ask, *at + ASK_AGAIN_AFTER))
}
