//! What the operator allows.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Relay unchanged, and report what would be done
    Observe,
    /// Make the repairs that lose nothing
    #[default]
    Repair,
    /// Also kill a hung shim and abort a hung mount
    Force,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Observe => "observe",
            Self::Repair => "repair",
            Self::Force => "force",
        })
    }
}

/// A kind of repair, with its own switch in the config file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Repair {
    Park,
    Unmount,
    Quarantine,
    Flags,
    Folders,
    Metadata,
    Rootfs,
    Shm,
    Thaw,
    Netns,
    CniCache,
    Leases,
    Shims,
    LeakedMounts,
    Kill,
    Abort,
}

impl Repair {
    pub fn name(self) -> &'static str {
        match self {
            Self::Park => "park",
            Self::Unmount => "unmount",
            Self::Quarantine => "quarantine",
            Self::Flags => "flags",
            Self::Folders => "folders",
            Self::Metadata => "metadata",
            Self::Rootfs => "rootfs",
            Self::Shm => "shm",
            Self::Thaw => "thaw",
            Self::Netns => "netns",
            Self::CniCache => "cni-cache",
            Self::Leases => "leases",
            Self::Shims => "shims",
            Self::LeakedMounts => "leaked-mounts",
            Self::Kill => "kill",
            Self::Abort => "abort",
        }
    }
}

/// The settings that can change while the proxy runs.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub mode: Mode,
    /// How long a CSI driver or a hung process gets before the janitor steps in.
    pub patience: Duration,
    pub disabled: BTreeSet<Repair>,
    pub max_repairs_per_minute: u32,
    /// Volumes are parked in `observe` mode too, since a file that was deleted cannot be made up for later.
    pub parks_while_observing: bool,
}

impl Policy {
    pub fn parks(&self) -> bool {
        (self.mode != Mode::Observe || self.parks_while_observing) && !self.disabled.contains(&Repair::Park)
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            mode: Mode::default(),
            patience: Duration::from_secs(30),
            disabled: BTreeSet::new(),
            max_repairs_per_minute: 600,
            parks_while_observing: false,
        }
    }
}
