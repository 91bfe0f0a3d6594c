//! The events outside the janitor that put a pod in the work queue. The proxy's hooks and each repair add their own.
//!
//! They are only hints. If one is missed, the pod's next reconcile or the next resync finds the same.

use std::time::Duration;

use tokio::time::sleep;

use super::policy::LivePolicy;
use crate::observe::{Change, Observer};
use crate::queue::{Key, WorkQueue};
use planner::faults::diagnosis::Stage;

/// A signal 0 works on every kernel and runtime, and needs no descriptor.
const EXIT_POLL: Duration = Duration::from_millis(250);
/// Pods that simply run are many, and are polled only this much less often.
const POLLS_PER_FULL_POLL: u64 = 12;

pub async fn run(queue: &WorkQueue, observer: &Observer, policy: &LivePolicy) {
    let api_server = observer.cluster().clone().watch(|change| match change {
        Change::Pod(uid) => queue.add(Key::Pod(uid)),
        Change::Connected => queue.add_all(),
    });
    // No call tells of a container that has died on a busy rootfs, or of a holder that has ended.
    let exits = async {
        for poll in 0_u64.. {
            sleep(EXIT_POLL).await;
            let is_full = poll.is_multiple_of(POLLS_PER_FULL_POLL);
            let is_polled = |stage| is_full || stage != Stage::NotTerminating;
            for uid in observer.states().take_exits(is_polled) {
                queue.add(Key::Pod(uid));
            }
        }
    };
    let policies = async {
        let mut policies = policy.subscribe();
        while policies.changed().await.is_ok() {
            queue.add_all();
        }
    };
    tokio::join!(api_server, exits, policies);
}
