//! The files of one cgroup, v1 or v2.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use nix::errno::Errno;

use super::IoContext;
use planner::model::NodePath;

/// None if the cgroup has been removed, or has no such file.
fn unless_gone<T>(path: &Path, call: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<Option<T>> {
    match call(path) {
        // A threaded cgroup has no list: its processes are in that of its parent.
        Err(error)
            if super::is_any_of(&error, &[Errno::ENOENT, Errno::ENODEV, Errno::EOPNOTSUPP]) =>
        {
            Ok(None)
        }
        result => result.map(Some).doing("read", NodePath::from(path)),
    }
}

pub fn members(cgroup: &Path) -> io::Result<Vec<i32>> {
    let pids = unless_gone(&cgroup.join("cgroup.procs"), |path| {
        fs::read_to_string(path)
    })?;
    pids.iter()
        .flat_map(|pids| pids.lines())
        .map(|pid| pid.parse().map_err(io::Error::other))
        .collect()
}

pub fn children(cgroup: &Path) -> io::Result<Vec<PathBuf>> {
    let folder = |entry: fs::DirEntry| Ok(entry.file_type()?.is_dir().then(|| entry.path()));
    let list = |path: &Path| {
        fs::read_dir(path)?
            .filter_map(|entry| entry.and_then(folder).transpose())
            .collect()
    };
    Ok(unless_gone(cgroup, list)?.unwrap_or_default())
}

/// By its own setting, not by an ancestor's.
pub fn is_frozen(cgroup: &Path) -> io::Result<bool> {
    let is_set = |file| {
        unless_gone(&cgroup.join(file), |path| {
            Ok(fs::read(path)?.starts_with(b"1"))
        })
    };
    Ok(is_set("freezer.self_freezing")? == Some(true) || is_set("cgroup.freeze")? == Some(true))
}

pub fn thaw(cgroup: &Path) -> io::Result<()> {
    let v1 = cgroup.join("freezer.state");
    if v1.try_exists()? {
        fs::write(v1, "THAWED")
    } else {
        fs::write(cgroup.join("cgroup.freeze"), "0")
    }
}

/// The pod UIDs that a cgroup's name could stand for: `pod<UID>`, or with systemd `kubepods-pod<UID with _>.slice`.
pub fn pod_uids(name: &str) -> impl Iterator<Item = String> {
    let (name, systemd) = name
        .split_once(".slice")
        .map_or((name, false), |(name, _)| (name, true));
    (name.match_indices("pod"))
        .filter(move |(at, _)| *at == 0 || (systemd && name[..*at].ends_with('-')))
        .map(move |(at, _)| {
            if systemd {
                name[at + 3..].replace('_', "-")
            } else {
                name[at + 3..].into()
            }
        })
}

/// For the text of `/proc/PID/cgroup`.
pub fn names_a_pod(cgroups: &str) -> bool {
    pod_in(cgroups).is_some()
}

/// The UID of the pod that the text of `/proc/PID/cgroup` names.
pub fn pod_in(cgroups: &str) -> Option<String> {
    let mut uids = cgroups.split(['/', '\n']).flat_map(pod_uids);
    uids.find(|uid| uid.len() >= 32)
}

/// Which of the cgroups in the text of `/proc/PID/cgroup` is frozen, by its own setting or by an ancestor's.
pub fn frozen_in(cgroups: &str) -> Option<PathBuf> {
    let folders = cgroups.lines().flat_map(|line| {
        let (hierarchies, path): (&[&str], _) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "freezer", path] => (&["freezer"], path),
            [_, "", path] => (&["", "unified"], path),
            _ => (&[], ""),
        };
        let top = Path::new("/sys/fs/cgroup");
        hierarchies
            .iter()
            .map(move |it| top.join(it).join(path.trim_start_matches('/')))
    });
    folders.into_iter().find_map(|own| {
        let mut upwards = own
            .ancestors()
            .take_while(|it| it.starts_with("/sys/fs/cgroup"));
        Some(upwards.find(|it| is_frozen(it).unwrap_or(false))?.into())
    })
}

/// Moves this process to where PID 1 is, in each hierarchy that is mounted at its usual place.
pub fn join_those_of_init() -> io::Result<()> {
    let top = Path::new("/sys/fs/cgroup");
    let unified = if top.join("cgroup.procs").exists() {
        ""
    } else {
        "unified"
    };
    let join = |line: &str| {
        let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
            return Ok(());
        };
        let hierarchy = if controllers.is_empty() {
            unified
        } else {
            controllers.trim_start_matches("name=")
        };
        let members = top
            .join(hierarchy)
            .join(path.trim_start_matches('/'))
            .join("cgroup.procs");
        let opened = super::if_present(fs::File::options().write(true).open(&members));
        let joined = opened
            .and_then(|file| file.map_or(Ok(()), |mut file| io::Write::write_all(&mut file, b"0")));
        joined.doing("write", members.display())
    };
    // One that fails does not hold back the others.
    let joined: Vec<_> = super::process::cgroups(1)?
        .unwrap_or_default()
        .lines()
        .map(join)
        .collect();
    joined.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::pod_uids;

    #[test]
    fn both_drivers_names_give_the_uid() {
        let uids = |name| pod_uids(name).collect::<Vec<_>>();
        assert_eq!(uids("pod0a-1b"), ["0a-1b"]);
        assert_eq!(uids("kubelet-kubepods-burstable-pod0a_1b.slice"), ["0a-1b"]);
        assert_eq!(uids("kubepods-pod0a_1b.slice:cri-containerd:ff"), ["0a-1b"]);
        assert_eq!(uids("kubepods-burstable.slice"), [""; 0]);
    }
}
