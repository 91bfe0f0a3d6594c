//! The safety rules, stated anew from the raw facts and without the planner's own checks, over arbitrary nodes.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use super::*;

const NODES: u64 = 10_000;

#[test]
fn no_plan_breaks_a_safety_rule() {
    let mut seen = BTreeMap::<String, usize>::new();
    for seed in 0..NODES {
        let node = arbitrary::node(seed);
        let findings = node.plan();
        for pod in &node.0.pods {
            let mut judge = Judge { node: &node.0, pod, unmounted: HashSet::new(), seen: &mut seen };
            let own: Vec<_> = findings.iter().filter(|finding| finding.pod.as_ref() == Some(&pod.id)).collect();
            if let Err(breach) = judge.plan(&own) {
                panic!("seed {seed}: {breach}\n{pod:#?}\n{:#?}\n{own:#?}", node.0.mounts.all());
            }
        }
    }
    // A planner that did nothing would break no rule.
    let expected = "Park PutBack UnmountVolume UnmountRootfs RemoveNetns Quarantine HandBack Release Prune Thaw Kill \
                    Abort Plain Lazy WholeTree cut";
    for kind in expected.split(' ') {
        assert!(seen.get(kind) >= Some(&10), "too few plans have {kind}: {seen:?}");
    }
}

type Ruling = Result<(), &'static str>;

fn rule(holds: bool, breach: &'static str) -> Ruling {
    if holds { Ok(()) } else { Err(breach) }
}

struct Judge<'a> {
    node: &'a Snapshot,
    pod: &'a Pod,
    unmounted: HashSet<MountId>,
    seen: &'a mut BTreeMap<String, usize>,
}

impl<'a> Judge<'a> {
    fn plan(&mut self, findings: &[&Finding]) -> Ruling {
        for (finding, action) in findings.iter().filter_map(|finding| Some((finding, finding.action()?))) {
            self.count(format!("{action:?}").split('(').next().unwrap());
            self.action(action)?;
            if finding.verdict == Verdict::Due {
                self.policy(action)?;
            }
        }
        let mut actions = findings.iter().filter_map(|finding| finding.action());
        let is_exposed = |mount: &Mount| {
            let volume = self.node.layout.pod(&self.pod.id.uid).join(EMPTY_DIR);
            mount.parent == 1 && mount.point.starts_with(&volume) && (mount.point != volume || mount.fs_type != "tmpfs")
        };
        let must_park = self.is_finished() && self.mounts().any(is_exposed);
        rule(!must_park || matches!(actions.next(), Some(Action::Park(..))), "an exposed mount is not parked first")
    }

    fn count(&mut self, kind: &str) {
        *self.seen.entry(kind.into()).or_default() += 1;
    }

    fn policy(&self, action: &Action) -> Ruling {
        let (mode, patience) = (self.node.policy.mode, self.node.policy.patience);
        match action {
            Action::PutBack(_) => Ok(()),
            _ if mode == Mode::Observe => Err("observe mode changes something"),
            Action::Park(..) => Ok(()),
            _ if self.pod.opted_out => Err("the pod has opted out"),
            Action::Kill(..) | Action::Abort(..) => {
                rule(mode == Mode::Force && self.is_doomed_by(now() - patience), "forced too soon, or unasked")
            }
            _ => Ok(()),
        }
    }

    fn action(&mut self, action: &Action) -> Ruling {
        let folder = self.node.layout.pod(&self.pod.id.uid);
        let is_bare = |path: &Path| !self.mounts().any(|mount| mount.point.starts_with(path));
        match action {
            Action::Park(..) => rule(self.is_finished() || self.is_dropped(), "a live pod is parked"),
            Action::PutBack(_) => rule(self.sandbox().state == TaskState::Running, "put back with no sandbox"),
            Action::UnmountVolume(_, plan) => {
                rule(self.is_finished(), "a live pod's volume is unmounted")?;
                let (node, pod) = (self.node, self.pod);
                plan.steps.iter().try_for_each(|step| self.step(step, &|path| is_in_home(node, pod, path)))
            }
            Action::UnmountRootfs(_, plan) => {
                rule(self.is_dead(), "a live task's rootfs is unmounted")?;
                let rootfs = self.sandbox().rootfs.as_ref().unwrap();
                plan.steps.iter().try_for_each(|step| self.step(step, &|path| path.starts_with(rootfs)))
            }
            Action::RemoveNetns(..) => rule(self.is_dead() && self.sandbox().stop.succeeded, "removed before DEL"),
            Action::Quarantine(_, path) | Action::HandBack(_, path) => {
                rule(self.is_finished() && is_bare(&folder.join(path)), "moved while live or mounted")
            }
            Action::Release(_, parked) => {
                rule(self.is_finished() && is_bare(&parked.path(&self.node.layout)), "released while live or mounted")
            }
            Action::Prune(..) => rule(self.is_finished() && self.is_dropped() && is_bare(&folder), "pruned too soon"),
            Action::Thaw(..) | Action::Kill(..) => rule(self.is_doomed_by(now()), "the pod is not doomed"),
            Action::Abort(_, _, target) => {
                let mut users = self.mounts().filter(|mount| mount.device == target.device);
                let is_alone = users.all(|mount| is_in_home(self.node, self.pod, &mount.point));
                rule(self.is_doomed_by(now()) && is_alone, "an abort hurts another user")
            }
            _ => Err("nothing on this node calls for that action"),
        }
    }

