//! Which volumes would let the kubelet's recursive delete into a mount.

use std::collections::BTreeMap;

use super::{Layout, Mount, MountTable, NodePath, Place};

#[derive(Debug)]
pub struct Exposure<'a> {
    pub uid: &'a str,
    /// The folder to rename, below the pod's `volumes`. A mount point cannot be renamed, so for a mount on a
    /// volume's root it is the plugin's folder.
    pub folder: NodePath,
    pub mounts: Vec<&'a Mount>,
}

/// The exposed volumes of one pod, or of all.
pub fn exposures<'a>(table: &'a MountTable, layout: &Layout, only: Option<&str>) -> Vec<Exposure<'a>> {
    let pods = layout.pods();
    let mut volumes = BTreeMap::<(&str, NodePath), Vec<&Mount>>::new();
    for base in table.trees_within(&only.map_or_else(|| pods.clone(), |uid| layout.pod(uid))) {
        let mut parts = base.point.strip_prefix(&pods).unwrap_or(&base.point).iter();
        if let Some(uid) = parts.next().and_then(|uid| uid.to_str())
            && matches!(Place::of(parts.as_path()), Place::Scratch | Place::InScratch)
        {
            let volume: std::path::PathBuf = parts.skip(1).take(2).collect();
            volumes.entry((uid, volume.into())).or_default().push(base);
        }
    }
    let mut folders = BTreeMap::<(&str, NodePath), Vec<&Mount>>::new();
    for ((uid, volume), bases) in volumes {
        let root = layout.pod(uid).join("volumes").join(&volume);
        // The kubelet unmounts this one itself, and stops if a mount below makes that fail.
        if let [only] = bases[..]
            && only.point == root
            && only.is_memory_volume()
            && table.children_at(only, &root).next().is_none()
        {
            continue;
        }
        let pinned = bases.iter().any(|base| base.point == root);
        let folder = volume.parent().filter(|_| pinned).map_or_else(|| volume.clone(), NodePath::from);
        let mounts = bases.iter().flat_map(|base| table.unmount_order(base));
        // A plugin's folder takes its volumes along.
        folders.entry((uid, folder)).or_default().extend(mounts);
    }
    let mut found: Vec<Exposure> = Vec::new();
    for ((uid, folder), mounts) in folders {
        match found.last_mut().filter(|outer| outer.uid == uid && folder.starts_with(&outer.folder)) {
            Some(outer) => outer.mounts.extend(mounts),
            None => found.push(Exposure { uid, folder, mounts }),
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exposed(mounts: &[(u32, &str, &str)]) -> Vec<String> {
        let root = Mount { id: 1, point: "/".into(), ..Mount::default() };
        let mounts = mounts.iter().zip(2..).map(|((parent, path, fs_type), id)| Mount {
            id,
            parent: *parent,
            point: format!("/k/pods/u/volumes/kubernetes.io~{path}").into(),
            fs_type: (*fs_type).into(),
            ..Mount::default()
        });
        let table = [root].into_iter().chain(mounts).collect::<Vec<_>>().into();
        exposures(&table, &Layout { root: "/k".into() }, None).iter().map(|found| found.folder.to_string()).collect()
    }

    #[test]
    fn what_the_kubelet_unmounts_itself_is_not_exposed() {
        let usual = [(1, "secret/s", "tmpfs"), (2, "secret/s/in", "ext4"), (1, "csi/pv/mount", "ext4")];
        assert_eq!(exposed(&usual), [""; 0]);
    }

    #[test]
    fn a_mount_inside_moves_with_its_volume() {
        assert_eq!(exposed(&[(1, "configmap/c/in", "tmpfs")]), ["kubernetes.io~configmap/c"]);
    }

    #[test]
    fn a_mount_on_the_root_moves_with_the_plugins_folder() {
        let plugin = ["kubernetes.io~empty-dir"];
        assert_eq!(exposed(&[(1, "empty-dir/a/in", "ext4"), (1, "empty-dir/b", "ext4")]), plugin);
        assert_eq!(exposed(&[(1, "empty-dir/a", "tmpfs"), (2, "empty-dir/a", "tmpfs")]), plugin);
        assert_eq!(exposed(&[(1, "empty-dir/a/hidden", "ext4"), (1, "empty-dir/a", "tmpfs")]), plugin);
    }
}
