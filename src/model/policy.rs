//! What the operator allows: the mode, the switch for each kind of repair, and the limits.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[derive(clap::ValueEnum, strum::Display, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Mode {
    /// Relay unchanged, and report what would be done
    Observe,
    /// Make the repairs that lose nothing
    #[default]
    Repair,
    /// Also kill a hung shim and abort a hung mount
    Force,
}

/// A kind of repair, with its own switch in the config file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[derive(strum::Display, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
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
