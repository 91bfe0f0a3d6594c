//! Names what a pod waits for when no repair on this node can help: the runtime, a CSI driver, a finalizer or the
//! kubelet.

use super::{Fault, first_few};
use crate::model::{
    ApiPresence, Cause, Doomed, Finding, Finished, Pod, Snapshot, StopErrorKind, Task, TaskState, VolumeKind, printable,
};

/// `known` are the pod's other findings: only what they leave unexplained is added.
pub fn find(snapshot: &Snapshot, pod: &Pod, known: &[Finding]) -> Vec<Finding> {
    let explained = |up_to: Cause| known.iter().any(|finding| finding.cause <= up_to);
    let fault = |cause, detail| Fault::new(Some(pod), cause, None, detail);
    let doomed = Doomed::check(snapshot, pod).is_some();
    let finished = Finished::check(snapshot, pod).is_some();
    let kubelet = match snapshot.kubelet_running {
        true => "See the kubelet's and the runtime's logs for this pod",
        false => "The kubelet is not running: start it",
    };
    let mut findings = Vec::new();

    let failed = pod.tasks.iter().find_map(|task| Some((task, task.stop.error.as_ref()?)));
    let running: Vec<_> = pod.tasks.iter().filter(|task| task.state == TaskState::Running).collect();
    let is_late = |task: &&Task| task.stop.asked.is_some_and(|asked| asked + task.stop.grace < snapshot.now);
    if explained(Cause::StillRunning) {
    } else if let Some((task, error)) = failed.filter(|(_, error)| error.kind != StopErrorKind::Cni) {
        findings
            .push(fault(Cause::RuntimeError, format!("The runtime fails on {task}: {}", error.text)).manual(kubelet));
    } else if doomed && !finished && (!running.is_empty() || !pod.processes().is_empty()) {
        let what = if running.is_empty() { first_few(pod.processes()) } else { first_few(&running) };
        let when = if pod.is_gone() { "after the pod was removed from the API" } else { "past the grace period" };
        findings.push(fault(Cause::StillRunning, format!("Still running {when}: {what}")).manual(kubelet));
    } else if let Some(task) = running.into_iter().find(is_late) {
        findings.push(fault(Cause::StillRunning, format!("The stop of {task} has not ended")).manual(kubelet));
    }

    for volume in pod.volumes().iter().filter(|_| finished) {
        let path = snapshot.layout.pod(&pod.id.uid).join(&volume.relative);
        let concerns = |finding: &Finding| {
            finding.cause == Cause::OrphanedFolder
                || finding.path.as_ref().is_some_and(|at| at.starts_with(&path) || at.has_component("volume-subpaths"))
        };
        if let VolumeKind::Csi(csi) = &volume.kind
            && let Some(data) = csi.data.as_ref().filter(|_| !known.iter().any(concerns))
        {
            let driver = printable(&data.driver_name);
            let detail = format!("The kubelet waits for the CSI driver {driver} to unpublish {path}");
            let advice = match snapshot.kubelet_running {
                true if csi.staged && pod.is_gone() => {
                    "Its disk is still staged. See the driver's log, then restart the kubelet"
                }
                true => "See the driver's log. The kubelet tries again within two minutes",
                false => kubelet,
            };
            findings.push(Fault::at(pod, Cause::CsiUnpublishPending, &path, detail).manual(advice));
        }
    }

    let waits_for_a_driver = known.iter().any(|finding| finding.cause == Cause::CsiUnpublishPending);
    if let ApiPresence::Listed(api) = &pod.presence
        && api.deadline.is_some()
    {
        if !api.finalizers.is_empty() {
            let detail = format!("The pod waits for the finalizer {}", first_few(api.finalizers.iter().map(printable)));
            findings.push(fault(Cause::Finalizer, detail).manual(
                "A node cannot remove it, nor can a force delete. Mend its controller, or remove it with kubectl patch",
            ));
        } else if doomed && findings.is_empty() && !explained(Cause::ImmutableFile) && !waits_for_a_driver {
            let detail = match pod.volumes() {
                [] => "Nothing on the node holds the pod, but the kubelet has not finished with it".into(),
                volumes => format!(
                    "The kubelet has not yet removed {}",
                    first_few(volumes.iter().map(|volume| &volume.relative))
                ),
            };
            let has_nfs = pod.volumes().iter().any(|volume| volume.relative.starts_with("volumes/kubernetes.io~nfs"));
            let advice = match has_nfs && snapshot.kubelet_running {
                true => "If the NFS server is away, the kubelet may be blocked in a call to it. Restart the kubelet",
                false => kubelet,
            };
            findings.push(fault(Cause::KubeletPending, detail).manual(advice));
        }
    }
    findings
}
