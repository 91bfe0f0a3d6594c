//! What the kubelet itself tells of the pods that are overdue: its errors, and the devices that it holds for them.
//!
//! That only says where to look. The node's own state decides what is safe.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time::timeout;

use super::events::KubeletEvents;
use crate::config::Settings;
use crate::cri::{Code, Failure};
use crate::kubelet::{self, Kubelet, dra, exits, log, plugins, refusals};
use crate::observe::api::Cluster;
use crate::observe::node::reader::Reader;
use crate::observe::state::stop_error_kind;
use crate::observe::{Caller, Scope};
use planner::model::{
    DeviceClaim, GraceExpired, HOUSEKEEPING, Known, KubeletExits, MountTable, Pod, PodRef,
    RuntimeError, Snapshot, Task, UNMOUNT_TRIES, printable,
};

const WAIT: Duration = Duration::from_secs(3);
/// For the same pods, the kubelet is asked again only after this.
const LASTS: Duration = Duration::from_secs(10);
/// A kubelet that has run for longer is not failing at its start.
const JUST_STARTED: Duration = Duration::from_secs(15);
const ERRORS_KEPT: usize = 3;
const LONGEST_ERROR: usize = 500;

#[derive(Default)]
pub struct KubeletReports {
    events: KubeletEvents,
    last: Mutex<Option<(Instant, Arc<Report>)>>,
}

#[derive(Default)]
struct Report {
    unit: Option<String>,
    exits: KubeletExits,
    /// By the pod's UID.
    pods: HashMap<String, PodReport>,
}

#[derive(Clone)]
struct PodReport {
    errors: Known<Vec<String>>,
    claims: Vec<DeviceClaim>,
    refusal: Option<String>,
}

#[derive(Default)]
struct Logged {
    errors: Known<Vec<log::Error>>,
    refusals: Vec<refusals::Refusal>,
}

impl KubeletReports {
    pub async fn add(
        &self,
        settings: &Settings,
        cluster: &Cluster,
        reader: &Reader,
        scope: &Scope,
        caller: Caller,
        snapshot: &mut Snapshot,
    ) {
        // A proxy knows the runtime's errors at first hand.
        let sees_stops = caller == Caller::Proxy;
        let late: Vec<_> = snapshot
            .pods
            .iter()
            .filter(|pod| scope.covers(pod) && is_late(snapshot, pod))
            .collect();
        if late.is_empty() {
            return;
        }
        let stopping = late
            .iter()
            .filter(|pod| !sees_stops && is_stopping(&snapshot.mounts, pod));
        let stopping: Vec<PodRef> = stopping.map(|pod| pod.id.clone()).collect();
        let (report, ()) = tokio::join!(
            self.report(settings, reader, &late),
            self.events.refresh(&stopping, settings, cluster)
        );
        snapshot.kubelet_unit.clone_from(&report.unit);
        snapshot.kubelet_exits = report.exits.clone();
        for pod in &mut snapshot.pods {
            let Some(PodReport {
                errors: logged,
                claims,
                refusal,
            }) = report.pods.get(&pod.id.uid).cloned()
            else {
                continue;
            };
            pod.api_refusal = refusal;
            let events = self.events.of(&pod.id.uid);
            let errors = if events.is_empty() {
                logged
            } else {
                Known::Is(events)
            };
            if stopping.contains(&pod.id) {
                let all = errors.get().map_or(&[][..], Vec::as_slice);
                pod.tasks
                    .iter_mut()
                    .filter(|task| task.stop.error.is_none())
                    .for_each(|task| add_stop_error(task, all));
            }
            pod.claims = if pod.finished_since.is_some() {
                claims
            } else {
                Vec::new()
            };
            pod.kubelet_errors = match errors {
                Known::Is(all) => Known::Is(
                    all[all.len().saturating_sub(ERRORS_KEPT)..]
                        .iter()
                        .map(|it| shortened(it))
                        .collect(),
                ),
                unread => unread,
            };
        }
    }

    async fn report(&self, settings: &Settings, reader: &Reader, pods: &[&Pod]) -> Arc<Report> {
        let is_good = |(at, report): &(Instant, Arc<Report>)| {
            at.elapsed() < UNMOUNT_TRIES
                || (at.elapsed() < LASTS
                    && pods.iter().all(|pod| report.pods.contains_key(&pod.id.uid)))
        };
        if let Some((_, report)) = self.last.lock().clone().filter(is_good) {
            return report;
        }
        let report = Arc::new(ask(settings, reader, pods).await);
        *self.last.lock() = Some((Instant::now(), report.clone()));
        report
    }
}

