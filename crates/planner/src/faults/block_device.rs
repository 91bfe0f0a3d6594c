//! A raw block volume that stays mapped. Whoever has it open may be writing to the disk, so there is no repair.

use super::{Fault, advice};
use crate::model::{
    BlockDevice, Cause, Finding, Finished, HOUSEKEEPING, Inspected, Pod, Snapshot, printable,
};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let (Some(finished), Some(seen)) = (
        Finished::check(snapshot, pod),
        Inspected::check(snapshot, pod),
    ) else {
        return Vec::new();
    };
    let is_late = finished.since() + HOUSEKEEPING <= snapshot.now && !pod.awaits_dra();
    let judge = |BlockDevice { path, csi_driver }: &BlockDevice| {
        let mounts = snapshot.mounts.in_trees(snapshot.mounts.trees_within(path));
        let holders: Vec<_> = mounts
            .iter()
            .flat_map(|mount| seen.holders(mount))
            .collect();
        let absent = csi_driver.as_ref().filter(|name| {
            snapshot
                .csi_drivers
                .as_ref()
                .is_some_and(|all| !all.contains(*name))
        });
        let fault = |cause, what: &str| {
            Fault::at(
                pod,
                cause,
                path,
                format!("The block device at {path} {what}"),
            )
        };
        // Until the kubelet has tried, a loop device is only the kubelet's own lock on the device.
        if holders
            .iter()
            .any(|holder| holder.pid != 0 || (is_late && absent.is_none()))
        {
            let advice = advice::let_go(
                "It stays, since the disk could be detached under a writer",
                &holders,
            );
            Some(
                fault(Cause::BusyBlockDevice, "is in use")
                    .held_by(&holders)
                    .by_hand(advice),
            )
        } else if let Some(driver) = absent.map(printable) {
            let fault = fault(
                Cause::AbsentCsiDriver,
                &format!("needs the CSI driver {driver}, which is not registered on this node"),
            );
            Some(fault.by_hand(super::csi::start_the_driver(snapshot)))
        } else {
            None
        }
    };
    pod.block_devices.iter().filter_map(judge).collect()
}