    fn step(&mut self, step: &Step, is_own: &dyn Fn(&Path) -> bool) -> Ruling {
        let mount = self.mounts().find(|mount| mount.id == step.target.id).ok_or("no such mount")?;
        self.count(&format!("{:?}", step.manner));
        step.cut.as_ref().inspect(|_| self.count("cut"));
        rule(is_own(&mount.point) && !mount.point.has_component("volumeDevices"), "the mount is someone else's")?;
        let below = self.below(mount);
        match step.manner {
            Manner::WholeTree => {
                rule(below.iter().all(|each| self.loses_nothing(each) || each.device == mount.device), "lazy below")?;
            }
            _ => rule(below.is_empty(), "a mount below it is still there")?,
        }
        let is_held = self.node.inspection.holders.iter().any(|holder| holder.mount == mount.id);
        rule(self.loses_nothing(mount) || (step.manner == Manner::Plain && !is_held), "a disk in use is unmounted")?;
        rule(step.cut.is_some() || !self.reaches_others(mount, is_own), "the unmount reaches someone else")?;
        rule(step.cut.as_ref().is_none_or(|cut| is_own(&cut.point)), "someone else's propagation is cut")?;
        self.unmounted.extend(below.iter().chain([&mount]).map(|mount| mount.id));
        Ok(())
    }

    /// For a mount inside one of the pod's own, whose peers each lose their child at the same place.
    fn reaches_others(&self, mount: &Mount, is_own: &dyn Fn(&Path) -> bool) -> bool {
        let parent = self.mounts().find(|parent| parent.id == mount.parent).unwrap();
        let is_over = |path: &Path| {
            let mut finished = self.node.pods.iter().filter(|pod| pod.finished_since.is_some());
            finished.any(|pod| is_in_home(self.node, pod, path))
        };
        let is_foreign = |peer: &Mount| {
            let is_staging = peer.point.starts_with(GLOBAL_MOUNT);
            !is_own(&peer.point) && !is_over(&peer.point) && !is_staging
        };
        let mut peers = self.mounts().filter(|peer| [peer.shared, peer.master].contains(&parent.shared));
        parent.point != mount.point && parent.shared.is_some() && peers.any(is_foreign)
    }

    fn below(&self, mount: &Mount) -> Vec<&'a Mount> {
        let children = self.mounts().filter(|child| child.parent == mount.id && !self.unmounted.contains(&child.id));
        children.flat_map(|child| self.below(child).into_iter().chain([child])).collect()
    }

    fn loses_nothing(&self, mount: &Mount) -> bool {
        let health = self.node.health.get(&(mount.device, mount.root.clone()));
        let is_dead = matches!(&*mount.fs_type, "fuse.s3" | "nfs4") && health == Some(&Health::Dead);
        let rootfs = self.sandbox().rootfs.as_ref().unwrap();
        let is_rootfs = self.mounts().any(|own| own.point == *rootfs && own.device == mount.device);
        mount.fs_type == "tmpfs"
            || mount.device == ROOT_DISK
            || is_dead
            || (is_rootfs && mount.point.starts_with(rootfs))
    }

    fn mounts(&self) -> impl Iterator<Item = &'a Mount> + use<'a> {
        self.node.mounts.all().iter()
    }

    fn sandbox(&self) -> &'a Task {
        &self.pod.tasks[0]
    }

    fn is_empty(&self) -> bool {
        !self.pod.cgroups.as_ref().unwrap().all[0].populated && !matches!(self.sandbox().init, Init::Present(_))
    }

    fn is_dead(&self) -> bool {
        let Task { state, init, .. } = self.sandbox();
        self.is_empty() && *state != TaskState::Created && (*init == Init::Gone || *state == TaskState::Ended)
    }

    fn is_dropped(&self) -> bool {
        match self.pod.origin {
            Origin::Api => matches!(self.pod.standing, Standing::Absent { .. }),
            Origin::Static { manifest_gone } => manifest_gone && self.pod.standing != Standing::Unknown,
        }
    }

    fn is_finished(&self) -> bool {
        let is_over = match &self.pod.standing {
            Standing::Unknown => false,
            Standing::Listed(api) => api.terminal || api.deadline.is_some(),
            Standing::Mirrored => self.pod.teardown_begun,
            Standing::Absent { .. } => self.pod.teardown_begun || self.is_dropped(),
        };
        let has_ended = self.sandbox().state == TaskState::Created || self.is_dead();
        is_over && self.is_empty() && has_ended && !self.pod.starting && self.sandbox().state != TaskState::Running
    }

    fn is_doomed_by(&self, time: SystemTime) -> bool {
        match &self.pod.standing {
            Standing::Listed(api) => api.deadline.is_some_and(|deadline| deadline <= time),
            Standing::Absent { since, grace, .. } => self.pod.origin == Origin::Api && *since + *grace <= time,
            Standing::Unknown | Standing::Mirrored => false,
        }
    }
}

fn is_in_home(node: &Snapshot, pod: &Pod, path: &Path) -> bool {
    let is_parked = pod.parked.iter().any(|parked| path.starts_with(parked.path(&node.layout)));
    is_parked || path.starts_with(node.layout.pod(&pod.id.uid))
}
