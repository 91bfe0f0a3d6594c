//! The few fields of a pod that matter here, and what is remembered of pods that the API server no longer has.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::Deserialize;

use super::spec::{Spec, Status};
use crate::model::{ApiPod, ApiPresence, Labels, OPT_OUT, PodRef};

pub const URL: &str = "/api/v1/pods";
const MIRROR: &str = "kubernetes.io/config.mirror";
const DEFAULT_GRACE: Duration = Duration::from_secs(30);
/// A deleted pod's folder or sandbox may show only in a pass that is already under way.
const REMEMBER_ABSENT: Duration = Duration::from_secs(60);

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodList {
    kind: String,
    pub metadata: Metadata,
    pub items: Vec<SlimPod>,
}

impl PodList {
    /// Any JSON object decodes, and would read as a node with no pods.
    pub fn is_whole(&self) -> bool {
        self.kind == "PodList" && self.metadata.r#continue.is_empty()
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct SlimPod {
    pub metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub resource_version: String,
    r#continue: String,
    uid: String,
    namespace: String,
    name: String,
    labels: Labels,
    annotations: HashMap<String, String>,
    finalizers: Vec<String>,
    deletion_timestamp: Option<jiff::Timestamp>,
    deletion_grace_period_seconds: Option<u32>,
}

impl SlimPod {
    /// The UID that the kubelet knows it by.
    pub fn local_uid(&self) -> &str {
        self.metadata.annotations.get(MIRROR).unwrap_or(&self.metadata.uid)
    }
}

#[derive(Clone, Debug)]
pub struct Listed {
    pub id: PodRef,
    pub labels: Arc<Labels>,
    pub opted_out: bool,
    pub is_mirror: bool,
    grace: Duration,
    state: ApiPod,
}

#[derive(Default)]
pub struct Pods {
    listed: HashMap<String, Listed>,
    absent: HashMap<String, Absent>,
}

struct Absent {
    presence: ApiPresence,
    last: Option<Listed>,
    noticed: SystemTime,
}

impl Pods {
    pub fn presence(&self, uid: &str) -> (ApiPresence, Option<Listed>) {
        match (self.listed.get(uid), self.absent.get(uid)) {
            (Some(pod), _) if pod.is_mirror => (ApiPresence::Mirrored, Some(pod.clone())),
            (Some(pod), _) => (ApiPresence::Listed(pod.state.clone()), Some(pod.clone())),
            (None, Some(absent)) => (absent.presence.clone(), absent.last.clone()),
            (None, None) => (ApiPresence::Unknown, None),
        }
    }

    pub fn uids(&self, only_deleted: bool) -> Vec<String> {
        let is_wanted = |pod: &&Listed| !only_deleted || (!pod.is_mirror && pod.state.deadline.is_some());
        self.listed.values().filter(is_wanted).map(|pod| pod.id.uid.clone()).collect()
    }

    /// A pod that this list lacks becomes unknown, not absent: the list may come from a stale cache.
    pub fn replace(&mut self, list: PodList) {
        let present: HashSet<_> = list.items.iter().map(SlimPod::local_uid).collect();
        self.listed.retain(|uid, _| present.contains(uid.as_str()));
        for pod in list.items {
            self.update(pod, SystemTime::now());
        }
    }

    /// Returns whether the pod's end has come nearer.
    pub fn update(&mut self, pod: SlimPod, now: SystemTime) -> bool {
        let (uid, before) = (pod.local_uid().to_owned(), self.listed.get(pod.local_uid()).map(|pod| &pod.state));
        let SlimPod { metadata, spec, status } = pod;
        // A node whose clock is ahead must not cut a grace period short, so it is also timed from here.
        let deadline = metadata.deletion_timestamp.map(SystemTime::from).map(|stated| {
            let from_now = now + Duration::from_secs(metadata.deletion_grace_period_seconds.unwrap_or(0).into());
            before.map_or(stated, |before| before.deadline.unwrap_or(from_now).min(from_now))
        });
        let terminal = matches!(status.phase.as_str(), "Succeeded" | "Failed");
        let (hooks, claims) = (spec.hooks(&status), spec.claims());
        let terminal_since =
            before.and_then(|before| if before.terminal { before.terminal_since } else { terminal.then_some(now) });
        let state = ApiPod { deadline, terminal, terminal_since, finalizers: metadata.finalizers, hooks, claims };
        let is_news = (deadline.is_some() || terminal) && before != Some(&state);
        let grace = spec.termination_grace_period_seconds.and_then(|seconds| u32::try_from(seconds).ok());
        let listed = Listed {
            id: PodRef { uid: uid.clone(), namespace: metadata.namespace, name: metadata.name },
            labels: metadata.labels.into(),
            opted_out: metadata.annotations.get(OPT_OUT).is_some_and(|value| crate::model::opts_out(value)),
            is_mirror: metadata.annotations.contains_key(MIRROR),
            grace: grace.map_or(DEFAULT_GRACE, |seconds| Duration::from_secs(seconds.into())),
            state,
        };
        self.absent.remove(&uid);
        self.listed.insert(uid, listed);
        is_news
    }

    pub fn delete(&mut self, pod: SlimPod, now: SystemTime) {
        let uid = pod.local_uid().to_owned();
        self.update(pod, now);
        let last = self.listed.remove(&uid);
        let (since, grace) = match last.as_ref().map(|pod| (pod.state.deadline, pod.grace)) {
            Some((Some(deadline), _)) => (deadline, Duration::ZERO),
            known => (now, known.map_or(DEFAULT_GRACE, |(_, grace)| grace)),
        };
        let presence = ApiPresence::Absent { since, grace, left: now };
        self.absent.insert(uid, Absent { presence, last, noticed: now });
    }

    /// `list` is consistent, and began after `candidates` were seen on the node.
    pub fn mark_absent(&mut self, candidates: Vec<String>, list: &PodList, since: SystemTime) {
        let present: HashSet<_> = list.items.iter().map(SlimPod::local_uid).collect();
        // A static pod's mirror can come back, unseen by a watch that has died.
        self.absent
            .retain(|uid, it| !present.contains(uid.as_str()) || it.last.as_ref().is_some_and(|pod| !pod.is_mirror));
        for uid in candidates.into_iter().filter(|uid| !present.contains(uid.as_str())) {
            let presence = ApiPresence::Absent { since, grace: DEFAULT_GRACE, left: since };
            self.absent.entry(uid).or_insert(Absent { presence, last: None, noticed: SystemTime::now() });
        }
    }

    pub fn prune(&mut self, seen: &BTreeSet<String>) {
        let is_recent = |absent: &Absent| absent.noticed.elapsed().is_ok_and(|age| age < REMEMBER_ABSENT);
        self.absent.retain(|uid, absent| seen.contains(uid) || is_recent(absent));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(metadata: serde_json::Value) -> SlimPod {
        serde_json::from_value(json!({"metadata": metadata})).unwrap()
    }

    #[test]
    fn a_clock_that_is_ahead_does_not_shorten_the_grace_period() {
        let (mut pods, now) = (Pods::default(), SystemTime::now());
        pods.update(pod(json!({"uid": "u"})), now);
        let deleted =
            json!({"uid": "u", "deletionTimestamp": "2001-01-01T00:00:00Z", "deletionGracePeriodSeconds": 60});
        assert!(pods.update(pod(deleted.clone()), now));
        assert!(!pods.update(pod(deleted), now + Duration::from_secs(5)));
        let ApiPresence::Listed(state) = pods.presence("u").0 else { panic!("it is listed") };
        assert_eq!(state.deadline, Some(now + Duration::from_secs(60)));
    }

    #[test]
    fn nor_does_it_when_the_pod_is_listed_anew() {
        let (mut pods, now) = (Pods::default(), SystemTime::now());
        pods.update(pod(json!({"uid": "u"})), now);
        let deleted =
            json!({"uid": "u", "deletionTimestamp": "2001-01-01T00:00:00Z", "deletionGracePeriodSeconds": 60});
        pods.replace(PodList { items: vec![pod(deleted)], ..PodList::default() });
        let ApiPresence::Listed(state) = pods.presence("u").0 else { panic!("it is listed") };
        assert!(state.deadline >= Some(now + Duration::from_secs(60)));
    }

    #[test]
    fn a_mirror_that_a_list_has_again_is_no_longer_absent() {
        let (mut pods, mirror) = (Pods::default(), pod(json!({"uid": "m", "annotations": {MIRROR: "static"}})));
        pods.delete(mirror.clone(), SystemTime::now());
        pods.mark_absent(Vec::new(), &PodList { items: vec![mirror], ..PodList::default() }, SystemTime::now());
        assert_eq!(pods.presence("static").0, ApiPresence::Unknown);
    }

    #[test]
    fn only_a_consistent_list_proves_absence_and_a_mirror_counts() {
        let mut pods = Pods::default();
        pods.update(pod(json!({"uid": "u"})), SystemTime::now());
        pods.replace(PodList::default());
        assert_eq!(pods.presence("u").0, ApiPresence::Unknown);
        let list =
            PodList { items: vec![pod(json!({"uid": "m", "annotations": {MIRROR: "static"}}))], ..PodList::default() };
        pods.mark_absent(vec!["u".into(), "static".into()], &list, SystemTime::now());
        assert!(matches!(pods.presence("u").0, ApiPresence::Absent { .. }));
        assert_eq!(pods.presence("static").0, ApiPresence::Unknown);
    }
}
