//! Plans the unmount of one tree of mounts, so that no write is lost and no other pod's mount goes with it.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::propagation::{Propagation, PropagationRisk};
use super::{Fault, advice, driver};
use crate::model::{
    Cause, Finding, Health, Holder, Inspected, Mount, MountId, MountTable, Namespace, NamespaceRef,
    PathKind, Pod, PodRef, Snapshot, UnmountMode, UnmountPlan, UnmountStep,
};

pub struct Tree<'a> {
    seen: Inspected<'a>,
    snapshot: &'a Snapshot,
    pod: &'a Pod,
    namespace: Option<&'a Namespace>,
    pub base: &'a Mount,
    /// In the order of unmounting, so the base is last.
    pub mounts: Vec<&'a Mount>,
}

pub struct Plan {
    pub unmounts: UnmountPlan,
    /// The mounts that must stay, and why.
    pub obstacles: Vec<Finding>,
}

impl<'a> Tree<'a> {
    pub fn new(seen: Inspected<'a>, namespace: Option<&'a Namespace>, base: &'a Mount) -> Self {
        let Inspected { snapshot, pod, .. } = seen;
        let table = namespace.map_or(&snapshot.mounts, |namespace| &namespace.mounts);
        Self {
            seen,
            snapshot,
            pod,
            namespace,
            base,
            mounts: table.unmount_order(base),
        }
    }

