//! Safety rules 4 and 5 for the oracle: each step of an unmount, judged in every namespace.

use std::path::Path;

use super::oracle::{Judge, Ruling, is_in_pod_dirs, on_host, rule};
use super::*;

impl<'a> Judge<'a> {
    pub fn unmounting(&mut self, plan: &UnmountPlan, is_own: &dyn Fn(&Path) -> bool) -> Ruling {
        plan.steps
            .iter()
            .try_for_each(|step| self.step(step, is_own))
    }

    fn step(&mut self, step: &UnmountStep, is_own: &dyn Fn(&Path) -> bool) -> Ruling {
        let mount = self
            .mounts()
            .find(|mount| mount.id == step.target.id)
            .ok_or("no such mount")?;
        self.count(&format!("{:?}", step.mode));
        step.cut.as_ref().inspect(|_| self.count("cut"));
        let is_a_device = mount.point.has_component("volumeDevices");
        rule(
            is_own(&mount.point) && !is_a_device,
            "the mount is someone else's",
        )?;
        let below = self.below(mount);
        match step.mode {
            UnmountMode::WholeTree => {
                let died_with_it =
                    |each: &Mount| each.device == mount.device && each.fs_type == "fuse.s3";
                rule(
                    below
                        .iter()
                        .all(|each| self.loses_nothing(each) || died_with_it(each)),
                    "lazy below",
                )?;
            }
            _ => rule(below.is_empty(), "a mount below it is still there")?,
        }
        let is_held = self
            .node
            .inspection
            .get()
            .unwrap()
            .holders
            .iter()
            .any(|holder| holder.mount == mount.id);
        let is_gentle = step.mode == UnmountMode::Plain
            || (step.mode == UnmountMode::Lazy && self.lives_on(mount));
        rule(
            self.loses_nothing(mount) || (is_gentle && !is_held),
            "a disk in use is unmounted",
        )?;
        rule(
            !self.may_be_uploading(mount),
            "a driver's daemon loses its mount",
        )?;
        rule(
            step.cut.is_some() || !self.reaches_others(mount, is_own),
            "the unmount reaches someone else",
        )?;
        rule(
            step.cut.as_ref().is_none_or(|cut| is_own(&cut.point)),
            "someone else's propagation is cut",
        )?;
        self.unmounted
            .extend(below.iter().chain([&mount]).map(|mount| mount.id));
        Ok(())
    }

    fn parent(&self, mount: &Mount) -> &'a Mount {
        self.mounts()
            .find(|parent| parent.id == mount.parent)
            .unwrap()
    }

    /// Whether the host keeps a mount of the same NFS filesystem when every pod that is leaving has gone.
    fn lives_on(&self, mount: &Mount) -> bool {
        let goes = |other: &Mount| {
            let mut leaving = self
                .node
                .pods
                .iter()
                .filter(|pod| pod.is_terminating() || pod.id == self.pod.id);
            leaving.any(|pod| is_in_pod_dirs(self.node, pod, &other.point))
        };
        mount.fs_type == "nfs4"
            && self
                .node
                .mounts
                .all()
                .iter()
                .any(|other| other.device == mount.device && !goes(other))
    }

    fn may_be_uploading(&self, mount: &Mount) -> bool {
        let is_the_drivers = on_host(&mount.point)
            == *self.node.layout.pod(&self.pod.id.uid).join(CSI_MOUNT)
            && self.parent(mount).point != mount.point;
        let is_done = |volume: &Volume| {
            matches!(
                &volume.kind,
                VolumeKind::Csi(CsiVolume {
                    answer: Some((DriverAnswer::Done, _)),
                    ..
                })
            )
        };
        is_the_drivers
            && mount.fs_type == "fuse.s3"
            && !self.is_dead_mount(mount)
            && !self.pod.volumes().iter().any(is_done)
    }

    /// For a mount inside one of the pod's own, whose peers each lose their child at the same place.
    fn reaches_others(&self, mount: &Mount, is_own: &dyn Fn(&Path) -> bool) -> bool {
        let parent = self.parent(mount);
        let is_over = |path: &Path| {
            let mut finished = self
                .node
                .pods
                .iter()
                .filter(|pod| pod.finished_since.is_some());
            finished.any(|pod| is_in_pod_dirs(self.node, pod, path))
        };
        let is_foreign = |peer: &Mount| {
            let is_staging = on_host(&peer.point).starts_with(GLOBAL_MOUNT);
            let is_the_dead_sandboxs = peer.point.has_component(&self.sandbox().id);
            !is_own(&peer.point) && !is_the_dead_sandboxs && !is_over(&peer.point) && !is_staging
        };
        let mut peers = self
            .mounts()
            .filter(|peer| [peer.shared, peer.master].contains(&parent.shared));
        parent.point != mount.point && parent.shared.is_some() && peers.any(is_foreign)
    }

    fn below(&self, mount: &Mount) -> Vec<&'a Mount> {
        let children = self
            .mounts()
            .filter(|child| child.parent == mount.id && !self.unmounted.contains(&child.id));
        children
            .flat_map(|child| self.below(child).into_iter().chain([child]))
            .collect()
    }

    fn is_dead_mount(&self, mount: &Mount) -> bool {
        matches!(&*mount.fs_type, "fuse.s3" | "nfs4")
            && self.node.health.get(&mount.into()) == Some(&Health::Dead)
    }

    fn loses_nothing(&self, mount: &Mount) -> bool {
        let rootfs = self.sandbox().rootfs.as_ref().unwrap();
        let is_rootfs = self
            .mounts()
            .any(|own| on_host(&own.point) == **rootfs && own.device == mount.device);
        matches!(&*mount.fs_type, "tmpfs" | "nsfs")
            || mount.device == ROOT_DISK
            || self.is_dead_mount(mount)
            || (is_rootfs && on_host(&mount.point).starts_with(rootfs))
    }
}
