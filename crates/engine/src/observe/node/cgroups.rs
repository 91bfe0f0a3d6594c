//! Finds pods' cgroups by name, wherever the kubelet's driver and cgroup root put them.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};

use crate::kernel::{cgroup, process};
use planner::model::{Cgroup, Cgroups, Known, MountTable, Pod, Task};

/// How deep a pod's cgroup is looked for. Below a pod's own there is no limit.
const DEEPEST: usize = 6;

pub fn read(mounts: &MountTable, pods: &mut [&mut Pod]) {
    if pods.is_empty() {
        return;
    }
    let mut found = find(mounts, pods);
    for (index, pod) in pods.iter_mut().enumerate() {
        pod.cgroups = match &mut found {
            Ok(tops) => describe(pod, std::mem::take(&mut tops[index])).into(),
            Err(error) => Known::Failed(error.to_string()),
        };
    }
}

/// The topmost cgroups of each pod.
fn find(mounts: &MountTable, pods: &[&mut Pod]) -> io::Result<Vec<Vec<PathBuf>>> {
    let mut pending: Vec<_> = hierarchies(mounts)
        .into_iter()
        .map(|root| (root, 0))
        .collect();
    if pending.is_empty() {
        return Err(io::Error::other(
            "no cgroup hierarchy is mounted at /sys/fs/cgroup",
        ));
    }
    let mut owners = HashMap::new();
    for (index, pod) in pods.iter().enumerate() {
        owners.extend(
            pod.tasks
                .iter()
                .map(|task| &task.id)
                .chain([&pod.id.uid])
                .map(|name| (name.as_str(), index)),
        );
    }
    let mut found = vec![Vec::new(); pods.len()];
    while let Some((dir, depth)) = pending.pop() {
        for child in cgroup::children(&dir)? {
            let name = child.file_name().unwrap_or_default().to_string_lossy();
            let uids: Vec<_> = cgroup::pod_uids(&name).collect();
            // Without cgroups for each pod, a container's is named by its ID alone.
            let mut names = uids
                .iter()
                .map(String::as_str)
                .chain(name.split(['-', ':', '.']));
            let is_another_pods = uids
                .iter()
                .any(|uid| uid.len() >= 32 && !uid.contains("pod"));
            match names.find_map(|name| owners.get(name).copied()) {
                Some(owner) => found[owner].push(child),
                None if depth < DEEPEST && !is_another_pods => pending.push((child, depth + 1)),
                None => {}
            }
        }
    }
    Ok(found)
}

fn describe(pod: &Pod, mut pending: Vec<PathBuf>) -> io::Result<Cgroups> {
    // A task that blocks while it exits has left its cgroup's list already.
    let mut pids: BTreeSet<_> = pod.tasks.iter().filter_map(Task::pid).collect();
    let mut all = Vec::new();
    while let Some(dir) = pending.pop() {
        let members = cgroup::members(&dir)?;
        all.push(Cgroup {
            populated: !members.is_empty(),
            frozen: cgroup::is_frozen(&dir)?,
            path: (&dir).into(),
        });
        pids.extend(members);
        pending.extend(cgroup::children(&dir)?);
    }
    let processes = pids
        .into_iter()
        .filter_map(|pid| process::describe(pid).transpose())
        .collect::<io::Result<_>>()?;
    Ok(Cgroups { all, processes })
}

/// Every hierarchy that can freeze; and if v1 has no freezer, one that still lists the processes.
fn hierarchies(mounts: &MountTable) -> Vec<PathBuf> {
    let mounted = |path: &str, kind| {
        let path = Path::new("/sys/fs/cgroup")
            .join(path)
            .components()
            .collect::<PathBuf>();
        mounts
            .resolve(&path)
            .filter(|mount| mount.fs_type == kind && *mount.point == path)
            .map(|_| path)
    };
    let v1 = ["freezer", "pids", "systemd"]
        .into_iter()
        .find_map(|name| mounted(name, "cgroup"));
    v1.into_iter()
        .chain(
            ["", "unified"]
                .into_iter()
                .find_map(|name| mounted(name, "cgroup2")),
        )
        .collect()
}