async fn ask(settings: &Settings, reader: &Reader, pods: &[&Pod]) -> Report {
    let root = settings.kubelet_root.clone();
    let read = reader.run(move || {
        let running = Kubelet::find()?;
        // Without the checkpoint, a pod's spec still shows that it has claims.
        Ok((
            kubelet::usual_unit(running.as_ref())?,
            dra::claims(&root).unwrap_or_default(),
            running,
        ))
    });
    let (unit, mut claims, (logged, exits)) = match read.await {
        Ok((unit, claims, running)) => {
            let running = running.as_ref();
            let logs = tokio::join!(read_log(reader, running), read_exits(reader, running, unit));
            (unit, claims, logs)
        }
        Err(error) => (
            None,
            Vec::new(),
            (Logged::failed(&error), Default::default()),
        ),
    };
    claims.retain(|(uid, _)| pods.iter().any(|pod| pod.id.uid == *uid));
    let find_drivers = async {
        for (_, claim) in &mut claims {
            let found = plugins::find(&settings.kubelet_root, plugins::DRA, &claim.driver).await;
            claim.driver_runs = found.ok().map(|socket| socket.is_some());
        }
    };
    let _ = timeout(WAIT, find_drivers).await;
    let of_pod = |pod: &&Pod| {
        let own = claims
            .iter()
            .filter(|(uid, _)| *uid == pod.id.uid)
            .map(|(_, claim)| claim.clone());
        let refusal = (logged.refusals.iter()).rfind(|it| it.pod == pod.id.to_string());
        let report = PodReport {
            errors: errors_about(pod, &logged.errors),
            claims: own.collect(),
            refusal: refusal.map(|refusal| shortened(&refusal.error)),
        };
        (pod.id.uid.clone(), report)
    };
    Report {
        unit: unit.map(Into::into),
        exits,
        pods: pods.iter().map(of_pod).collect(),
    }
}

impl Logged {
    fn failed(error: &anyhow::Error) -> Self {
        Self {
            errors: Known::Failed(format!("{error:#}")),
            ..Self::default()
        }
    }
}

async fn read_log(reader: &Reader, running: Option<&Kubelet>) -> Logged {
    let Some(running) = running else {
        return Logged::default();
    };
    let read = async {
        let text = timeout(WAIT, log::of_running(running)).await??;
        let parse = move || {
            Ok(Logged {
                errors: Known::Is(log::errors(&text)),
                refusals: refusals::recent(&text),
            })
        };
        reader.run(parse).await
    };
    read.await.unwrap_or_else(|error| Logged::failed(&error))
}

/// That the kubelet is down is known without its log, so one that cannot be read only leaves the reason out.
async fn read_exits(
    reader: &Reader,
    running: Option<&Kubelet>,
    unit: Option<&str>,
) -> KubeletExits {
    if running
        .and_then(Kubelet::age)
        .is_some_and(|age| age > JUST_STARTED)
    {
        return KubeletExits::default();
    }
    let is_running = running.is_some();
    let read = async {
        let text = timeout(WAIT, log::of_all_runs(running, unit)).await??;
        reader.run(move || Ok(exits::of(&text, is_running))).await
    };
    let exits = read.await.unwrap_or_default();
    KubeletExits {
        last_error: exits.last_error.as_deref().map(shortened),
        ..exits
    }
}

fn errors_about(pod: &Pod, logged: &Known<Vec<log::Error>>) -> Known<Vec<String>> {
    let all = match logged {
        Known::Is(all) => all,
        Known::NotRead => return Known::NotRead,
        Known::Failed(error) => return Known::Failed(printable(error)),
    };
    let mut own = Vec::<String>::new();
    for error in all.iter().filter(|error| error.entry.contains(&pod.id.uid)) {
        own.retain(|earlier| *earlier != error.text);
        own.push(error.text.clone());
    }
    Known::Is(own)
}

/// The last error about a stop tells of all that failed in the kubelet's last try.
fn add_stop_error(task: &mut Task, errors: &[String]) {
    let Some(text) = errors
        .iter()
        .rfind(|text| text.contains("\"Kill"))
        .filter(|text| text.contains(&task.id))
    else {
        return;
    };
    let kind = stop_error_kind(Failure::classify(Code::Unknown, text));
    task.stop.error = kind
        .filter(|kind| task.is_sandbox() || !kind.is_a_plugins())
        .map(|kind| RuntimeError::new(kind, text));
}

fn is_late(snapshot: &Snapshot, pod: &Pod) -> bool {
    let has_passed = |time, wait| time + wait <= snapshot.now;
    let is_long_dead = |task: &Task| {
        task.dead_since
            .is_some_and(|since| has_passed(since, UNMOUNT_TRIES))
    };
    match pod.finished_since {
        Some(since) => {
            (pod.deadline().is_some() || pod.awaits_dra()) && has_passed(since, HOUSEKEEPING)
        }
        None => GraceExpired::time(pod).is_some_and(|end| {
            has_passed(end, UNMOUNT_TRIES) || pod.tasks.iter().all(is_long_dead)
        }),
    }
}

fn is_stopping(mounts: &MountTable, pod: &Pod) -> bool {
    pod.has_ready_sandbox()
        || pod
            .sandboxes()
            .any(|sandbox| pod.awaits_cni(mounts, sandbox) || sandbox.image_volumes.is_some())
}

/// Its start names the step, and its end the root cause.
fn shortened(error: &str) -> String {
    let bytes = error.as_bytes();
    match bytes.len().checked_sub(LONGEST_ERROR) {
        Some(over @ 1..) => format!(
            "{} … {}",
            printable(&bytes[..150]),
            printable(&bytes[150 + over..])
        ),
        _ => printable(bytes),
    }
}
