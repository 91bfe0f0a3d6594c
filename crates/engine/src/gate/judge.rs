//! Decides each open that the kubelet makes of a marked folder.
//!
//! To delete a scratch volume the kubelet removes its marker, opens the plugin's folder, and then opens the volume
//! while it still has the plugin's folder open. The first open does not tell which volume is meant, so it only gets
//! the unmarked ones a mark of their own. The second decides. A mount on the volume's root cannot wait for that, since
//! the second open would already be in the mount.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::binds::BindRecorder;
use super::{GateConfig, Message, aside};
use crate::kernel::fanotify::{Answer, Event, Listener, Mark};
use crate::kernel::{Dir, if_present, mountinfo, process};
use crate::parking;
use crate::store::{ActionLog, dirs, markers};
use planner::model::{
    EMPTY_DIR, Exposure, Layout, NodePath, Outcome, SCRATCH_PLUGINS, exposures, is_scratch_plugin,
};

/// What an event is about. It is told from the end of the path, since the kubelet may have its root under another name.
#[derive(Debug, PartialEq)]
enum Opened<'a> {
    Plugin(Plugin<'a>),
    Volume(Plugin<'a>, &'a OsStr),
    /// The folder of this pod's markers, which the kubelet opens to remove one.
    Markers(&'a str),
    /// It was parked while its open was on the way.
    Parked,
    Other,
}

#[derive(Debug, PartialEq)]
struct Plugin<'a> {
    uid: &'a str,
    name: &'a OsStr,
}

impl<'a> Opened<'a> {
    fn at(path: &'a Path) -> Self {
        let parts: Vec<_> = path.iter().collect();
        let plugin = |uid: &'a OsStr, volumes: &OsStr, name: &'a OsStr| {
            (volumes == "volumes" && is_scratch_plugin(name)).then_some(Plugin {
                uid: uid.to_str()?,
                name,
            })
        };
        if parts
            .windows(3)
            .any(|three| three == [planner::model::STORE, "parked", "v1"])
        {
            return Self::Parked;
        }
        let [.., first, second, third, fourth] = parts[..] else {
            return Self::Other;
        };
        if third == "plugins" && fourth == EMPTY_DIR {
            return second.to_str().map_or(Self::Other, Self::Markers);
        }
        let as_volume = || plugin(first, second, third).map(|plugin| Self::Volume(plugin, fourth));
        plugin(second, third, fourth)
            .map(Self::Plugin)
            .or_else(as_volume)
            .unwrap_or(Self::Other)
    }
}

pub struct Judge {
    pub config: Arc<GateConfig>,
    pub listener: Arc<Listener>,
    pub log: ActionLog,
    pub binds: BindRecorder,
    pub report: Box<dyn Fn(Message) + Send + Sync>,
}

/// A plugin's folder, as this process sees it.
struct Folder<'a> {
    layout: Layout,
    uid: &'a str,
    plugin: &'a OsStr,
    pod: Dir,
    dir: Dir,
}

impl<'a> Folder<'a> {
    fn open(kubelet_root: &Path, Plugin { uid, name }: Plugin<'a>) -> io::Result<Self> {
        let layout = dirs::layout(kubelet_root)?;
        let pod = Dir::trusted(layout.pod(uid))?;
        let dir = Dir::trusted(pod.path().join("volumes").join(name))?;
        Ok(Self {
            layout,
            uid,
            plugin: name,
            pod,
            dir,
        })
    }

    fn has_marker(&self, volume: &OsStr) -> io::Result<bool> {
        markers::is_set(&self.pod, self.plugin, volume)
    }
}

impl Judge {
    /// An error must deny the open: the kubelet tries again, and a deleted file is gone.
    pub fn decide(&self, event: &Event) -> io::Result<Answer> {
        let path = event.path()?;
        let folder = |plugin| Folder::open(&self.config.kubelet_root, plugin);
        let is_safe = match Opened::at(&path) {
            Opened::Plugin(plugin) => self.at_plugin(&folder(plugin)?)?,
            Opened::Volume(plugin, volume) => self.at_volume(&folder(plugin)?, volume, event)?,
            Opened::Markers(uid) => {
                self.at_markers(uid);
                true
            }
            Opened::Parked => false,
            Opened::Other => true,
        };
        // An open follows its folder, which another thread or process may have parked meanwhile.
        let is_safe = is_safe && Opened::at(&event.path()?) != Opened::Parked;
        Ok(if is_safe { Answer::Allow } else { Answer::Deny })
    }

    pub fn closed(&self, event: &Event) -> io::Result<()> {
        let path = event.path()?;
        let Opened::Volume(plugin, volume) = Opened::at(&path) else {
            return Ok(());
        };
        aside::clear_up(
            &Folder::open(&self.config.kubelet_root, plugin)?.dir,
            volume,
        )
    }

    /// Without its record a bind stays, as on a stock node. That is no reason to deny the open.
    fn at_markers(&self, uid: &str) {
        if self.has_a_mounted_volume(uid).unwrap_or(true)
            && let Err(error) = self.binds.record(&self.config)
        {
            (self.report)(Message::Unrecorded(error.to_string()));
        }
    }

