//! A CNI DEL that fails: on a corrupt cache file, which can be mended, or in a plugin, which cannot.

use super::Fault;
use crate::model::{
    Action, Cause, Finding, NodePath, Pod, Snapshot, StopErrorKind, Stopping, Task, TaskState, is_plain_word,
};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let mut findings = Vec::new();
    for sandbox in pod.sandboxes() {
        let Some(stopping) = Stopping::check(snapshot, pod, sandbox) else { continue };
        for path in &sandbox.corrupt_cni_cache {
            let fault = Fault::at(pod, Cause::CorruptCniCache, path, format!("The CNI cache file {path} is corrupt"));
            findings.push(fault.act(Action::MoveCniCache(stopping.clone(), path.clone()), snapshot.now));
        }
        let netns = sandbox.netns_path();
        if let Some(error) = sandbox.failed_on(StopErrorKind::Cni) {
            let fault =
                Fault::new(Some(pod), Cause::CniDelFails, netns, format!("CNI DEL fails for {sandbox}: {error}"));
            findings.push(fault.manual(
                "Mend the CNI plugin or its agent on this node. The namespace and the address are kept until DEL succeeds",
            ));
        } else if is_left_with_its_network(snapshot, pod, sandbox) {
            let detail = format!("The {sandbox} has ended but still has its network, so CNI DEL has not succeeded");
            findings.push(Fault::new(Some(pod), Cause::CniDelFails, netns, detail).manual(format!(
                "The runtime's error is in the pod's events: kubectl get events -A --field-selector \
                 reason=FailedKillPod,involvedObject.uid={}",
                if is_plain_word(&pod.id.uid) { &pod.id.uid } else { "UID" }
            )));
        }
    }
    findings
}

/// With no proxy to see the stop fail, this is all that the node shows of it.
fn is_left_with_its_network(snapshot: &Snapshot, pod: &Pod, sandbox: &Task) -> bool {
    let is_stacked =
        |path: &NodePath| snapshot.mounts.trees_within(path).iter().any(|base| snapshot.mounts.has_children(base));
    let has_other_cause = !sandbox.corrupt_cni_cache.is_empty() || sandbox.netns_path().is_some_and(is_stacked);
    snapshot.kubelet_running
        && sandbox.stop.asked.is_none()
        && pod.tasks.iter().all(|task| task.state != TaskState::Running)
        && pod.awaits_cni(&snapshot.mounts, sandbox)
        && !has_other_cause
}
