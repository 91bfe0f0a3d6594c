//! An operator's way back out of the quarantine and the parking lot.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};

use super::folders::rename;
use crate::kernel::Dir;
use crate::model::{Layout, NodePath, Parked};
use crate::store::quarantine::{self, Item};

pub fn quarantined(layout: &Layout, item: &Item, to: &NodePath) -> io::Result<()> {
    let (folder, data) = Dir::trusted_parent_of(&item.path)?;
    move_out(layout, &folder, data, to)?;
    quarantine::discard(&folder)
}

pub fn parked(layout: &Layout, parked: &Parked, to: &NodePath) -> io::Result<()> {
    move_out(layout, &Dir::trusted(layout.parked())?, parked.name().as_ref(), to)?;
    super::placeholder::remove_links_to(layout, parked)
}

/// Only an empty folder at `to` is replaced.
fn move_out(layout: &Layout, from: &Dir, name: &OsStr, to: &NodePath) -> io::Result<()> {
    let (parent, new_name) = to.parent().zip(to.file_name()).ok_or(ErrorKind::InvalidInput)?;
    let parent = match parent.strip_prefix(&layout.pods) {
        Ok(relative) => Dir::trusted(&layout.pods)?.create(relative)?,
        Err(_) => Dir::trusted(parent)?,
    };
    let _ = parent.remove_empty(new_name);
    rename(from, name, &parent, new_name)
}
