//! What takes a parked emptyDir's place.
//!
//! It is a symlink to the parked folder. The kubelet's delete removes only the link, while whatever a host agent writes
//! or mounts by the old path lands out of its reach. A volume with a quota gets an empty file with the quota's project
//! ID instead, since the kubelet releases the quota only if it finds that ID at the path.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use crate::kernel::{Dir, Kind, if_present, mountinfo, project, read_file};
use crate::model::{EMPTY_DIR, Layout, Parked};
use crate::store::{self, markers};

/// Where the kubelet lists its quotas, as `ID:PATH`.
const PROJECTS: &str = "/etc/projects";

/// A pod that `still_runs` gets only a link, since no container can start on a file.
pub fn leave(layout: &Layout, parked: &Parked, still_runs: bool) -> io::Result<()> {
    if parked.plugin() != EMPTY_DIR {
        return Ok(());
    }
    let (pod, plugin) = (Dir::trusted(&layout.pods)?.open(&parked.uid)?, Path::new("volumes").join(EMPTY_DIR));
    let (parking_dir, name) = (Dir::trusted(layout.parked())?, parked.name());
    let read_mounts = || mountinfo::of_folders(layout, &[parking_dir.path()]);
    let mounts = parked.volume().is_none().then(read_mounts).transpose()?.unwrap_or_default();
    for volume in store::parked::volumes(layout, parked)? {
        let folder = if parked.volume().is_some() { name.clone().into() } else { Path::new(&name).join(&volume) };
        let root = parking_dir.path().join(&folder);
        // A restarted kubelet must be able to mount a memory volume again.
        let is_memory = mounts.trees_within(&root).iter().any(|base| base.point == root && base.is_memory_volume());
        // Once the kubelet has been here, it would never remove the placeholder.
        if is_memory || !markers::is_set(&pod, EMPTY_DIR.as_ref(), &volume)? {
            continue;
        }
        let (home, uncovered) = (pod.create(&plugin)?, parking_dir.try_open(&folder)?);
        let project = match &uncovered {
            Some(folder) => project::id(&folder.open_plain("")?)?,
            None => listed_project(&Path::new(&parked.uid).join(&plugin).join(&volume))?,
        };
        // The kubelet would ask a mount on the root itself, and that may hang. A link may also need room on the disk.
        let is_linked =
            uncovered.is_some() && (project == 0 || still_runs) && home.link(&volume, &way(home.path(), &root)).is_ok();
        if !is_linked && !still_runs {
            let file = home.make_file(&volume)?;
            if project != 0 {
                project::set_id(&file, project)?;
            }
        }
    }
    Ok(())
}

/// Relative, so that it also leads there for a kubelet in a container that has its root under another name.
fn way(from: &Path, to: &Path) -> PathBuf {
    let shared = from.iter().zip(to).take_while(|(from, to)| from == to).count();
    from.iter().skip(shared).map(|_| OsStr::new("..")).chain(to.iter().skip(shared)).collect()
}

/// For a folder that a mount covers. 0 for none.
fn listed_project(volume: &Path) -> io::Result<u32> {
    let list = read_file(PROJECTS)?.unwrap_or_default();
    let list = String::from_utf8_lossy(&list);
    let mut projects = list.lines().filter_map(|line| line.split_once(':'));
    Ok(projects.find(|(_, path)| Path::new(path).ends_with(volume)).and_then(|(id, _)| id.parse().ok()).unwrap_or(0))
}

/// Removes the placeholders in the plugin's folder that are `wanted`.
pub fn remove(plugin: &Dir, wanted: impl Fn(&OsStr) -> bool) -> io::Result<()> {
    for entry in plugin.entries()?.iter().filter(|entry| wanted(&entry.name)) {
        let is_one = match entry.kind {
            Kind::Dir => Ok(false),
            Kind::File => plugin.read(&entry.name).map(|content| content.is_empty()),
            Kind::Other => plugin.link_target(&entry.name).map(|target| target.is_some()),
        };
        if if_present(is_one)? == Some(true) {
            if_present(plugin.remove_file(&entry.name))?;
        }
    }
    Ok(())
}

/// For what has left the parking folder for good. The kubelet takes a link that leads nowhere for a missing volume, and
/// would leave it.
pub fn remove_links_to(layout: &Layout, parked: &Parked) -> io::Result<()> {
    let plugin = Dir::trusted(&layout.pods)?.try_open(Path::new(&parked.uid).join("volumes").join(EMPTY_DIR))?;
    let Some(plugin) = plugin else { return Ok(()) };
    let leads_there =
        |name: &OsStr| plugin.link_target(name).is_ok_and(|to| to.is_some_and(|to| to.has_component(&parked.name())));
    if_present(remove(&plugin, leads_there)).map(drop)
}
