//! The kubelet's folders, and the janitor's own beside them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{NodePath, printable, text::unescape};

pub const CSI: &str = "kubernetes.io~csi";
pub const EMPTY_DIR: &str = "kubernetes.io~empty-dir";
pub const VOL_DATA: &str = "vol_data.json";
/// Marks a folder that was made only for the kubelet to delete.
pub const HANDED_BACK: &str = ".handed-back-";

/// The plugins whose volumes the kubelet deletes recursively, through any mount.
const SCRATCH_PLUGINS: [&str; 6] = [
    EMPTY_DIR,
    "kubernetes.io~configmap",
    "kubernetes.io~secret",
    "kubernetes.io~projected",
    "kubernetes.io~downward-api",
    "kubernetes.io~git-repo",
];

pub fn is_scratch_plugin(plugin: &OsStr) -> bool {
    SCRATCH_PLUGINS.iter().any(|name| plugin == *name)
}

/// Whether an ID from outside can be used as a file name.
pub fn is_plain_name(name: &str) -> bool {
    !name.is_empty() && name.len() <= 128 && !name.starts_with('.') && !name.contains(['/', '\0'])
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// The kubelet's root with symlinks resolved, as the mount table spells it.
    pub root: NodePath,
}

impl Layout {
    pub fn pods(&self) -> NodePath {
        self.root.join("pods")
    }

    pub fn pod(&self, uid: &str) -> NodePath {
        self.pods().join(uid)
    }

    /// The last part is the format version, since the names in it are the records.
    pub fn parked(&self) -> NodePath {
        self.root.join("cri-janitor/parked/v1")
    }

    pub fn quarantine(&self) -> NodePath {
        self.root.join("cri-janitor/quarantine")
    }

    /// Where drivers mount a disk once for all the pods that use it.
    pub fn staging(&self) -> NodePath {
        self.root.join("plugins")
    }
}

/// What a path within a pod's folder is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The root of an emptyDir, secret or the like.
    Scratch,
    InScratch,
    /// Where a CSI or FlexVolume driver mounts.
    DriverVolume,
    /// Where the kubelet mounts any other persistent volume.
    KubeletVolume,
    InPersistent,
    SubPath,
    InSubPath,
    Other,
}

impl Place {
    pub fn of(relative: &Path) -> Self {
        let parts: Vec<_> = relative.iter().collect();
        match parts[..] {
            [top, plugin, _, ref rest @ ..] if top == "volumes" => match rest {
                [] if is_scratch_plugin(plugin) => Self::Scratch,
                _ if is_scratch_plugin(plugin) => Self::InScratch,
                [mount] if plugin == CSI && *mount == "mount" => Self::DriverVolume,
                [] if plugin == CSI => Self::Other,
                [] if plugin.as_bytes().starts_with(b"kubernetes.io~") => Self::KubeletVolume,
                [] => Self::DriverVolume,
                _ => Self::InPersistent,
            },
            [top, _, _, _] if top == "volume-subpaths" => Self::SubPath,
            [top, _, _, _, _, ..] if top == "volume-subpaths" => Self::InSubPath,
            _ => Self::Other,
        }
    }

    /// A folder that only exists to be mounted on: whatever it holds itself was meant for the volume.
    pub fn is_mount_point(self) -> bool {
        matches!(self, Self::DriverVolume | Self::KubeletVolume | Self::SubPath)
    }

    pub fn is_volume_root(self) -> bool {
        self == Self::Scratch || self.is_mount_point()
    }
}

/// A folder that was renamed out of the kubelet's reach. Its name is its record, so parking is one atomic step
/// that needs no free disk space.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Parked {
    pub uid: String,
    /// Nanoseconds since 1970.
    pub time: u128,
    /// False for what took a parked volume's place meanwhile, and had to make way.
    pub put_back: bool,
    /// Below the pod's `volumes`: `PLUGIN/VOLUME`, or `PLUGIN` where a mount on a volume's root pins its name.
    pub origin: NodePath,
}

impl Parked {
    pub fn name(&self) -> String {
        let field = |bytes: &[u8]| printable(bytes).replace(',', "\\x2c").replace('/', ",");
        let kind = if self.put_back { "parked" } else { "displaced" };
        format!("{},{},{kind},{}", field(self.uid.as_bytes()), self.time, field(self.origin.bytes()))
    }

    pub fn from_name(name: &OsStr) -> Option<Self> {
        let fields: Vec<_> = name.to_str()?.split(',').collect();
        let [uid, time, kind, ref origin @ ..] = fields[..] else { return None };
        let parked = Self {
            uid: String::from_utf8(unescape(uid)).ok().filter(|uid| is_plain_name(uid))?,
            time: time.parse().ok()?,
            put_back: kind == "parked",
            origin: OsStr::from_bytes(&unescape(&origin.join("/"))).into(),
        };
        let stays_inside = parked.origin.components().all(|part| matches!(part, std::path::Component::Normal(_)));
        (stays_inside && matches!(parked.origin.iter().count(), 1 | 2) && *parked.name() == *name).then_some(parked)
    }

    pub fn path(&self, layout: &Layout) -> NodePath {
        layout.parked().join(self.name())
    }

    /// Where it belongs, relative to the pod's folder.
    pub fn relative(&self) -> NodePath {
        NodePath::from("volumes").join(&self.origin)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_names_stay_readable() {
        let name = r"0a-1b,1700000000000000000,parked,kubernetes.io~empty-dir,a\x2cb";
        let parked = Parked::from_name(OsStr::new(name)).unwrap();
        assert_eq!((parked.uid.as_str(), parked.put_back), ("0a-1b", true));
        assert_eq!(parked.origin, "kubernetes.io~empty-dir/a,b".into());
    }

    #[test]
    fn a_name_cannot_lead_out_of_the_pods_folder() {
        for name in ["..,1,parked,p,v", "u,1,parked,..,v", "u,1,parked,,etc", r"u,1,parked,\x2fetc", "u,1,other,p"] {
            assert_eq!(Parked::from_name(OsStr::new(name)), None, "{name}");
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::model::seeded(256))]

        #[test]
        fn any_volume_name_survives(uid in "[a-z0-9,\\\\ ]{1,20}", volume in "[^/\0.][^/\0]{0,20}", time: u128, put_back: bool) {
            let parked = Parked { uid, time, put_back, origin: Path::new(EMPTY_DIR).join(volume).into() };
            assert_eq!(Parked::from_name(OsStr::new(&parked.name())), Some(parked));
        }
    }
}
