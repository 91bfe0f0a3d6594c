//! Files that were moved aside, each in a folder with the record of its origin. Only an operator removes one.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};

use serde::{Deserialize, Serialize};

use crate::kernel::Durability;
use crate::kernel::{Dir, if_present};
use planner::model::{ItemId, Layout, NodePath, PodRef};

pub const DATA: &str = "data";
const RECORD: &str = "record.json";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub time: jiff::Timestamp,
    pub pod: PodRef,
    pub origin: NodePath,
}

#[derive(Debug)]
pub struct Item {
    pub id: String,
    /// The files themselves.
    pub path: NodePath,
    /// Without it, the action log still has the origin.
    pub record: io::Result<Record>,
}

/// Makes the folder and the record for a new item. The item exists once its [`DATA`] does.
pub fn prepare(layout: &Layout, pod: &PodRef, origin: NodePath, id: &ItemId) -> io::Result<Dir> {
    let time = jiff::Timestamp::now();
    let item = super::dirs::create(layout, &layout.quarantine().join(id.to_string()))?;
    item.write(
        RECORD,
        &super::encode(&Record {
            time,
            pod: pod.clone(),
            origin,
        })?,
        Durability::Cached,
    )?;
    Ok(item)
}

/// Removes the folder and the record of an item that has no data, or none any more.
pub fn discard(item: &Dir) -> io::Result<()> {
    if item.has(DATA)? {
        return Err(ErrorKind::DirectoryNotEmpty.into());
    }
    if_present(item.remove_file(RECORD))?;
    let (all, id) = Dir::trusted_parent_of(item.path())?;
    all.remove_empty(id)
}

/// Oldest first. What was put in the usual place stays there when the pods get a disk of their own.
pub fn list(layout: &Layout) -> io::Result<Vec<Item>> {
    let mut items = Vec::new();
    for place in BTreeSet::from([layout.quarantine(), Layout::at(&*layout.root).quarantine()]) {
        let Some(all) = if_present(Dir::trusted(place))? else {
            continue;
        };
        for name in all.folders()? {
            let Some(dir) = all.try_open(&name)? else {
                continue;
            };
            if let (true, Ok(id)) = (dir.has(DATA)?, name.into_string()) {
                let record = dir.read(RECORD).and_then(|bytes| super::decode(&bytes));
                items.push(Item {
                    id,
                    path: dir.path().join(DATA),
                    record,
                });
            }
        }
    }
    items.sort_by(|a, b| a.id.cmp(&b.id));
    Ok(items)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_records_stay_readable() {
        let stored = br#"{"format":1,"time":"2026-01-02T03:04:05Z","pod":{"uid":"u","namespace":"n","name":"p"},"origin":"/a\\x0ab"}"#;
        let record: Record = crate::store::decode(stored).unwrap();
        assert_eq!(
            (record.pod.to_string(), record.origin),
            ("n/p".into(), "/a\nb".into())
        );
    }
}
