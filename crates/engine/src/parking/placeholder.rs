//! What takes a parked emptyDir's place. Usually nothing does, so that a host agent finds its path missing.
//!
//! A volume with a quota leaves an empty folder with the quota's project ID, since the kubelet releases the quota only
//! if it finds that ID at the path.

use std::ffi::OsStr;
use std::io;
use std::path::Path;

use crate::kernel::{Dir, Kind, if_present, project, read_file};
use crate::store::{self, markers};
use planner::model::{EMPTY_DIR, Layout, Parked};

/// Where the kubelet lists its quotas, as `ID:PATH`.
const PROJECTS: &str = "/etc/projects";

pub fn leave(layout: &Layout, parked: &Parked) -> io::Result<()> {
    if parked.plugin() != EMPTY_DIR {
        return Ok(());
    }
    let pod = Dir::trusted(&layout.pods)?.open(&parked.uid)?;
    let plugin = Path::new("volumes").join(EMPTY_DIR);
    let parking_dir = Dir::trusted(layout.parked())?;
    let name = parked.name();
    for volume in store::parked::volumes(layout, parked)? {
        // Once the kubelet has been here, it would never remove the placeholder.
        if !markers::is_set(&pod, EMPTY_DIR.as_ref(), &volume)? {
            continue;
        }
        let folder = if parked.volume().is_some() {
            name.clone().into()
        } else {
            Path::new(&name).join(&volume)
        };
        let project = match parking_dir.try_open(&folder)? {
            Some(folder) => project::id(&folder.open_plain("")?)?,
            None => listed_project(&Path::new(&parked.uid).join(&plugin).join(&volume))?,
        };
        if project != 0 {
            project::set_id(&pod.create(plugin.join(&volume))?.open_plain("")?, project)?;
        }
    }
    Ok(())
}

/// For a folder that a mount covers. 0 for none.
fn listed_project(volume: &Path) -> io::Result<u32> {
    let list = read_file(PROJECTS)?.unwrap_or_default();
    let list = String::from_utf8_lossy(&list);
    let mut projects = list.lines().filter_map(|line| line.split_once(':'));
    Ok(projects
        .find(|(_, path)| Path::new(path).ends_with(volume))
        .and_then(|(id, _)| id.parse().ok())
        .unwrap_or(0))
}

/// A volume that version 0.1.0 parked may have a symlink or an empty file in its place. This removes those in the
/// plugin's folder that are `wanted`.
pub fn remove_old(plugin: &Dir, wanted: impl Fn(&OsStr) -> bool) -> io::Result<()> {
    for entry in plugin.entries()?.iter().filter(|entry| wanted(&entry.name)) {
        let is_one = match entry.kind {
            Kind::Dir => Ok(false),
            Kind::File => plugin.read(&entry.name).map(|content| content.is_empty()),
            Kind::Other => plugin
                .link_target(&entry.name)
                .map(|target| target.is_some()),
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
    let plugin = Dir::trusted(&layout.pods)?
        .try_open(Path::new(&parked.uid).join("volumes").join(EMPTY_DIR))?;
    let Some(plugin) = plugin else { return Ok(()) };
    let leads_there = |name: &OsStr| {
        plugin
            .link_target(name)
            .is_ok_and(|to| to.is_some_and(|to| to.has_component(&parked.name())))
    };
    if_present(remove_old(&plugin, leads_there)).map(drop)
}
