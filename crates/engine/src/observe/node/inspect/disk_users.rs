//! Who still uses a disk that no pod has: its other mounts and its open files, in every mount namespace.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use serde::{Deserialize, Serialize};

use super::namespaces::{Member, Processes};
use super::{Request, holders};
use crate::kernel::{mountinfo, process};
use planner::model::{Device, DiskUsers, Holder, Mount, MountTable, OtherMount, PodRef, Stranded};

#[derive(Debug, Serialize, Deserialize)]
pub struct DiskSearch {
    /// Each staging mount or bind of a device, as it was last seen.
    pub disks: Vec<(Mount, Stranded)>,
    pub all_uids: HashSet<String>,
}

pub fn find_disk_users(search: DiskSearch, reply: &mut dyn FnMut(Result<Vec<DiskUsers>, String>)) {
    reply(read(search).map_err(|error| error.to_string()));
}

fn read(DiskSearch { disks, all_uids }: DiskSearch) -> io::Result<Vec<DiskUsers>> {
    let request = Request {
        all_uids,
        ..Request::default()
    };
    let processes = Processes::read(&request)?;
    let own = mountinfo::own()?;
    let host = process::own_namespace("mnt")?;
    let mut others = BTreeMap::new();
    for member in processes.all.iter().filter(|it| it.namespace != host) {
        if !others.contains_key(&member.namespace)
            && let Some(table) = mountinfo::of(member.thread.pid)?
        {
            others.insert(member.namespace, (member, table));
        }
    }
    let others: Vec<_> = others.into_values().collect();
    let users = |(disk, state): &(Mount, Stranded)| users(disk, *state, &own, &others, &processes);
    disks.iter().map(users).collect()
}

fn users(
    disk: &Mount,
    state: Stranded,
    own: &MountTable,
    others: &[(&Member, MountTable)],
    processes: &Processes,
) -> io::Result<DiskUsers> {
    let elsewhere = others.iter().map(|(member, table)| (Some(*member), table));
    let all: Vec<_> = ([(None, own)].into_iter().chain(elsewhere))
        .flat_map(|(member, table)| table.all().iter().map(move |mount| (member, mount)))
        .filter(|(_, mount)| mount.shows_part_of(disk))
        .collect();
    // These go when the kubelet unstages it: under whatever name its root has, they end alike.
    let tail =
        |mount: &Mount| Vec::from_iter(mount.point.iter().rev().take(2).map(ToOwned::to_owned));
    let is_a_copy = |mount: &Mount| state != Stranded::Unstaged && tail(mount) == tail(disk);
    let mut ends = HashSet::new();
    let mut mounts = Vec::new();
    for (member, mount) in all.iter().filter(|_| state != Stranded::Mapped) {
        // Of a mount and its copies only the first is named, which is the host's if the host has it.
        if !is_a_copy(mount) && ends.insert(tail(mount)) {
            let pod = member.map_or(Ok(None), |it| processes.pod_of(it.process.pid))?;
            mounts.push(OtherMount {
                point: mount.point.clone(),
                process: member.map(|member| member.thread.clone()),
                pod: pod.map(PodRef::unnamed),
            });
        }
    }
    let held = all.iter().map(|(_, mount)| *mount);
    let held = held.filter(|mount| state != Stranded::Mapped || is_a_copy(mount));
    let mut holders = holders::find(&Vec::from_iter(held), own, processes)?;
    if holders.is_empty() && mounts.is_empty() && state == Stranded::Unstaged {
        holders = without_a_mount(disk, processes)?;
    }
    Ok(DiskUsers { mounts, holders })
}

/// After a lazy unmount no table has the mount, and only the device of a file tells whose it is.
fn without_a_mount(disk: &Mount, processes: &Processes) -> io::Result<Vec<Holder>> {
    let is_on_it = |link: &Path| {
        let file = statx(CWD, link, AtFlags::STATX_DONT_SYNC, StatxFlags::empty());
        file.is_ok_and(|file| Device(file.stx_dev_major, file.stx_dev_minor) == disk.device)
    };
    let mut holders = Vec::new();
    for Member {
        process, thread, ..
    } in &processes.all
    {
        let descriptors = process::read(thread.pid, "fd", process::numbers_in)?;
        let links = (descriptors
            .into_iter()
            .flatten()
            .map(|fd| format!("fd/{fd}")))
        .chain(["cwd", "root", "exe"].map(Into::into));
        let mut links =
            links.map(|link| Path::new("/proc").join(thread.pid.to_string()).join(link));
        if let Some(link) = links.find(|link| is_on_it(link)) {
            holders.push(Holder {
                pid: process.pid,
                command: process.command.clone(),
                pod: processes.pod_of(process.pid)?.map(PodRef::unnamed),
                path: link.read_link().unwrap_or(link).into(),
                mount: disk.id,
            });
        }
    }
    Ok(holders)
}
