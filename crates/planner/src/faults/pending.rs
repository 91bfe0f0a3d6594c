//! Names what a pod waits for when no repair on this node can help: the runtime, a CSI driver, a finalizer or the
//! kubelet. Where no rule knows why, it passes on what the kubelet itself has said.

use std::time::SystemTime;

use super::advice::{self, Advice, kubelets_last_error};
use super::diagnosis::Stage;
use super::{Fault, blocked, first_few, hook};
use crate::model::{
    ApiPresence, Cause, Finding, Finished, GraceExpired, Known, PendingCall, Pod, STOP_RETRY,
    Snapshot, Task, TaskState, UNMOUNT_RETRY, VolumeKind, is_plain_word, printable,
};

/// `known` are the pod's other findings: only what they leave unexplained is added.
pub fn find(snapshot: &Snapshot, pod: &Pod, known: &[Finding]) -> Vec<Finding> {
    let is_explained = |up_to: Cause| known.iter().any(|finding| finding.cause <= up_to);
    let mut findings = Vec::from_iter(
        (!is_explained(Cause::StillRunning))
            .then(|| unstopped(snapshot, pod))
            .flatten(),
    );
    if Finished::check(snapshot, pod).is_some() && !pod.awaits_dra() {
        findings.extend(unpublished(snapshot, pod, known));
    }
    let finalizer = finalizer(pod);
    let is_overdue = pod
        .deadline()
        .is_some_and(|deadline| deadline <= snapshot.now);
    let is_named = is_explained(Cause::ImmutableFile)
        || known
            .iter()
            .any(|it| it.cause == Cause::CsiUnpublishPending);
    if is_overdue && findings.is_empty() && finalizer.is_none() && !is_named {
        findings.push(unexplained(snapshot, pod));
    }
    if !findings.is_empty() && known.is_empty() {
        match just_repaired(snapshot, pod) {
            Some(at) => {
                findings = findings
                    .into_iter()
                    .map(|finding| awaiting_retry(pod, at, finding))
                    .collect()
            }
            None => findings
                .splice(..0, blocked::find_on_the_host(snapshot, pod))
                .for_each(drop),
        }
    }
    findings.extend(finalizer);
    findings
}

/// When, if the kubelet may not have tried again since.
fn just_repaired(snapshot: &Snapshot, pod: &Pod) -> Option<SystemTime> {
    let retry = if pod.finished_since.is_some() {
        UNMOUNT_RETRY
    } else {
        STOP_RETRY
    };
    pod.repaired
        .map(|(at, _)| at)
        .filter(|at| snapshot.kubelet_running && *at + retry > snapshot.now)
}

fn awaiting_retry(pod: &Pod, repaired: SystemTime, finding: Finding) -> Finding {
    let next = match pod.finished_since {
        Some(_) => "tries its volumes again within two minutes",
        None => "sends its stop again within seconds",
    };
    let detail = format!(
        "The pod was repaired at {}. Left over from before: {}",
        clock(repaired),
        finding.detail
    );
    let fault = Fault::new(
        Some(pod),
        Cause::AwaitingRetry,
        finding.path.as_ref(),
        detail,
    );
    fault.manual(format!(
        "Nothing is left to do. The kubelet {next}, and then removes the pod"
    ))
}

fn unstopped(snapshot: &Snapshot, pod: &Pod) -> Option<Finding> {
    let failed = pod
        .tasks
        .iter()
        .find_map(|task| Some((task, task.stop.error.as_ref()?)));
    let running: Vec<_> = pod
        .tasks
        .iter()
        .filter(|task| task.state == TaskState::Running)
        .collect();
    let is_late = |task: &&&Task| {
        task.stop
            .asked
            .is_some_and(|asked| asked + task.stop.grace < snapshot.now)
    };
    let is_overdue =
        GraceExpired::check(snapshot, pod).is_some() && Finished::check(snapshot, pod).is_none();
    let (cause, detail) =
        if let Some((task, error)) = failed.filter(|(_, error)| !error.kind.is_a_plugins()) {
            (
                Cause::RuntimeError,
                format!(
                    "The runtime fails on {task}: {}{}",
                    error.text,
                    progress(snapshot, pod)
                ),
            )
        } else if let Some(hook) = hook::find(snapshot, pod) {
            return Some(hook);
        } else if is_overdue && (!running.is_empty() || !pod.processes().is_empty()) {
            let what = if running.is_empty() {
                first_few(pod.processes())
            } else {
                first_few(&running)
            };
            let when = if pod.is_gone() {
                "after the pod was removed from the API"
            } else {
                "past the grace period"
            };
            (
                Cause::StillRunning,
                format!(
                    "Still running {when}: {what}{}{}",
                    progress(snapshot, pod),
                    kubelets_last_error(pod)
                ),
            )
        } else {
            let task = running.iter().find(is_late)?;
            (
                Cause::StillRunning,
                format!(
                    "The stop of {task} has not ended{}{}",
                    progress(snapshot, pod),
                    kubelets_last_error(pod)
                ),
            )
        };
    Some(
        Fault::new(Some(pod), cause, None, detail).by_hand(with_no_rule(
            snapshot,
            pod,
            cause == Cause::RuntimeError,
        )),
    )
}

