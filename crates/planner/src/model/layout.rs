//! The kubelet's folders, and the janitor's own beside them.

use std::ffi::OsStr;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{NodePath, PodRef, printable, text::unescape};

pub const CSI: &str = "kubernetes.io~csi";
pub const EMPTY_DIR: &str = "kubernetes.io~empty-dir";
pub const VOL_DATA: &str = "vol_data.json";
/// The name of the janitor's own folder.
pub const STORE: &str = "cri-janitor";
/// Marks a folder that was made only for the kubelet to delete.
pub const HANDED_BACK: &str = ".handed-back-";

/// In the name of a scratch volume that the kubelet began to delete, and will not come back to.
pub const INTERRUPTED_DELETE: &str = ".deleting~";

/// The plugins whose volumes the kubelet deletes recursively, through any mount.
pub const SCRATCH_PLUGINS: [&str; 6] = [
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

/// Every path has its symlinks resolved, as the mount table spells it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// The kubelet's root.
    pub root: NodePath,
    pub pods: NodePath,
    /// The janitor's own folder, which a rename from `pods` must reach.
    pub store: NodePath,
}

impl Layout {
    /// The usual one, all on one mount.
    pub fn at(root: impl Into<NodePath>) -> Self {
        let root = root.into();
        Self {
            pods: root.join("pods"),
            store: root.join(STORE),
            root,
        }
    }

    /// For a `pods` on a mount of its own. The kubelet takes any folder there for a pod's, so the store lies where
    /// that pod's volumes would: it deletes no file there, and nothing at all while one of them is a mount point.
    pub fn with_store_among_pods(self) -> Self {
        Self {
            store: self.pods.join(STORE).join("volumes").join(STORE),
            ..self
        }
    }

    pub fn has_store_among_pods(&self) -> bool {
        self.store.starts_with(&self.pods)
    }

    pub fn pod(&self, uid: &str) -> NodePath {
        self.pods.join(uid)
    }

    /// The last part is the format version, since the names in it are the records.
    pub fn parked(&self) -> NodePath {
        self.store.join("parked/v1")
    }

    pub fn quarantine(&self) -> NodePath {
        self.store.join("quarantine")
    }

    /// Where drivers mount a disk once for all the pods that use it.
    pub fn staging(&self) -> NodePath {
        self.root.join("plugins")
    }
}

/// What a path within a pod's folder is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathKind {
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

impl PathKind {
    pub fn of(relative: &Path) -> Self {
        let parts: Vec<_> = relative.iter().collect();
        match parts[..] {
            [top, plugin, _, ref rest @ ..] if top == "volumes" => match rest {
                [] if is_scratch_plugin(plugin) => Self::Scratch,
                _ if is_scratch_plugin(plugin) => Self::InScratch,
                [mount] if plugin == CSI && *mount == "mount" => Self::DriverVolume,
                [] if plugin == CSI => Self::Other,
                [] if plugin.as_encoded_bytes().starts_with(b"kubernetes.io~") => {
                    Self::KubeletVolume
                }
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
        matches!(
            self,
            Self::DriverVolume | Self::KubeletVolume | Self::SubPath
        )
    }
}

/// A folder that was renamed out of the kubelet's reach. Its name is its record, so parking is one atomic step
/// that needs no free disk space.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Parked {
    pub uid: String,
    /// Nanoseconds since 1970.
    pub time: u128,
    pub kind: ParkedAs,
    /// Below the pod's `volumes`: `PLUGIN/VOLUME`, or `PLUGIN` where a mount on a volume's root pins its name.
    pub origin: NodePath,
}

#[derive(strum::Display, strum::EnumString, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ParkedAs {
    /// Its pod may still need it.
    Parked,
    /// The same, as version 0.1.0 named one that held no mount.
    Sealed,
    /// The kubelet has deleted or replaced it, or it had to make way for another. It is never put back.
    Displaced,
}

impl Parked {
    /// Its name is not kept.
    pub fn pod(&self) -> PodRef {
        PodRef::unnamed(&self.uid)
    }

    /// As `quarantine list` shows it.
    pub fn id(&self) -> String {
        format!("parked-{}", self.time)
    }

    pub fn goes_back(&self) -> bool {
        self.kind != ParkedAs::Displaced
    }

    pub fn plugin(&self) -> &OsStr {
        self.origin.iter().next().unwrap_or_default()
    }

    /// None for a plugin's whole folder.
    pub fn volume(&self) -> Option<&OsStr> {
        self.origin.iter().nth(1)
    }

    pub fn name(&self) -> String {
        let field = |bytes: &[u8]| printable(bytes).replace(',', "\\x2c").replace('/', ",");
        let kind = self.kind;
        format!(
            "{},{},{kind},{}",
            field(self.uid.as_bytes()),
            self.time,
            field(self.origin.bytes())
        )
    }

    pub fn from_name(name: &OsStr) -> Option<Self> {
        let fields: Vec<_> = name.to_str()?.split(',').collect();
        let [uid, time, kind, ref origin @ ..] = fields[..] else {
            return None;
        };
        let parked = Self {
            uid: String::from_utf8(unescape(uid))
                .ok()
                .filter(|uid| is_plain_name(uid))?,
            time: time.parse().ok()?,
            kind: kind.parse().ok()?,
            origin: NodePath::from_printable(&origin.join("/")),
        };
        let stays_inside = parked
            .origin
            .components()
            .all(|part| matches!(part, std::path::Component::Normal(_)));
        (stays_inside && matches!(parked.origin.iter().count(), 1 | 2) && *parked.name() == *name)
            .then_some(parked)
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
        assert_eq!(
            (parked.uid.as_str(), parked.kind),
            ("0a-1b", ParkedAs::Parked)
        );
        assert_eq!(parked.origin, "kubernetes.io~empty-dir/a,b".into());
    }

    #[test]
    fn a_name_cannot_lead_out_of_the_pods_folder() {
        for name in [
            "..,1,parked,p,v",
            "u,1,parked,..,v",
            "u,1,parked,,etc",
            r"u,1,parked,\x2fetc",
            "u,1,other,p",
        ] {
            assert_eq!(Parked::from_name(OsStr::new(name)), None, "{name}");
        }
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config::with_cases(256))]

        #[test]
        fn any_volume_name_survives(uid in "[a-z0-9,\\\\ ]{1,20}", volume in "[^/\0.][^/\0]{0,20}", time: u128, kind in 0..3_usize) {
            let parked = Parked { uid, time, kind: <ParkedAs as strum::VariantArray>::VARIANTS[kind], origin: Path::new(EMPTY_DIR).join(volume).into() };
            assert_eq!(Parked::from_name(OsStr::new(&parked.name())), Some(parked));
        }
    }
}
