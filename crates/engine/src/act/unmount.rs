//! Carries out an unmount plan, step by step. Each step acts only on the very mount that was planned.

use std::io::{self, ErrorKind};

use nix::mount::MntFlags;

use crate::kernel::{MountNamespace, mountinfo, subtree};
use crate::store::PodLock;
use planner::model::{
    Layout, Mount, MountRef, MountTable, NodePath, PathKind, UnmountMode, UnmountPlan, UnmountStep,
};

/// A pod that shares a parked volume can rename a folder in it between the read of the table and the unmount.
const TRIES_IF_MOVED: u32 = 8;

/// Tells the pod's next start which volumes are about to be only bare folders.
pub fn mark_bare(
    layout: &Layout,
    uid: &str,
    lock: &mut PodLock,
    plan: &UnmountPlan,
) -> io::Result<()> {
    let folder = layout.pod(uid);
    let known = lock.record.bare.len();
    if !plan
        .steps
        .iter()
        .any(|step| step.target.point.starts_with(&folder))
    {
        return Ok(());
    }
    let table = mountinfo::of_folders(layout, &[&folder])?;
    for mount in plan
        .steps
        .iter()
        .filter_map(|step| table.get(step.target.id))
    {
        let is_volume = match mount.point.strip_prefix(&folder).map(PathKind::of) {
            Ok(PathKind::Scratch) => mount.is_memory_volume(),
            place => matches!(place, Ok(PathKind::DriverVolume | PathKind::KubeletVolume)),
        };
        if is_volume && !lock.record.bare.contains(&mount.point) {
            lock.record.bare.push(mount.point.clone());
        }
    }
    if lock.record.bare.len() == known {
        return Ok(());
    }
    // What was not saved must not let a later step of this job pass for recorded.
    lock.save()
        .inspect_err(|_| lock.record.bare.truncate(known))
}

pub fn run(layout: &Layout, uid: &str, plan: &UnmountPlan) -> io::Result<bool> {
    let own = layout.pod(uid);
    let parked = layout.parked();
    let lies_in = |folders: &&[&NodePath]| {
        let mut mounts = plan
            .steps
            .iter()
            .flat_map(|step| step.cut.iter().chain([&step.target]));
        plan.namespace.is_none()
            && mounts.all(|mount| folders.iter().any(|folder| mount.point.starts_with(folder)))
    };
    // The pod's folder comes first, so that a volume which is being parked is not missed.
    let both = [&own, &parked];
    let folders = [&both[1..], &both].into_iter().find(lies_in);
    MountNamespace::enter(plan.namespace.as_ref(), |namespace| {
        let read = || {
            folders
                .and_then(|folders| subtree::below(folders).ok())
                .map_or_else(|| namespace.table(), Ok)
        };
        let mut table = read()?;
        let mut changed = false;
        // A whole tree is compared with the first table, so it gets no second.
        let mut tries = 1..if plan
            .steps
            .iter()
            .any(|step| step.mode == UnmountMode::WholeTree)
        {
            1
        } else {
            TRIES_IF_MOVED
        };
        loop {
            let mut first_error = None;
            for step in &plan.steps {
                match take(layout, namespace, &table, read, step) {
                    Ok(()) => changed = true,
                    // It went along with another, or someone else was quicker.
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    Err(error) => drop(first_error.get_or_insert(error)),
                }
            }
            table = read()?;
            let Some(left) = plan
                .steps
                .iter()
                .find_map(|step| find(layout, &table, &step.target).ok())
            else {
                return Ok(changed);
            };
            let may_have_moved = left.point.starts_with(&parked)
                && first_error
                    .as_ref()
                    .is_none_or(|error| error.kind() == ErrorKind::NotADirectory);
            if !may_have_moved || tries.next().is_none() {
                return Err(first_error.unwrap_or_else(|| {
                    io::Error::other(format!("no path reaches {}", left.point))
                }));
            }
        }
    })
}

fn take(
    layout: &Layout,
    namespace: &MountNamespace,
    table: &MountTable,
    read_again: impl Fn() -> io::Result<MountTable>,
    step: &UnmountStep,
) -> io::Result<()> {
    let mount = find(layout, table, &step.target)?;
    if let Some(parent) = &step.cut {
        namespace.make_private(find(layout, table, parent)?)?;
    }
    // A lazy unmount takes all that is below, so that must be what the plan saw: nothing, or for a whole tree no more.
    let holds_only_the_known =
        |known: usize| Ok::<_, io::Error>(read_again()?.unmount_order(mount).len() <= known);
    if step.mode == UnmountMode::WholeTree
        && holds_only_the_known(table.unmount_order(mount).len())?
    {
        namespace.make_tree_private(mount)?;
        return namespace.unmount(mount, MntFlags::MNT_DETACH);
    }
    let is_lazy = step.mode == UnmountMode::Lazy;
    match namespace.unmount(mount, MntFlags::empty()) {
        Err(error)
            if error.kind() == ErrorKind::ResourceBusy && is_lazy && holds_only_the_known(1)? =>
        {
            namespace.unmount(mount, MntFlags::MNT_DETACH)
        }
        unmounted => unmounted,
    }
}

/// The planned mount, if that ID still means it. It may have been parked since.
pub(super) fn find<'a>(
    layout: &Layout,
    table: &'a MountTable,
    target: &MountRef,
) -> io::Result<&'a Mount> {
    let is_same = |mount: &&Mount| {
        mount.device == target.device
            && (mount.point == target.point || mount.point.starts_with(layout.parked()))
    };
    table
        .get(target.id)
        .filter(is_same)
        .ok_or_else(|| ErrorKind::NotFound.into())
}
