//! Puts a stuck pod's findings into the form that is published. Its size is bounded, whatever the pod has done.

use std::time::Duration;

use cluster::published::{self, Diagnosis};
use jiff::Timestamp;

use super::shortened;
use planner::faults::diagnosis::{ForceDelete, Stage};
use planner::model::{Cause, Finding, Holder, Pod, PodRef, Snapshot, printable};

/// A stuck pod is reconciled every two minutes at least, and then waits for its turn to be published.
const LASTS: Duration = Duration::from_secs(6 * 60);
const MOST_FINDINGS: usize = 3;
const MOST_HOLDERS: usize = 3;
const LONGEST_DETAIL: usize = 768;
const LONGEST_SENTENCE: usize = 384;
const LONGEST_PATH: usize = 192;
pub(super) const OF_ANOTHER_TENANT: &str =
    "It involves a pod of another namespace, which is not named here";

pub fn diagnose(snapshot: &Snapshot, pod: &Pod, findings: &[Finding]) -> Diagnosis {
    let mut first = Vec::from_iter(findings);
    first.sort_by_key(|finding| finding.cause);
    first.truncate(MOST_FINDINGS);
    let force_delete = ForceDelete::of(snapshot, pod, findings);
    let time = Timestamp::try_from(snapshot.now).unwrap_or_default();
    Diagnosis {
        time,
        expires: time.checked_add(LASTS).unwrap_or(time),
        stage: Stage::of(snapshot, pod).to_string(),
        findings: first.into_iter().map(|it| publish(snapshot, it)).collect(),
        force_delete_is_safe: force_delete.safe,
        force_delete_reason: shortened(&force_delete.reason, LONGEST_SENTENCE),
    }
}

fn publish(snapshot: &Snapshot, finding: &Finding) -> published::Finding {
    let holder = |holder: &Holder| published::Holder {
        pid: holder.pid,
        command: shortened(&holder.command, LONGEST_PATH),
        pod: holder.pod.clone(),
        path: shortened(&holder.path.to_string(), LONGEST_PATH),
    };
    let is_unanswered = matches!(finding.cause, Cause::HungMount | Cause::DeadMount);
    let mut mounts = snapshot.mounts.all().iter();
    let mount = finding
        .path
        .as_ref()
        .filter(|_| is_unanswered)
        .and_then(|path| mounts.rfind(|it| it.point == *path));
    let command = finding.command();
    let sweep = finding.action().filter(|_| command.is_some());
    published::Finding {
        cause: finding.cause.to_string(),
        subject: mount.map(|mount| shortened(&mount.fs_type, LONGEST_PATH)),
        detail: shortened(&finding.detail, LONGEST_DETAIL),
        holders: finding
            .holders
            .iter()
            .take(MOST_HOLDERS)
            .map(holder)
            .collect(),
        advice: shortened(&finding.advice(), LONGEST_SENTENCE),
        command: command.filter(|it| sweep.is_none() && it.len() <= LONGEST_SENTENCE),
        freed_by: sweep.map(|action| action.least_mode()),
    }
}

/// For those who may read only this pod's namespace. `findings` are those that `diagnosis` was made of.
pub fn for_its_tenant(
    snapshot: &Snapshot,
    pod: &Pod,
    findings: &[Finding],
    diagnosis: &Diagnosis,
) -> Diagnosis {
    let others = OtherTenants::of(snapshot, pod);
    let mut diagnosis = diagnosis.clone();
    // The whole texts are searched, since shortening can leave a part of a name.
    let names_another = |finding: &&Finding| {
        let holders = finding.holders.iter().map(|it| format!("{it} {}", it.path));
        holders
            .chain([finding.detail.clone(), finding.next_step()])
            .any(|text| others.are_in(&text))
    };
    let causes = Vec::from_iter(
        findings
            .iter()
            .filter(names_another)
            .map(|it| it.cause.to_string()),
    );
    for finding in diagnosis
        .findings
        .iter_mut()
        .filter(|it| causes.contains(&it.cause))
    {
        *finding = published::Finding {
            cause: finding.cause.clone(),
            detail: OF_ANOTHER_TENANT.into(),
            advice: "Ask someone who may read nodes. `kubectl janitor explain` shows them the rest"
                .into(),
            ..published::Finding::default()
        };
    }
    diagnosis
}

