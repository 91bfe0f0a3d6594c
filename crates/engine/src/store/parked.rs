//! Lists the parked volumes, whose names are their records. Only `parking` moves them.

use std::ffi::OsString;
use std::io;

use crate::kernel::{Dir, if_present};
use planner::model::{Layout, Parked};

/// Sorted by pod, then oldest first.
pub fn list(layout: &Layout) -> io::Result<Vec<Parked>> {
    let Some(dir) = if_present(Dir::trusted(layout.parked()))? else {
        return Ok(Vec::new());
    };
    let mut parked: Vec<_> = dir
        .folders()?
        .iter()
        .filter_map(|name| Parked::from_name(name))
        .collect();
    parked.sort();
    Ok(parked)
}

/// One pod's that go back, in that order: newest first, since a plugin's folder may have been parked after one of its
/// volumes.
pub fn going_back(layout: &Layout, uid: &str) -> io::Result<Vec<Parked>> {
    Ok(list(layout)?
        .into_iter()
        .rev()
        .filter(|parked| parked.uid == uid && parked.goes_back())
        .collect())
}

/// The names of the volumes that it holds.
pub fn volumes(layout: &Layout, parked: &Parked) -> io::Result<Vec<OsString>> {
    match parked.volume() {
        Some(volume) => Ok(vec![volume.into()]),
        None => if_present(Dir::trusted(parked.path(layout)))?
            .map_or(Ok(Vec::new()), |plugin| plugin.folders()),
    }
}
