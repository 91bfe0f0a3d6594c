//! Asks FUSE and network mounts whether they answer. Each question runs in a worker, since it can block for ever.

use std::collections::{HashMap, HashSet};
use std::io::ErrorKind;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::kernel::{Role, Workers};
use planner::model::{Device, HUNG_LASTS, Health, HealthKey, Mount, NamespaceRef, Pod, Snapshot};

const PROBE_TIME: Duration = Duration::from_secs(1);

type Reached<'a> = (Option<NamespaceRef>, &'a Mount);

#[derive(derive_new::new)]
pub struct Prober {
    workers: Workers,
    /// When each filesystem was last found hung.
    #[new(default)]
    hung: Mutex<HashMap<Device, Instant>>,
}

impl Prober {
    pub fn prune(&self) {
        self.hung.lock().retain(|_, found| {
            found.elapsed() < Duration::from_secs(600) || self.workers.blocked() > 0
        });
    }

    pub async fn probe(&self, snapshot: &Snapshot, pod: &Pod) -> Vec<(HealthKey, Health)> {
        let mounts = snapshot.remote_mounts(pod).into_iter();
        self.ask(
            &pod.id.uid,
            mounts
                .map(|(namespace, mount)| (namespace.map(NamespaceRef::from), mount))
                .collect(),
        )
        .await
    }

    pub async fn is_any_hung(&self, uid: &str, mounts: &[Mount]) -> bool {
        // A name of its own, since a sweep may be asking too.
        let answers = self
            .ask(
                &format!("stop of {uid}"),
                mounts.iter().map(|mount| (None, mount)).collect(),
            )
            .await;
        answers.iter().any(|(_, health)| *health == Health::Hung)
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
            let hung = self.hung.lock().get(&device).copied();
            hung.is_some_and(|found| slot.is_none() || found.elapsed() < HUNG_LASTS)
        };
        let hung: Vec<_> = mounts
            .iter()
            .map(|(_, mount)| *mount)
            .filter(|mount| is_hung(mount.device))
            .collect();
        // A probe below a hung mount would blame the wrong one.
        let can_be_asked = |mount: &Mount| {
            !hung.iter().any(|hung| {
                hung.device == mount.device
                    || (mount.point != hung.point && mount.point.starts_with(&hung.point))
            })
        };
        let asked: Vec<_> = mounts
            .iter()
            .filter(|(_, mount)| can_be_asked(mount))
            .collect();
        let mut found = Vec::new();
        let mut hung: HashSet<_> = hung.iter().map(|mount| mount.device).collect();
        if let Some(slot) = slot.filter(|_| !asked.is_empty()) {
            let replies = slot
                .run::<Option<Health>>(&asked, asked.len(), PROBE_TIME)
                .await;
            let timed_out = replies
                .error
                .is_some_and(|error| error.kind() == ErrorKind::TimedOut);
            let blocked = asked.get(replies.finished.len()).filter(|_| timed_out);
            let mut remembered = self.hung.lock();
            for ((_, mount), health) in asked.iter().zip(replies.finished) {
                remembered.remove(&mount.device);
                found.extend(health.map(|health| (key(mount), health)));
            }
            remembered.extend(blocked.map(|(_, mount)| (mount.device, Instant::now())));
            hung.extend(blocked.map(|(_, mount)| mount.device));
        }
        let silent = mounts
            .iter()
            .filter(|(_, mount)| hung.contains(&mount.device));
        found.extend(silent.map(|(_, mount)| (key(mount), Health::Hung)));
        found
    }
}
