use serde_json::json;

use super::*;

fn pod(metadata: serde_json::Value) -> SlimPod {
    serde_json::from_value(json!({"metadata": metadata})).unwrap()
}

#[test]
fn a_clock_that_is_ahead_does_not_shorten_the_grace_period() {
    let mut pods = Pods::default();
    let now = SystemTime::now();
    pods.update(pod(json!({"uid": "u"})), now);
    let deleted = json!({"uid": "u", "deletionTimestamp": "2001-01-01T00:00:00Z", "deletionGracePeriodSeconds": 60});
    assert!(pods.update(pod(deleted.clone()), now));
    assert!(!pods.update(pod(deleted), now + Duration::from_secs(5)));
    let ApiPresence::Listed(state) = pods.presence("u").0 else {
        panic!("it is listed")
    };
    assert_eq!(state.deadline, Some(now + Duration::from_secs(60)));
}

#[test]
fn nor_does_it_when_the_pod_is_listed_anew() {
    let mut pods = Pods::default();
    let now = SystemTime::now();
    pods.update(pod(json!({"uid": "u"})), now);
    let deleted = json!({"uid": "u", "deletionTimestamp": "2001-01-01T00:00:00Z", "deletionGracePeriodSeconds": 60});
    pods.replace(PodList {
        items: vec![pod(deleted)],
        ..PodList::default()
    });
    let ApiPresence::Listed(state) = pods.presence("u").0 else {
        panic!("it is listed")
    };
    assert!(state.deadline >= Some(now + Duration::from_secs(60)));
}

#[test]
fn a_running_pod_is_news_only_if_its_containers_change() {
    let mut pods = Pods::default();
    let mut update = |container: &str, label: &str| {
        let status = json!({"containerID": container, "state": {"running": {}}});
        let pod = json!({
            "metadata": {"uid": "u", "labels": {"tick": label}},
            "status": {"containerStatuses": [status]},
        });
        pods.update(serde_json::from_value(pod).unwrap(), SystemTime::now())
    };
    update("first", "1");
    assert!(!update("first", "2"));
    assert!(update("second", "2"));
}

#[test]
fn a_mirror_that_a_list_has_again_is_no_longer_absent() {
    let mut pods = Pods::default();
    let mirror = pod(json!({"uid": "m", "annotations": {MIRROR: "static"}}));
    pods.delete(mirror.clone(), SystemTime::now());
    pods.mark_absent(
        Vec::new(),
        &PodList {
            items: vec![mirror],
            ..PodList::default()
        },
        SystemTime::now(),
    );
    assert_eq!(pods.presence("static").0, ApiPresence::Unknown);
}

#[test]
fn only_a_consistent_list_proves_absence_and_a_mirror_counts() {
    let mut pods = Pods::default();
    pods.update(pod(json!({"uid": "u"})), SystemTime::now());
    pods.replace(PodList::default());
    assert_eq!(pods.presence("u").0, ApiPresence::Unknown);
    let list = PodList {
        items: vec![pod(json!({"uid": "m", "annotations": {MIRROR: "static"}}))],
        ..PodList::default()
    };
    pods.mark_absent(vec!["u".into(), "static".into()], &list, SystemTime::now());
    assert!(matches!(pods.presence("u").0, ApiPresence::Absent { .. }));
    assert_eq!(pods.presence("static").0, ApiPresence::Unknown);
}

const VICTIM: &str = "11111111-1111-4111-8111-111111111111";

fn list(items: serde_json::Value) -> PodList {
    serde_json::from_str(&json!({"kind": "PodList", "items": items}).to_string()).unwrap()
}

fn deadline(metadata: serde_json::Value, now: SystemTime) -> Option<SystemTime> {
    let mut pods = Pods::default();
    pods.update(pod(metadata), now);
    let ApiPresence::Listed(state) = pods.presence("u").0 else {
        panic!("it is listed")
    };
    state.deadline
}

#[test]
fn an_odd_grace_period_or_timestamp_never_ends_the_grace_period_early() {
    let now = SystemTime::now();
    let endless = now + LONGEST_WAIT;
    for (timestamp, seconds, expected) in [
        ("2185-06-01T00:00:00Z", json!(5_000_000_000_u64), endless),
        // The API server's sum has overflowed.
        ("2020-01-01T00:00:00Z", json!(i64::MAX), endless),
        ("33715-01-01T00:00:00Z", json!(1e30), endless),
        ("9999-12-31T23:59:59Z", json!(null), endless),
        ("soon", json!(60), now + Duration::from_secs(60)),
        ("1759-01-01T00:00:00Z", json!(i64::MIN), now),
    ] {
        let metadata = json!({"uid": "u", "deletionTimestamp": timestamp, "deletionGracePeriodSeconds": seconds});
        assert_eq!(deadline(metadata, now), Some(expected), "{timestamp}");
    }
}

