//! Tells the operator what was found and done: in the log, in events, in metrics and in the node's condition. It writes
//! to the API server and the action log, and touches no pod.

pub mod condition;
pub mod diagnosis;
mod events;
mod health;
pub mod metrics;
pub mod publisher;
mod recorder;
mod text;
mod throttle;

use std::path::Path;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::observe::Caller;
use events::{Event, Reason};
pub use health::{Guard, Health};
pub use metrics::Metrics;
use planner::model::{Finding, Mode, Outcome, Pod, PodRef, Verdict, printable};
pub use recorder::{Attempt, PodRepairs, Recorder, any_done};
pub use text::shortened;
pub(crate) use throttle::Throttle;

/// A slow API server is no reason to drop a report.
const API_TIME: Duration = Duration::from_secs(60);

/// A client while the API server answers.
type Link = watch::Receiver<Result<kube::Client, String>>;

/// Waits for the API server. None if the process is ending.
async fn client(link: &mut Link) -> Option<kube::Client> {
    link.wait_for(Result::is_ok).await.ok()?.clone().ok()
}

/// Whom a finding concerns. The node hears of a pod that is gone, since nobody describes that pod any more.
#[derive(Clone, Debug, Default)]
pub struct EventTarget {
    pod: Option<PodRef>,
    node: bool,
}

impl EventTarget {
    pub fn of(pod: Option<&Pod>) -> Self {
        let named = pod.filter(|pod| !pod.id.name.is_empty());
        Self {
            pod: named.map(|pod| pod.id.clone()),
            node: named.is_none_or(Pod::is_gone),
        }
    }
}

pub struct Reporter {
    events: events::Queue,
    throttle: Mutex<Throttle>,
}

impl Reporter {
    pub fn new(node_name: &str, link: Link) -> Self {
        Self {
            events: events::Queue::new(node_name.into(), link),
            throttle: Mutex::default(),
        }
    }

    fn unrepaired(&self, target: &EventTarget, finding: &Finding) {
        let reason = if finding.verdict == Verdict::Observed {
            Reason::WouldRepair
        } else {
            Reason::TeardownBlocked
        };
        self.warn(
            reason,
            target,
            finding,
            format!("{}. {}", finding.detail, finding.next_step()),
        );
    }

    pub fn outcome(&self, target: &EventTarget, finding: &Finding, outcome: &Outcome) {
        let Some(action) = finding.action() else {
            return;
        };
        match outcome {
            Outcome::Unneeded => {}
            // That has had its warning, and is no success.
            Outcome::Done if action.comes_too_late() => {}
            Outcome::Done => {
                let item = action
                    .item()
                    .map(|id| format!(", as item {id} of `cri-janitor quarantine list`"));
                let text = format!(
                    "{}. Repair made: {}{}.",
                    finding.detail,
                    action.summary(),
                    item.unwrap_or_default()
                );
                let (pod, uid, path) = fields(finding);
                tracing::info!(reason = "Repaired", cause = %finding.cause, repair = <&str>::from(action.repair()), pod, uid, path, "{}", naming(finding.pod.as_ref(), &text));
                if self.is_news(Reason::Repaired, finding, &text) {
                    self.send(Reason::Repaired, target, Some(finding), &text);
                }
            }
            Outcome::Failed(error) | Outcome::TimedOut(error) => {
                let again = if finding.is_automatic {
                    " It will be tried again."
                } else {
                    ""
                };
                let text = format!(
                    "{}. Could not {}: {error}.{again}",
                    finding.detail,
                    action.summary()
                );
                self.warn(Reason::RepairFailed, target, finding, text);
            }
        }
    }

    fn files_may_be_lost(&self, target: &EventTarget, finding: &Finding) {
        let text = format!(
            "{}. Check that disk, and restore from a backup what it lacks.",
            finding.detail
        );
        self.warn(Reason::FilesMayBeLost, target, finding, text);
    }

    pub fn guard(&self, guard: &Guard, caller: Caller) {
        const RISK: &str = "the kubelet deletes through a mount that is left in an emptyDir";
        let text = match guard {
            Guard::Starting => return,
            Guard::On => return tracing::info!("the gate holds the kubelet's deletes"),
            Guard::AtStopsOnly => format!(
                "Volumes are parked only when their pod stops, since {}.",
                crate::kernel::fanotify::UNSUPPORTED
            ),
            Guard::SwitchedOff => {
                format!("The guard is switched off by the mode or by repairs.park, so {RISK}.")
            }
            Guard::Failed(why) if caller == Caller::Proxy => format!(
                "The guard cannot hold the kubelet's deletes: {why}. The proxy still parks a pod's volumes when it stops."
            ),
            Guard::Failed(why) => format!(
                "The guard is off: {why}. So {RISK}. If that lasts, add the proxy to this node, which parks a pod's \
                 volumes when it stops."
            ),
        };
        self.warn_of_node(Reason::GuardOff, &text);
    }

    pub fn proxy_bypassed(&self, endpoint: &Path) {
        let text = format!(
            "A proxy runs on this node, but the kubelet calls {}. Run `cri-janitor install` or `cri-janitor uninstall`.",
            endpoint.display()
        );
        self.warn_of_node(Reason::ProxyBypassed, &text);
    }

    pub fn sweeps_failing(&self, error: &str) {
        self.warn_of_node(
            Reason::SweepsFailing,
            &format!("No stuck pod is found or freed, since sweeps fail: {error}."),
        );
    }

