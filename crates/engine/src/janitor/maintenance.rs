//! The janitor's own chores after a reconcile: its saved copies, its locks, the size of its store and its heap.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::config::Settings;
use crate::kernel::{blocking, heap, walk};
use crate::observe::Selection;
use crate::report::Metrics;
use crate::store::{dirs, lock, parked, quarantine, vol_data};
use planner::model::{Mode, Snapshot};

const MEASURE_INTERVAL: Duration = Duration::from_secs(5 * 60);
/// Beyond this many files the sizes are a lower bound.
const FILES_MEASURED: usize = 50_000;

#[derive(derive_new::new)]
pub struct Maintenance {
    settings: Arc<Settings>,
    metrics: Metrics,
    #[new(default)]
    done: Arc<Mutex<Done>>,
}

#[derive(Default)]
struct Done {
    has_action_log: bool,
    /// The running pods whose `vol_data.json` files have been copied.
    saved: HashSet<String>,
    /// When the sizes were last measured, and how many parked volumes and quarantined items there were.
    measured: Option<(Instant, [usize; 2])>,
}

impl Maintenance {
    pub async fn after_reconcile(&self, snapshot: Snapshot, pods: Selection) {
        let done = self.done.clone();
        let settings = self.settings.clone();
        let metrics = self.metrics.clone();
        let work = move || {
            let mut done = done.lock();
            done.save_metadata(&settings, &snapshot);
            done.measure(&metrics, &snapshot);
            if pods == Selection::Node {
                done.tidy(&settings, &snapshot);
                drop(snapshot);
                heap::return_free_pages();
            }
            Ok(())
        };
        let _ = blocking(work).await;
    }
}

impl Done {
    fn save_metadata(&mut self, settings: &Settings, snapshot: &Snapshot) {
        for pod in snapshot.pods.iter().filter(|pod| pod.has_ready_sandbox()) {
            if !self.saved.contains(&pod.id.uid)
                && vol_data::save(&settings.state_dir, &snapshot.layout, &pod.id.uid).is_ok()
            {
                self.saved.insert(pod.id.uid.clone());
            }
        }
    }

    fn tidy(&mut self, settings: &Settings, snapshot: &Snapshot) {
        let layout = &snapshot.layout;
        let known: HashSet<_> = snapshot
            .pods
            .iter()
            .map(|pod| pod.id.uid.as_str())
            .collect();
        self.saved.retain(|uid| known.contains(uid.as_str()));
        vol_data::prune(&settings.state_dir, layout);
        lock::prune(&settings.run_dir(), |uid| {
            known.contains(uid) || layout.pod(uid).exists()
        });
        if snapshot.policy.parks() {
            let _ = dirs::prepare(layout);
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
