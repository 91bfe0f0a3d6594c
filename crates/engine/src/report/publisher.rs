//! Publishes each stuck pod's diagnosis: in the pod's status, or in the node's report where that cannot be. A node with
//! no stuck pod writes nothing, and one with any number makes at most one such write a second.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cluster::published::{Diagnosis, NodeReport, ReportedPod, WhyHere};
use jiff::Timestamp;
use kube::api::Patch;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::diagnosis::{diagnose, for_its_tenant};
use super::{Link, shortened};
use crate::apiserver::brief;
use planner::model::{ApiPresence, Finding, Pod, PodRef, Snapshot};

const PAUSE: Duration = Duration::from_secs(1);
/// Between two writes for one pod, if its diagnosis has changed.
const REWRITE_AFTER: Duration = Duration::from_secs(10);
/// The same, if only its time has.
const RENEW_AFTER: Duration = Duration::from_secs(90);
/// Of the pods in a node's report. Every watcher of nodes gets it at each change.
const LARGEST_REPORT: usize = 32 << 10;
const LONGEST_REFUSAL: usize = 384;

pub type StuckPods = watch::Receiver<Vec<Arc<Diagnosed>>>;

#[derive(PartialEq)]
pub struct Diagnosed {
    pub id: PodRef,
    deadline: Timestamp,
    /// Why the API has no object for it.
    unlisted: Option<WhyHere>,
    whole: Diagnosis,
    for_its_tenant: Diagnosis,
}

impl Diagnosed {
    pub fn new(snapshot: &Snapshot, pod: &Pod, findings: &[Finding], deadline: SystemTime) -> Self {
        let whole = diagnose(snapshot, pod, findings);
        Self {
            id: pod.id.clone(),
            deadline: deadline.try_into().unwrap_or_default(),
            unlisted: match pod.presence {
                ApiPresence::Listed(_) => None,
                _ if pod.is_gone() => Some(WhyHere::ForceDeleted),
                _ => Some(WhyHere::Static),
            },
            for_its_tenant: for_its_tenant(snapshot, pod, findings, &whole),
            whole,
        }
    }
}

struct Published {
    pod: Arc<Diagnosed>,
    at: Instant,
    /// Why its status could not be written.
    failure: Option<Failure>,
}

enum Failure {
    Refused(String),
    Passing,
}

impl Published {
    fn is_outdated_by(&self, pod: &Diagnosed) -> bool {
        let Diagnosis { time, expires, .. } = self.pod.whole;
        let has_changed = self.pod.whole
            != Diagnosis {
                time,
                expires,
                ..pod.whole.clone()
            };
        let is_urgent = has_changed || matches!(self.failure, Some(Failure::Passing));
        let wait = if is_urgent {
            REWRITE_AFTER
        } else {
            RENEW_AFTER
        };
        self.pod.unlisted != pod.unlisted
            || ((is_urgent || pod.whole.time != time) && self.at.elapsed() >= wait)
    }

    fn on_the_node(&self) -> Option<ReportedPod> {
        let pod = &self.pod;
        let why_here = match (&pod.unlisted, &self.failure) {
            (Some(why), _) => why.clone(),
            (None, Some(Failure::Refused(words))) => WhyHere::StatusRefused(words.clone()),
            _ if pod.whole != pod.for_its_tenant => WhyHere::NamesAnotherTenant,
            _ => return None,
        };
        Some(ReportedPod {
            id: pod.id.clone(),
            why_here,
            deadline: pod.deadline,
            diagnosis: pod.whole.clone(),
        })
    }
}

/// A stuck pod stops being stuck only by leaving the API, so no condition is ever taken back.
pub async fn keep(mut link: Link, mut stuck: StuckPods, report: &watch::Sender<NodeReport>) {
    let mut published = BTreeMap::<String, Published>::new();
    loop {
        let pods = stuck.borrow_and_update().clone();
        published.retain(|uid, _| pods.iter().any(|pod| pod.id.uid == *uid));
        let is_due = |pod: &&Arc<Diagnosed>| {
            published
                .get(&pod.id.uid)
                .is_none_or(|last| last.is_outdated_by(pod))
        };
        let (listed, unlisted): (Vec<_>, Vec<_>) = pods
            .iter()
            .filter(is_due)
            .partition(|pod| pod.unlisted.is_none());
        let next = listed
            .into_iter()
            .min_by_key(|pod| published.get(&pod.id.uid).map(|last| last.at));
        for pod in unlisted.into_iter().chain(next) {
            let failure = match pod.unlisted {
                None => write(&mut link, pod).await.err(),
                Some(_) => None,
            };
            let entry = Published {
                pod: pod.clone(),
                at: Instant::now(),
                failure,
            };
            published.insert(pod.id.uid.clone(), entry);
        }
        let (fitting, omitted) = what_fits(
            published
                .values()
                .filter_map(Published::on_the_node)
                .collect(),
        );
        report.send_if_modified(|report| {
            let is_news = report.pods != fitting || report.omitted != omitted;
            report.pods = fitting;
            report.omitted = omitted;
            is_news
        });
        if !pods.is_empty() {
            sleep(PAUSE).await;
        } else if stuck.changed().await.is_err() {
            return;
        }
    }
}

/// Also returns how many do not fit. Force-deleted pods come first, since nothing else shows them.
fn what_fits(mut pods: Vec<ReportedPod>) -> (Vec<ReportedPod>, usize) {
    pods.sort_by_key(|pod| pod.why_here != WhyHere::ForceDeleted);
    let all = pods.len();
    let mut size = 0;
    pods.retain(|pod| {
        size += json!(pod).to_string().len();
        size <= LARGEST_REPORT
    });
    let omitted = all - pods.len();
    (pods, omitted)
}

