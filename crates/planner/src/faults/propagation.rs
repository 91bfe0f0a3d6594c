//! Works out which other mounts an unmount would take along through mount propagation, and whether that can be
//! prevented.

use std::collections::HashMap;
use std::path::Path;

use crate::model::{Inspected, Mount, MountTable, NodePath, with_their_slaves};

/// What must happen before a mount can go.
pub enum PropagationRisk {
    /// It reaches nobody else.
    Contained,
    /// Its parent must be made private.
    Cut,
    /// It would take someone else's mount at this path along, and it covers the parent that would have to be cut.
    Unavoidable(NodePath),
}

#[derive(derive_new::new)]
pub struct Propagation<'a> {
    seen: Inspected<'a>,
    is_own: &'a dyn Fn(&Path) -> bool,
    /// A persistent volume's copies in its own staging mount must go too, or the disk stays attached.
    persistent: bool,
    #[new(default)]
    receivers: HashMap<u32, Vec<(&'a MountTable, &'a Mount)>>,
}

impl<'a> Propagation<'a> {
    pub fn of(&mut self, mount: &Mount, parent: &Mount) -> PropagationRisk {
        let stacked = mount.point == parent.point;
        // A folder bound onto itself shows the same with or without the copies that this left elsewhere.
        let changes_nothing =
            stacked && (mount.device, &mount.root) == (parent.device, &parent.root);
        let (Some(group), Some(inner), false) = (
            parent.shared,
            parent.inner_path(&mount.point),
            changes_nothing,
        ) else {
            return PropagationRisk::Contained;
        };
        let seen = self.seen;
        let staging = self.seen.snapshot.layout.staging();
        let is_staging =
            |peer: &Mount| peer.point.starts_with(&staging) || peer.point.ends_with("globalmount");
        let mut foreign = (self
            .receivers
            .entry(group)
            .or_insert_with(|| receivers(seen, group))
            .iter())
        .filter(|(_, peer)| peer.id != parent.id && !(self.persistent && is_staging(peer)))
        .filter_map(|(table, peer)| Some((*table, *peer, peer.outer_path(&inner)?)))
        .filter(|(_, _, path)| !(self.is_own)(path));
        if !stacked {
            return foreign
                .next()
                .map_or(PropagationRisk::Contained, |_| PropagationRisk::Cut);
        }
        // A copy that is younger than the mount came from it, and is the pod's leftover just as much.
        let own = &seen.snapshot.mounts;
        let came_first = |(table, peer, path): &(&MountTable, &Mount, NodePath)| {
            table.children_at(peer, path).any(|copy| {
                own.get(mount.id).is_none()
                    || own
                        .get(copy.id)
                        .is_some_and(|copy| own.is_older(copy, mount))
            })
        };
        foreign
            .find(came_first)
            .map_or(PropagationRisk::Contained, |(_, _, path)| {
                PropagationRisk::Unavoidable(path)
            })
    }
}

/// The group's peers and slaves, and their slaves in turn.
fn receivers(seen: Inspected<'_>, group: u32) -> Vec<(&MountTable, &Mount)> {
    let all = || {
        seen.tables()
            .flat_map(|(_, table)| table.all().iter().map(move |mount| (table, mount)))
    };
    let groups = with_their_slaves(
        [group].into(),
        &Vec::from_iter(all().map(|(_, mount)| mount)),
    );
    all()
        .filter(|(_, mount)| mount.receives_from(&groups))
        .collect()
}
