//! Why one pod is still in the API: its node, what its node says, admission, or a finalizer.

use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use serde_json::Value;

use super::finalizer::{self, Removal};
use super::node::{self, Node};
use super::{Surroundings, admission, diagnosed};
use crate::explanation::{Explanation, Finding, ForceDelete};
use crate::object::Object;
use crate::published::{Diagnosis, ReportedPod, WhyHere};
use planner::model::{STUCK_AFTER, grace_period, stated_deadline};

/// The last stage, in which nothing of the pod is left on its node.
const LEAVING: &str = "removing-from-api";

/// Since the end of its grace period.
fn overdue(pod: &Value, now: Timestamp) -> Option<Duration> {
    let grace = pod["metadata"]["deletionGracePeriodSeconds"].as_f64();
    let grace = grace.map(grace_period).unwrap_or_default();
    let deadline = stated_deadline(pod.text("/metadata/deletionTimestamp"), grace)?;
    SystemTime::from(now).duration_since(deadline).ok()
}

pub fn is_stuck(pod: &Value, now: Timestamp) -> bool {
    overdue(pod, now).is_some_and(|overdue| overdue >= STUCK_AFTER)
}

pub fn has_ended(pod: &Value) -> bool {
    matches!(pod.text("/status/phase"), "Succeeded" | "Failed")
}

/// The kubelet's last delete, or a force delete, has been made. The API server waits for no node then.
fn awaits_only_finalizers(pod: &Value) -> bool {
    pod["metadata"]["deletionGracePeriodSeconds"] == 0 && !pod.finalizers().is_empty()
}

/// Whether admission is worth reading for it.
pub fn may_be_refused(pod: &Value, nodes: &node::Nodes, now: Timestamp) -> bool {
    let is_held_on_the_node = matches!(Diagnosis::of(pod), Some(Ok(it)) if it.stage != LEAVING);
    is_stuck(pod, now)
        && !awaits_only_finalizers(pod)
        && !is_held_on_the_node
        && nodes.found.get(pod.node_name()).is_some_and(Node::is_ready)
}

pub fn explain(object: &Value, around: &Surroundings) -> Explanation {
    let mut pod = Explanation::new("pod", object, around.now);
    let overdue = overdue(object, around.now);
    pod.stuck = is_stuck(object, around.now);
    pod.overdue_seconds = overdue.map(|overdue| overdue.as_secs());
    pod.state = match overdue {
        Some(_) => format!("Terminating, {} past its grace period", pod.overdue()),
        None if object.is_deleted() => "Terminating, within its grace period".into(),
        None => "not deleted".into(),
    };
    if pod.node.is_some() {
        on_a_node(&mut pod, object, around);
    } else if object.is_deleted() {
        never_scheduled(&mut pod, object, around);
    }
    if overdue.is_some() {
        add_finalizers(&mut pod, object, around);
    }
    if pod.stuck && pod.findings.is_empty() {
        pod.add([undiagnosed(object, around)]);
    }
    if let Some(force_delete) = pod
        .force_delete
        .as_mut()
        .filter(|it| it.safe && object.finalizers().is_empty())
    {
        force_delete.command = around.kubectl.force_delete(object);
    }
    pod
}

fn never_scheduled(pod: &mut Explanation, object: &Value, around: &Surroundings) {
    pod.state += ", never scheduled";
    pod.force_delete = Some(ForceDelete {
        safe: true,
        reason: "it was never scheduled, so nothing of it has run".into(),
        command: None,
    });
    if pod.stuck && object.finalizers().is_empty() {
        let finding = Finding::new(
            "never-scheduled",
            "It was never scheduled, so no kubelet will remove it",
        );
        pod.add([finding.advise_to_run("Force the delete", around.kubectl.force_delete(object))]);
    }
}

