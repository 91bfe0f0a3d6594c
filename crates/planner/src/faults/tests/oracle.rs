//! The safety rules, stated anew from the raw facts and without the planner's own checks, over arbitrary nodes. The
//! planner gets a snapshot in which some reads failed, and is judged by the node as it really is.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use super::*;

const NODES: u64 = 10_000;

#[test]
fn no_plan_breaks_a_safety_rule() {
    let mut seen = BTreeMap::<String, usize>::new();
    for seed in 0..NODES {
        let (Node(node), as_read) = arbitrary::node(seed);
        let findings = as_read.plan();
        for pod in node.pods.iter().map(Some).chain([None]) {
            let own: Vec<_> = findings
                .iter()
                .filter(|finding| finding.pod.as_ref() == pod.map(|pod| &pod.id))
                .collect();
            let ruling = match pod {
                Some(pod) => Judge {
                    node: &node,
                    pod,
                    unmounted: HashSet::new(),
                    seen: &mut seen,
                }
                .plan(&own),
                None => own
                    .iter()
                    .try_for_each(|finding| judge_orphan(&node, finding, &mut seen)),
            };
            if let Err(breach) = ruling {
                panic!(
                    "seed {seed}: {breach}\n{pod:#?}\n{:#?}\n{:#?}\n{own:#?}",
                    node.mounts.all(),
                    node.inspection
                );
            }
        }
    }
    // A planner that did nothing would break no rule.
    let expected = "Park PutBack UnmountVolume AskDriver UnmountRootfs UnmountShm UnmountLeaked CollapseNetns \
                    RemoveNetns MoveCniCache Quarantine ClearFlags HandBack Release RestoreVolData Prune Thaw Kill KillUnstarted \
                    Abort Collect ReleaseLease KillOrphanedShim Plain Lazy WholeTree cut";
    for kind in expected.split(' ') {
        assert!(
            seen.get(kind) >= Some(&10),
            "too few plans have {kind}: {seen:?}"
        );
    }
}

pub type Ruling = Result<(), &'static str>;

pub fn rule(holds: bool, breach: &'static str) -> Ruling {
    if holds { Ok(()) } else { Err(breach) }
}

fn name(action: &Action) -> String {
    format!("{action:?}").split('(').next().unwrap().into()
}

fn judge_orphan(node: &Snapshot, finding: &Finding, seen: &mut BTreeMap<String, usize>) -> Ruling {
    let Some(action) = finding.action() else {
        return Ok(());
    };
    *seen.entry(name(action)).or_default() += 1;
    let orphan = &node.orphans.get().unwrap()[0];
    let is_its_kind = matches!(
        (action, &orphan.kind),
        (Action::RemoveNetns(..), OrphanKind::Netns { .. })
            | (Action::ReleaseLease(..), OrphanKind::Lease { .. })
            | (Action::KillOrphanedShim(..), OrphanKind::Shim { .. })
    );
    rule(
        is_its_kind && orphan.made_by_runtime && orphan.in_use.is_none(),
        "it is in use, or someone else's",
    )?;
    let is_new = |pod: &Pod| {
        pod.presence == ApiPresence::Listed(ApiPod::default())
            && pod.tasks[0].state != TaskState::Running
    };
    let may_be_starting = node.pods.iter().any(|pod| pod.starting || is_new(pod));
    let age = if may_be_starting { 300 } else { 30 };
    rule(
        node.api_error.is_none() && orphan.since <= ago(age),
        "it may be a new sandbox's",
    )?;
    rule(
        finding.verdict != Verdict::Due || node.policy.mode != Mode::Observe,
        "observe mode changes something",
    )
}

pub struct Judge<'a> {
    pub node: &'a Snapshot,
    pub pod: &'a Pod,
    pub unmounted: HashSet<MountId>,
    seen: &'a mut BTreeMap<String, usize>,
}

