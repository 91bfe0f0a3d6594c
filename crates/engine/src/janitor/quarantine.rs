//! `quarantine list`, `restore` and `drop`, for quarantined files and parked volumes alike. Nothing is overwritten.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use crate::config::Settings;
use crate::kernel::{Dir, mountinfo, walk};
use crate::parking;
use crate::store::{self, action_log, dirs, moves};
use planner::model::{Cause, Layout, NodePath, PodRef, printable};

/// For each item. Beyond this many files its size is a lower bound.
const FILES_MEASURED: usize = 100_000;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Quarantined,
    Parked,
}

/// `time`, `pod` and `origin` are missing if its record was lost.
#[derive(Serialize)]
pub struct Item {
    pub id: String,
    pub kind: Kind,
    pub time: Option<jiff::Timestamp>,
    pub pod: Option<PodRef>,
    pub origin: Option<NodePath>,
    pub path: NodePath,
    /// Without what is mounted in it.
    pub bytes: u64,
    pub mounts: usize,
}

pub fn list(settings: &Settings) -> Result<Vec<Item>> {
    let layout = dirs::layout(&settings.kubelet_root)?;
    let mounts = mountinfo::of_volumes(&layout)?;
    let parked = store::parked::list(&layout)?
        .into_iter()
        .map(|parked| Item {
            id: parked.id(),
            kind: Kind::Parked,
            time: parked
                .time
                .try_into()
                .ok()
                .and_then(|time| jiff::Timestamp::from_nanosecond(time).ok()),
            pod: Some(parked.pod()),
            origin: Some(layout.pod(&parked.uid).join(parked.relative())),
            bytes: walk::size(&parked.path(&layout), &mut { FILES_MEASURED }),
            mounts: mounts.within(&parked.path(&layout)).count(),
            path: parked.path(&layout),
        });
    let quarantined = store::quarantine::list(&layout)?.into_iter().map(|item| {
        let bytes = walk::size(&item.path, &mut { FILES_MEASURED });
        let record = item.record.ok();
        Item {
            id: item.id,
            kind: Kind::Quarantined,
            time: record.as_ref().map(|record| record.time),
            pod: record.as_ref().map(|record| record.pod.clone()),
            origin: record.map(|record| record.origin),
            mounts: mounts.within(&item.path).count(),
            path: item.path,
            bytes,
        }
    });
    Ok(parked.chain(quarantined).collect())
}

/// Returns where the item now is.
pub fn restore(settings: &Settings, id: &str, to: Option<&Path>) -> Result<NodePath> {
    let layout = dirs::layout(&settings.kubelet_root)?;
    let to = to.map(|to| destination(&layout, to)).transpose()?;
    let restored = match store::parked::list(&layout)?
        .iter()
        .find(|parked| parked.id() == id)
    {
        Some(parked) => parking::offline::restore(settings, &layout, parked, to),
        None => restore_files(settings, &layout, id, to),
    };
    restored.map_err(|error| match error.downcast_ref().map(io::Error::kind) {
        Some(ErrorKind::AlreadyExists) => {
            error.context("nothing is overwritten; give another place with --to")
        }
        _ => error,
    })
}

/// Hands the item to the kubelet, which deletes it.
pub fn discard(settings: &Settings, id: &str) -> Result<()> {
    let layout = dirs::layout(&settings.kubelet_root)?;
    if let Some(parked) = store::parked::list(&layout)?
        .iter()
        .find(|parked| parked.id() == id)
    {
        return parking::offline::discard(settings, &layout, parked);
    }
    let item = find(&layout, id)?;
    take_out(settings, &item, "drop".into(), |_, _| {
        moves::discard(&layout, &item.path)
    })
}

fn find(layout: &Layout, id: &str) -> Result<store::quarantine::Item> {
    let item = store::quarantine::list(layout)?
        .into_iter()
        .find(|item| item.id == id);
    item.with_context(|| {
        format!(
            "there is no item {:?}; see `cri-janitor quarantine list`",
            printable(id)
        )
    })
}

/// `work` gets the item's folder and the name of its files there.
fn take_out(
    settings: &Settings,
    item: &store::quarantine::Item,
    action: String,
    work: impl FnOnce(&Dir, &OsStr) -> io::Result<()>,
) -> Result<()> {
    let pod = item
        .record
        .as_ref()
        .map(|record| record.pod.clone())
        .unwrap_or_default();
    let logged = action_log::Item {
        id: &item.id,
        pod: &pod,
        cause: Cause::FilesUnderMountPoint,
        path: &item.path,
    };
    let (folder, data) = Dir::trusted_parent_of(&item.path)?;
    settings
        .action_log()
        .around(&logged, action, || work(&folder, data))?;
    Ok(store::quarantine::discard(&folder)?)
}

fn destination(layout: &Layout, to: &Path) -> Result<NodePath> {
    let to = std::path::absolute(to)?;
    let (parent, name) = to
        .parent()
        .zip(to.file_name())
        .context("--to needs a name at its end")?;
    let to = NodePath::from(
        parent
            .canonicalize()
            .with_context(|| format!("--to: {}", NodePath::from(parent)))?
            .join(name),
    );
    ensure!(
        !to.starts_with(&layout.pods),
        "{to} is among the pods' folders, where the kubelet could delete it"
    );
    Ok(to)
}

fn restore_files(
    settings: &Settings,
    layout: &Layout,
    id: &str,
    to: Option<NodePath>,
) -> Result<NodePath> {
    let item = find(layout, id)?;
    let to = match (to, &item.record) {
        (Some(to), _) => to,
        (None, Err(error)) => bail!("its origin is not known ({error}); give a place with --to"),
        (None, Ok(record))
            if record.origin.starts_with(&layout.pods) && !layout.pod(&record.pod.uid).exists() =>
        {
            bail!(
                "its pod is gone, and with it {}; give a place with --to",
                record.origin
            )
        }
        (None, Ok(record)) => record.origin.clone(),
    };
    take_out(
        settings,
        &item,
        format!("restore to {to}"),
        |folder, data| moves::move_out(layout, folder, data, &to),
    )?;
    Ok(to)
}
