//! Parking for the commands that need no proxy: `quarantine restore`, `uninstall` and the revert.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::{placeholder, seal, volume};
use crate::config::Settings;
use crate::faults::exposed;
use crate::kernel::{Dir, if_present};
use crate::model::{Cause, Layout, NodePath, Parked, ParkedAs, Pod};
use crate::store::{Entry, PodLock, home, markers, moves, parked};

const LOCK_WAIT: Duration = Duration::from_secs(5);

/// Moves one parked volume back, or to `to`. Returns where it now is.
pub fn restore(settings: &Settings, layout: &Layout, parked: &Parked, to: Option<NodePath>) -> Result<NodePath> {
    let Some(to) = to else {
        ensure!(
            is_expected_back(layout, parked)?,
            "its pod is over, and the kubelet would delete through its mounts; give a place with --to"
        );
        put_back(settings, layout, parked)?;
        return Ok(layout.pod(&parked.uid).join(parked.relative()));
    };
    let mut lock = PodLock::take(&settings.run_dir(), &parked.uid, LOCK_WAIT)?;
    ensure!(lock.held, "its pod is being started or repaired; try again");
    settings.action_log().append([Entry::restore(&parked.pod(), Cause::ParkedVolume, &parked.path(layout), &to)])?;
    moves::move_out(layout, &Dir::trusted(layout.parked())?, parked.name().as_ref(), &to)?;
    placeholder::remove_links_to(layout, parked)?;
    let _ = lock.mark_changed();
    Ok(to)
}

/// Puts back the parked volumes that the kubelet still expects, and returns their paths. Any
/// other stays parked: back in its pod's folder, a restarted kubelet would delete through its mounts.
pub fn put_back_expected(settings: &Settings) -> Result<Vec<NodePath>> {
    let Some(layout) = if_present(home::layout(&settings.kubelet_root))? else { return Ok(Vec::new()) };
    let mut restored = Vec::new();
    for parked in parked::list(&layout)?.iter().rev() {
        if is_expected_back(&layout, parked)? && put_back(settings, &layout, parked)? {
            restored.push(layout.pod(&parked.uid).join(parked.relative()));
        }
    }
    Ok(restored)
}

fn is_expected_back(layout: &Layout, parked: &Parked) -> Result<bool> {
    Ok(parked.goes_back() && !markers::is_torn_down(layout, parked)?)
}

/// For a node that no proxy serves any more: removes the janitor's folder beside the pods, as far as nothing is kept
/// in it.
pub fn retire(settings: &Settings) -> Result<()> {
    let Some(layout) = if_present(home::layout(&settings.kubelet_root))? else { return Ok(()) };
    for sealed in parked::list(&layout)?.iter().filter(|parked| parked.kind == ParkedAs::Sealed) {
        seal::release(&layout, sealed)?;
    }
    Ok(home::remove(&layout)?)
}

fn put_back(settings: &Settings, layout: &Layout, parked: &Parked) -> Result<bool> {
    let pod = Pod { id: parked.pod(), ..Pod::default() };
    let lock = PodLock::take(&settings.run_dir(), &parked.uid, LOCK_WAIT);
    let _ = settings.action_log().append([Entry::intent(&exposed::putting_back(&pod, layout, parked))]);
    let moved = volume::put_back(layout, &pod.id, parked)?;
    let _ = lock.and_then(|mut lock| lock.mark_changed());
    Ok(moved)
}
