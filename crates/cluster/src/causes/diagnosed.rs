//! Turns a node's diagnosis into a part of an answer. An old one is shown, but nothing is advised on its strength.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::finalizer;
use super::node::Node;
use crate::explanation::{DiagnosisAge, Explanation, Finding, ForceDelete};
use crate::kubectl::Kubectl;
use crate::object::{Object, elapsed};
use crate::published::{self, Diagnosis, ReportedPod, WhyHere};
use crate::terminal::{age, one_line};

/// A diagnosis from further in the future comes from a wrong clock, and its age is not known.
const CLOCK_TOLERANCE: SignedDuration = SignedDuration::from_mins(1);

pub fn age_of(diagnosis: &Diagnosis, node: Option<&Node>, now: Timestamp) -> DiagnosisAge {
    let lost = node.and_then(Node::unreachable_since);
    DiagnosisAge {
        time: diagnosis.time,
        age_seconds: elapsed(diagnosis.time, now).unwrap_or_default().as_secs(),
        stale: diagnosis.expires < now
            || diagnosis.time.duration_since(now) > CLOCK_TOLERANCE
            || lost.is_some_and(|since| diagnosis.time <= since),
    }
}

/// Finalizers are left out, since the pod's object tells more about them.
pub fn apply(
    pod: &mut Explanation,
    diagnosis: &Diagnosis,
    how_old: DiagnosisAge,
    kubectl: &Kubectl,
) {
    let ago = age(Duration::from_secs(how_old.age_seconds));
    let findings = diagnosis
        .findings
        .iter()
        .filter(|it| it.cause != finalizer::CAUSE);
    let findings = Vec::from_iter(findings.map(|published| {
        let finding = convert(pod, published, kubectl);
        // A PID may be another process's by now.
        match how_old.stale {
            true => finding.advise(&format!(
                "This is stale: it was true {ago} ago. Check that cri-janitor runs on the node"
            )),
            false => finding,
        }
    }));
    pod.add(findings);
    pod.stage = Some(one_line(&diagnosis.stage));
    pod.force_delete = Some(ForceDelete {
        safe: diagnosis.force_delete_is_safe && !how_old.stale,
        reason: match how_old.stale {
            true => format!("the node's last diagnosis is stale, from {ago} ago"),
            false => one_line(&diagnosis.force_delete_reason),
        },
        command: None,
    });
    pod.diagnosis = Some(how_old);
}

fn convert(pod: &Explanation, published: &published::Finding, kubectl: &Kubectl) -> Finding {
    let finding = Finding {
        subject: published.subject.as_deref().map(one_line),
        holders: published.holders.clone(),
        ..Finding::new(&published.cause, &published.detail)
    };
    let advice = &published.advice;
    if let Some(mode) = published.freed_by {
        let namespace = pod.namespace.as_deref().unwrap_or_default();
        return finding.advise_to_run(advice, kubectl.free(namespace, &pod.name, mode));
    }
    let command = published
        .command
        .as_deref()
        .and_then(|it| kubectl.published(it));
    let is_for_the_node =
        |command: &String| command.split("; ").any(|it| !it.starts_with("kubectl "));
    match pod
        .node
        .as_ref()
        .filter(|_| command.as_ref().is_some_and(is_for_the_node))
    {
        Some(node) => finding.advise_to_run(&format!("{advice}. As root on node {node}"), command),
        None => finding.advise_to_run(advice, command),
    }
}

/// The stuck pods that only their node knows of.
pub fn unlisted_pods(node: &Node, kubectl: &Kubectl, now: Timestamp) -> Vec<Explanation> {
    let explain = |reported: &ReportedPod| {
        let id = &reported.id;
        let object = json!({"metadata": id, "spec": {"nodeName": node.object.name()}});
        let mut pod = Explanation::new("pod", &object, now);
        if pod.name.is_empty() {
            pod.name.clone_from(&pod.uid);
        }
        pod.stuck = true;
        pod.overdue_seconds = Some(
            elapsed(reported.deadline, now)
                .unwrap_or_default()
                .as_secs(),
        );
        pod.force_deleted = reported.why_here == WhyHere::ForceDeleted;
        pod.state = match pod.force_deleted {
            true => format!(
                "force-deleted, and still on its node {} past its grace period",
                pod.overdue()
            ),
            false => format!("a static pod, {} past its grace period", pod.overdue()),
        };
        let diagnosis = &reported.diagnosis;
        pod.add(node.trouble(Some(diagnosis.time), kubectl, now));
        apply(
            &mut pod,
            diagnosis,
            age_of(diagnosis, Some(node), now),
            kubectl,
        );
        if pod.findings.is_empty() {
            let finding = Finding::new(
                "kubelet-pending",
                "The kubelet has not finished with the pod",
            );
            pod.add([finding.advise("Wait for that. If it lasts, the node finds the cause")]);
        }
        pod
    };
    let reported = node.report.iter().flat_map(|report| &report.pods);
    let unlisted =
        reported.filter(|it| matches!(it.why_here, WhyHere::ForceDeleted | WhyHere::Static));
    unlisted.map(explain).collect()
}