impl<'a> Judge<'a> {
    fn plan(&mut self, findings: &[&Finding]) -> Ruling {
        for (finding, action) in findings
            .iter()
            .filter_map(|finding| Some((finding, finding.action()?)))
        {
            self.count(&name(action));
            rule(
                action.uid() == Some(&self.pod.id.uid),
                "its proof is another pod's",
            )?;
            self.action(action)?;
            if finding.verdict == Verdict::Due {
                self.policy(action)?;
            }
        }
        let mut actions = findings.iter().filter_map(|finding| finding.action());
        let is_exposed = |mount: &Mount| {
            let volume = self.node.layout.pod(&self.pod.id.uid).join(EMPTY_DIR);
            mount.parent == 1
                && mount.point.starts_with(&volume)
                && (mount.point != volume || mount.fs_type != "tmpfs")
        };
        // No failed read excuses it, where the API server says that the pod is over.
        let must_park = self.is_finished()
            && self.is_terminating()
            && self.node.mounts.all().iter().any(is_exposed);
        rule(
            !must_park || matches!(actions.next(), Some(Action::Park(..))),
            "an exposed mount is not parked first",
        )
    }

    pub fn count(&mut self, kind: &str) {
        *self.seen.entry(kind.into()).or_default() += 1;
    }

    fn policy(&self, action: &Action) -> Ruling {
        let Policy {
            mode,
            patience,
            parks_while_observing,
            ..
        } = self.node.policy;
        match action {
            Action::PutBack(_) => Ok(()),
            Action::Release(..) if parks_while_observing && !self.pod.opted_out => Ok(()),
            Action::Park(..) if parks_while_observing => Ok(()),
            _ if mode == Mode::Observe => Err("observe mode changes something"),
            Action::Park(..) => Ok(()),
            _ if self.pod.opted_out => Err("the pod has opted out"),
            Action::Kill(..) | Action::Abort(..) => rule(
                mode == Mode::Force && self.is_expired_by(now() - patience),
                "forced too soon, or unasked",
            ),
            _ => Ok(()),
        }
    }

