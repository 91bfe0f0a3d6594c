//! Finds the binds of a pod's raw block devices, which lie outside its folder.

use std::collections::BTreeMap;
use std::path::Path;

use crate::kernel::Dir;
use crate::store::vol_data;
use planner::model::{BlockDevice, Layout, MountTable, Pod};

pub fn add(layout: &Layout, mounts: &MountTable, pods: &mut BTreeMap<&str, Pod>) {
    for mount in mounts
        .within(&layout.staging())
        .filter(|mount| mount.point.has_component("volumeDevices"))
    {
        let Some(pod) = mount
            .point
            .file_name()
            .and_then(|uid| pods.get_mut(uid.to_str()?))
        else {
            continue;
        };
        if !pod
            .block_devices
            .iter()
            .any(|device| device.path == mount.point)
        {
            let csi_driver = pod
                .is_terminating()
                .then(|| csi_driver(layout, &mount.point))
                .flatten();
            pod.block_devices.push(BlockDevice {
                path: mount.point.clone(),
                csi_driver,
            });
        }
    }
}

/// The path is `…/volumeDevices/VOLUME/dev/UID` or `…/volumeDevices/publish/VOLUME/UID`.
/// The name only goes into a message.
fn csi_driver(layout: &Layout, path: &Path) -> Option<String> {
    let all = layout.staging().join("kubernetes.io/csi/volumeDevices");
    let volume = path
        .strip_prefix(&all)
        .ok()?
        .iter()
        .find(|name| *name != "publish")?;
    Some(
        vol_data::read(&Dir::trusted(all).ok()?, &Path::new(volume).join("data"))
            .ok()??
            .driver_name,
    )
}