    pub fn holders(&self) -> Vec<&'a Holder> {
        self.mounts
            .iter()
            .flat_map(|mount| self.seen.holders(mount))
            .collect()
    }

    /// `is_own` tells the paths whose mounts may go along with this tree's.
    pub fn plan(&self, is_own: &dyn Fn(&Path) -> bool) -> Plan {
        let place = self
            .pod
            .relative(&self.base.point)
            .map(|relative| PathKind::of(&relative));
        let persistent = place.is_some_and(|place| {
            !matches!(
                place,
                PathKind::Scratch | PathKind::InScratch | PathKind::Other
            )
        });
        let mut propagation = Propagation::new(self.seen, is_own, persistent);
        let unreachable = self.unreachable();
        let table = self.table();
        let mut steps = Vec::new();
        let mut obstacles = Vec::new();
        let mut pinned = HashSet::new();
        for &mount in &self.mounts {
            let parent = table
                .parent(mount)
                .filter(|parent| mount.id != self.base.id || is_own(&parent.point));
            let step = match unreachable.get(&mount.id) {
                _ if pinned.contains(&mount.id) => Err(None),
                Some(wall) => self.goes_with(mount, wall).map(|()| None),
                None => self.step(mount, parent, &mut propagation).map(Some),
            };
            match step {
                Ok(step) => steps.extend(step),
                Err(obstacle) => {
                    obstacles.extend(obstacle.map(|obstacle| *obstacle));
                    pinned.insert(mount.parent);
                }
            }
        }
        let namespace = self.namespace.map(NamespaceRef::from);
        Plan {
            unmounts: UnmountPlan { namespace, steps },
            obstacles,
        }
    }

    fn step(
        &self,
        mount: &Mount,
        parent: Option<&Mount>,
        propagation: &mut Propagation,
    ) -> Result<UnmountStep, Obstacle> {
        let health = self.snapshot.health(mount);
        let is_spare =
            health == Some(Health::Hung) && self.snapshot.lasting_mount(self.pod, mount).is_some();
        if mount.is_remote() && matches!(health, None | Some(Health::Hung)) && !is_spare {
            return Err(None);
        }
        let holders = self.seen.holders(mount);
        let hides_others = self.blocks_paths(mount)
            && self
                .table()
                .children(mount.id)
                .any(|child| child.point != mount.point);
        let mode = match self.loses_nothing(mount) {
            true if hides_others => UnmountMode::WholeTree,
            false
                if hides_others
                    && holders.is_empty()
                    && matches!(health, Some(Health::Failing(_))) =>
            {
                UnmountMode::WholeTree
            }
            true => UnmountMode::Lazy,
            // A call that waits for the server, such as the kubelet's for statistics, keeps it busy.
            false if holders.is_empty() && is_spare => UnmountMode::Lazy,
            false if holders.is_empty() => UnmountMode::Plain,
            false => {
                let failing =
                    driver::failure(self.snapshot, mount).map(|failure| format!("{failure}, but "));
                let fault = self.obstacle(
                    mount,
                    Cause::BusyMount,
                    &format!("{}is in use", failing.unwrap_or_default()),
                );
                let why =
                    "A lazy unmount could let its disk be detached under a writer, so it stays";
                return Err(stays(
                    fault
                        .held_by(&holders)
                        .by_hand(advice::let_go(why, &holders)),
                ));
            }
        };
        let cut = match parent.map(|parent| (parent, propagation.of(mount, parent))) {
            None | Some((_, PropagationRisk::Contained)) => None,
            Some((parent, PropagationRisk::Cut)) => Some(parent.into()),
            Some((_, PropagationRisk::Unavoidable(path))) => {
                let fault = self.obstacle(
                    mount,
                    Cause::StackedMount,
                    &format!("is a copy of the one at {path}"),
                );
                let fault = fault.vetoed_by(self.skipped_owner(&path));
                return Err(stays(fault.by_hand((
                    "Both would go, so it stays. Unmount that one when you can",
                    advice::on_path("umount", &path),
                ))));
            }
        };
        Ok(UnmountStep {
            target: mount.into(),
            cut,
            mode,
        })
    }

    /// A mount below a dead one can go only with it, and lazily.
    fn goes_with(&self, mount: &Mount, wall: &Mount) -> Result<(), Obstacle> {
        // A FUSE connection dies as a whole, while one stale folder of an NFS export says nothing of the others.
        let died_with_it = mount.is_fuse() && mount.device == wall.device;
        match self.snapshot.health(wall) {
            Some(Health::Dead) if self.loses_nothing(mount) || died_with_it => Ok(()),
            Some(Health::Failing(_))
                if self.loses_nothing(mount)
                    || (died_with_it && self.seen.holders(mount).is_empty()) =>
            {
                Ok(())
            }
            Some(Health::Dead | Health::Failing(_)) => {
                let fault = self.obstacle(
                    mount,
                    Cause::DeadMount,
                    &format!("lies below the dead mount {}", wall.point),
                );
                let advice = "It could only be detached lazily. Once nothing writes to it, detach the dead mount";
                let command = advice::on_path("umount --lazy", &wall.point)
                    .filter(|_| self.namespace.is_none());
                Err(stays(
                    fault
                        .held_by(&self.seen.holders(mount))
                        .by_hand((advice, command)),
                ))
            }
            _ => Err(None),
        }
    }

    /// The mounts that no path reaches, each with the dead or hung mount that is in the way.
    fn unreachable(&self) -> HashMap<MountId, &'a Mount> {
        let mut walls = HashMap::new();
        for mount in self.mounts.iter().rev().skip(1) {
            let parent = self.table().parent(mount);
            let here =
                parent.filter(|parent| self.blocks_paths(parent) && parent.point != mount.point);
            if let Some(wall) = walls.get(&mount.parent).copied().or(here) {
                walls.insert(mount.id, wall);
            }
        }
        walls
    }

    fn blocks_paths(&self, mount: &Mount) -> bool {
        mount.is_remote() && self.snapshot.health(mount) != Some(Health::Answers)
    }

    /// Safety rule 4: whether a lazy unmount is allowed.
    fn loses_nothing(&self, mount: &Mount) -> bool {
        let is_rootfs = |task: &crate::model::Task| {
            let named_alike = task
                .rootfs
                .as_ref()
                .is_some_and(|rootfs| rootfs.file_name() == self.base.point.file_name());
            let is_an_image = task
                .image_volumes
                .as_ref()
                .is_some_and(|folder| self.base.point.parent() == Some(folder));
            (named_alike && task.owns(&self.base.point)) || is_an_image
        };
        mount.is_virtual()
            || self.snapshot.health(mount) == Some(Health::Dead)
            || self.snapshot.is_host_filesystem(mount)
            || (mount.device == self.base.device && self.pod.tasks.iter().any(is_rootfs))
    }

    /// The skipped pod in whose folder or parked volume the path lies. The names of both begin with its UID.
    fn skipped_owner(&self, path: &Path) -> Option<&'a PodRef> {
        let uids: Vec<_> = path
            .iter()
            .filter_map(|part| part.to_str()?.split(',').next())
            .collect();
        self.snapshot
            .skipped_pods
            .iter()
            .find(|skipped| **skipped != self.pod.id && uids.contains(&&*skipped.uid))
    }

    fn obstacle(&self, mount: &Mount, cause: Cause, what: &str) -> Fault {
        let place = self
            .namespace
            .map(|namespace| format!(" in the mount namespace of {}", namespace.process));
        Fault::at(
            self.pod,
            cause,
            &mount.point,
            format!("The {mount}{} {what}", place.unwrap_or_default()),
        )
    }

    fn table(&self) -> &'a MountTable {
        self.namespace
            .map_or(&self.snapshot.mounts, |namespace| &namespace.mounts)
    }
}

/// A mount stays, with a finding unless another fault tells of it.
type Obstacle = Option<Box<Finding>>;

fn stays(finding: Finding) -> Obstacle {
    Some(Box::new(finding))
}