    /// This spares a pod with no tmpfs left the read of the whole mount table.
    fn has_a_mounted_volume(&self, uid: &str) -> io::Result<bool> {
        let volumes = dirs::layout(&self.config.kubelet_root)?
            .pod(uid)
            .join("volumes");
        for plugin in SCRATCH_PLUGINS {
            let Some(dir) = if_present(Dir::trusted(volumes.join(plugin)))? else {
                continue;
            };
            for volume in dir.folders()? {
                if is_covered(&dir, &volume)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    fn at_plugin(&self, folder: &Folder) -> io::Result<bool> {
        for volume in folder.dir.folders()? {
            if folder.has_marker(&volume)? {
                continue;
            }
            if is_covered(&folder.dir, &volume)? && self.park_if_exposed(folder, &volume)? {
                return Ok(false);
            }
            self.listener
                .mark(&folder.dir.path().join(&volume), Mark::OpensAndCloses)?;
        }
        Ok(true)
    }

    fn at_volume(&self, folder: &Folder, volume: &OsStr, event: &Event) -> io::Result<bool> {
        if folder.has_marker(volume)? {
            // It was being set up, and containers will open it.
            self.listener
                .unmark(&folder.dir.path().join(volume), Mark::OpensAndCloses)?;
            return Ok(true);
        }
        if !has_its_parent_open(event)? {
            return Ok(true);
        }
        // A tmpfs is not exposed, since the kubelet's next try unmounts it. This one has just uncovered it.
        if self.park_if_exposed(folder, volume)? || is_covered(&folder.dir, volume)? {
            return Ok(false);
        }
        aside::move_aside(
            &self.listener,
            &folder.layout,
            &folder.dir,
            volume,
            |aside| Ok(!self.park_if_exposed(folder, aside)?),
        )
    }

    /// True if the volume was exposed, whether or not it could be parked.
    fn park_if_exposed(&self, folder: &Folder, volume: &OsStr) -> io::Result<bool> {
        let Folder { layout, uid, .. } = folder;
        let mounts = mountinfo::of_folders(layout, &[&layout.pod(uid)])?;
        let relative = NodePath::from(folder.plugin).join(volume);
        let is_its = |exposure: &Exposure| exposure.volumes.contains(&relative);
        let Some(exposure) = exposures(&mounts, layout, Some(uid))
            .into_iter()
            .find(is_its)
        else {
            return Ok(false);
        };
        // Once the plugin's folder has left `volumes`, only a mark of its own holds an open that is on its way.
        self.listener.mark(folder.dir.path(), Mark::Opens)?;
        let attempt = parking::at_delete(
            layout,
            &self.config.run_dir,
            &self.log,
            &exposure,
            &relative,
        )?;
        if attempt.outcome != Outcome::Unneeded {
            (self.report)(Message::Parked(attempt.into()));
        }
        Ok(true)
    }
}

fn is_covered(plugin: &Dir, volume: &OsStr) -> io::Result<bool> {
    match plugin.open(volume) {
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => Ok(true),
        opened => if_present(opened).map(|_| false),
    }
}

/// The kubelet also opens a volume to measure it, but then by its whole path.
fn has_its_parent_open(event: &Event) -> io::Result<bool> {
    let path = event.path()?;
    let Some((pid, parent)) = event.pid().zip(path.parent()) else {
        return Ok(true);
    };
    let open_files = process::read(pid, "fd", open_files)?.unwrap_or_default();
    Ok(open_files.iter().any(|file| file == parent))
}

/// Only the links are read, since what they lead to could hang.
fn open_files(descriptors: &Path) -> io::Result<Vec<PathBuf>> {
    let target = |link: io::Result<std::fs::DirEntry>| match std::fs::read_link(link?.path()) {
        // It was closed meanwhile, or lies deeper than any plugin's folder.
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::InvalidFilename
            ) =>
        {
            Ok(None)
        }
        target => target.map(Some),
    };
    std::fs::read_dir(descriptors)?
        .filter_map(|link| target(link).transpose())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_told_by_its_end() {
        let opened = |path: &'static str| Opened::at(path.as_ref());
        let plugin = || Plugin {
            uid: "u",
            name: EMPTY_DIR.as_ref(),
        };
        assert_eq!(
            opened("/rootfs/k/pods/u/volumes/kubernetes.io~empty-dir"),
            Opened::Plugin(plugin())
        );
        assert_eq!(
            opened("/k/pods/u/volumes/kubernetes.io~empty-dir/v"),
            Opened::Volume(plugin(), "v".as_ref())
        );
        assert_eq!(
            opened("/k/cri-janitor/parked/v1/u,1,displaced,kubernetes.io~empty-dir/v"),
            Opened::Parked
        );
        assert_eq!(
            opened("/k/pods/u/plugins/kubernetes.io~empty-dir"),
            Opened::Markers("u")
        );
        for other in [
            "/k/pods/u/volumes",
            "/k/pods/u/volumes/kubernetes.io~csi",
            "/k/pods/u.handed-back-1/scratch",
            "/",
        ] {
            assert_eq!(opened(other), Opened::Other, "{other}");
        }
    }
}