/// The words by which a text can point at a pod of another namespace.
struct OtherTenants<'a> {
    own_uid: &'a str,
    words: Vec<String>,
}

impl<'a> OtherTenants<'a> {
    fn of(snapshot: &'a Snapshot, pod: &'a Pod) -> Self {
        let is_other =
            |other: &&PodRef| other.namespace != pod.id.namespace && other.uid != pod.id.uid;
        let inspection = snapshot.inspection.get();
        let holders = inspection
            .iter()
            .flat_map(|it| &it.holders)
            .map(|it| (&it.pod, it.pid));
        let namespaces = inspection
            .iter()
            .flat_map(|it| &it.namespaces)
            .map(|it| (&it.pod, it.process.pid));
        let waiters = snapshot
            .trace
            .get()
            .into_iter()
            .flat_map(|trace| trace.processes.values())
            .map(|it| (&it.pod, it.process.pid));
        let mut words = Vec::new();
        for (owner, pid) in holders.chain(namespaces).chain(waiters) {
            if let Some(other) = owner.as_ref().filter(is_other) {
                words.extend([format!("PID {pid} ("), other.to_string()]);
            }
        }
        words.extend(
            snapshot
                .skipped_pods
                .iter()
                .filter(is_other)
                .map(PodRef::to_string),
        );
        Self {
            own_uid: &pod.id.uid,
            words,
        }
    }

    /// The snapshot may lack the pod that a folder belongs to, so every other pod's folder counts.
    fn are_in(&self, text: &str) -> bool {
        let own_uid = printable(self.own_uid);
        let mut folders = text.split("/pods/").skip(1);
        folders.any(|rest| !rest.starts_with(&own_uid))
            || self.words.iter().any(|word| text.contains(word))
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use planner::model::{Known, Layout, Policy, Process, Remedy, Trace, Verdict, Waiter};

    use super::*;

    /// What the tenant of namespace `own` reads of a chain that ends in a process of that namespace.
    fn published_for(namespace: &str) -> String {
        let id = |namespace: &str, name: &str| PodRef {
            uid: name.into(),
            namespace: namespace.into(),
            name: name.into(),
        };
        let pod = Pod {
            id: id("own", "stuck"),
            ..Pod::default()
        };
        let end = Waiter {
            process: Process {
                pid: 7,
                ..Process::default()
            },
            pod: Some(id(namespace, "lock-holder")),
            ..Waiter::default()
        };
        let findings = [Finding {
            pod: Some(pod.id.clone()),
            claim: None,
            cause: Cause::BlockingProcess,
            path: None,
            detail: format!("The CNI plugin waits for a lock that {end} holds"),
            holders: Vec::new(),
            remedy: Remedy::Manual {
                advice: "End it".into(),
                command: None,
            },
            verdict: Verdict::Manual,
            is_automatic: false,
        }];
        let mut snapshot =
            Snapshot::new(SystemTime::UNIX_EPOCH, Policy::default(), Layout::at("/k"));
        snapshot.trace = Known::Is(Trace {
            processes: [(7, end)].into(),
            ..Trace::default()
        });
        let whole = diagnose(&snapshot, &pod, &findings);
        serde_json::to_string(&for_its_tenant(&snapshot, &pod, &findings, &whole)).unwrap()
    }

    #[test]
    fn a_chain_names_no_pod_of_another_tenant() {
        assert!(published_for("own").contains("lock-holder"));
        let text = published_for("other");
        assert!(
            text.contains(OF_ANOTHER_TENANT) && !text.contains("lock-holder"),
            "{text}"
        );
    }
}
