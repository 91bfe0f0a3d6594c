//! The list of parked volumes.

use std::io;

use crate::kernel::{Dir, if_present};
use crate::model::{Layout, Parked};

/// Sorted by pod, then oldest first.
pub fn list(layout: &Layout) -> io::Result<Vec<Parked>> {
    let Some(dir) = if_present(Dir::trusted(layout.parked()))? else { return Ok(Vec::new()) };
    let mut parked: Vec<_> = dir.folders()?.iter().filter_map(|name| Parked::from_name(name)).collect();
    parked.sort();
    Ok(parked)
}

/// Makes the folder, which is best done before the disk is full.
pub fn create(layout: &Layout) -> io::Result<Dir> {
    let path = layout.parked();
    Dir::trusted(&layout.root)?.create(path.strip_prefix(&layout.root).unwrap_or(&path))
}