fn unpublished(snapshot: &Snapshot, pod: &Pod, known: &[Finding]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for volume in pod.volumes() {
        let path = snapshot.layout.pod(&pod.id.uid).join(&volume.relative);
        let concerns = |finding: &Finding| {
            finding.cause == Cause::OrphanedFolder
                || finding
                    .path
                    .as_ref()
                    .is_some_and(|at| at.starts_with(&path) || at.has_component("volume-subpaths"))
        };
        let VolumeKind::Csi(csi) = &volume.kind else {
            continue;
        };
        let Some(data) = csi.data.as_ref().filter(|_| !known.iter().any(concerns)) else {
            continue;
        };
        let driver = printable(&data.driver_name);
        let detail = format!(
            "The kubelet waits for the CSI driver {driver} to unpublish {path}{}",
            kubelets_last_error(pod)
        );
        let fault = Fault::at(pod, Cause::CsiUnpublishPending, &path, detail);
        findings.push(match !snapshot.kubelet_running || (csi.staged && pod.is_gone()) {
            true => fault.by_hand(advice::restart_kubelet(
                snapshot,
                "Its disk is still staged. Mend the driver, then restart the kubelet",
            )),
            false => fault.by_hand((
                "The kubelet tries again within two minutes. If that fails too, mend the driver, whose pod is \
                 among these",
                advice::on_this_node(snapshot, "get"),
            )),
        });
    }
    findings
}

fn finalizer(pod: &Pod) -> Option<Finding> {
    let ApiPresence::Listed(api) = &pod.presence else {
        return None;
    };
    let first = api.finalizers.first().filter(|_| api.deadline.is_some())?;
    let detail = format!(
        "The pod waits for the finalizer {}",
        first_few(api.finalizers.iter().map(printable))
    );
    // With the UID it cannot reach a new pod of the same name.
    let patch = format!(
        r#"{{"metadata":{{"uid":"{}","$deleteFromPrimitiveList/finalizers":["{first}"]}}}}"#,
        pod.id.uid
    );
    let command = advice::kubectl("patch", &pod.id)
        .filter(|_| is_plain_word(first) && is_plain_word(&pod.id.uid));
    let advice = "A force delete does not remove it. Mend its controller, or skip that controller's clean-up";
    Some(
        Fault::new(Some(pod), Cause::Finalizer, None, detail)
            .by_hand((advice, command.map(|it| format!("{it} -p '{patch}'")))),
    )
}

fn unexplained(snapshot: &Snapshot, pod: &Pod) -> Finding {
    let left = pod
        .volumes()
        .iter()
        .map(|volume| &volume.relative)
        .chain(pod.block_devices.iter().map(|it| &it.path));
    let what = match first_few(left) {
        _ if pod.starting => "The kubelet lets a start end before it stops the pod".into(),
        left if left.is_empty() => {
            "The kubelet has not finished with the pod, though nothing on the node is seen to hold it".into()
        }
        left => format!("The kubelet has not yet removed {left}"),
    };
    let has_nfs = pod
        .volumes()
        .iter()
        .any(|volume| volume.relative.starts_with("volumes/kubernetes.io~nfs"));
    let advice = match has_nfs {
        true => advice::restart_kubelet(
            snapshot,
            "If the NFS server is away, a call to it may never end. Then restart the kubelet",
        ),
        false => with_no_rule(snapshot, pod, false),
    };
    let detail = format!(
        "{what}{}{}",
        progress(snapshot, pod),
        kubelets_last_error(pod)
    );
    Fault::new(Some(pod), Cause::KubeletPending, None, detail).by_hand(advice)
}

/// Further sentences: the step that the kubelet has reached, and its calls that the runtime has not answered.
fn progress(snapshot: &Snapshot, pod: &Pod) -> String {
    let calls = match unanswered(snapshot, pod) {
        None if snapshot.knows_pending_calls => ". No call to the runtime is pending".into(),
        calls => calls.unwrap_or_default(),
    };
    format!(". Stage: {}{calls}", Stage::of(snapshot, pod).description())
}

/// A further sentence, if any call is known to be pending.
pub fn unanswered(snapshot: &Snapshot, pod: &Pod) -> Option<String> {
    let describe = |call: &PendingCall| {
        let task = pod
            .tasks
            .iter()
            .find(|task| task.id == call.subject)
            .map(|task| format!(" for {task}"));
        format!(
            "{}{} since {}",
            printable(&call.method),
            task.unwrap_or_default(),
            clock(call.since)
        )
    };
    let calls = first_few(pod.calls.iter().map(describe));
    (snapshot.knows_pending_calls && !calls.is_empty())
        .then(|| format!(". The runtime has not answered {calls}"))
}

fn with_no_rule(snapshot: &Snapshot, pod: &Pod, has_an_error: bool) -> Advice {
    let has_a_lead = has_an_error
        || !pod.calls.is_empty()
        || matches!(&pod.kubelet_errors, Known::Is(errors) if !errors.is_empty());
    match has_a_lead && snapshot.kubelet_running {
        true => (
            "Mend what that names, and the kubelet tries again. cri-janitor has no rule for it; to report the case, \
             attach the file that this writes"
                .into(),
            Some(format!("cri-janitor explain {} --bundle", pod.id.shell_word())),
        ),
        false => advice::restart_kubelet(snapshot, "If the pod is still there in two minutes, restart the kubelet"),
    }
}

fn clock(time: SystemTime) -> String {
    format!("{:.0}", jiff::Timestamp::try_from(time).unwrap_or_default())
}
