//! The disk of the pods' folder takes no writes, so the kubelet can remove nothing.

use super::Fault;
use crate::model::{Cause, Finding, Pod, Snapshot};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let Some(error) = snapshot.disk_error.as_ref().filter(|_| pod.is_stuck(snapshot.now)) else { return Vec::new() };
    let detail = format!("The disk that holds {} takes no writes: {error}", snapshot.layout.pods);
    let advice = "The kubelet can remove nothing on it. See dmesg, then drain the node and repair the filesystem";
    vec![Fault::new(Some(pod), Cause::ReadOnlyDisk, None, detail).manual(advice)]
}
