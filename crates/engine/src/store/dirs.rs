//! The janitor's own folder beside the pods, which holds the parked volumes and the quarantine.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};

use crate::kernel::{Dir, IoContext, if_present};
use planner::model::{Layout, NodePath, STORE};

/// Among the pods, a link to `/proc`. The kubelet takes it for a mounted volume and leaves the whole folder alone,
/// also after a reboot.
const KEEP_OUT: &str = "keep-out";
/// Empty folders that were made while the disk had room.
const SPARES: &str = "spare";
const SPARE_COUNT: usize = 8;

/// Where the kubelet's folders are now. A disk can be mounted there at any time, so it is never remembered.
pub fn layout(kubelet_root: &std::path::Path) -> io::Result<Layout> {
    let root = kubelet_root
        .canonicalize()
        .doing("find the kubelet's root", kubelet_root.display())?;
    let usual = Layout::at(root);
    let Some(pods) = if_present(usual.pods.canonicalize()).doing("find", &usual.pods)? else {
        return Ok(usual);
    };
    let layout = Layout {
        pods: pods.into(),
        ..usual
    };
    let is_in_reach = match Dir::trusted(&layout.root)?.open(STORE) {
        Err(error) if error.kind() == ErrorKind::NotFound => Some(Dir::trusted(&layout.root)?),
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::CrossesDevices | ErrorKind::NotADirectory
            ) =>
        {
            None
        }
        store => Some(store?),
    }
    .map_or(Ok(false), |store| {
        store.shares_a_mount_with(&Dir::trusted(&layout.pods)?)
    })?;
    Ok(if is_in_reach {
        layout
    } else {
        layout.with_store_among_pods()
    })
}

/// Opens a folder in the store, making what is missing.
pub fn create(layout: &Layout, folder: &NodePath) -> io::Result<Dir> {
    let inside = folder
        .strip_prefix(&layout.store)
        .map_err(|_| ErrorKind::InvalidInput)?;
    let Ok(among_pods) = layout.store.strip_prefix(&layout.pods) else {
        return Dir::trusted(&layout.root)?.create(STORE)?.create(inside);
    };
    let create = || {
        let store = Dir::trusted(&layout.pods)?.create(among_pods)?;
        match store.link(KEEP_OUT.as_ref(), "/proc".as_ref()) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            _ => store.create(inside),
        }
    };
    // Until the link is there, the kubelet may remove the empty folders.
    if_present(create())?.map_or_else(create, Ok)
}

/// Makes what parking and releasing need, which is best done before the disk is full.
pub fn prepare(layout: &Layout) -> io::Result<()> {
    create(layout, &layout.parked())?;
    let spares = create(layout, &layout.store.join(SPARES))?;
    (spares.entries()?.len()..SPARE_COUNT)
        .try_for_each(|_| spares.make(format!("{:08x}", fastrand::u32(..)).as_ref(), 0o700))
}

/// Makes an empty folder in `parent`. On a full disk it is a spare one, since only a rename needs no room.
pub fn new_folder(layout: &Layout, parent: &Dir, name: &OsStr) -> io::Result<Dir> {
    match parent.make(name, 0o700) {
        Err(full) if super::is_full(&full) => {
            let spares = if_present(Dir::trusted(layout.store.join(SPARES)))?;
            let spare = spares
                .as_ref()
                .map(Dir::folders)
                .transpose()?
                .and_then(|mut names| names.pop());
            let (spares, spare) = spares.zip(spare).ok_or(full)?;
            spares.rename(&spare, parent, name)?;
        }
        made => made?,
    }
    parent.open(name)
}

/// Removes the store as far as it is empty.
pub fn remove(layout: &Layout) -> io::Result<()> {
    let Some(store) = if_present(Dir::trusted(&layout.store))? else {
        return Ok(());
    };
    if let Some(spares) = store.try_open(SPARES)? {
        spares
            .folders()?
            .iter()
            .try_for_each(|spare| spares.remove_empty(spare))?;
    }
    let lot = layout.parked();
    // One that holds anything stays.
    for folder in [
        &*layout.store.join(SPARES),
        &lot,
        lot.parent().unwrap_or(&lot),
        &layout.quarantine(),
    ] {
        let _ = std::fs::remove_dir(folder);
    }
    if store.entries()?.iter().all(|entry| entry.name == KEEP_OUT) {
        if_present(store.remove_file(KEEP_OUT))?;
        // Among the pods, the kubelet removes the folders above it.
        if_present(std::fs::remove_dir(&layout.store).doing("remove", &layout.store))?;
    }
    Ok(())
}
