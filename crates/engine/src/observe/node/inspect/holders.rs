//! Who keeps a mount busy. Only `/proc` and `/sys` are read.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::namespaces::{Member, Processes};
use crate::kernel::{list_folder, mount_behind, mountinfo, process, read_file};
use planner::model::{Holder, Mount, MountId, MountTable, PodRef, printable};

pub fn find(mounts: &[&Mount], own: &MountTable, processes: &Processes) -> io::Result<Vec<Holder>> {
    if mounts.is_empty() {
        return Ok(Vec::new());
    }
    let points_by_id: HashMap<_, _> = mounts
        .iter()
        .map(|mount| (mount.id, &mount.point))
        .collect();
    let points: HashSet<&Path> = mounts.iter().map(|mount| &*mount.point).collect();
    let is_inside = |path: &PathBuf| path.ancestors().any(|dir| points.contains(dir));
    let mut loops = HashMap::new();
    for (device, backing) in loop_devices()?
        .into_iter()
        .filter(|(_, backing)| is_inside(backing))
    {
        let mount = own
            .resolve(&backing)
            .map(|mount| mount.id)
            .filter(|mount| points_by_id.contains_key(mount));
        loops.extend(mount.map(|mount| (device, mount)));
    }
    let mut tables = HashMap::<u64, MountTable>::new();
    let mut holders = Vec::new();
    for Member {
        process,
        thread,
        namespace,
    } in &processes.all
    {
        let Uses { mut held, paths } = Uses::of(thread.pid, is_inside, &loops)?;
        for path in paths.into_iter().filter(is_inside) {
            let table = match tables.entry(*namespace) {
                Entry::Occupied(read) => read.into_mut(),
                Entry::Vacant(place) => match mountinfo::of(thread.pid)? {
                    Some(table) => place.insert(table),
                    None => break,
                },
            };
            held.extend(table.resolve(&path).map(|mount| (mount.id, Some(path))));
        }
        for (mount, path) in held {
            let Some(point) = points_by_id.get(&mount) else {
                continue;
            };
            let pod = processes.pod_of(process.pid)?.map(PodRef::unnamed);
            let path = path.map_or_else(|| (*point).clone(), Into::into);
            holders.push(Holder {
                pid: process.pid,
                command: process.command.clone(),
                pod,
                path,
                mount,
            });
        }
    }
    for (device, mount) in loops {
        holders.push(Holder {
            pid: 0,
            command: describe_loop_device(&device)?,
            pod: None,
            path: device.into(),
            mount,
        });
    }
    Ok(holders)
}

/// What one process keeps busy.
#[derive(Default)]
struct Uses {
    /// With the path, unless that is too long to be read.
    held: HashMap<MountId, Option<PathBuf>>,
    /// Its working folder, root, program and mapped files, which come without a mount ID.
    paths: HashSet<PathBuf>,
}

impl Uses {
    /// Of its open files only those count whose path `is_inside`, and the `loops`, which hold a mount for it.
    fn of(
        pid: i32,
        is_inside: impl Fn(&PathBuf) -> bool,
        loops: &HashMap<PathBuf, MountId>,
    ) -> io::Result<Self> {
        let mut uses = Self::default();
        for fd in process::read(pid, "fd", process::numbers_in)?.unwrap_or_default() {
            let Some(path) = uses.follow(pid, &format!("fd/{fd}"))? else {
                continue;
            };
            if let Some(mount) = loops.get(&path) {
                uses.held.insert(*mount, Some(path));
            } else if is_inside(&path) {
                let mount = |info: &Path| {
                    process::mount_id_in(&fs::read_to_string(info)?)
                        .ok_or(io::ErrorKind::InvalidData.into())
                };
                uses.held.extend(
                    process::read(pid, &format!("fdinfo/{fd}"), mount)?
                        .map(|mount| (mount, Some(path))),
                );
            }
        }
        for link in ["cwd", "root", "exe"] {
            let path = uses.follow(pid, link)?;
            uses.paths.extend(path);
        }
        let maps = process::read(pid, "maps", |path| fs::read(path))?.unwrap_or_default();
        let lines = maps.split(|byte| *byte == b'\n');
        uses.paths.extend(lines.filter_map(|line| {
            Some(as_named(
                &line[line.iter().position(|byte| *byte == b'/')?..],
            ))
        }));
        Ok(uses)
    }

    /// Any pod can hold a path that is too long to be read, and that must not stop the search for the whole node.
    fn follow(&mut self, pid: i32, link: &str) -> io::Result<Option<PathBuf>> {
        match process::read(pid, link, |link| fs::read_link(link)) {
            Err(error) if error.kind() == io::ErrorKind::InvalidFilename => {
                self.held
                    .extend(process::read(pid, link, mount_behind)?.map(|mount| (mount, None)));
                Ok(None)
            }
            read => Ok(read?.map(|path| as_named(path.as_os_str().as_bytes()))),
        }
    }
}

/// With the devices that are stacked on it, such as those that the host's LVM found on a guest's disk.
fn describe_loop_device(device: &Path) -> io::Result<String> {
    let name = |path: &Path| printable(path.file_name().unwrap_or_default().as_bytes());
    let above = list_folder(Path::new("/sys/block").join(name(device)).join("holders"))?;
    let above = above
        .iter()
        .map(|holder| format!(" under /dev/{}", name(holder)));
    Ok(format!(
        "the loop device /dev/{}{}",
        name(device),
        String::from_iter(above.take(1))
    ))
}

/// Each with its backing file.
fn loop_devices() -> io::Result<Vec<(PathBuf, PathBuf)>> {
    let mut devices = Vec::new();
    for device in list_folder("/sys/block")? {
        let node = Path::new("/dev").join(device.file_name().unwrap_or_default());
        let file = match read_file(device.join("loop/backing_file")) {
            // It was detached, or its file's path is too long to be read. The kernel still refuses a plain unmount.
            Err(_) if !device.join("loop/offset").try_exists()? => None,
            Err(error) if error.kind() == io::ErrorKind::InvalidFilename => None,
            read => read?,
        };
        devices.extend(file.map(|file| (node, as_named(file.trim_ascii_end()))));
    }
    Ok(devices)
}

fn as_named(path: &[u8]) -> PathBuf {
    OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).into()
}
