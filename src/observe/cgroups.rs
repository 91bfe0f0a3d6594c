//! Finds pods' cgroups by name, wherever the kubelet's driver and cgroup root put them.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use crate::kernel::{cgroup, process};
use crate::model::{Cgroup, Cgroups, Init, MountTable, Pod};

/// How deep a pod's cgroup is looked for. Below a pod's own there is no limit.
const DEEPEST: usize = 6;

/// Leaves `cgroups` unset if no hierarchy is mounted, since nothing is proven then.
pub fn read(mounts: &MountTable, pods: &mut [&mut Pod]) {
    let roots = hierarchies(mounts);
    if roots.is_empty() || pods.is_empty() {
        return;
    }
    let mut owners = HashMap::new();
    for (index, pod) in pods.iter().enumerate() {
        owners.extend(pod.tasks.iter().map(|task| &task.id).chain([&pod.id.uid]).map(|name| (name.clone(), index)));
    }
    let mut found = vec![(Vec::new(), BTreeSet::new()); pods.len()];
    let mut pending: Vec<_> = roots.into_iter().map(|root| (root, 0, None::<usize>)).collect();
    while let Some((dir, depth, owner)) = pending.pop() {
        if let Some((cgroups, pids)) = owner.map(|owner| &mut found[owner]) {
            let members = cgroup::members(&dir);
            cgroups.push(Cgroup {
                populated: !members.is_empty(),
                frozen: cgroup::is_frozen(&dir),
                path: (&dir).into(),
            });
            pids.extend(members);
        }
        for child in subfolders(&dir) {
            let name = child.file_name().unwrap_or_default().to_string_lossy();
            let uids: Vec<_> = cgroup::pod_uids(&name).collect();
            // Without cgroups for each pod, a container's is named by its ID alone.
            let names = uids.iter().map(String::as_str).chain(name.split(['-', ':', '.']));
            let owner = owner.or_else(|| names.filter_map(|name| owners.get(name)).next().copied());
            let is_another_pods = uids.iter().any(|uid| uid.len() >= 32 && !uid.contains("pod"));
            if owner.is_some() || (depth < DEEPEST && !is_another_pods) {
                pending.push((child, depth + 1, owner));
            }
        }
    }
    for (pod, (all, mut pids)) in pods.iter_mut().zip(found) {
        // A task that blocks while it exits has left its cgroup's list already.
        pids.extend(
            pod.tasks.iter().filter_map(|task| if let Init::Present(pid) = task.init { Some(pid) } else { None }),
        );
        pod.cgroups = Some(Cgroups { all, processes: pids.into_iter().filter_map(process::describe).collect() });
    }
}

/// Every hierarchy that can freeze; and if v1 has no freezer, one that still lists the processes.
fn hierarchies(mounts: &MountTable) -> Vec<PathBuf> {
    let mounted = |path: &str, kind| {
        let path = Path::new("/sys/fs/cgroup").join(path).components().collect::<PathBuf>();
        mounts.resolve(&path).filter(|mount| mount.fs_type == kind && *mount.point == path).map(|_| path)
    };
    let v1 = ["freezer", "pids", "systemd"].into_iter().find_map(|name| mounted(name, "cgroup"));
    v1.into_iter().chain(["", "unified"].into_iter().find_map(|name| mounted(name, "cgroup2"))).collect()
}

fn subfolders(dir: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path())
}
