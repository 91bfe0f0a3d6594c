//! The other mount namespaces, cut down to what concerns the inspected pods.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::Request;
use crate::kernel::{cgroup, mountinfo, process, worker};
use crate::model::{Inspection, Mount, MountTable, Namespace, Process};

pub struct Processes<'a> {
    /// Oldest first, each with its mount namespace.
    pub all: Vec<(Process, u64)>,
    request: &'a Request,
}

impl<'a> Processes<'a> {
    pub fn read(request: &'a Request) -> Self {
        let stats = process::all_pids().into_iter().filter_map(process::stat).filter(|stat| !stat.is_kernel_thread);
        let mut all: Vec<_> = (stats.map(|stat| stat.process))
            .filter(|process| process.command.as_bytes() != worker::NAME.to_bytes())
            .filter_map(|process| Some((process::namespace(process.pid, "mnt")?, process)))
            .map(|(namespace, process)| (process, namespace))
            .collect();
        all.sort_by_key(|(process, _)| (process.started, process.pid));
        Self { all, request }
    }

    /// The UID of its pod.
    pub fn pod_of(&self, pid: i32) -> Option<String> {
        let by_cgroup = || {
            let cgroups = process::cgroups(pid);
            cgroups.split(['/', '\n']).flat_map(cgroup::pod_uids).find(|uid| self.request.all_uids.contains(uid))
        };
        self.request.members.get(&pid).cloned().or_else(by_cgroup)
    }
}

pub fn survey(request: &Request, own: &MountTable, processes: &Processes) -> Inspection {
    let own_inode = process::namespace("self", "mnt");
    let mut others = BTreeMap::new();
    for (process, inode) in processes.all.iter().filter(|(_, inode)| Some(*inode) != own_inode) {
        if !others.contains_key(inode)
            && let Ok(mounts) = mountinfo::of(process.pid)
        {
            others.insert(
                *inode,
                Namespace { inode: *inode, process: process.clone(), pod: processes.pod_of(process.pid), mounts },
            );
        }
    }
    let kubelet = processes
        .all
        .iter()
        .find(|(process, _)| process.command == "kubelet" && processes.pod_of(process.pid).is_none());

    let owners: HashMap<_, _> = (request.subjects.iter())
        .flat_map(|subject| subject.names.iter().map(|name| (name.as_bytes(), &subject.uid)))
        .collect();
    let owner = |mount: &Mount| mount.point.iter().find_map(|part| owners.get(part.as_encoded_bytes()).copied());
    let is_subject =
        |namespace: &Namespace| namespace.pod.as_ref().is_some_and(|uid| owners.contains_key(uid.as_bytes()));
    let on_host = request.subjects.iter().flat_map(|subject| &subject.mounts).filter_map(|id| own.get(*id));
    let elsewhere = others.values().flat_map(|namespace| {
        let is_subject = is_subject(namespace);
        namespace.mounts.all().iter().filter(move |mount| (is_subject && mount.is_remote()) || owner(mount).is_some())
    });
    let theirs: Vec<_> = on_host.chain(elsewhere).collect();
    let connections: HashSet<_> = theirs.iter().filter(|mount| mount.is_remote()).map(|mount| mount.device).collect();
    let all = own.all().iter().chain(others.values().flat_map(|namespace| namespace.mounts.all()));
    let groups = with_their_slaves(theirs.iter().filter_map(|mount| mount.shared).collect(), &all.collect::<Vec<_>>());

    let kubelet_sees = kubelet.and_then(|(_, inode)| others.get(inode)).map(|Namespace { mounts, .. }| {
        let copies = mounts.all().iter().filter(|mount| owner(mount).is_some());
        copies.filter(|copy| mounts.resolve(&copy.point) == Some(copy)).map(|copy| copy.id).collect()
    });
    let mut inspection = Inspection { kubelet_sees, ..Inspection::default() };
    for namespace in others.into_values() {
        let receives =
            |mount: &Mount| [mount.shared, mount.master].iter().flatten().any(|group| groups.contains(group));
        let concerned = (namespace.mounts.all().iter())
            .filter(|mount| receives(mount) || connections.contains(&mount.device) || owner(mount).is_some());
        let kept: HashSet<_> = concerned.flat_map(|mount| [mount.id, mount.parent]).collect();
        let mounts: Vec<_> = namespace.mounts.all().iter().filter(|mount| kept.contains(&mount.id)).cloned().collect();
        for (uid, id) in mounts.iter().filter_map(|mount| Some((owner(mount)?, mount.id))) {
            inspection.copies.entry(uid.clone()).or_default().push((inspection.namespaces.len(), id));
        }
        if !mounts.is_empty() {
            inspection.namespaces.push(Namespace { mounts: mounts.into(), ..namespace });
        }
    }
    inspection
}

fn with_their_slaves(mut groups: HashSet<u32>, all: &[&Mount]) -> HashSet<u32> {
    loop {
        let slaves = all.iter().filter(|mount| mount.master.is_some_and(|master| groups.contains(&master)));
        let more: Vec<_> = slaves.filter_map(|mount| mount.shared).filter(|group| !groups.contains(group)).collect();
        if more.is_empty() {
            return groups;
        }
        groups.extend(more);
    }
}