fn on_a_node(pod: &mut Explanation, object: &Value, around: &Surroundings) {
    let node = around.nodes.found.get(object.node_name());
    let reports = node.into_iter().flat_map(|node| &node.report);
    let reported = reports
        .flat_map(|it| &it.pods)
        .find(|it| it.id.uid == object.uid());
    let own = Diagnosis::of(object).and_then(Result::ok);
    // Of two from one look the node's wins, since it leaves nothing out.
    let diagnoses = own.iter().chain(reported.map(|it| &it.diagnosis));
    let diagnosis = diagnoses
        .max_by_key(|it| it.time)
        .filter(|_| object.is_deleted());

    let is_node_deleted = around.nodes.is_deleted(object.node_name());
    let trouble = match node {
        Some(node) => node.trouble(diagnosis.map(|it| it.time), around.kubectl, around.now),
        None => is_node_deleted.then(|| node::deleted(object.node_name())),
    };
    let is_node_done =
        has_ended(object) && (awaits_only_finalizers(object) || !object.is_deleted());
    let is_node_well = trouble.is_none();
    pod.add(trouble.filter(|_| !is_node_done));

    let mut how_old = diagnosis.map(|it| diagnosed::age_of(it, node, around.now));
    if let Some(how_old) = &mut how_old {
        how_old.stale |= is_node_deleted;
    }
    let is_current = how_old.as_ref().is_some_and(|it| !it.stale);
    if pod.stuck && is_node_well && !awaits_only_finalizers(object) {
        let stage = diagnosis.filter(|_| is_current).map(|it| it.stage.as_str());
        pod.add(refusals(object, stage, reported, around));
    }
    if let Some((diagnosis, how_old)) = diagnosis.zip(how_old) {
        diagnosed::apply(pod, diagnosis, how_old, around.kubectl);
    } else if object.is_deleted() {
        pod.force_delete = Some(ForceDelete {
            safe: false,
            reason: "its node has not shown that it has stopped and that its disks are unmounted"
                .into(),
            command: None,
        });
    }
}

/// `stage` is from a current diagnosis.
fn refusals(
    pod: &Value,
    stage: Option<&str>,
    reported: Option<&ReportedPod>,
    around: &Surroundings,
) -> Vec<Finding> {
    let checks = around.admission.over(pod);
    let is_sure = checks.first().is_some_and(|check| check.is_sure());
    let first = match (reported.map(|it| &it.why_here), stage) {
        _ if is_sure => None,
        (Some(WhyHere::StatusRefused(words)), Some(_)) => {
            let detail = format!("The API server refuses changes to the pod's status: {words}");
            Some(
                Finding::new(admission::CAUSE, detail)
                    .advise("Mend what that names, and the kubelet tries again"),
            )
        }
        (_, Some(LEAVING)) => None,
        (_, Some(_)) => return Vec::new(),
        (_, None) if Diagnosis::of(pod).is_some_and(|it| it.is_ok()) => return Vec::new(),
        (_, None) => Some(undiagnosed(pod, around)),
    };
    let checks = checks
        .iter()
        .take(3)
        .map(|check| check.finding(around.kubectl));
    first.into_iter().chain(checks).collect()
}

fn undiagnosed(pod: &Value, around: &Surroundings) -> Finding {
    let name = pod.node_name();
    let progress = match has_ended(pod) {
        true => "Its containers have ended, but the kubelet has not removed it",
        false => "The kubelet has not reported that its containers have ended",
    };
    let has_no_janitor = around
        .nodes
        .found
        .get(name)
        .is_some_and(|it| it.janitor().is_none());
    let why = match Diagnosis::of(pod) {
        Some(Err(error)) => format!("Its diagnosis cannot be read: {error}"),
        _ if has_no_janitor => {
            format!("cri-janitor does not run on node {name}, and only the node can tell why")
        }
        _ => format!("Node {name} has published no cause"),
    };
    let command = format!("cri-janitor explain {}", pod.uid());
    Finding::new("no-diagnosis", format!("{progress}. {why}")).advise_to_run(
        &format!("Ask the node, which needs only the binary. As root on node {name}"),
        around.kubectl.published(&command),
    )
}

fn add_finalizers(pod: &mut Explanation, object: &Value, around: &Surroundings) {
    let is_safe = pod.force_delete.as_ref().is_some_and(|it| it.safe);
    // With no diagnosis, the kubelet's report of its end and its last delete are all that there is.
    let is_reported_done =
        pod.diagnosis.is_none() && has_ended(object) && awaits_only_finalizers(object);
    let removal = match is_safe || is_reported_done {
        true => Removal::Offered,
        false => Removal::Unsafe("the pod may still run, or have a disk mounted"),
    };
    let find = |name| finalizer::find("pod", object, name, removal, around.kubectl);
    pod.add(object.finalizers().into_iter().map(find));
}