async fn write(link: &mut Link, pod: &Diagnosed) -> Result<(), Failure> {
    let client = super::client(link).await.ok_or(Failure::Passing)?;
    let PodRef {
        uid,
        namespace,
        name,
    } = &pod.id;
    // With the UID it cannot reach a new pod of the same name. A strategic merge touches only this condition.
    let patch = json!({"metadata": {"uid": uid}, "status": {"conditions": [pod.for_its_tenant.as_condition()]}});
    let request = kube::core::Request::new(format!("/api/v1/namespaces/{namespace}/pods"))
        .patch_subresource(
            "status",
            name,
            &Default::default(),
            &Patch::Strategic(patch),
        )
        .map_err(|_| Failure::Passing)?;
    match timeout(super::API_TIME, client.request::<IgnoredAny>(request)).await {
        Ok(Ok(_)) => Ok(()),
        Ok(Err(error)) if is_admissions(&error) => Err(Failure::Refused(shortened(
            &brief(&error.into()),
            LONGEST_REFUSAL,
        ))),
        failed => {
            tracing::debug!(error = ?failed.map(Result::err), pod = %pod.id, "a diagnosis was not published");
            Err(Failure::Passing)
        }
    }
}

/// Admission refuses with any code, and a webhook that is down with 500.
fn is_admissions(error: &kube::Error) -> bool {
    let kube::Error::Api(status) = error else {
        return false;
    };
    status.code == 403
        || ["webhook", "AdmissionPolicy"]
            .iter()
            .any(|word| status.message.contains(word))
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;

    use super::*;

    fn diagnosed(uid: usize, unlisted: Option<WhyHere>, reason: String) -> Arc<Diagnosed> {
        let whole = Diagnosis {
            time: Timestamp::UNIX_EPOCH,
            expires: Timestamp::UNIX_EPOCH,
            stage: String::new(),
            findings: Vec::new(),
            force_delete_is_safe: false,
            force_delete_reason: reason,
        };
        Arc::new(Diagnosed {
            id: PodRef {
                uid: uid.to_string(),
                namespace: "a".into(),
                name: format!("p{uid}"),
            },
            deadline: Timestamp::UNIX_EPOCH,
            unlisted,
            for_its_tenant: whole.clone(),
            whole,
        })
    }

    /// Gives the publisher new pods each second, and returns the path of each write and the last report.
    async fn run(
        seconds: usize,
        code: u16,
        pods: impl Fn(usize) -> Vec<Arc<Diagnosed>>,
    ) -> (Vec<String>, NodeReport) {
        let writes = Arc::new(Mutex::new(Vec::new()));
        let seen = writes.clone();
        let server = tower::service_fn(move |request: http::Request<kube::client::Body>| {
            seen.lock().push(request.uri().path().to_owned());
            let status = json!({"kind": "Status", "code": code, "message": "no"}).to_string();
            std::future::ready(
                http::Response::builder()
                    .status(code)
                    .body(kube::client::Body::from(status.into_bytes())),
            )
        });
        let link = watch::Sender::new(Ok(kube::Client::new(server, "default")));
        let stuck = watch::Sender::new(Vec::new());
        let report = watch::Sender::new(NodeReport::default());
        let feed = async {
            for second in 0..seconds {
                stuck.send_replace(pods(second));
                sleep(Duration::from_secs(1)).await;
            }
        };
        tokio::select! {
            () = keep(link.subscribe(), stuck.subscribe(), &report) => unreachable!(),
            () = feed => (writes.lock().clone(), report.borrow().clone()),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn writes_are_few_however_many_pods_change_and_each_pod_has_its_turn() {
        assert!(run(600, 200, |_| Vec::new()).await.0.is_empty());
        assert_eq!(
            run(600, 200, |_| vec![diagnosed(0, None, "same".into())])
                .await
                .0
                .len(),
            1
        );
        let flapping = |count| {
            move |second: usize| {
                (0..count)
                    .map(|uid| diagnosed(uid, None, second.to_string()))
                    .collect()
            }
        };
        assert_eq!(run(95, 200, flapping(1)).await.0.len(), 10);
        let (writes, _) = run(120, 200, flapping(110)).await;
        assert!(writes.len() <= 121);
        assert_eq!(std::collections::HashSet::<_>::from_iter(writes).len(), 110);
    }

    #[tokio::test(start_paused = true)]
    async fn a_failed_write_is_repeated_and_a_refused_one_goes_to_the_node() {
        let pod = |_| vec![diagnosed(0, None, String::new())];
        let (writes, report) = run(25, 500, pod).await;
        assert_eq!((writes.len(), report.pods.len()), (3, 0));
        let (_, report) = run(25, 403, pod).await;
        assert_eq!(report.pods[0].why_here, WhyHere::StatusRefused("no".into()));
    }

    #[tokio::test(start_paused = true)]
    async fn a_report_that_is_too_large_says_how_much_it_leaves_out() {
        let pods = |_| {
            (0..200)
                .map(|uid| diagnosed(uid, Some(WhyHere::ForceDeleted), "x".repeat(1000)))
                .collect()
        };
        let (writes, report) = run(2, 200, pods).await;
        assert!(writes.is_empty() && json!(report).to_string().len() < LARGEST_REPORT + 100);
        assert!(!report.pods.is_empty() && report.pods.len() + report.omitted == 200);
    }
}
