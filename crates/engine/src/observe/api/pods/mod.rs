//! The few fields of a pod that matter here, and what is remembered of pods that the API server no longer has.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::Deserialize;

use super::spec::{Spec, Status};
use crate::apiserver::lenient::LenientJson;
use crate::observe::kubelet::origin::is_uuid;
use planner::model::{
    ApiPod, ApiPresence, LONGEST_WAIT, Labels, NodePath, OPT_OUT, PodRef, grace_period,
    stated_deadline,
};

pub const URL: &str = "/api/v1/pods";
const MIRROR: &str = "kubernetes.io/config.mirror";
const DEFAULT_GRACE: Duration = Duration::from_secs(30);
/// A deleted pod's folder or sandbox may show only in a reconcile that is already under way.
const REMEMBER_ABSENT: Duration = Duration::from_secs(60);

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodList {
    kind: String,
    pub metadata: ListMetadata,
    #[serde(deserialize_with = "null_as_empty")]
    pub items: Vec<SlimPod>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ListMetadata {
    pub resource_version: String,
    r#continue: String,
}

impl PodList {
    /// Any JSON object decodes, and would read as a node with no pods.
    pub fn is_whole(&self) -> bool {
        self.kind == "PodList" && self.metadata.r#continue.is_empty()
    }
}

fn null_as_empty<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Vec<SlimPod>, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

/// One item of a list or a watch. Decoding it never fails, so no pod can fail another.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "LenientJson")]
pub struct SlimPod {
    pub resource_version: Option<String>,
    /// Empty if it has none.
    uid: String,
    /// The UID of the static pod that it claims to mirror.
    mirror_of: Option<String>,
    /// None if they cannot be read.
    fields: Option<Fields>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Fields {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    namespace: String,
    name: String,
    labels: Labels,
    annotations: HashMap<String, String>,
    finalizers: Vec<String>,
    deletion_timestamp: Option<String>,
    deletion_grace_period_seconds: Option<f64>,
}

impl From<LenientJson> for SlimPod {
    fn from(LenientJson(pod): LenientJson) -> Self {
        let text = |value: &serde_json::Value| value.as_str().map(str::to_owned);
        let metadata = &pod["metadata"];
        Self {
            resource_version: text(&metadata["resourceVersion"]),
            uid: text(&metadata["uid"]).unwrap_or_default(),
            mirror_of: text(&metadata["annotations"][MIRROR]),
            fields: Fields::deserialize(&pod).ok(),
        }
    }
}

impl SlimPod {
    /// The UID that the kubelet knows it by.
    ///
    /// Any tenant can make a mirror, so none may speak for a UUID, which may be another tenant's pod. A static pod's
    /// UID is a hash. One whose manifest sets a UUID is treated as a static pod that has no mirror.
    pub fn local_uid(&self) -> &str {
        self.mirror_of
            .as_ref()
            .filter(|uid| !is_uuid(uid))
            .unwrap_or(&self.uid)
    }
}

impl Metadata {
    /// The end of the grace period, given what was known of the pod `before`.
    fn deadline(&self, before: Option<&ApiPod>, now: SystemTime) -> Option<SystemTime> {
        let timestamp = self.deletion_timestamp.as_ref()?;
        let grace = self.deletion_grace_period_seconds.map(grace_period);
        let stated = stated_deadline(timestamp, grace.unwrap_or_default());
        // With neither a time nor a length, the grace period may be endless.
        let from_now = now
            + grace.unwrap_or(if stated.is_some() {
                Duration::ZERO
            } else {
                LONGEST_WAIT
            });
        // A node whose clock is ahead must not cut a grace period short, so it is also timed from here.
        Some(match before {
            Some(before) => before.deadline.unwrap_or(from_now).min(from_now),
            None => stated.unwrap_or(from_now),
        })
    }
}

#[derive(Clone, Debug)]
pub struct Listed {
    pub id: PodRef,
    pub labels: Arc<Labels>,
    pub opted_out: bool,
    pub is_mirror: bool,
    pub nested_on_host: Vec<NodePath>,
    grace: Duration,
    /// The IDs of the containers that its status shows as running.
    running: Vec<String>,
    state: ApiPod,
}

impl Listed {
    /// A tenant can change its pod as often as it likes, so only what a plan depends on counts.
    fn is_news(&self, before: Option<&Self>) -> bool {
        let is_ending = self.state.deadline.is_some() || self.state.terminal;
        let Some(before) = before else {
            return is_ending;
        };
        let has_changed = self.state != before.state
            || self.opted_out != before.opted_out
            || self.labels != before.labels;
        self.running != before.running || (is_ending && has_changed)
    }
}

#[derive(Default)]
pub struct Pods {
    /// By each object's own UID, which its author cannot choose.
    listed: HashMap<String, Listed>,
    /// The API server has these, but what it says of them cannot be read.
    unreadable: HashSet<String>,
    absent: HashMap<String, Absent>,
}

struct Absent {
    presence: ApiPresence,
    last: Option<Listed>,
    noticed: SystemTime,
}

impl Pods {
    pub fn presence(&self, uid: &str) -> (ApiPresence, Option<Listed>) {
        if let Some(pod) = self.listed.get(uid).filter(|pod| !pod.is_mirror) {
            return (ApiPresence::Listed(pod.state.clone()), Some(pod.clone()));
        }
        let mut mirrors = self.listed.values().filter(|pod| pod.id.uid == uid);
        match (mirrors.next(), self.absent.get(uid)) {
            // Of two mirrors one is forged, and nothing tells which.
            (Some(mirror), _) => (
                ApiPresence::Mirrored,
                mirrors.next().is_none().then(|| mirror.clone()),
            ),
            (None, Some(absent)) if !self.is_unreadable(uid) => {
                (absent.presence.clone(), absent.last.clone())
            }
            (None, _) => (ApiPresence::Unknown, None),
        }
    }

    /// Another list would tell no more about such a pod.
    pub fn is_unreadable(&self, uid: &str) -> bool {
        self.unreadable.contains(uid)
    }

    pub fn uids(&self) -> Vec<String> {
        self.listed.values().map(|pod| pod.id.uid.clone()).collect()
    }

    pub fn deleted_uids(&self) -> Vec<String> {
        self.listed
            .values()
            .filter(|pod| !pod.is_mirror && pod.state.deadline.is_some())
            .map(|pod| pod.id.uid.clone())
            .collect()
    }

    /// A pod that this list lacks becomes unknown, not absent: the list may come from a stale cache.
    pub fn replace(&mut self, list: PodList) {
        let present: HashSet<_> = list.items.iter().map(|pod| &pod.uid).collect();
        self.listed.retain(|uid, _| present.contains(uid));
        self.unreadable.clear();
        for pod in list.items {
            self.update(pod, SystemTime::now());
        }
    }

    /// Returns whether that is a reason to reconcile the pod.
    pub fn update(&mut self, pod: SlimPod, now: SystemTime) -> bool {
        let uid = pod.local_uid().to_owned();
        let is_mirror = pod.mirror_of.is_some();
        // The kubelet runs nothing under a mirror's own UID.
        if pod.uid.is_empty() || is_mirror && uid == pod.uid {
            return false;
        }
        let Some(Fields {
            metadata,
            spec,
            status,
        }) = pod.fields
        else {
            self.listed.remove(&pod.uid);
            if self.unreadable.insert(uid.clone()) {
                tracing::warn!(
                    uid,
                    "this pod's API object cannot be read, so its volumes are not repaired"
                );
            }
            return false;
        };
        let before = self.listed.get(&pod.uid).map(|pod| &pod.state);
        let deadline = metadata.deadline(before, now);
        let terminal = matches!(status.phase.as_str(), "Succeeded" | "Failed");
        let hooks = spec.hooks(&status);
        let claims = spec.claims();
        let terminal_since = before.and_then(|before| {
            if before.terminal {
                before.terminal_since
            } else {
                terminal.then_some(now)
            }
        });
        let state = ApiPod {
            deadline,
            terminal,
            terminal_since,
            finalizers: metadata.finalizers,
            hooks,
            claims,
            not_running: deadline.map_or(Vec::new(), |_| spec.not_running(&status)),
        };
        let listed = Listed {
            id: PodRef {
                uid: uid.clone(),
                namespace: metadata.namespace,
                name: metadata.name,
            },
            labels: metadata.labels.into(),
            opted_out: metadata
                .annotations
                .get(OPT_OUT)
                .is_some_and(|value| planner::model::opts_out(value)),
            is_mirror,
            nested_on_host: spec.nested_on_host(),
            grace: spec
                .termination_grace_period_seconds
                .map_or(DEFAULT_GRACE, grace_period),
            running: status.running_ids(),
            state,
        };
        let is_news = listed.is_news(self.listed.get(&pod.uid));
        self.absent.remove(&uid);
        self.unreadable.remove(&uid);
        self.listed.insert(pod.uid, listed);
        is_news
    }

    pub fn delete(&mut self, pod: SlimPod, now: SystemTime) {
        let uid = pod.local_uid().to_owned();
        let own_uid = pod.uid.clone();
        self.update(pod, now);
        self.unreadable.remove(&uid);
        // If it could not be read, it stays unknown until a consistent list lacks it.
        let Some(last) = self.listed.remove(&own_uid) else {
            return;
        };
        if self.listed.values().any(|other| other.id.uid == uid) {
            return;
        }
        let (since, grace) = match last.state.deadline {
            Some(deadline) => (deadline, Duration::ZERO),
            None => (now, last.grace),
        };
        let presence = ApiPresence::Absent {
            since,
            grace,
            left: now,
        };
        self.absent.insert(
            uid,
            Absent {
                presence,
                last: Some(last),
                noticed: now,
            },
        );
    }

    /// `list` is consistent, and began after `candidates` were seen on the node.
    pub fn mark_absent(&mut self, candidates: Vec<String>, list: &PodList, since: SystemTime) {
        let present: HashSet<_> = list.items.iter().map(SlimPod::local_uid).collect();
        // A static pod's mirror can come back, unseen by a watch that has died.
        self.absent.retain(|uid, it| {
            !present.contains(uid.as_str()) || it.last.as_ref().is_some_and(|pod| !pod.is_mirror)
        });
        // An item with no UID could be any pod.
        if list.items.iter().any(|pod| pod.uid.is_empty()) {
            return;
        }
        for uid in candidates
            .into_iter()
            .filter(|uid| !present.contains(uid.as_str()))
        {
            self.unreadable.remove(&uid);
            let presence = ApiPresence::Absent {
                since,
                grace: DEFAULT_GRACE,
                left: since,
            };
            self.absent.entry(uid).or_insert(Absent {
                presence,
                last: None,
                noticed: SystemTime::now(),
            });
        }
    }

    pub fn prune(&mut self, seen: &BTreeSet<String>) {
        let is_recent = |absent: &Absent| {
            absent
                .noticed
                .elapsed()
                .is_ok_and(|age| age < REMEMBER_ABSENT)
        };
        self.absent
            .retain(|uid, absent| seen.contains(uid) || is_recent(absent));
    }
}

#[cfg(test)]
mod tests;
