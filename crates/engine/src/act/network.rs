//! Repairs what a sandbox's network leaves on the node: its netns file, its CNI cache file and its host-local lease. It
//! touches no interface or route.

use std::io::{self, ErrorKind};

use nix::mount::MntFlags;

use crate::kernel::Durability;
use crate::kernel::network::lease_owner;
use crate::kernel::{Dir, IoContext, MountNamespace, flags, if_present};
use crate::store;
use crate::store::moves::move_to_quarantine;
use planner::model::{ItemId, Layout, NodePath, PodRef};

#[derive(Clone, Copy, PartialEq)]
pub enum Keep {
    /// The lowest mount of a namespace stays, and so does the file under it.
    Namespace,
    Nothing,
}

pub fn clear_netns(path: &NodePath, keep: Keep) -> io::Result<bool> {
    let (mut changed, kept) = MountNamespace::enter(None, |namespace| {
        let mut changed = false;
        // Propagation within a stack takes several mounts at a time, so what to keep is decided anew each round.
        loop {
            let table = namespace.table()?;
            let mut layers = table.in_trees(table.trees_within(path));
            let kept = layers
                .iter()
                .rposition(|layer| keep == Keep::Namespace && layer.fs_type == "nsfs");
            layers.truncate(kept.unwrap_or(layers.len()));
            let Some(top) = layers.first() else {
                return Ok((changed, kept.is_some()));
            };
            namespace.unmount(top, MntFlags::MNT_DETACH)?;
            changed = true;
        }
    })?;
    if !kept {
        let (dir, name) = Dir::trusted_parent_of(path)?;
        if let Ok(file) = dir.open_plain(name) {
            flags::unpin(file).doing("clear the flags of", path)?;
        }
        changed |= if_present(dir.remove_file(name))?.is_some();
    }
    Ok(changed)
}

pub fn move_cache(layout: &Layout, pod: &PodRef, path: &NodePath, id: &ItemId) -> io::Result<bool> {
    let (dir, name) = Dir::trusted_parent_of(path)?;
    match move_to_quarantine(layout, pod, &dir, name, id) {
        Err(error) if error.kind() == ErrorKind::CrossesDevices => {
            let content = dir.read(name)?;
            store::quarantine::prepare(layout, pod, path.clone(), id)?.write(
                store::quarantine::DATA,
                &content,
                Durability::Synced,
            )?;
            dir.remove_file(name)?;
        }
        moved => moved?,
    }
    Ok(true)
}

pub fn release_lease(path: &NodePath, sandbox: &str) -> io::Result<bool> {
    let (network, address) = Dir::trusted_parent_of(path)?;
    // The host-local plugin holds this while it hands out addresses.
    let lock = network.open_plain("lock").map_err(io::Error::other)?;
    lock.lock().doing("lock", network.path())?;
    if lease_owner(&network.read(address)?) != sandbox.as_bytes() {
        return Ok(false);
    }
    network.remove_file(address).map(|()| true)
}
