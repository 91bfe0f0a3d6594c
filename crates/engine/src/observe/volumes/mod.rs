//! Remembers the disks that are staged on the node, so as to notice one that outlives its pod.
//!
//! While a pod uses a disk, that takes only the mount table. The search for a holder waits until a disk stays unused.

mod claims;
mod staging;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use super::node::inspect::DiskSearch;
use super::node::reader::Reader;
use super::scope::{Scope, Selection};
use super::state::PodStates;
use crate::kernel::{Role, Workers};
use planner::model::{
    ClaimRef, DiskUsers, Known, Mount, NodePath, STUCK_AFTER, Snapshot, Stranded, StrandedVolume,
};

const SEARCH_TIME: Duration = Duration::from_secs(8);
/// The pause between two searches grows with the time that a disk has been unused, up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(5 * 60);

#[derive(derive_new::new)]
pub struct Volumes {
    workers: Workers,
    /// It cannot wait to see whether a disk stays unused, and has no later use for a claim.
    is_a_command: bool,
    /// By the path of the staging mount.
    #[new(default)]
    disks: Mutex<HashMap<NodePath, Disk>>,
}

struct Disk {
    mount: Mount,
    state: Stranded,
    /// None if the filesystem cannot be seen to outlive its staging mount, or is meant to.
    superblock: Option<u64>,
    name: Option<String>,
    claim: Option<Arc<OnceLock<ClaimRef>>>,
    unused_since: Option<SystemTime>,
    searched_at: Option<SystemTime>,
    users: Known<DiskUsers>,
}

impl Disk {
    fn is_due(&self, now: SystemTime, wait: Duration) -> bool {
        let pause = |since, at: SystemTime| at.duration_since(since).unwrap_or_default();
        match (self.unused_since, self.searched_at) {
            (None, _) => false,
            (Some(since), None) => since + wait <= now,
            (Some(since), Some(at)) => at + pause(since, at).min(LONGEST_PAUSE) <= now,
        }
    }

    fn forget_search(&mut self) {
        self.searched_at = None;
        self.users = Known::NotRead;
    }
}

impl Volumes {
    pub async fn add(
        &self,
        snapshot: &mut Snapshot,
        scope: &Scope,
        states: &PodStates,
        reader: &Reader,
    ) {
        // Only then does the snapshot have every pod, which it takes to judge a raw device.
        let is_whole = scope.pods == Selection::Node;
        self.note(snapshot, is_whole, states);
        if !is_whole {
            return;
        }
        self.search(snapshot, states, reader).await;
        let stranded = |disk: &Disk| {
            Some(StrandedVolume {
                since: disk.unused_since?,
                path: disk.mount.point.clone(),
                state: disk.state,
                name: disk.name.clone(),
                claim: disk.claim.as_ref().and_then(|claim| claim.get().cloned()),
                users: disk.users.clone(),
            })
        };
        snapshot.stranded = self.disks.lock().values().filter_map(stranded).collect();
    }

    fn note(&self, snapshot: &Snapshot, is_whole: bool, states: &PodStates) {
        let all = staging::all(snapshot);
        let mut disks = self.disks.lock();
        for seen in &all {
            let mount = seen.mount;
            let new = || Disk {
                mount: mount.clone(),
                state: if seen.is_raw {
                    Stranded::Mapped
                } else {
                    Stranded::Staged
                },
                superblock: staging::superblock(mount)
                    .filter(|_| staging::is_the_first_mount(&snapshot.mounts, mount)),
                name: None,
                claim: None,
                unused_since: None,
                searched_at: None,
                users: Known::NotRead,
            };
            let disk = disks.entry(mount.point.clone()).or_insert_with(new);
            if disk.mount.device != mount.device
                || disk.state == Stranded::Unstaged
                || disk.mount.id != mount.id
            {
                *disk = new();
            }
            disk.name = disk.name.take().or(seen.name.map(Into::into));
            if seen.is_used {
                disk.unused_since = None;
                disk.forget_search();
            } else if is_whole || !seen.is_raw {
                disk.unused_since.get_or_insert(snapshot.now);
            }
            if let (None, Some(name)) = (&disk.claim, seen.name)
                && !self.is_a_command
                && let Ok(client) = states.cluster.link().borrow().clone()
            {
                disk.claim = Some(claims::ask(client, name));
            }
        }
        if is_whole {
            disks.retain(|point, disk| {
                snapshot.mounts.is_mount_point(point) || outlives_its_staging(disk, snapshot)
            });
        }
    }

    async fn search(&self, snapshot: &Snapshot, states: &PodStates, reader: &Reader) {
        let wait = if self.is_a_command {
            Duration::ZERO
        } else {
            STUCK_AFTER
        };
        let mut due = Vec::new();
        for disk in self
            .disks
            .lock()
            .values_mut()
            .filter(|it| it.is_due(snapshot.now, wait))
        {
            disk.searched_at = Some(snapshot.now);
            disk.users = Known::NotRead;
            due.push((disk.mount.clone(), disk.state));
        }
        if due.is_empty() {
            return;
        }
        let found = self.users(snapshot, states, reader, &mut due).await;
        let mut disks = self.disks.lock();
        for (index, (mount, _)) in due.iter().enumerate() {
            if let Some(disk) = disks.get_mut(&mount.point) {
                disk.users = found.as_ref().map(|all| all[index].clone()).into();
            }
        }
    }

    /// One for each disk that stays in `due`.
    async fn users(
        &self,
        snapshot: &Snapshot,
        states: &PodStates,
        reader: &Reader,
        due: &mut Vec<(Mount, Stranded)>,
    ) -> Result<Vec<DiskUsers>, String> {
        let layout = snapshot.layout.clone();
        let suspects = due.clone();
        let unrecorded = reader.run(move || {
            let mut kept = Vec::new();
            for (mount, state) in suspects {
                if state != Stranded::Staged || !staging::is_recorded_for_a_pod(&layout, &mount)? {
                    kept.push((mount, state));
                }
            }
            Ok(kept)
        });
        *due = unrecorded.await.map_err(|error| format!("{error:#}"))?;
        if due.is_empty() {
            return Ok(Vec::new());
        }
        let search = DiskSearch {
            disks: due.clone(),
            all_uids: snapshot.pods.iter().map(|pod| pod.id.uid.clone()).collect(),
        };
        let slot = (self.workers.slot(Role::DiskUsers, "")).ok_or("its worker is still blocked")?;
        let mut found: Vec<DiskUsers> = slot.ask(&search, SEARCH_TIME).await?;
        for DiskUsers { mounts, holders } in &mut found {
            let of_mounts = mounts.iter_mut().map(|mount| &mut mount.pod);
            for pod in of_mounts
                .chain(holders.iter_mut().map(|it| &mut it.pod))
                .flatten()
            {
                *pod = states.identify(&pod.uid).1.id;
            }
        }
        Ok(found)
    }
}

/// For a disk whose staging mount is gone.
fn outlives_its_staging(disk: &mut Disk, snapshot: &Snapshot) -> bool {
    if disk.state != Stranded::Unstaged {
        disk.state = Stranded::Unstaged;
        disk.unused_since.get_or_insert(snapshot.now);
        disk.forget_search();
    }
    disk.superblock.is_some() && staging::superblock(&disk.mount) == disk.superblock
}