#[test]
fn a_force_deleted_pod_keeps_its_endless_grace_period() {
    let mut pods = Pods::default();
    let deleted =
        json!({"metadata": {"uid": "u"}, "spec": {"terminationGracePeriodSeconds": i64::MAX}});
    pods.delete(serde_json::from_value(deleted).unwrap(), SystemTime::now());
    assert!(matches!(
        pods.presence("u").0,
        ApiPresence::Absent {
            grace: LONGEST_WAIT,
            ..
        }
    ));
}

#[test]
fn a_pod_that_cannot_be_read_is_unknown_and_fails_no_other() {
    let deep = (0..200).fold(json!({}), |inner, _| json!({"f:a": inner}));
    let items = json!([
        {"metadata": {"uid": "odd", "labels": 7}},
        {"metadata": {"uid": "nulls", "labels": null, "finalizers": [null]}, "spec": {"initContainers": null}},
        {"metadata": {"uid": "deep", "managedFields": [{"fieldsV1": deep}]}},
    ]);
    let mut pods = Pods::default();
    pods.update(pod(json!({"uid": "odd"})), SystemTime::now());
    pods.replace(list(items.clone()));
    pods.mark_absent(
        vec!["odd".into(), "gone".into()],
        &list(items),
        SystemTime::now(),
    );
    assert_eq!(pods.presence("odd").0, ApiPresence::Unknown);
    assert!(matches!(
        pods.presence("gone").0,
        ApiPresence::Absent { .. }
    ));
    for uid in ["nulls", "deep"] {
        assert!(
            matches!(pods.presence(uid).0, ApiPresence::Listed(_)),
            "{uid}"
        );
    }
    pods.delete(pod(json!({"uid": "odd", "labels": 7})), SystemTime::now());
    assert_eq!(pods.presence("odd").0, ApiPresence::Unknown);
    pods.mark_absent(vec!["odd".into()], &list(json!(null)), SystemTime::now());
    assert!(matches!(pods.presence("odd").0, ApiPresence::Absent { .. }));
}

#[test]
fn a_list_with_an_item_that_has_no_uid_proves_no_absence() {
    for item in [json!(null), json!(7), json!({"metadata": {"uid": 7}})] {
        let mut pods = Pods::default();
        pods.mark_absent(vec!["u".into()], &list(json!([item])), SystemTime::now());
        assert_eq!(pods.presence("u").0, ApiPresence::Unknown);
    }
}

#[test]
fn a_forged_mirror_neither_hides_nor_deletes_nor_keeps_another_pod() {
    let now = SystemTime::now();
    let forged = json!({"uid": "forged", "annotations": {MIRROR: VICTIM, OPT_OUT: "true"}});
    let mut pods = Pods::default();
    pods.update(pod(json!({"uid": VICTIM})), now);
    pods.update(pod(forged.clone()), now);
    assert!(matches!(
        pods.presence(VICTIM),
        (
            ApiPresence::Listed(_),
            Some(Listed {
                opted_out: false,
                ..
            })
        )
    ));
    pods.delete(pod(forged.clone()), now);
    assert!(matches!(pods.presence(VICTIM).0, ApiPresence::Listed(_)));

    let only_the_forgery = || list(json!([{"metadata": forged}]));
    pods.replace(only_the_forgery());
    pods.mark_absent(vec![VICTIM.into()], &only_the_forgery(), now);
    assert!(matches!(
        pods.presence(VICTIM).0,
        ApiPresence::Absent { .. }
    ));
}

#[test]
fn a_second_mirror_does_not_speak_for_a_static_pod() {
    let now = SystemTime::now();
    let mirror = |uid| pod(json!({"uid": uid, "name": uid, "annotations": {MIRROR: "static"}}));
    let mut pods = Pods::default();
    pods.update(mirror("real"), now);
    pods.update(mirror("forged"), now);
    assert!(matches!(
        pods.presence("static"),
        (ApiPresence::Mirrored, None)
    ));
    pods.delete(mirror("forged"), now);
    assert!(
        matches!(pods.presence("static"), (ApiPresence::Mirrored, Some(pod)) if pod.id.name == "real")
    );
}
