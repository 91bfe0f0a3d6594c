//! A CNI DEL that fails: on a corrupt cache file, which can be mended, or in a plugin, which cannot.

use super::{Fault, advice};
use crate::model::{
    Action, Cause, Finding, ItemId, NodePath, Pod, Repair, STOP_RETRY, Snapshot, StopErrorKind,
    Stopping, Task, TaskState,
};

/// Their files are JSON. Another plugin's may be empty on purpose, so there it takes an error that says otherwise.
const PLUGINS_WITH_JSON_FILES: [&str; 3] = ["flannel", "multus", "sriov"];

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let just_made = pod
        .repaired
        .filter(|(at, _)| *at + STOP_RETRY > snapshot.now)
        .map(|(_, repair)| repair);
    let is_mended = matches!(just_made, Some(Repair::CniCache | Repair::Netns));
    let mut findings = Vec::new();
    for sandbox in pod.sandboxes() {
        let Some(stopping) = Stopping::check(snapshot, pod, sandbox) else {
            continue;
        };
        let is_to_blame = |path: &&NodePath| {
            sandbox.failed_on(StopErrorKind::CniParse).is_some()
                || PLUGINS_WITH_JSON_FILES
                    .iter()
                    .any(|it| path.has_component(it))
        };
        let corrupt: Vec<_> = sandbox
            .corrupt_cni_cache
            .iter()
            .chain(sandbox.damaged_plugin_files.iter().filter(is_to_blame))
            .collect();
        for &path in &corrupt {
            let fault = Fault::at(
                pod,
                Cause::CorruptCniCache,
                path,
                format!("The CNI cache file {path} is corrupt"),
            );
            let action = Action::MoveCniCache(
                stopping.clone(),
                path.clone(),
                ItemId::new(snapshot.now, path),
            );
            findings.push(fault.act(action, snapshot.now));
        }
        let detail = match sandbox
            .stop
            .error
            .as_ref()
            .filter(|error| error.kind.is_a_plugins())
        {
            _ if is_mended || !corrupt.is_empty() => continue,
            Some(error) => format!("CNI DEL fails for {sandbox}: {}", error.text),
            None if just_made.is_none() && is_left_with_its_network(snapshot, pod, sandbox) => {
                format!(
                    "The {sandbox} has ended but still has its network, so CNI DEL has not succeeded{}",
                    advice::kubelets_last_error(pod)
                )
            }
            None => continue,
        };
        findings.push(Fault::new(Some(pod), Cause::CniDelFails, sandbox.netns_path(), detail).by_hand((
            "The namespace and the address are kept until DEL succeeds. Mend the CNI plugin, or its agent \
             among these pods",
            advice::on_this_node(snapshot, "get"),
        )));
    }
    findings
}

/// With no proxy to see the stop fail, this is all that the node shows of it.
fn is_left_with_its_network(snapshot: &Snapshot, pod: &Pod, sandbox: &Task) -> bool {
    let is_stacked = |path: &NodePath| {
        snapshot
            .mounts
            .trees_within(path)
            .iter()
            .any(|base| snapshot.mounts.has_children(base))
    };
    snapshot.kubelet_running
        && sandbox.stop.asked.is_none()
        && pod
            .tasks
            .iter()
            .all(|task| task.state != TaskState::Running)
        && pod.awaits_cni(&snapshot.mounts, sandbox)
        && !sandbox.netns_path().is_some_and(is_stacked)
}