    fn action(&mut self, action: &Action) -> Ruling {
        let node = self.node;
        let pod = self.pod;
        let sandbox = self.sandbox();
        let folder = node.layout.pod(&pod.id.uid);
        let is_bare = |path: &Path| {
            !self
                .mounts()
                .any(|mount| on_host(&mount.point).starts_with(path))
        };
        let is_free = |path: &Path| {
            let mut flagged = node.inspection.get().unwrap().flagged.values().flatten();
            self.is_finished() && is_bare(path) && !flagged.any(|file| file.starts_with(path))
        };
        let is_stopping =
            sandbox.stop.asked.is_some() || sandbox.stop.succeeded || self.is_expired_by(now());
        let below = |own: &'a Option<NodePath>| {
            move |path: &Path| on_host(path).starts_with(own.as_ref().unwrap())
        };
        let in_pod_dirs = |path: &Path| is_in_pod_dirs(node, pod, path);
        match action {
            Action::Park(..) => {
                let runs = pod
                    .tasks
                    .iter()
                    .any(|task| task.state == TaskState::Running);
                let is_stopped = self.is_terminating() && !runs && !pod.starting;
                rule(self.is_finished() || is_stopped, "a live pod is parked")
            }
            Action::PutBack(parked) => rule(
                sandbox.state == TaskState::Running
                    && !self.is_terminating()
                    && parked.kind != ParkedAs::Displaced,
                "put back with no sandbox, or in the kubelet's way",
            ),
            Action::UnmountVolume(_, plan) => {
                rule(self.is_finished(), "a live pod's volume is unmounted")?;
                self.unmounting(plan, &in_pod_dirs)
            }
            Action::AskDriver(..) => rule(
                self.is_finished() && pod.origin == Origin::Api,
                "a live pod's is unpublished",
            ),
            Action::UnmountRootfs(_, plan) => {
                rule(self.is_dead(), "a live task's rootfs is unmounted")?;
                self.unmounting(plan, &below(&sandbox.rootfs))
            }
            Action::UnmountShm(_, plan) => {
                rule(
                    self.is_dead() && (sandbox.stop.succeeded || self.is_finished()),
                    "shm is unmounted before the stop",
                )?;
                self.unmounting(plan, &below(&sandbox.shm))
            }
            Action::UnmountLeaked(LeakProof::Finished(_), plan) => {
                rule(
                    self.is_finished() && plan.namespace.is_some(),
                    "a copy of a live pod's volume is unmounted",
                )?;
                self.unmounting(plan, &in_pod_dirs)
            }
            Action::UnmountLeaked(LeakProof::Dead(_), plan) => {
                let netns = &sandbox.netns.as_ref().unwrap().path;
                let is_netns = plan
                    .steps
                    .iter()
                    .any(|step| on_host(&step.target.point) == **netns);
                rule(
                    self.is_dead() && (!is_netns || sandbox.stop.succeeded),
                    "a copy goes before its task or DEL",
                )?;
                self.unmounting(plan, &|path| {
                    below(&sandbox.rootfs)(path)
                        || below(&sandbox.shm)(path)
                        || on_host(path) == **netns
                })
            }
            Action::CollapseNetns(..) | Action::MoveCniCache(..) => {
                rule(is_stopping, "a live pod's network is touched")
            }
            Action::RemoveNetns(..) => rule(
                self.is_dead() && sandbox.stop.succeeded,
                "removed before DEL",
            ),
            Action::Quarantine(_, path, _) => rule(
                self.is_finished() && is_bare(&folder.join(path)),
                "moved while live or mounted",
            ),
            Action::HandBack(_, path) => rule(
                is_free(&folder.join(path)),
                "handed back while live, mounted or pinned",
            ),
            Action::Release(_, parked) => rule(
                is_free(&parked.path(&node.layout)),
                "released while live or mounted",
            ),
            Action::ClearFlags(_) | Action::RestoreVolData(..) => {
                rule(self.is_finished(), "a live pod's files change")
            }
            Action::Prune(..) => rule(self.is_dropped() && is_free(&folder), "pruned too soon"),
            Action::UnmountPropagated(_, plan) => rule(
                self.is_finished()
                    && plan.steps.iter().all(|step| {
                        step.mode == UnmountMode::Plain && pod.propagated.contains(&step.target.id)
                    }),
                "a host's mount is taken that is in use, or not a finished pod's",
            ),
            Action::Collect(garbage) => rule(
                garbage.sandboxes().is_empty() || (self.is_finished() && self.is_dropped()),
                "a pod's last sandbox is removed too soon",
            ),
            Action::Kill(_, plan) => {
                let own = &node.trace.get().unwrap().pods[&pod.id.uid];
                let its = Vec::from_iter(own.descendants.iter().map(|it| it.process.clone()));
                rule(
                    self.is_expired_by(now()),
                    "its grace period has not expired",
                )?;
                rule(
                    plan.descendants.iter().all(|it| its.contains(it)),
                    "a stranger is killed",
                )?;
                let reaches_all = plan.descendants == its;
                let is_the_cause = own.helpers.is_empty() || self.is_finished();
                rule(
                    plan.shims.is_empty() || (reaches_all && is_the_cause),
                    "a shim is killed that has children left, or that only waits",
                )
            }
            Action::KillUnstarted(_, processes) => rule(
                self.is_expired_by(now()),
                "its grace period has not expired",
            )
            .and(rule(
                sandbox.state != TaskState::Running
                    && !pod.starting
                    && processes.iter().all(|it| it.command.starts_with("runc:[")),
                "the pod's own code is killed unforced, or a start is cut off",
            )),
            Action::Thaw(..) | Action::EndHook(..) => rule(
                self.is_expired_by(now()),
                "its grace period has not expired",
            ),
            Action::Abort(_, AbortPlan { target, mounts, .. }) => {
                let mut users = self.mounts().filter(|mount| mount.device == target.device);
                let is_expired_too = |mount: &Mount| {
                    let mut others = node
                        .pods
                        .iter()
                        .filter(|other| is_in_pod_dirs(node, other, &mount.point));
                    others.any(|other| !other.opted_out && expired_at(other).is_some())
                };
                let is_held = |mount: &Mount| {
                    node.inspection
                        .get()
                        .unwrap()
                        .holders
                        .iter()
                        .any(|it| it.mount == mount.id)
                };
                let loses_nothing = |mount: &Mount| match &*mount.fs_type {
                    "nfs4" if is_held(mount) => false,
                    "nfs4" => {
                        in_pod_dirs(&mount.point)
                            || is_expired_too(mount)
                            || mount.point.ends_with("globalmount")
                    }
                    _ => in_pod_dirs(&mount.point),
                };
                rule(
                    mounts.iter().all(|own| in_pod_dirs(&own.point)),
                    "an abort unmounts for someone else",
                )?;
                rule(
                    self.is_expired_by(now()) && users.all(loses_nothing),
                    "an abort hurts another user",
                )
            }
            Action::ReleaseLease(..) | Action::KillOrphanedShim(..) => Err("an orphan is no pod's"),
        }
    }

    /// Of every namespace.
    pub fn mounts(&self) -> impl Iterator<Item = &'a Mount> + use<'a> {
        let others = self
            .node
            .inspection
            .get()
            .unwrap()
            .namespaces
            .iter()
            .map(|namespace| &namespace.mounts);
        [&self.node.mounts]
            .into_iter()
            .chain(others)
            .flat_map(MountTable::all)
    }

    pub fn sandbox(&self) -> &'a Task {
        &self.pod.tasks[0]
    }

    fn is_empty(&self) -> bool {
        !self.pod.cgroups.get().unwrap().all[0].populated
            && !matches!(self.sandbox().init, Known::Is(InitProcess::Present(_)))
    }

    fn is_dead(&self) -> bool {
        let Task { state, init, .. } = self.sandbox();
        self.is_empty()
            && *state != TaskState::Created
            && (*init == Known::Is(InitProcess::Gone) || *state == TaskState::Ended)
    }

    fn is_dropped(&self) -> bool {
        match self.pod.origin {
            Origin::Api => matches!(self.pod.presence, ApiPresence::Absent { .. }),
            Origin::Static { manifest_gone } => {
                manifest_gone && self.pod.presence != ApiPresence::Unknown
            }
        }
    }

    fn is_terminating(&self) -> bool {
        match &self.pod.presence {
            ApiPresence::Listed(api) => api.terminal || api.deadline.is_some(),
            ApiPresence::Absent { .. } => self.is_dropped(),
            ApiPresence::Unknown | ApiPresence::Mirrored => false,
        }
    }

    fn is_finished(&self) -> bool {
        let pod = self.pod;
        let sandbox = self.sandbox();
        let is_static = pod.origin != Origin::Api && pod.presence != ApiPresence::Unknown;
        let is_over = self.is_terminating() || (is_static && pod.teardown_begun);
        let has_ended = sandbox.state == TaskState::Created || self.is_dead();
        let netns = sandbox.netns.as_ref().unwrap();
        let has_gone_on =
            pod.teardown_begun || matches!(&pod.presence, ApiPresence::Listed(api) if api.terminal);
        let awaits_del = match sandbox.stop.asked {
            _ if sandbox.stop.succeeded || (pod.origin == Origin::Api && self.is_dropped()) => {
                false
            }
            Some(_) => netns.exists,
            None => {
                !has_gone_on
                    && (sandbox.has_cni_cache
                        || self.mounts().any(|mount| mount.point == netns.path))
            }
        };
        is_over
            && self.is_empty()
            && has_ended
            && !awaits_del
            && !pod.starting
            && sandbox.state != TaskState::Running
    }

    fn is_expired_by(&self, time: SystemTime) -> bool {
        expired_at(self.pod).is_some_and(|expired| expired <= time)
    }
}

pub fn expired_at(pod: &Pod) -> Option<SystemTime> {
    match &pod.presence {
        ApiPresence::Listed(api) => api.deadline,
        ApiPresence::Absent { since, grace, .. } => {
            (pod.origin == Origin::Api).then(|| *since + *grace)
        }
        ApiPresence::Unknown | ApiPresence::Mirrored => None,
    }
}

/// What a path of any namespace is called on the host.
pub fn on_host(path: &Path) -> std::path::PathBuf {
    Path::new("/").join(path.strip_prefix("/host").unwrap_or(path))
}

pub fn is_in_pod_dirs(node: &Snapshot, pod: &Pod, path: &Path) -> bool {
    let path = on_host(path);
    let is_parked = pod
        .parked
        .iter()
        .any(|parked| path.starts_with(parked.path(&node.layout)));
    is_parked || path.starts_with(node.layout.pod(&pod.id.uid))
}
