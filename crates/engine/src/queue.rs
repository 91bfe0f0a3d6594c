//! The work queue, which alone decides when a pod is next reconciled. No I/O.
//!
//! A key is in it at most once, at the earliest time that anyone has asked for. One that is being reconciled is held
//! back until that has ended.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

/// A pod that is due this soon after another shares that one's read of the node.
const SHARE_WITHIN: Duration = Duration::from_millis(300);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Key {
    /// A resync: the node's own faults, and every pod that is not in the queue.
    Node,
    /// By its UID.
    Pod(String),
}

impl Key {
    pub fn pod(uid: &str) -> Self {
        Self::Pod(uid.into())
    }

    /// The node stands in for a pod that is not known.
    pub fn pod_or_node(uid: Option<&str>) -> Self {
        uid.map_or(Self::Node, Self::pod)
    }

    pub fn uid(&self) -> Option<&str> {
        match self {
            Self::Node => None,
            Self::Pod(uid) => Some(uid),
        }
    }
}

#[derive(Default)]
pub struct WorkQueue {
    keys: Mutex<Keys>,
    changed: Notify,
}

#[derive(Default)]
struct Keys {
    due: HashMap<Key, Instant>,
    in_progress: HashSet<Key>,
}

/// The keys that were due together. They are in progress until this is dropped.
pub struct Batch {
    pub keys: HashSet<Key>,
    queue: Arc<WorkQueue>,
}

impl WorkQueue {
    pub fn add(&self, key: Key) {
        self.add_after(key, Duration::ZERO);
    }

    pub fn add_after(&self, key: Key, wait: Duration) {
        let at = Instant::now() + wait;
        let mut keys = self.keys.lock();
        let due = keys.due.entry(key).or_insert(at);
        *due = at.min(*due);
        self.changed.notify_one();
    }

    /// For a change that concerns every pod.
    pub fn add_all(&self) {
        self.add(Key::Node);
        for uid in self.pods() {
            self.add(Key::Pod(uid));
        }
    }

    /// The UIDs of the pods that are queued or in progress.
    pub fn pods(&self) -> HashSet<String> {
        let keys = self.keys.lock();
        let all = keys.due.keys().chain(&keys.in_progress);
        all.filter_map(Key::uid).map(str::to_owned).collect()
    }

    /// Waits until a key is due. It is for one caller at a time.
    pub async fn next(self: &Arc<Self>) -> Batch {
        loop {
            let first = self.keys.lock().waiting().map(|(_, due)| due).min();
            match first {
                Some(due) if due <= Instant::now() => return self.take_due(),
                Some(due) => _ = timeout_at(due, self.changed.notified()).await,
                None => self.changed.notified().await,
            }
        }
    }

    fn take_due(self: &Arc<Self>) -> Batch {
        let mut keys = self.keys.lock();
        let latest = Instant::now() + SHARE_WITHIN;
        let taken: HashSet<_> = keys
            .waiting()
            .filter(|(_, due)| *due <= latest)
            .map(|(key, _)| key.clone())
            .collect();
        keys.due.retain(|key, _| !taken.contains(key));
        keys.in_progress.extend(taken.iter().cloned());
        Batch {
            keys: taken,
            queue: self.clone(),
        }
    }
}

impl Keys {
    fn waiting(&self) -> impl Iterator<Item = (&Key, Instant)> {
        self.due
            .iter()
            .filter(|(key, _)| !self.in_progress.contains(key))
            .map(|(key, due)| (key, *due))
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        let mut keys = self.queue.keys.lock();
        keys.in_progress.retain(|key| !self.keys.contains(key));
        self.queue.changed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{sleep, timeout};

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// With the milliseconds that it waited.
    async fn next(queue: &Arc<WorkQueue>) -> (Vec<Key>, u128) {
        let began = Instant::now();
        let mut keys = Vec::from_iter(queue.next().await.keys.iter().cloned());
        keys.sort();
        (keys, began.elapsed().as_millis())
    }

    #[tokio::test(start_paused = true)]
    async fn a_key_comes_once_at_the_earliest_time() {
        let queue = Arc::<WorkQueue>::default();
        for seconds in [5, 2, 9] {
            queue.add_after(Key::pod("a"), SECOND * seconds);
        }
        assert_eq!(next(&queue).await, (vec![Key::pod("a")], 2000));
        assert!(timeout(SECOND * 60, queue.next()).await.is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn pods_that_are_due_together_share_a_batch_and_others_keep_their_time() {
        let queue = Arc::<WorkQueue>::default();
        queue.add_after(Key::pod("stuck"), SECOND * 60);
        queue.add_after(Key::pod("a"), SECOND);
        queue.add_after(Key::pod("b"), SECOND + SHARE_WITHIN);
        let together = vec![Key::pod("a"), Key::pod("b")];
        assert_eq!(next(&queue).await, (together, 1000));
        assert_eq!(next(&queue).await, (vec![Key::pod("stuck")], 59_000));
    }

    #[tokio::test(start_paused = true)]
    async fn a_trigger_ends_a_wait() {
        let queue = Arc::<WorkQueue>::default();
        queue.add_after(Key::pod("a"), SECOND * 60);
        let trigger = async {
            sleep(SECOND).await;
            queue.add_all();
        };
        let (batch, ()) = tokio::join!(next(&queue), trigger);
        assert_eq!(batch, (vec![Key::Node, Key::pod("a")], 1000));
    }

    #[tokio::test(start_paused = true)]
    async fn a_trigger_during_a_reconcile_waits_for_its_end_and_holds_up_no_other() {
        let queue = Arc::<WorkQueue>::default();
        queue.add(Key::pod("slow"));
        let slow = queue.next().await;
        assert_eq!(queue.pods(), HashSet::from(["slow".into()]));
        queue.add(Key::pod("slow"));
        queue.add(Key::pod("other"));
        assert_eq!(next(&queue).await, (vec![Key::pod("other")], 0));
        let end = async {
            sleep(SECOND * 8).await;
            drop(slow);
        };
        let (batch, ()) = tokio::join!(next(&queue), end);
        assert_eq!(batch, (vec![Key::pod("slow")], 8000));
    }
}
