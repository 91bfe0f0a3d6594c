//! Asks FUSE and network mounts whether they answer. Each question runs in a worker, since it can block for ever.

use std::collections::{HashMap, HashSet};
use std::io::ErrorKind;
use std::time::{Duration, Instant, SystemTime};

use super::Observer;
use super::deep::HUNG_LASTS;
use crate::kernel::worker::Role;
use crate::model::evidence::Doomed;
use crate::model::{Health, HealthKey, Mount, NamespaceRef, Pod, PodRef, Snapshot};

const PROBE_TIME: Duration = Duration::from_secs(1);

type Reached<'a> = (Option<NamespaceRef>, &'a Mount);

impl Observer {
    pub(super) async fn probe(&self, snapshot: &Snapshot, pod: &Pod) -> Vec<(HealthKey, Health)> {
        let mounts = snapshot.remote_mounts(pod).into_iter();
        self.ask(&pod.id.uid, mounts.map(|(namespace, mount)| (namespace.map(NamespaceRef::from), mount)).collect())
            .await
    }

    /// Whether a network volume that the pod had at the last look does not answer. It makes no call to the runtime.
    pub async fn has_a_hung_network_volume(&self, uid: &str) -> bool {
        let mounts = self.memory().pods.get(uid).map(|known| known.network_mounts.clone()).unwrap_or_default();
        // A name of its own, since a sweep may be asking too.
        let answers = self.ask(&format!("stop of {uid}"), mounts.iter().map(|mount| (None, mount)).collect()).await;
        answers.iter().any(|(_, health)| *health == Health::Hung)
    }

    pub(super) fn terminating_users(&self, snapshot: &Snapshot, pods: &[usize]) -> HashMap<String, Option<SystemTime>> {
        let theirs = pods.iter().flat_map(|index| snapshot.remote_mounts(&snapshot.pods[*index]));
        let devices: HashSet<_> =
            theirs.filter(|(_, mount)| mount.is_network()).map(|(_, mount)| mount.device).collect();
        let shared = snapshot.mounts.within(&snapshot.layout.pods).filter(|mount| devices.contains(&mount.device));
        let uids: HashSet<_> = shared.flat_map(Mount::pod_uids).collect();
        let users = uids.into_iter().map(|uid| self.cached_pod(PodRef { uid: uid.into(), ..PodRef::default() }));
        let leaving = users.filter(Pod::is_terminating);
        leaving.map(|pod| (pod.id.uid.clone(), Doomed::time(&pod).filter(|_| !pod.opted_out))).collect()
    }

    async fn ask(&self, subject: &str, mut mounts: Vec<Reached<'_>>) -> Vec<(HealthKey, Health)> {
        let key = |mount: &Mount| HealthKey::from(mount);
        let mut seen = HashSet::new();
        mounts.retain(|(_, mount)| seen.insert(key(mount)));
        if mounts.is_empty() {
            return Vec::new();
        }
        let slot = self.workers.slot(Role::Probe, subject);
        // While the last probe is still blocked, what it found still holds.
        let is_hung = |device| {
            let hung = self.memory().hung.get(&device).copied();
            hung.is_some_and(|found| slot.is_none() || found.elapsed() < HUNG_LASTS)
        };
        let hung: Vec<_> = mounts.iter().map(|(_, mount)| *mount).filter(|mount| is_hung(mount.device)).collect();
        // A probe below a hung mount would blame the wrong one.
        let can_be_asked = |mount: &Mount| {
            !hung.iter().any(|hung| {
                hung.device == mount.device || (mount.point != hung.point && mount.point.starts_with(&hung.point))
            })
        };
        let asked: Vec<_> = mounts.iter().filter(|(_, mount)| can_be_asked(mount)).collect();
        let mut found = Vec::new();
        let mut hung: HashSet<_> = hung.iter().map(|mount| mount.device).collect();
        if let Some(slot) = slot.filter(|_| !asked.is_empty()) {
            let replies = slot.run::<Option<Health>>(&asked, asked.len(), PROBE_TIME).await;
            let blocked = asked
                .get(replies.finished.len())
                .filter(|_| replies.error.is_some_and(|error| error.kind() == ErrorKind::TimedOut));
            let mut memory = self.memory();
            for ((_, mount), health) in asked.iter().zip(replies.finished) {
                memory.hung.remove(&mount.device);
                found.extend(health.map(|health| (key(mount), health)));
            }
            memory.hung.extend(blocked.map(|(_, mount)| (mount.device, Instant::now())));
            hung.extend(blocked.map(|(_, mount)| mount.device));
        }
        found.extend(
            mounts
                .iter()
                .filter(|(_, mount)| hung.contains(&mount.device))
                .map(|(_, mount)| (key(mount), Health::Hung)),
        );
        found
    }
}
