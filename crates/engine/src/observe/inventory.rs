//! The cheap part of a reconcile: joins the runtime's lists with the mount table, the cgroups and the pods' folders.
//!
//! It enters no mount and starts no worker, so it cannot hang on a pod.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::Caller;
use super::first_reads::FirstReads;
use super::kubelet::origin::Manifests;
use super::node::{block_devices, cgroups, folder, host_binds};
use super::runtime::{orphans, tasks};
use super::scope::{Depth, Selection};
use super::state::PodStates;
use crate::config::Settings;
use crate::kernel::mountinfo;
use crate::store;
use crate::store::gate;
use planner::model::{
    InitProcess, Known, Layout, Mount, MountTable, NodePath, Pod, Snapshot, Task, TaskState,
};

pub fn take(
    states: &PodStates,
    settings: &Settings,
    reads: &FirstReads,
    netns_seen: &orphans::NetnsSeen,
    snapshot: &mut Snapshot,
) -> io::Result<()> {
    let scope = &reads.scope;
    snapshot.mounts = mountinfo::own()?;
    snapshot.guarded_since = gate::armed_since(&settings.run_dir());
    snapshot.aliases = aliases(&snapshot.layout, &snapshot.mounts);
    add_pods(states, settings, snapshot, reads);
    if scope.orphans {
        let search = orphans::Search {
            listed_at: snapshot.now,
            runtime: snapshot.runtime,
            runtime_socket: &settings.runtime_socket,
            pods: &snapshot.pods,
            notes: &reads.notes,
            mounts: &snapshot.mounts,
            earlier: std::mem::take(&mut netns_seen.lock()),
        };
        let orphans = search.run();
        *netns_seen.lock() = orphans
            .as_deref()
            .map_or(search.earlier, orphans::netns_times);
        snapshot.orphans = orphans.into();
    }
    if scope.pods == Selection::Node {
        prune(states, snapshot, reads);
    }
    Ok(())
}

/// In a thorough reconcile a healthy pod's folder and cgroups are read too.
fn add_pods(states: &PodStates, settings: &Settings, snapshot: &mut Snapshot, reads: &FirstReads) {
    let mut pods: BTreeMap<_, _> = reads
        .uids
        .iter()
        .map(|uid| (uid.as_str(), Pod::default()))
        .collect();
    for parked in &reads.parked {
        if let Some(pod) = pods.get_mut(parked.uid.as_str()) {
            pod.parked.push(parked.clone());
        }
    }
    tasks::add_tasks(states, &settings.runtime_socket, snapshot, reads, &mut pods);
    let manifests = Manifests::new(&snapshot.layout.root, &settings.node_name);
    for (uid, pod) in &mut pods {
        let (presence, known) = states.identify(uid);
        pod.origin = manifests.origin(&known.id, known.source);
        pod.manifest_changed = manifests.changed(&known.id, known.config_seen);
        pod.id = known.id;
        pod.presence = presence;
        pod.opted_out = known.opted_out;
        pod.may_force = known.may_force;
        pod.by_products = known.nested_on_host;
        pod.starting = reads.starting.contains(*uid);
        pod.finished_since = known.finished_since;
    }
    block_devices::add(&snapshot.layout, &snapshot.mounts, &mut pods);
    let seen = host_binds::add(
        &snapshot.layout,
        &snapshot.mounts,
        &reads.host_binds,
        &mut pods,
    );
    if states.caller != Caller::Command {
        // The gate records them too, but knows no pod's spec. What fails is tried again at the next reconcile.
        let run_dir = settings.run_dir();
        store::host_binds::update(&run_dir, &reads.host_binds, &snapshot.mounts, seen)
            .unwrap_or_else(host_binds::warn);
    }
    let mut pods: Vec<_> = pods.into_values().collect();

    let mut notable: Vec<_> = pods
        .iter_mut()
        .filter(|pod| reads.scope.depth == Depth::Thorough || is_notable(pod, &snapshot.mounts))
        .collect();
    cgroups::read(&snapshot.mounts, &mut notable);
    if !notable.is_empty() {
        let reader = folder::Reader::new(&snapshot.layout, &settings.state_dir, &snapshot.mounts);
        for pod in notable {
            reader.read(pod);
        }
    }
    for pod in &mut pods {
        states.note_first_sightings(snapshot, pod);
        states.add_drivers_answers(pod);
    }
    snapshot.pods = pods;
}

/// Anything but a pod that simply runs.
fn is_notable(pod: &Pod, mounts: &MountTable) -> bool {
    let is_odd = |task: &Task| {
        let is_mounted = [&task.rootfs, &task.shm]
            .into_iter()
            .flatten()
            .any(|path| mounts.is_mount_point(path));
        let has_ended = task.init == Known::Is(InitProcess::Gone) || task.state == TaskState::Ended;
        let has_netns = task.netns.as_ref().is_some_and(|netns| netns.exists);
        task.stop.asked.is_some()
            || task.stop.error.is_some()
            || (has_ended && (is_mounted || has_netns))
    };
    pod.is_terminating()
        || pod.manifest_changed.is_some()
        || !pod.has_ready_sandbox()
        || !pod.parked.is_empty()
        || pod.tasks.iter().any(is_odd)
}

fn prune(states: &PodStates, snapshot: &Snapshot, reads: &FirstReads) {
    let listed: BTreeSet<_> = snapshot
        .pods
        .iter()
        .flat_map(|pod| &pod.tasks)
        .map(|task| &task.id)
        .collect();
    states.retain(&reads.uids, &listed);
    for (id, note) in reads.notes.iter().filter(|(id, _)| !listed.contains(id)) {
        if !note
            .netns
            .as_ref()
            .is_some_and(|netns| mountinfo::exists(&snapshot.mounts, netns).unwrap_or(true))
        {
            states.notes.forget(id);
        }
    }
}

/// A copy inside a pod's volume is that pod's affair.
fn aliases(layout: &Layout, mounts: &MountTable) -> Vec<(NodePath, NodePath)> {
    let inside = [&layout.pods, &layout.store, &layout.staging()];
    let is_outside = |mount: &&Mount| !inside.iter().any(|dir| mount.point.starts_with(dir));
    let mut found = Vec::new();
    for folder in [&layout.pods, &layout.store]
        .into_iter()
        .take(if layout.has_store_among_pods() { 1 } else { 2 })
    {
        let Some(ground) = mounts.resolve(folder) else {
            continue;
        };
        let Some(inner) = ground.inner_path(folder) else {
            continue;
        };
        let same_disk = mounts
            .all()
            .iter()
            .filter(|mount| mount.device == ground.device)
            .filter(is_outside);
        let shown = same_disk.filter_map(|mount| Some((mount, mount.outer_path(&inner)?)));
        let others =
            shown.filter(|(mount, path)| path != folder && mounts.resolve(path) == Some(mount));
        found.extend(others.map(|(_, path)| (folder.clone(), path)));
    }
    found
}
