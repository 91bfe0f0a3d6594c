//! A mount namespace's table, as a tree.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::NodePath;

/// Unique across namespaces while the mount lasts; the kernel reuses it afterwards.
pub type MountId = u32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Device(pub u32, pub u32);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[display("{fs_type} mount at {point}")]
pub struct Mount {
    pub id: MountId,
    pub parent: MountId,
    pub device: Device,
    /// The folder of the filesystem that shows at `point`.
    pub root: NodePath,
    pub point: NodePath,
    pub fs_type: String,
    /// The peer group that it sends to and receives from.
    pub shared: Option<u32>,
    /// The peer group that it only receives from.
    pub master: Option<u32>,
}

impl Mount {
    pub fn is_fuse(&self) -> bool {
        self.fs_type.starts_with("fuse") && self.fs_type != "fusectl"
    }

    pub fn is_nfs(&self) -> bool {
        matches!(self.fs_type.as_str(), "nfs" | "nfs4")
    }

    /// The kernel itself is the client of its server.
    pub fn is_network(&self) -> bool {
        self.is_nfs()
            || matches!(
                self.fs_type.as_str(),
                "cifs" | "smb3" | "ceph" | "9p" | "lustre" | "virtiofs"
            )
    }

    /// Served by a daemon or a server, which can die or hang.
    pub fn is_remote(&self) -> bool {
        self.is_fuse() || self.is_network()
    }

    /// What could be the UID of a pod among whose volumes it lies, under whatever name the kubelet's root has there.
    pub fn pod_uids(&self) -> impl Iterator<Item = &str> {
        let is_volumes = |dir: &&Path| {
            ["volumes", "volume-subpaths", "volumeDevices"]
                .iter()
                .any(|it| dir.ends_with(it))
        };
        self.point
            .ancestors()
            .filter(is_volumes)
            .filter_map(|volumes| volumes.parent()?.file_name()?.to_str())
    }

    /// The kinds that the kubelet unmounts from a scratch volume before it deletes the folder.
    pub fn is_memory_volume(&self) -> bool {
        matches!(self.fs_type.as_str(), "tmpfs" | "hugetlbfs")
    }

    /// No disk or server lies behind it.
    pub fn is_virtual(&self) -> bool {
        const KERNEL: &str = "ramfs nsfs proc sysfs devpts devtmpfs mqueue cgroup cgroup2 bpf debugfs tracefs securityfs fusectl";
        self.is_memory_volume() || KERNEL.split(' ').any(|kind| kind == self.fs_type)
    }

    /// Whether it shows the same folder as `whole`, or one below that.
    pub fn shows_part_of(&self, whole: &Mount) -> bool {
        self.device == whole.device && self.root.starts_with(&whole.root)
    }

    pub fn receives_from(&self, groups: &HashSet<u32>) -> bool {
        [self.shared, self.master]
            .iter()
            .flatten()
            .any(|group| groups.contains(group))
    }

    /// Where `path`, at or below this mount's point, lies within its filesystem.
    pub fn inner_path(&self, path: &Path) -> Option<NodePath> {
        Some(self.root.join(path.strip_prefix(&self.point).ok()?))
    }

    /// Where a path within the filesystem shows through this mount, if it does.
    pub fn outer_path(&self, inner: &Path) -> Option<NodePath> {
        Some(self.point.join(inner.strip_prefix(&self.root).ok()?))
    }
}

