//! The other mount namespaces, cut down to what concerns the inspected pods.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;

use super::Request;
use crate::kernel::process::{self, Stat};
use crate::kernel::{cgroup, mountinfo, worker};
use planner::model::{
    Inspection, Mount, MountTable, Namespace, PodRef, Process, with_their_slaves,
};

pub struct Processes<'a> {
    /// Oldest first.
    pub all: Vec<Member>,
    request: &'a Request,
}

pub struct Member {
    pub process: Process,
    /// The thread through which `/proc` shows its files.
    pub thread: Process,
    /// Its mount namespace.
    pub namespace: u64,
}

impl<'a> Processes<'a> {
    pub fn read(request: &'a Request) -> io::Result<Self> {
        let mut all = Vec::new();
        for (
            _,
            Stat {
                process,
                is_kernel_thread,
                ..
            },
        ) in process::each(process::stat)?
        {
            if !is_kernel_thread && process.command.as_bytes() != worker::NAME.to_bytes() {
                let thread = process::live_thread(&process)?;
                let namespace = process::namespace(thread.pid, "mnt")?;
                all.extend(namespace.map(|namespace| Member {
                    process,
                    thread,
                    namespace,
                }));
            }
        }
        all.sort_by_key(|member| (member.process.started, member.process.pid));
        Ok(Self { all, request })
    }

    /// The UID of its pod.
    pub fn pod_of(&self, pid: i32) -> io::Result<Option<String>> {
        if let Some(uid) = self.request.members.get(&pid) {
            return Ok(Some(uid.clone()));
        }
        let cgroups = process::cgroups(pid)?.unwrap_or_default();
        Ok(cgroups
            .split(['/', '\n'])
            .flat_map(cgroup::pod_uids)
            .find(|uid| self.request.all_uids.contains(uid)))
    }
}

pub fn survey(
    request: &Request,
    own: &MountTable,
    processes: &Processes,
) -> io::Result<Inspection> {
    let own_inode = process::own_namespace("mnt")?;
    let mut others = BTreeMap::new();
    let mut kubelet = None;
    for &Member {
        ref process,
        ref thread,
        namespace: inode,
    } in &processes.all
    {
        if inode != own_inode
            && !others.contains_key(&inode)
            && let Some(mounts) = mountinfo::of(thread.pid)?
        {
            let pod = processes.pod_of(process.pid)?.map(PodRef::unnamed);
            others.insert(
                inode,
                Namespace {
                    inode,
                    process: thread.clone(),
                    pod,
                    mounts,
                },
            );
        }
        if kubelet.is_none()
            && process.command == "kubelet"
            && processes.pod_of(process.pid)?.is_none()
        {
            kubelet = Some(inode);
        }
    }

    let owners: HashMap<_, _> = (request.subjects.iter())
        .flat_map(|subject| {
            subject
                .names
                .iter()
                .map(|name| (name.as_bytes(), &subject.uid))
        })
        .collect();
    let owner = |mount: &Mount| {
        mount
            .point
            .iter()
            .find_map(|part| owners.get(part.as_encoded_bytes()).copied())
    };
    let is_subject = |namespace: &Namespace| {
        namespace
            .pod
            .as_ref()
            .is_some_and(|uid| owners.contains_key(uid.uid.as_bytes()))
    };
    let on_host = request
        .subjects
        .iter()
        .flat_map(|subject| &subject.mounts)
        .filter_map(|id| own.get(*id));
    let elsewhere = others.values().flat_map(|namespace| {
        let is_subject = is_subject(namespace);
        namespace
            .mounts
            .all()
            .iter()
            .filter(move |mount| (is_subject && mount.is_remote()) || owner(mount).is_some())
    });
    let theirs: Vec<_> = on_host.chain(elsewhere).collect();
    let connections: HashSet<_> = theirs
        .iter()
        .filter(|mount| mount.is_remote())
        .map(|mount| mount.device)
        .collect();
    let all = own
        .all()
        .iter()
        .chain(others.values().flat_map(|namespace| namespace.mounts.all()));
    let groups = with_their_slaves(
        theirs.iter().filter_map(|mount| mount.shared).collect(),
        &all.collect::<Vec<_>>(),
    );

    let kubelet_sees =
        kubelet
            .and_then(|inode| others.get(&inode))
            .map(|Namespace { mounts, .. }| {
                let copies = mounts.all().iter().filter(|mount| owner(mount).is_some());
                copies
                    .filter(|copy| mounts.resolve(&copy.point) == Some(copy))
                    .map(|copy| copy.id)
                    .collect()
            });
    let mut inspection = Inspection {
        kubelet_sees,
        ..Inspection::default()
    };
    for namespace in others.into_values() {
        let concerned = (namespace.mounts.all().iter()).filter(|mount| {
            mount.receives_from(&groups)
                || connections.contains(&mount.device)
                || owner(mount).is_some()
        });
        let kept: HashSet<_> = concerned
            .flat_map(|mount| [mount.id, mount.parent])
            .collect();
        let mounts: Vec<_> = namespace
            .mounts
            .all()
            .iter()
            .filter(|mount| kept.contains(&mount.id))
            .cloned()
            .collect();
        for (uid, id) in mounts
            .iter()
            .filter_map(|mount| Some((owner(mount)?, mount.id)))
        {
            inspection
                .copies
                .entry(uid.clone())
                .or_default()
                .push((inspection.namespaces.len(), id));
        }
        if !mounts.is_empty() {
            inspection.namespaces.push(Namespace {
                mounts: mounts.into(),
                ..namespace
            });
        }
    }
    Ok(inspection)
}
