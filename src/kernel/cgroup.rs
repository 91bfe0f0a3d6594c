//! The files of one cgroup, v1 or v2.

use std::fs;
use std::io;
use std::path::Path;

pub fn members(cgroup: &Path) -> Vec<i32> {
    let pids = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    pids.lines().filter_map(|pid| pid.parse().ok()).collect()
}

/// By its own setting, not by an ancestor's.
pub fn is_frozen(cgroup: &Path) -> bool {
    let is_set = |file| fs::read(cgroup.join(file)).is_ok_and(|value| value.starts_with(b"1"));
    is_set("freezer.self_freezing") || is_set("cgroup.freeze")
}

pub fn thaw(cgroup: &Path) -> io::Result<()> {
    let v1 = cgroup.join("freezer.state");
    if v1.exists() { fs::write(v1, "THAWED") } else { fs::write(cgroup.join("cgroup.freeze"), "0") }
}

/// The pod UIDs that a cgroup's name could stand for: `pod<UID>`, or with systemd `kubepods-pod<UID with _>.slice`.
pub fn pod_uids(name: &str) -> impl Iterator<Item = String> {
    let (name, systemd) = name.split_once(".slice").map_or((name, false), |(name, _)| (name, true));
    (name.match_indices("pod"))
        .filter(move |(at, _)| *at == 0 || (systemd && name[..*at].ends_with('-')))
        .map(move |(at, _)| if systemd { name[at + 3..].replace('_', "-") } else { name[at + 3..].into() })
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
