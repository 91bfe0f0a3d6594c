//! Walks a tree that a pod made, without following a symlink or entering a mount.

use std::io;
use std::path::Path;

use super::{Dir, Entry, Kind};

/// Each level holds a descriptor.
const DEEPEST: usize = 500;

pub enum Next {
    Enter,
    Skip,
    Stop,
}

/// Calls `visit` with each entry and the folder that holds it. What vanishes or cannot be opened is passed over.
/// Returns false if the walk was stopped.
pub fn walk(top: Dir, mut visit: impl FnMut(&Dir, &Entry) -> io::Result<Next>) -> io::Result<bool> {
    let mut levels = vec![(top.entries()?, top)];
    while let Some((entries, dir)) = levels.last_mut() {
        let Some(entry) = entries.pop() else {
            levels.pop();
            continue;
        };
        let below = match visit(dir, &entry)? {
            Next::Stop => return Ok(false),
            Next::Enter if entry.kind == Kind::Dir => dir
                .open(&entry.name)
                .and_then(|dir| Ok((dir.entries()?, dir)))
                .ok(),
            Next::Enter | Next::Skip => None,
        };
        if levels.len() < DEEPEST {
            levels.extend(below);
        }
    }
    Ok(true)
}

/// The bytes in a file or a tree at a path that no pod controls. It counts at most `budget` entries, and uses that up.
pub fn size(path: &Path, budget: &mut usize) -> u64 {
    let top = match path.symlink_metadata() {
        Ok(data) if data.is_dir() => Dir::trusted(path),
        data => return data.map_or(0, |file| file.len()),
    };
    let Ok(top) = top else { return 0 };
    let mut bytes = 0;
    let _ = walk(top, |dir, entry| {
        *budget = budget.saturating_sub(1);
        if entry.kind == Kind::File {
            bytes += dir
                .open_plain(&entry.name)
                .and_then(|file| file.metadata())
                .map_or(0, |file| file.len());
        }
        Ok(if *budget == 0 {
            Next::Stop
        } else {
            Next::Enter
        })
    });
    bytes
}
