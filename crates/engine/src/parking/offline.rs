//! Parking for the commands that need no proxy: `quarantine`, `uninstall` and the revert.

use std::io;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::{placeholder, volume};
use crate::config::Settings;
use crate::kernel::{Dir, if_present};
use crate::store::action_log::Item;
use crate::store::{Entry, PodLock, dirs, markers, moves, parked};
use planner::faults::exposed;
use planner::model::{Cause, Layout, NodePath, Outcome, Parked, Pod};

const LOCK_WAIT: Duration = Duration::from_secs(5);

/// Moves one parked volume back, or to `to`. Returns where it now is.
pub fn restore(
    settings: &Settings,
    layout: &Layout,
    parked: &Parked,
    to: Option<NodePath>,
) -> Result<NodePath> {
    let Some(to) = to else {
        ensure!(
            is_expected_back(layout, parked)?,
            "its pod is over, and the kubelet would delete through its mounts; give a place with --to"
        );
        put_back(settings, layout, parked)?;
        return Ok(layout.pod(&parked.uid).join(parked.relative()));
    };
    let move_out = || {
        moves::move_out(
            layout,
            &Dir::trusted(layout.parked())?,
            parked.name().as_ref(),
            &to,
        )
    };
    by_hand(
        settings,
        layout,
        parked,
        format!("restore to {to}"),
        move_out,
    )?;
    Ok(to)
}

/// Hands one to the kubelet to delete.
pub fn discard(settings: &Settings, layout: &Layout, parked: &Parked) -> Result<()> {
    ensure!(
        !is_expected_back(layout, parked)?,
        "its pod may still need it"
    );
    by_hand(settings, layout, parked, "drop".into(), || {
        moves::discard(layout, &parked.path(layout))
    })
}

fn by_hand(
    settings: &Settings,
    layout: &Layout,
    parked: &Parked,
    action: String,
    work: impl FnOnce() -> io::Result<()>,
) -> Result<()> {
    let mut lock = PodLock::take(&settings.run_dir(), &parked.uid, LOCK_WAIT)?;
    ensure!(lock.held, "its pod is being started or repaired; try again");
    let item = Item {
        id: &parked.id(),
        pod: &parked.pod(),
        cause: Cause::ParkedVolume,
        path: &parked.path(layout),
    };
    settings.action_log().around(&item, action, work)?;
    placeholder::remove_links_to(layout, parked)?;
    let _ = lock.mark_changed();
    Ok(())
}

/// Puts back the parked volumes that the kubelet still expects, and returns their paths. Any
/// other stays parked: back in its pod's folder, a restarted kubelet would delete through its mounts.
pub fn put_back_expected(settings: &Settings) -> Result<Vec<NodePath>> {
    let Some(layout) = if_present(dirs::layout(&settings.kubelet_root))? else {
        return Ok(Vec::new());
    };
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
    let Some(layout) = if_present(dirs::layout(&settings.kubelet_root))? else {
        return Ok(());
    };
    Ok(dirs::remove(&layout)?)
}

fn put_back(settings: &Settings, layout: &Layout, parked: &Parked) -> Result<bool> {
    let pod = Pod {
        id: parked.pod(),
        ..Pod::default()
    };
    let lock = PodLock::take(&settings.run_dir(), &parked.uid, LOCK_WAIT);
    let log = settings.action_log();
    let finding = exposed::putting_back(&pod, layout, parked);
    let _ = log.append([Entry::intent(&finding)]);
    let moved = volume::put_back(layout, &pod.id, parked);
    let outcome = moved.as_ref().map_or_else(
        |error| Outcome::Failed(error.to_string()),
        |moved| Ok(*moved).into(),
    );
    let _ = log.append([Entry::result(&finding, &outcome)]);
    let moved = moved?;
    let _ = lock.and_then(|mut lock| lock.mark_changed());
    Ok(moved)
}
