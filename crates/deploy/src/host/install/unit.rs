//! The systemd unit that runs the kubelet, and the files from which it makes the kubelet's command line.

use std::path::PathBuf;

use anyhow::Result;

use crate::host::systemctl;
use engine::kubelet::{Kubelet, UNITS};
use engine::store::files;

/// The unit whose restart brings a new kubelet. Any other unit may merely have been where someone started it by hand.
pub fn of(kubelet: &Kubelet) -> Result<Option<String>> {
    let cgroups = files::read_text(format!("/proc/{}/cgroup", kubelet.pid))?.unwrap_or_default();
    let around: Vec<_> = cgroups
        .split(['/', '\n'])
        .filter(|name| name.ends_with(".service"))
        .collect();
    if let Some(unit) = UNITS.into_iter().find(|unit| around.contains(unit)) {
        return Ok(Some(unit.into()));
    }
    for unit in around.into_iter().chain(UNITS) {
        if systemctl::run(&["show", "--property=MainPID", "--value", unit])?
            == kubelet.pid.to_string()
        {
            return Ok(Some(unit.into()));
        }
    }
    Ok(None)
}

/// The unit's own file, its drop-ins and its environment files.
pub fn files(unit: &str) -> Result<Vec<PathBuf>> {
    let loaded = systemctl::run(&[
        "show",
        "--property=FragmentPath,DropInPaths,EnvironmentFiles",
        unit,
    ])?;
    Ok(loaded
        .split([' ', '=', '\n'])
        .filter(|word| word.starts_with('/'))
        .map(Into::into)
        .collect())
}

/// An edit may have changed the unit itself.
pub fn restart(unit: &str) -> Result<()> {
    systemctl::run(&["daemon-reload"])?;
    systemctl::run(&["restart", unit]).map(drop)
}
