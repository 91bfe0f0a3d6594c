//! What was moved aside, quarantined files and parked volumes alike, and the ways back.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use crate::act::{self, parking, seal};
use crate::config::Settings;
use crate::faults::exposed;
use crate::kernel::{Dir, if_present, mountinfo, walk};
use crate::model::{Cause, Layout, NodePath, Parked, ParkedAs, Pod, PodRef, printable};
use crate::observe::resolve_layout;
use crate::store::action_log::{ActionLog, Entry};
use crate::store::{self, lock::PodLock, markers};

/// For each item. Beyond this many files its size is a lower bound.
const FILES_MEASURED: usize = 100_000;
const LOCK_WAIT: Duration = Duration::from_secs(5);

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

fn id_of(parked: &Parked) -> String {
    format!("parked-{}", parked.time)
}

fn owner(parked: &Parked) -> PodRef {
    PodRef { uid: parked.uid.clone(), ..PodRef::default() }
}

pub fn list(settings: &Settings) -> Result<Vec<Item>> {
    let layout = resolve_layout(settings)?;
    let mounts = mountinfo::of_volumes(&layout)?;
    let parked = store::parked::list(&layout)?.into_iter().map(|parked| Item {
        id: id_of(&parked),
        kind: Kind::Parked,
        time: parked.time.try_into().ok().and_then(|time| jiff::Timestamp::from_nanosecond(time).ok()),
        pod: Some(owner(&parked)),
        origin: Some(layout.pod(&parked.uid).join(parked.relative())),
        bytes: Dir::trusted(parked.path(&layout)).map_or(0, |dir| walk::size(dir, &mut { FILES_MEASURED })),
        mounts: mounts.within(&parked.path(&layout)).count(),
        path: parked.path(&layout),
    });
    let quarantined = store::quarantine::list(&layout)?.into_iter().map(|item| {
        let (bytes, record) = (item.size(&mut { FILES_MEASURED }), item.record.ok());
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
    let layout = resolve_layout(settings)?;
    let to = to.map(|to| destination(&layout, to)).transpose()?;
    let restored = match store::parked::list(&layout)?.iter().find(|parked| id_of(parked) == id) {
        Some(parked) => restore_parked_volume(settings, &layout, parked, to),
        None => restore_files(settings, &layout, id, to),
    };
    restored.map_err(|error| match error.downcast_ref().map(std::io::Error::kind) {
        Some(ErrorKind::CrossesDevices) => {
            error.context("it can only be moved within its filesystem; copy it out instead")
        }
        Some(ErrorKind::AlreadyExists) => error.context("nothing is overwritten; give another place with --to"),
        _ => error,
    })
}

fn destination(layout: &Layout, to: &Path) -> Result<NodePath> {
    let to = std::path::absolute(to)?;
    let (parent, name) = to.parent().zip(to.file_name()).context("--to needs a name at its end")?;
    let to =
        NodePath::from(parent.canonicalize().with_context(|| format!("--to: {}", NodePath::from(parent)))?.join(name));
    ensure!(!to.starts_with(&layout.pods), "{to} is among the pods' folders, where the kubelet could delete it");
    Ok(to)
}

fn restore_files(settings: &Settings, layout: &Layout, id: &str, to: Option<NodePath>) -> Result<NodePath> {
    let item = store::quarantine::list(layout)?.into_iter().find(|item| item.id == id);
    let item =
        item.with_context(|| format!("there is no item {:?}; see `cri-janitor quarantine list`", printable(id)))?;
    let to = match (to, &item.record) {
        (Some(to), _) => to,
        (None, Err(error)) => bail!("its origin is not known ({error}); give a place with --to"),
        (None, Ok(record)) if record.origin.starts_with(&layout.pods) && !layout.pod(&record.pod.uid).exists() => {
            bail!("its pod is gone, and with it {}; give a place with --to", record.origin)
        }
        (None, Ok(record)) => record.origin.clone(),
    };
    let pod = item.record.as_ref().map(|record| record.pod.clone()).unwrap_or_default();
    action_log(settings).append([Entry::restore(&pod, Cause::FilesUnderMountPoint, &item.path, &to)])?;
    act::restore::quarantined(layout, &item, &to)?;
    Ok(to)
}

fn restore_parked_volume(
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
    let mut lock = PodLock::take(&settings.run_dir(), &parked.uid, LOCK_WAIT)?;
    ensure!(lock.held, "its pod is being started or repaired; try again");
    action_log(settings).append([Entry::restore(&owner(parked), Cause::ParkedVolume, &parked.path(layout), &to)])?;
    act::restore::parked(layout, parked, &to)?;
    let _ = lock.mark_changed();
    Ok(to)
}

/// Puts back the parked volumes that the kubelet still expects, of one pod or of all, and returns their paths. Any
/// other stays parked: back in its pod's folder, a restarted kubelet would delete through its mounts.
pub fn put_back_expected(settings: &Settings, uid: Option<&str>) -> Result<Vec<PathBuf>> {
    let Some(layout) = if_present(resolve_layout(settings))? else { return Ok(Vec::new()) };
    let mut restored = Vec::new();
    for parked in store::parked::list(&layout)?.iter().rev().filter(|parked| uid.is_none_or(|uid| uid == parked.uid)) {
        if is_expected_back(&layout, parked)? && put_back(settings, &layout, parked)? {
            restored.push(layout.pod(&parked.uid).join(parked.relative()).to_path_buf());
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
    let Some(layout) = if_present(resolve_layout(settings))? else { return Ok(()) };
    for sealed in store::parked::list(&layout)?.iter().filter(|parked| parked.kind == ParkedAs::Sealed) {
        seal::release(&layout, sealed)?;
    }
    Ok(store::home::remove(&layout)?)
}

fn action_log(settings: &Settings) -> ActionLog {
    ActionLog::new(&settings.state_dir, &settings.listen)
}

fn put_back(settings: &Settings, layout: &Layout, parked: &Parked) -> Result<bool> {
    let pod = Pod { id: owner(parked), ..Pod::default() };
    let lock = PodLock::take(&settings.run_dir(), &parked.uid, LOCK_WAIT);
    let _ = action_log(settings).append([Entry::intent(&exposed::putting_back(&pod, layout, parked))]);
    let moved = parking::put_back(layout, &pod.id, parked)?;
    let _ = lock.and_then(|mut lock| lock.mark_changed());
    Ok(moved)
}