/// These peer groups, and every one among `all` that an unmount in them reaches.
pub fn with_their_slaves(mut groups: HashSet<u32>, all: &[&Mount]) -> HashSet<u32> {
    loop {
        let reached: Vec<_> = all
            .iter()
            .filter(|mount| mount.receives_from(&groups))
            .collect();
        let known = groups.len();
        groups.extend(reached.iter().filter_map(|mount| mount.shared));
        if groups.len() == known {
            return groups;
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Vec<Mount>", into = "Vec<Mount>")]
pub struct MountTable {
    /// In the kernel's order, which is oldest first.
    mounts: Vec<Mount>,
    by_id: HashMap<MountId, usize>,
    by_point: Vec<usize>,
    by_parent: Vec<usize>,
}

impl From<Vec<Mount>> for MountTable {
    fn from(mounts: Vec<Mount>) -> Self {
        let mut by_point: Vec<_> = (0..mounts.len()).collect();
        by_point.sort_by_key(|index| mounts[*index].point.bytes());
        let mut by_parent = by_point.clone();
        by_parent.sort_by_key(|index| mounts[*index].parent);
        let by_id = mounts
            .iter()
            .enumerate()
            .map(|(index, mount)| (mount.id, index))
            .collect();
        Self {
            mounts,
            by_id,
            by_point,
            by_parent,
        }
    }
}

impl From<MountTable> for Vec<Mount> {
    fn from(table: MountTable) -> Self {
        table.mounts
    }
}

impl MountTable {
    pub fn all(&self) -> &[Mount] {
        &self.mounts
    }

    pub fn get(&self, id: MountId) -> Option<&Mount> {
        self.by_id.get(&id).map(|index| &self.mounts[*index])
    }

    pub fn parent(&self, mount: &Mount) -> Option<&Mount> {
        self.get(mount.parent)
            .filter(|parent| parent.id != mount.id)
    }

    pub fn is_older(&self, mount: &Mount, other: &Mount) -> bool {
        self.by_id.get(&mount.id) < self.by_id.get(&other.id)
    }

    /// Sorted by path, so a mount comes before any sibling that it covers.
    pub fn children(&self, id: MountId) -> impl DoubleEndedIterator<Item = &Mount> {
        let start = self
            .by_parent
            .partition_point(|index| self.mounts[*index].parent < id);
        let end = self
            .by_parent
            .partition_point(|index| self.mounts[*index].parent <= id);
        self.by_parent[start..end]
            .iter()
            .map(|index| &self.mounts[*index])
            .filter(move |child| child.id != id)
    }

    pub fn has_children(&self, mount: &Mount) -> bool {
        self.children(mount.id).next().is_some()
    }

    pub fn at(&self, point: &Path) -> impl Iterator<Item = &Mount> + use<'_> {
        let point = point.as_os_str().as_encoded_bytes().to_vec();
        self.starting_at(&point)
            .take_while(move |mount| mount.point.bytes() == point)
    }

    pub fn is_mount_point(&self, path: &Path) -> bool {
        self.at(path).next().is_some()
    }

    pub fn has_any_within(&self, dir: &Path) -> bool {
        self.within(dir).next().is_some()
    }

    /// The mounts at or below `dir`, sorted by path.
    pub fn within(&self, dir: &Path) -> impl Iterator<Item = &Mount> + use<'_> {
        let prefix = [dir.as_os_str().as_encoded_bytes(), b"/"].concat();
        self.at(dir).chain(
            self.starting_at(&prefix)
                .take_while(move |mount| mount.point.bytes().starts_with(&prefix)),
        )
    }

    /// The mount that a look-up of `path` ends in.
    pub fn resolve(&self, path: &Path) -> Option<&Mount> {
        let mut current = self
            .at(Path::new("/"))
            .find(|mount| self.parent(mount).is_none())?;
        for point in path
            .ancestors()
            .collect::<Vec<_>>()
            .into_iter()
            .rev()
            .skip(1)
        {
            for _ in self.at(point) {
                match self.children_at(current, point).last() {
                    Some(child) => current = child,
                    None => break,
                }
            }
        }
        Some(current)
    }

    pub fn children_at(
        &self,
        parent: &Mount,
        point: &Path,
    ) -> impl Iterator<Item = &Mount> + use<'_> {
        let id = parent.id;
        let point = point.as_os_str().as_encoded_bytes().to_vec();
        let start = self.by_parent.partition_point(|index| {
            let mount = &self.mounts[*index];
            (mount.parent, mount.point.bytes()) < (id, &point)
        });
        (self.by_parent[start..]
            .iter()
            .map(|index| &self.mounts[*index]))
        .take_while(move |mount| mount.parent == id && mount.point.bytes() == point)
        .filter(move |mount| mount.id != id)
    }

    /// The lowest mount of each tree at or below `dir`. Copies under a covered ancestor of `dir` are left out: no
    /// path leads to them, and they go when their visible peer does.
    pub fn trees_within(&self, dir: &Path) -> Vec<&Mount> {
        let mut inside = self.within(dir).peekable();
        if inside.peek().is_none() {
            return Vec::new();
        }
        let ground = dir
            .parent()
            .and_then(|parent| self.resolve(parent))
            .map(|mount| mount.id);
        // In a chroot the table has no root to start from.
        let is_lowest = |mount: &Mount| {
            self.parent(mount)
                .is_none_or(|parent| !parent.point.starts_with(dir))
        };
        inside
            .filter(|mount| {
                ground.map_or_else(|| is_lowest(mount), |ground| mount.parent == ground)
            })
            .collect()
    }

    /// `base` and all that hangs from it, in an order in which each can be reached and unmounted.
    pub fn unmount_order<'a>(&'a self, base: &'a Mount) -> Vec<&'a Mount> {
        let mut order = Vec::new();
        let mut pending = vec![base];
        // The bound ends a cycle, which a table read while it changed could hold.
        while let Some(mount) = pending.pop().filter(|_| order.len() <= self.mounts.len()) {
            order.push(mount);
            pending.extend(self.children(mount.id));
        }
        order.reverse();
        order
    }

    /// Every mount of these trees.
    pub fn in_trees<'a>(&'a self, bases: impl IntoIterator<Item = &'a Mount>) -> Vec<&'a Mount> {
        bases
            .into_iter()
            .flat_map(|base| self.unmount_order(base))
            .collect()
    }

    fn starting_at(&self, point: &[u8]) -> impl Iterator<Item = &Mount> + use<'_> {
        let start = self
            .by_point
            .partition_point(|index| self.mounts[*index].point.bytes() < point);
        self.by_point[start..]
            .iter()
            .map(|index| &self.mounts[*index])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(mounts: &[(MountId, MountId, &str)]) -> MountTable {
        let mount = |(id, parent, point): &(_, _, &str)| Mount {
            id: *id,
            parent: *parent,
            point: point.into(),
            ..Mount::default()
        };
        mounts.iter().map(mount).collect::<Vec<_>>().into()
    }

    fn ids<'a>(mounts: impl IntoIterator<Item = &'a Mount>) -> Vec<MountId> {
        mounts.into_iter().map(|mount| mount.id).collect()
    }

    #[test]
    fn what_covers_goes_before_what_it_hides() {
        let table = table(&[
            (1, 0, "/"),
            (2, 1, "/v"),
            (3, 2, "/v/a/b"),
            (4, 2, "/v/a"),
            (5, 2, "/v"),
            (6, 5, "/v/c"),
        ]);
        assert_eq!(
            ids(table.unmount_order(table.get(2).unwrap())),
            [6, 5, 4, 3, 2]
        );
        assert_eq!(table.resolve(Path::new("/v/a/b")).unwrap().id, 5);
    }

    #[test]
    fn a_root_mounted_on_itself_shows_each_volume_once() {
        let table = table(&[
            (1, 0, "/"),
            (2, 1, "/k"),
            (3, 2, "/k/p/v"),
            (4, 1, "/k/p/v"),
            (5, 2, "/k/p-2/v"),
        ]);
        assert_eq!(ids(table.trees_within(Path::new("/k/p"))), [3]);
    }
}
