//! Which volumes would let the kubelet's recursive delete into a mount.

use std::collections::BTreeSet;

use super::{Layout, Mount, MountTable, NodePath, PathKind};

#[derive(Debug)]
pub struct Exposure<'a> {
    pub uid: &'a str,
    /// The folder to rename, below the pod's `volumes`. A mount point cannot be renamed, so for a mount on a
    /// volume's root it is the plugin's folder.
    pub folder: NodePath,
    /// The exposed ones in that folder, as `PLUGIN/NAME`.
    pub volumes: Vec<NodePath>,
    pub mounts: Vec<&'a Mount>,
}

/// The exposed volumes of one pod, or of all.
pub fn exposures<'a>(
    table: &'a MountTable,
    layout: &Layout,
    only: Option<&str>,
) -> Vec<Exposure<'a>> {
    // Found from the mounts' own paths, since `pods` or any folder on the way to a volume may be a mount too.
    let mut volumes = BTreeSet::<(&str, NodePath)>::new();
    for mount in table.within(&only.map_or_else(|| layout.pods.clone(), |uid| layout.pod(uid))) {
        let mut parts = mount
            .point
            .strip_prefix(&layout.pods)
            .unwrap_or(&mount.point)
            .iter();
        if let Some(uid) = parts.next().and_then(|uid| uid.to_str())
            && matches!(
                PathKind::of(parts.as_path()),
                PathKind::Scratch | PathKind::InScratch
            )
        {
            let volume: std::path::PathBuf = parts.skip(1).take(2).collect();
            volumes.insert((uid, volume.into()));
        }
    }
    let mut found = Vec::new();
    for (uid, volume) in volumes {
        let root = layout.pod(uid).join("volumes").join(&volume);
        let bases = table.trees_within(&root);
        if bases.is_empty() {
            continue;
        }
        // The kubelet unmounts this one itself, and stops if a mount below makes that fail.
        if let [only] = bases[..]
            && only.point == root
            && only.is_memory_volume()
            && table.children_at(only, &root).next().is_none()
        {
            continue;
        }
        let pinned = bases.iter().any(|base| base.point == root);
        let folder = volume
            .parent()
            .filter(|_| pinned)
            .map_or_else(|| volume.clone(), NodePath::from);
        found.push(Exposure {
            uid,
            folder,
            volumes: vec![volume],
            mounts: table.in_trees(bases),
        });
    }
    // A plugin's folder takes its volumes along.
    found.sort_by(|one, other| (one.uid, &one.folder).cmp(&(other.uid, &other.folder)));
    found.dedup_by(|inner, outer| {
        let is_inside = inner.uid == outer.uid && inner.folder.starts_with(&outer.folder);
        if is_inside {
            outer.volumes.append(&mut inner.volumes);
            outer.mounts.append(&mut inner.mounts);
        }
        is_inside
    });
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exposed(mounts: &[(u32, &str, &str)]) -> Vec<String> {
        let root = Mount {
            id: 1,
            point: "/".into(),
            ..Mount::default()
        };
        let mounts = mounts
            .iter()
            .zip(2..)
            .map(|((parent, path, fs_type), id)| Mount {
                id,
                parent: *parent,
                point: format!("/k/pods/u/volumes/kubernetes.io~{path}").into(),
                fs_type: (*fs_type).into(),
                ..Mount::default()
            });
        let table = [root].into_iter().chain(mounts).collect::<Vec<_>>().into();
        exposures(&table, &Layout::at("/k"), None)
            .iter()
            .map(|found| found.folder.to_string())
            .collect()
    }

    #[test]
    fn what_the_kubelet_unmounts_itself_is_not_exposed() {
        let usual = [
            (1, "secret/s", "tmpfs"),
            (2, "secret/s/in", "ext4"),
            (1, "csi/pv/mount", "ext4"),
        ];
        assert_eq!(exposed(&usual), [""; 0]);
    }

    #[test]
    fn a_mount_on_the_way_to_the_volume_hides_nothing() {
        let volume = "/k/pods/u/volumes/kubernetes.io~empty-dir/v";
        for ground in std::path::Path::new(volume).ancestors().skip(1).take(5) {
            let mount = |id, point: NodePath| Mount {
                id,
                parent: id - 1,
                point,
                ..Mount::default()
            };
            let table = vec![
                mount(1, "/".into()),
                mount(2, ground.into()),
                mount(3, format!("{volume}/in").into()),
            ];
            for only in [None, Some("u")] {
                assert_eq!(
                    exposures(&table.clone().into(), &Layout::at("/k"), only).len(),
                    1,
                    "{ground:?}"
                );
            }
        }
    }

    #[test]
    fn a_mount_inside_moves_with_its_volume() {
        assert_eq!(
            exposed(&[(1, "configmap/c/in", "tmpfs")]),
            ["kubernetes.io~configmap/c"]
        );
    }

    #[test]
    fn a_mount_on_the_root_moves_with_the_plugins_folder() {
        let plugin = ["kubernetes.io~empty-dir"];
        assert_eq!(
            exposed(&[(1, "empty-dir/a/in", "ext4"), (1, "empty-dir/b", "ext4")]),
            plugin
        );
        assert_eq!(
            exposed(&[(1, "empty-dir/a", "tmpfs"), (2, "empty-dir/a", "tmpfs")]),
            plugin
        );
        assert_eq!(
            exposed(&[
                (1, "empty-dir/a/hidden", "ext4"),
                (1, "empty-dir/a", "tmpfs")
            ]),
            plugin
        );
    }
}
