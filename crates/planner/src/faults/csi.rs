//! What keeps the kubelet from calling a CSI driver: a lost `vol_data.json`, or no driver.

use super::{Fault, advice};
use crate::model::{
    Action, Cause, Finding, Finished, Inspected, Pod, Snapshot, UNMOUNT_TRIES, VOL_DATA, Volume,
    VolumeKind, printable,
};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let Some(finished) = Finished::check(snapshot, pod) else {
        return Vec::new();
    };
    pod.volumes()
        .iter()
        .filter_map(|volume| judge(snapshot, pod, volume, &finished))
        .collect()
}

pub fn absent_driver<'a>(snapshot: &Snapshot, volume: &'a Volume) -> Option<&'a str> {
    let VolumeKind::Csi(csi) = &volume.kind else {
        return None;
    };
    let driver = &csi.data.as_ref()?.driver_name;
    (!snapshot.csi_drivers.as_ref()?.contains(driver)).then_some(driver)
}

pub fn start_the_driver(snapshot: &Snapshot) -> advice::Advice {
    let advice = "The kubelet must call it, and no unmount helps. Start the driver's pod, which should be among these";
    (advice.into(), advice::on_this_node(snapshot, "get"))
}

fn judge(snapshot: &Snapshot, pod: &Pod, volume: &Volume, finished: &Finished) -> Option<Finding> {
    let VolumeKind::Csi(csi) = &volume.kind else {
        return None;
    };
    let folder = snapshot.layout.pod(&pod.id.uid).join(&volume.relative);
    if let Some(driver) =
        absent_driver(snapshot, volume).filter(|_| !pod.is_gone() || csi.has_mount_point)
    {
        let detail = format!(
            "The CSI driver {} of {folder} is not registered on this node",
            printable(driver)
        );
        return Some(
            Fault::at(pod, Cause::AbsentCsiDriver, &folder, detail)
                .by_hand(start_the_driver(snapshot)),
        );
    }
    let path = folder.join(VOL_DATA);
    let fault = Fault::at(
        pod,
        Cause::LostVolData,
        &path,
        format!("{path} is lost or unreadable"),
    );
    let is_mounted =
        || Inspected::check(snapshot, pod).is_some_and(|seen| seen.is_mounted_anywhere(&folder));
    match (&csi.data, &csi.saved) {
        (Some(_), _) => None,
        (None, Some(saved)) => {
            // The kubelet removes the mount point and then this file, just before their folder.
            let wait = if csi.has_mount_point { UNMOUNT_TRIES } else { snapshot.policy.patience.max(UNMOUNT_TRIES) };
            let action = Action::RestoreVolData(finished.clone(), volume.relative.clone(), saved.clone());
            Some(fault.act(action, finished.since() + wait))
        }
        (None, None) if pod.is_gone() && !is_mounted() => None,
        (None, None) if csi.has_mount_point => Some(fault.manual(
            "There is no saved copy. Write it anew with the PersistentVolume's driverName, volumeHandle and specVolID, \
             or restart the kubelet once the volume is unmounted",
        )),
        (None, None) => Some(fault.by_hand(advice::restart_kubelet(
            snapshot,
            "There is no saved copy, but the volume is unmounted. Restart the kubelet",
        ))),
    }
}
