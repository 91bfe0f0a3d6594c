//! A FUSE or network mount that does not answer.

use std::collections::{BTreeSet, HashSet};
use std::time::SystemTime;

use super::{Fault, advice, first_few};
use crate::model::{
    AbortPlan, Action, Cause, Finding, Finished, GraceExpired, Health, Holder, Inspected, Mount,
    Namespace, NamespaceRef, Pod, PodRef, Process, Snapshot, is_an_unmount,
};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let blocked = super::blocked::own(snapshot, pod);
    let mut connections = HashSet::new();
    let hung = (snapshot.remote_mounts(pod).into_iter())
        .filter(|(_, mount)| {
            snapshot.health(mount) == Some(Health::Hung)
                && !is_simply_detached(snapshot, pod, mount)
        })
        .filter(|(_, mount)| connections.insert(mount.device));
    let findings: Vec<_> = hung
        .map(|(namespace, mount)| judge(snapshot, pod, namespace, mount, &blocked))
        .collect();
    if findings.is_empty() {
        Vec::from_iter(super::blocked::find(snapshot, pod))
    } else {
        findings
    }
}

/// Such a mount is an unmount's affair, and needs no abort.
fn is_simply_detached(snapshot: &Snapshot, pod: &Pod, mount: &Mount) -> bool {
    Finished::check(snapshot, pod).is_some()
        && Inspected::check(snapshot, pod).is_some_and(|seen| {
            let is_bare = seen.tables().all(|(_, table)| !table.has_children(mount));
            is_bare && snapshot.lasting_mount(pod, mount).is_some()
        })
}

fn judge(
    snapshot: &Snapshot,
    pod: &Pod,
    namespace: Option<&Namespace>,
    mount: &Mount,
    blocked: &[String],
) -> Finding {
    let inside = if namespace.is_some() {
        " inside the pod"
    } else {
        ""
    };
    let mut detail = format!("The {mount}{inside} does not answer");
    if !blocked.is_empty() {
        detail += &format!("; {}", first_few(blocked));
    }
    let others = Inspected::check(snapshot, pod).map(|seen| Others::of(seen, mount));
    if let Some(others) = others.as_ref().filter(|others| !others.places.is_empty()) {
        detail += &format!("; it is also mounted at {}", first_few(&others.places));
    }
    let is_a_user = |skipped: &&PodRef| {
        others
            .as_ref()
            .is_some_and(|others| others.pods.contains(&*skipped.uid))
    };
    let skipped = snapshot.skipped_pods.iter().filter(is_a_user);
    let fault = Fault::at(pod, Cause::HungMount, &mount.point, detail).vetoed_by(skipped);
    match (others, GraceExpired::check(snapshot, pod)) {
        (None, _) => fault.manual("Its other users are not known. Revive its daemon or server"),
        (Some(others), _) if !others.places.is_empty() => {
            fault.manual("An abort would break its other users. Revive its daemon or server")
        }
        (Some(others), _) if !others.holders.is_empty() => (fault.held_by(&others.holders)).by_hand(advice::let_go(
            "An abort would fail the holder's writes, so it is best to revive the server",
            &others.holders,
        )),
        (Some(_), None) => fault
            .manual("Revive its daemon or server. It can be aborted once the pod is deleted and past its grace period"),
        (Some(others), Some(expired)) => {
            let not_before = others.expired_at.into_iter().fold(expired.since(), Ord::max) + snapshot.policy.patience;
            fault.act(Action::Abort(expired, aborting(snapshot, pod, namespace, mount)), not_before)
        }
    }
}

fn aborting(
    snapshot: &Snapshot,
    pod: &Pod,
    namespace: Option<&Namespace>,
    mount: &Mount,
) -> AbortPlan {
    let is_a_containers = |pid| {
        pod.tasks
            .iter()
            .any(|task| !task.is_sandbox() && task.pid() == Some(pid))
    };
    let may_wait = |process: &&Process| process.dying || is_a_containers(process.pid);
    let volumes = snapshot
        .mounts
        .in_trees(snapshot.volume_trees(pod))
        .into_iter();
    // One that lies in another mount would take its peers' copies along, so it is left to a planned unmount.
    let is_its = |own: &&Mount| {
        let lies_in_a_volume = snapshot
            .mounts
            .parent(own)
            .is_some_and(|parent| pod.relative(&parent.point).is_some());
        own.device == mount.device && !lies_in_a_volume
    };
    // One that the kubelet has started keeps the mount busy for as long as its requests hang.
    let unmounts = (Inspected::check(snapshot, pod).into_iter())
        .flat_map(Inspected::blocked)
        .map(|blocked| &blocked.process)
        .filter(|process| is_an_unmount(&process.command));
    let own = pod.processes().iter().filter(may_wait);
    AbortPlan {
        namespace: namespace.map(NamespaceRef::from),
        target: mount.into(),
        waiting: own.chain(unmounts).cloned().collect(),
        mounts: volumes.filter(is_its).map(Into::into).collect(),
    }
}

/// Whom an abort would reach besides the pod. It ends the requests of every mount of the filesystem, in every namespace.
#[derive(Default)]
struct Others<'a> {
    places: Vec<String>,
    holders: Vec<&'a Holder>,
    /// The UIDs of the pods that those places and holders belong to.
    pods: HashSet<&'a str>,
    /// Pods that are deleted too are no reason to hold back, once their own patience is over.
    expired_at: Vec<SystemTime>,
}

impl<'a> Others<'a> {
    fn of(seen: Inspected<'a>, mount: &Mount) -> Self {
        let pod = seen.pod;
        let mut points = BTreeSet::new();
        let mut others = Self::default();
        let expired_at = |uid: &str| {
            seen.snapshot
                .terminating_users
                .get(uid)
                .copied()?
                .filter(|_| mount.is_network())
        };
        for (namespace, table) in seen.tables() {
            let inside = namespace.and_then(|namespace| namespace.pod_uid());
            for other in table
                .all()
                .iter()
                .filter(|other| other.device == mount.device)
            {
                // NFS goes on after an abort, so a staging mount that nobody uses loses nothing by it.
                let is_staging = mount.is_nfs() && other.point.ends_with("globalmount");
                if inside == Some(&pod.id.uid) || pod.relative(&other.point).is_some() || is_staging
                {
                    continue;
                }
                if let Some(time) = inside
                    .into_iter()
                    .chain(other.pod_uids())
                    .find_map(expired_at)
                {
                    others.expired_at.push(time);
                    continue;
                }
                others
                    .pods
                    .extend(inside.into_iter().chain(other.pod_uids()));
                if points.insert(&other.point) {
                    let user = namespace.map(|namespace| format!(" for {}", namespace.process));
                    others
                        .places
                        .push(format!("{}{}", other.point, user.unwrap_or_default()));
                }
            }
        }
        for holder in seen.users(mount.device).filter(|_| mount.is_network()) {
            match holder
                .pod
                .as_ref()
                .map(|its| (its.uid == pod.id.uid, expired_at(&its.uid)))
            {
                Some((true, _)) => {}
                Some((_, Some(time))) => others.expired_at.push(time),
                _ => {
                    others
                        .pods
                        .extend(holder.pod.as_ref().map(|its| its.uid.as_str()));
                    others.holders.push(holder);
                }
            }
        }
        others
    }
}
