//! The janitor's own chores between sweeps: its saved copies, its locks, its gauges and its heap.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::config::Settings;
use crate::kernel::{blocking, heap, walk};
use crate::observe::Caller;
use crate::report::{Guard, Metrics};
use crate::store::{AgentStatus, ProxyStatus, home, lock, parked, quarantine, vol_data};
use crate::timer::take_turn;
use planner::model::{Mode, PendingCall, Policy, Snapshot};

const TRIM_INTERVAL: Duration = Duration::from_secs(15);
const MEASURE_INTERVAL: Duration = Duration::from_secs(5 * 60);
/// Beyond this many files the sizes are a lower bound.
const FILES_MEASURED: usize = 50_000;

#[derive(Default)]
pub struct Maintenance {
    /// What commands were last told of.
    announced: Option<(Policy, Vec<PendingCall>, Guard)>,
    has_action_log: bool,
    next_trim: Option<tokio::time::Instant>,
    /// The running pods whose `vol_data.json` files have been copied.
    saved: HashSet<String>,
    /// When the sizes were last measured, and how many parked volumes and quarantined items there were.
    measured: Option<(Instant, [usize; 2])>,
}

impl Maintenance {
    pub async fn after_sweep(
        &mut self,
        caller: Caller,
        settings: &Arc<Settings>,
        metrics: &Metrics,
        snapshot: Snapshot,
    ) {
        let mut maintenance = std::mem::take(self);
        let settings = settings.clone();
        let metrics = metrics.clone();
        let work = move || {
            let guard = metrics.health.lock().guard.clone();
            maintenance.tidy(caller, &settings, &snapshot, guard);
            maintenance.measure(&metrics, &snapshot);
            Ok(maintenance)
        };
        *self = blocking(work).await.unwrap_or_default();
    }

    pub fn trim_heap(&mut self) {
        if take_turn(&mut self.next_trim, TRIM_INTERVAL) {
            heap::return_free_pages();
        }
    }

    fn tidy(&mut self, caller: Caller, settings: &Settings, snapshot: &Snapshot, guard: Guard) {
        let layout = &snapshot.layout;
        let calls: Vec<_> = snapshot
            .pods
            .iter()
            .flat_map(|pod| pod.calls.clone())
            .collect();
        let news = (snapshot.policy.clone(), calls.clone(), guard.clone());
        if self.announced.as_ref() != Some(&news) {
            let Policy { mode, patience, .. } = snapshot.policy;
            let listen = settings.listen.clone();
            let metrics_address = Some(settings.metrics_address);
            let guard_error = if let Guard::Failed(why) = guard {
                Some(why)
            } else {
                None
            };
            let saved = match caller {
                Caller::Agent => AgentStatus {
                    mode,
                    patience,
                    guard_error,
                }
                .save(&settings.run_dir()),
                _ => ProxyStatus {
                    listen,
                    mode,
                    patience,
                    metrics_address,
                    calls: Some(calls),
                }
                .save(&settings.run_dir()),
            };
            self.announced = saved.ok().map(|()| news);
        }
        let known: HashSet<_> = snapshot
            .pods
            .iter()
            .map(|pod| pod.id.uid.as_str())
            .collect();
        self.saved.retain(|uid| known.contains(uid.as_str()));
        for pod in snapshot.pods.iter().filter(|pod| pod.has_ready_sandbox()) {
            if !self.saved.contains(&pod.id.uid)
                && vol_data::save(&settings.state_dir, layout, &pod.id.uid).is_ok()
            {
                self.saved.insert(pod.id.uid.clone());
            }
        }
        vol_data::prune(&settings.state_dir, layout);
        lock::prune(&settings.run_dir(), |uid| {
            known.contains(uid) || layout.pod(uid).exists()
        });
        if snapshot.policy.parks() {
            let _ = home::prepare(layout);
        }
        let acts = snapshot.policy.mode != Mode::Observe || snapshot.policy.parks();
        if acts && (!self.has_action_log || settings.action_log().has_overflow()) {
            self.has_action_log = settings.action_log().create().is_ok();
        }
    }

    fn measure(&mut self, metrics: &Metrics, snapshot: &Snapshot) {
        let layout = &snapshot.layout;
        let Ok(parked) = parked::list(layout) else {
            return;
        };
        let counts = [
            parked.len(),
            std::fs::read_dir(layout.quarantine()).map_or(0, Iterator::count),
        ];
        if self
            .measured
            .is_some_and(|(at, before)| before == counts && at.elapsed() < MEASURE_INTERVAL)
        {
            return;
        }
        self.measured = Some((Instant::now(), counts));
        metrics.parked_volumes.set(counts[0] as i64);
        metrics
            .parked_bytes
            .set(walk::size(&layout.parked(), &mut { FILES_MEASURED }) as i64);
        let items = quarantine::list(layout).unwrap_or_default();
        let mut budget = FILES_MEASURED;
        metrics.quarantined_items.set(items.len() as i64);
        metrics.quarantined_bytes.set(
            items
                .iter()
                .map(|item| walk::size(&item.path, &mut budget) as i64)
                .sum(),
        );
    }
}
