//! The disk of the pods' folder takes no writes, so the kubelet can remove nothing.

use super::Fault;
use crate::model::{Cause, Finding, Pod, Snapshot, is_plain_word};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let Some(error) = snapshot
        .disk_error
        .as_ref()
        .filter(|_| pod.is_stuck(snapshot.now))
    else {
        return Vec::new();
    };
    let detail = format!(
        "The disk that holds {} takes no writes: {error}",
        snapshot.layout.pods
    );
    let advice = "The kubelet can remove nothing on it. See dmesg, and repair the filesystem once the node is drained";
    let node = Some(&snapshot.node_name).filter(|node| is_plain_word(node));
    let drain = node.map(|node| format!("kubectl drain {node} --ignore-daemonsets"));
    vec![Fault::new(Some(pod), Cause::ReadOnlyDisk, None, detail).by_hand((advice, drain))]
}
