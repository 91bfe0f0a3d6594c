//! Who keeps a mount busy. Only `/proc` is read: no filesystem is asked anything.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::namespaces::Processes;
use crate::kernel::{mountinfo, process};
use crate::model::{Holder, Mount, MountId, MountTable, NodePath, PodRef, printable};

pub fn find(mounts: &[&Mount], processes: &Processes) -> Vec<Holder> {
    if mounts.is_empty() {
        return Vec::new();
    }
    let ids: HashSet<_> = mounts.iter().map(|mount| mount.id).collect();
    let points: HashSet<&Path> = mounts.iter().map(|mount| &*mount.point).collect();
    let is_inside = |path: &PathBuf| path.ancestors().any(|dir| points.contains(dir));
    let mut tables = HashMap::<u64, MountTable>::new();
    let mut holders = Vec::new();
    for (process, namespace) in &processes.all {
        let pid = process.pid;
        let mut held: HashMap<MountId, PathBuf> = open_files(pid, is_inside).collect();
        // These come without a mount ID.
        for path in other_paths(pid).into_iter().filter(is_inside) {
            let table = tables.entry(*namespace).or_insert_with(|| mountinfo::of(pid).unwrap_or_default());
            held.extend(table.resolve(&path).map(|mount| (mount.id, path)));
        }
        for (mount, path) in held.into_iter().filter(|(mount, _)| ids.contains(mount)) {
            let pod = processes.pod_of(pid).map(|uid| PodRef { uid, ..PodRef::default() });
            holders.push(Holder { pid, command: process.command.clone(), pod, path: path.into(), mount });
        }
    }
    let own = mountinfo::own().unwrap_or_default();
    for (device, path) in loop_devices().filter(|(_, path)| is_inside(path)) {
        let mount = own.resolve(&path).map(|mount| mount.id).filter(|mount| ids.contains(mount));
        holders.extend(mount.map(|mount| Holder {
            pid: 0,
            command: device,
            pod: None,
            path: NodePath::from(path),
            mount,
        }));
    }
    holders
}

fn open_files(pid: i32, is_inside: impl Fn(&PathBuf) -> bool) -> impl Iterator<Item = (MountId, PathBuf)> {
    fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().filter_map(move |entry| {
        let path = Some(as_named(fs::read_link(entry.path()).ok()?.as_os_str().as_bytes())).filter(&is_inside)?;
        let info = fs::read_to_string(Path::new(&format!("/proc/{pid}/fdinfo")).join(entry.file_name())).ok()?;
        Some((process::mount_id_in(&info)?, path))
    })
}

/// Its working folder, root, program and mapped files.
fn other_paths(pid: i32) -> HashSet<PathBuf> {
    let links = ["cwd", "root", "exe"].into_iter().filter_map(|link| fs::read_link(format!("/proc/{pid}/{link}")).ok());
    let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    let mapped =
        maps.split(|byte| *byte == b'\n').filter_map(|line| Some(&line[line.iter().position(|byte| *byte == b'/')?..]));
    links.map(|link| as_named(link.as_os_str().as_bytes())).chain(mapped.map(as_named)).collect()
}

fn loop_devices() -> impl Iterator<Item = (String, PathBuf)> {
    fs::read_dir("/sys/block").into_iter().flatten().flatten().filter_map(|device| {
        let file = fs::read(device.path().join("loop/backing_file")).ok()?;
        Some((
            format!("the loop device /dev/{}", printable(device.file_name().as_bytes())),
            as_named(file.trim_ascii_end()),
        ))
    })
}

fn as_named(path: &[u8]) -> PathBuf {
    OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).into()
}
