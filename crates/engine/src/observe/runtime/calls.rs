//! The kubelet's calls about a pod that the runtime has yet to answer.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use planner::model::PendingCall;

/// A call that is younger says nothing about why a pod waits.
const LASTING: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Calls(Arc<Mutex<BTreeMap<u64, PendingCall>>>);

impl Calls {
    /// The call counts as pending until the result is dropped.
    pub fn began(&self, method: &str, subject: String) -> impl Send + use<> {
        let mut calls = self.0.lock();
        let key = calls.last_key_value().map_or(0, |(last, _)| last + 1);
        calls.insert(
            key,
            PendingCall {
                method: method.into(),
                subject,
                since: SystemTime::now(),
            },
        );
        scopeguard::guard(self.0.clone(), move |calls| drop(calls.lock().remove(&key)))
    }

    /// Oldest first.
    pub fn lasting(&self, now: SystemTime) -> Vec<PendingCall> {
        self.0
            .lock()
            .values()
            .filter(|call| call.since + LASTING <= now)
            .cloned()
            .collect()
    }
}
