//! Starts and deletes a pod on each canary, which shows that its proxy carries a pod's whole life.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;

use super::{Clock, Member, Plan, World};
use crate::rollout::marks::{Progress, Test};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TestPod {
    pub created: Timestamp,
    /// The end of its grace period.
    pub deleted: Option<Timestamp>,
    pub ready: bool,
    /// The kubelet refused it before any call to the runtime.
    pub rejected: bool,
    /// Why it is not running, in the kubelet's words.
    pub reason: String,
}

impl From<Pod> for TestPod {
    fn from(pod: Pod) -> Self {
        let status = pod.status.unwrap_or_default();
        let containers = status.container_statuses.unwrap_or_default();
        let waiting = containers.iter().find_map(|it| it.state.clone()?.waiting);
        let waiting = waiting.map(|it| Vec::from_iter(it.reason.into_iter().chain(it.message)));
        let is_refusal = |reason: &String| reason.starts_with("OutOf") || reason == "Evicted";
        Self {
            created: (pod.metadata.creation_timestamp.map(|it| it.0)).unwrap_or_default(),
            deleted: pod.metadata.deletion_timestamp.map(|time| time.0),
            ready: containers.iter().any(|container| container.ready),
            rejected: status.reason.as_ref().is_some_and(is_refusal),
            reason: (waiting.map(|words| words.join(": ")))
                .or(status.message)
                .or(status.phase)
                .unwrap_or_default(),
        }
    }
}

/// Takes the canary's test one step further. An error is evidence against the version.
pub(super) fn run(
    member: &mut Member,
    world: &World,
    clock: Clock,
    plan: &mut Plan,
) -> Result<(), String> {
    let view = member.view;
    let (Some(test @ (Test::Due | Test::Started)), Some(desired)) =
        (member.marks.change.test, &member.marks.desired)
    else {
        return Ok(());
    };
    if member.marks.progress() != Some(Progress::Done) || !member.is_available() {
        return Ok(());
    }
    let node = &view.name;
    let identity = format!("{node} {} {:?}", desired.installer, desired.goal);
    let name = format!("test-{}", planner::model::fingerprint(identity.as_bytes()));
    let pod = world.test_pods.get(&name);
    let late = |goal, pod: &TestPod| {
        let why = &pod.reason;
        format!("the test pod on {node} did not {goal} in time: {why}")
    };
    let next = match (test, pod.map(|pod| (pod, pod.deleted))) {
        (_, Some((pod, Some(deleted)))) if clock.is_overdue(view, deleted) => {
            return Err(late("go away", pod));
        }
        (Test::Started, None) => Test::Passed,
        (Test::Started, _) | (_, Some((_, Some(_)))) => return Ok(()),
        (_, Some((pod, _))) if pod.ready => Test::Started,
        (_, Some((pod, _))) if pod.rejected => Test::Rejected,
        (_, Some((pod, _))) if clock.is_overdue(view, pod.created) => {
            return Err(late("start", pod));
        }
        _ => {
            plan.test_pods.insert(name, node.clone());
            return Ok(());
        }
    };
    member.marks.to_mut().change.test = Some(next);
    if next == Test::Started {
        // It is deleted only once the node has recorded that it started.
        plan.test_pods.insert(name, node.clone());
    }
    Ok(())
}