    /// It may be called for as long as the trouble lasts.
    fn warn_of_node(&self, reason: Reason, text: &str) {
        let text = printable(text);
        if self.throttle.lock().is_news(&reason, &text, Instant::now()) {
            tracing::warn!(reason = ?reason, "{text}");
            self.send(reason, &EventTarget::of(None), None, &text);
        }
    }

    pub fn paused(&self, limit: u32) {
        let text = format!(
            "Repairs are paused: the limit of {limit} a minute (max-repairs-per-minute) is reached. \
             They go on as the minute passes. See `cri-janitor status` for what is waiting."
        );
        tracing::warn!(reason = "RepairsPaused", "{text}");
        self.send(Reason::RepairsPaused, &EventTarget::of(None), None, &text);
    }

    /// On the node, since the pod is about to go and its tenant need not learn who is on call.
    pub fn free_requested(&self, pod: &PodRef, user: &str, mode: Mode) {
        let text = format!(
            "`kubectl janitor free` asks for its repairs in {mode} mode, in the name of {user}."
        );
        tracing::info!(reason = "FreeRequested", pod = %pod, uid = printable(&pod.uid), user, "{}", naming(Some(pod), &text));
        self.events.push(Event {
            pod: None,
            claim: None,
            reason: Reason::FreeRequested,
            cause: None,
            message: naming(Some(pod), &text),
        });
    }

    pub fn relay_only(&self, why: &str) {
        tracing::error!(reason = "RelayOnly", "{why}");
        self.send(Reason::RelayOnly, &EventTarget::of(None), None, why);
    }

    pub fn config_unusable(&self, why: &str) {
        let text = format!(
            "{}. This ends as soon as the file is put back or corrected.",
            printable(why)
        );
        tracing::warn!(reason = "ConfigUnusable", "{text}");
        self.send(Reason::ConfigUnusable, &EventTarget::of(None), None, &text);
    }

    /// Waits a moment for the events to be written.
    pub async fn flush(&self) {
        let _ = tokio::time::timeout(Duration::from_secs(2), self.events.drained()).await;
    }

    fn warn(&self, reason: Reason, target: &EventTarget, finding: &Finding, text: String) {
        if self.is_news(reason, finding, &text) {
            let (pod, uid, path) = fields(finding);
            tracing::warn!(reason = ?reason, cause = %finding.cause, pod, uid, path, "{}", naming(finding.pod.as_ref(), &text));
            self.send(reason, target, Some(finding), &text);
        }
    }

    fn is_news(&self, reason: Reason, finding: &Finding, text: &str) -> bool {
        let mut throttle = self.throttle.lock();
        throttle.is_news(
            &(reason, finding.key(), finding.verdict),
            text,
            Instant::now(),
        )
    }

    fn send(&self, reason: Reason, target: &EventTarget, finding: Option<&Finding>, text: &str) {
        let about = finding.and_then(|finding| finding.pod.as_ref());
        let cause = finding.map(|finding| finding.cause);
        let mut holders = finding.iter().flat_map(|finding| &finding.holders);
        let names_another_tenant = holders.any(|holder| {
            let both = holder.pod.as_ref().zip(about);
            both.is_some_and(|(its, own)| its.namespace != own.namespace)
        });
        let on_pod = target.pod.clone().map(|pod| Event {
            pod: Some(pod),
            claim: None,
            reason,
            cause,
            message: match names_another_tenant {
                true => format!(
                    "{}. The node's event has the rest.",
                    diagnosis::OF_ANOTHER_TENANT
                ),
                false => text.into(),
            },
        });
        let on_node = (target.node || names_another_tenant).then(|| Event {
            pod: None,
            claim: None,
            reason,
            cause,
            message: naming(about, text),
        });
        let on_claim = finding.and_then(|it| it.claim.clone()).map(|claim| Event {
            pod: None,
            claim: Some(claim),
            reason,
            cause,
            message: text.into(),
        });
        let mut throttle = self.throttle.lock();
        for event in on_pod.into_iter().chain(on_node).chain(on_claim) {
            let uid = (event.pod.as_ref().map(|pod| &pod.uid))
                .or(event.claim.as_ref().map(|claim| &claim.uid));
            // By reason, so that many repairs cannot crowd out a warning.
            if throttle.admits(&(uid, reason), Instant::now()) {
                self.events.push(event);
            }
        }
    }
}

/// From a gate that has outlived its janitor, and will stay for `time_left`.
pub async fn janitor_missing(kubeconfig: &Path, node_name: &str, time_left: Duration) {
    let message = format!(
        "The agent or the proxy has ended on this node, and none has followed. No stuck pod is freed, and the guard ends \
         in {} minutes. That is as it should be after an uninstall.",
        time_left.as_secs() / 60
    );
    if let Ok(client) = crate::apiserver::kube_client(kubeconfig).await {
        events::write_once(
            client,
            node_name,
            Event {
                pod: None,
                claim: None,
                reason: Reason::JanitorMissing,
                cause: None,
                message,
            },
        )
        .await;
    }
}

/// For a reader who sees only the message, as in `journalctl` and on a node's events.
fn naming(pod: Option<&PodRef>, text: &str) -> String {
    pod.map_or_else(|| text.into(), |pod| format!("Pod {pod}: {text}"))
}

fn fields(finding: &Finding) -> (Option<String>, Option<String>, Option<String>) {
    let uid = finding.pod.as_ref().map(|pod| printable(&pod.uid));
    (
        finding.pod.as_ref().map(ToString::to_string),
        uid,
        finding.path.as_ref().map(ToString::to_string),
    )
}
