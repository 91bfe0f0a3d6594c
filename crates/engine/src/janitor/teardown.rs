//! The repairs around the calls that end a pod. Each is a few reconciles of that one pod.
//!
//! Safety rule 10: the call goes on whether a repair ends, panics or hangs.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::runtime::Handle;
use tokio::time::{Instant, sleep, timeout};

use super::engine::Engine;
use crate::cri::{Code, Method, Status};
use crate::hooks::{Teardown, TeardownHooks};
use crate::observe::{Depth, Observer, PodStates, Scope, Selection};
use crate::queue::{Key, WorkQueue};
use crate::report::{EventTarget, Recorder, any_done};
use planner::model::{Mode, PodRef, RuntimeError, StopErrorKind, StopRecord, Verdict};

/// The longest that repairs may hold up a call. They go on without it.
const HOLD: Duration = Duration::from_secs(5);
/// Within the kubelet's two minutes for a stop. Only an overloaded node needs more than a few seconds of it.
const HOLD_FOR_A_HUNG_VOLUME: Duration = Duration::from_secs(90);
/// Most stops have ended by then.
const USUAL_STOP: Duration = Duration::from_millis(300);
const MOST_RECONCILES: usize = 20;

#[derive(derive_new::new)]
pub struct TeardownRepairs {
    engine: Arc<Engine>,
    observer: Arc<Observer>,
    recorder: Arc<Recorder>,
    queue: Arc<WorkQueue>,
    /// The janitor's, so that no repair runs on the relay's thread.
    #[new(value = "Handle::current()")]
    runtime: Handle,
}

impl TeardownHooks for TeardownRepairs {
    async fn before(&self, call: Teardown, id: &str) {
        match call {
            Teardown::StopContainer { grace } => self.note_stop(id, grace),
            Teardown::StopSandbox => {
                self.note_stop(id, Duration::ZERO);
                self.repair_if(id, PodStates::needs_repair_before_stop)
                    .await;
            }
            Teardown::RemoveSandbox => self.repair_briefly(id).await,
            Teardown::RemoveContainer => {}
        }
    }

    async fn repair(&self, id: &str, error: &Status, sent: Instant) -> bool {
        if !self.states().note_stop_error(id, error) {
            return false;
        }
        self.repair_briefly(id).await;
        self.states()
            .uid_of(id)
            .and_then(|uid| self.recorder.last_repair(&uid))
            .is_some_and(|at| at >= sent)
    }

    fn retry_failed(&self, id: &str, error: &Status) {
        self.states().note_stop_error(id, error);
    }

    async fn after(&self, call: Teardown, id: &str, result: Result<(), Code>) {
        // However the call has ended, the pod has changed.
        let _requeue = scopeguard::guard((), |()| self.queue.add(self.key_of(id)));
        if result.is_err_and(|code| code != Code::NotFound) {
            return;
        }
        if call != Teardown::StopSandbox {
            let forget_call = |stop: &mut StopRecord| {
                *stop = StopRecord {
                    succeeded: stop.succeeded,
                    ..<_>::default()
                }
            };
            return self.states().update_stop(id, forget_call);
        }
        // The kubelet takes NotFound for success, though CNI DEL may not have run.
        self.states().update_stop(id, |stop| {
            *stop = StopRecord {
                succeeded: result.is_ok(),
                ..StopRecord::default()
            }
        });
        self.repair_if(id, PodStates::has_leftovers).await;
        self.detach_hung_volumes(id).await;
    }

    fn pending(&self, method: Method, subject: String) -> Box<dyn Send> {
        Box::new(self.states().calls.began(method.name(), subject))
    }

    /// The sandbox may well live on, so no trace stays.
    async fn repair_netns(&self, sandbox: &str) {
        let engine = self.engine.clone();
        let recorder = self.recorder.clone();
        let states = self.states().clone();
        let sandbox = sandbox.to_owned();
        self.hold(async move {
            let error = RuntimeError::new(
                StopErrorKind::NetnsFile,
                "its status fails on the netns file",
            );
            states.update_stop(&sandbox, |stop| _ = stop.error.get_or_insert(error.clone()));
            repair_pod(&engine, &recorder, &sandbox, Depth::Overdue).await;
            states.update_stop(&sandbox, |stop| {
                drop(stop.error.take_if(|noted| *noted == error))
            });
        })
        .await;
    }
}

impl TeardownRepairs {
    fn states(&self) -> &Arc<PodStates> {
        self.observer.states()
    }

    /// From here on the controller watches the task, whether or not the caller waits for the end.
    fn note_stop(&self, task: &str, grace: Duration) {
        self.states().update_stop(task, |stop| {
            if stop.asked.is_none() {
                stop.asked = Some(SystemTime::now());
                stop.grace = grace;
            }
        });
        self.queue.add_after(self.key_of(task), USUAL_STOP);
    }

    fn key_of(&self, task: &str) -> Key {
        Key::pod_or_node(self.states().uid_of(task).as_deref())
    }

    /// The kubelet begins its teardown with a stat, which on a hung mount lasts until the server is back, unmounted or
    /// not. So this is the last moment to free the pod, and it is worth a longer wait than any other repair.
    async fn detach_hung_volumes(&self, sandbox: &str) {
        let has_any = |uid: &String| !self.states().network_mounts(uid).is_empty();
        let Some(uid) = self.states().uid_of(sandbox).filter(has_any) else {
            return;
        };
        let engine = self.engine.clone();
        let recorder = self.recorder.clone();
        let observer = self.observer.clone();
        let sandbox = sandbox.to_owned();
        let work = async move {
            let pod = || observer.states().cached_pod(PodRef::unnamed(uid.clone()));
            let may_repair =
                engine.policy().mode != Mode::Observe && pod().is_terminating() && !pod().opted_out;
            if !may_repair || !observer.has_a_hung_network_volume(&uid).await {
                return;
            }
            // The runtime's list and the cgroups can lag behind the stop.
            for _ in 0..5 {
                repair_pod(&engine, &recorder, &sandbox, Depth::Thorough).await;
                if pod().finished_since.is_some() {
                    break;
                }
                sleep(Duration::from_millis(200)).await;
            }
        };
        let _ = timeout(HOLD_FOR_A_HUNG_VOLUME, self.runtime.spawn(work)).await;
    }

    /// `is_needed` reads a few files, which spares a healthy pod a whole reconcile.
    async fn repair_if(&self, sandbox: &str, is_needed: fn(&PodStates, &str) -> bool) {
        let states = self.states().clone();
        let id = sandbox.to_owned();
        let check_and_repair = async {
            if self
                .runtime
                .spawn_blocking(move || is_needed(&states, &id))
                .await
                .unwrap_or(false)
            {
                self.repair_briefly(sandbox).await;
            }
        };
        let _ = timeout(HOLD, check_and_repair).await;
    }

    async fn repair_briefly(&self, task: &str) {
        let engine = self.engine.clone();
        let recorder = self.recorder.clone();
        let task = task.to_owned();
        self.hold(async move { repair_pod(&engine, &recorder, &task, Depth::Overdue).await })
            .await;
    }

    /// Behind a slow runtime it does not wait at all, since every reconcile would add that delay to a healthy pod's call.
    async fn hold(&self, work: impl Future<Output = ()> + Send + 'static) {
        let work = self.runtime.spawn(work);
        tokio::select! {
            _ = timeout(HOLD, work) => {}
            () = self.observer.runtime().until_slow() => {}
        }
    }
}

/// Reconciles the task's pod until nothing more is due.
async fn repair_pod(engine: &Engine, recorder: &Recorder, task: &str, depth: Depth) {
    for _ in 0..MOST_RECONCILES {
        let scope = Scope {
            pods: Selection::PodOfTask(task.into()),
            depth,
            ..Scope::default()
        };
        let Ok((plan, started)) = engine.reconcile(scope).await else {
            return;
        };
        // Whatever else blocks the pod during a call may be over when that returns.
        let target = EventTarget::of(plan.snapshot.pods.first());
        for finding in &plan.findings {
            if finding.verdict == Verdict::Observed {
                recorder.unrepaired(&target, finding);
            }
        }
        if started.deferred {
            sleep(Duration::from_millis(100)).await;
        } else if !any_done(&started.attempts().await) {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::OnceLock;

    use super::*;
    use crate::config::Settings;
    use crate::janitor::Parts;

    fn hooks_in(folder: &tempfile::TempDir) -> TeardownRepairs {
        let Parts {
            engine,
            observer,
            recorder,
            queue,
            ..
        } = Parts::new(
            &Settings::inside(folder.path()),
            &Default::default(),
            crate::observe::Caller::Proxy,
        );
        TeardownRepairs::new(engine, observer, recorder, queue)
    }

    #[tokio::test(start_paused = true)]
    async fn a_check_that_hangs_lets_the_call_go_on() {
        static IS_NEEDED: OnceLock<bool> = OnceLock::new();
        let folder = tempfile::tempdir().unwrap();
        let hooks = hooks_in(&folder);
        let call = hooks.repair_if("sandbox", |_, _| *IS_NEEDED.wait());
        // The paused clock does not move by itself while a thread blocks.
        let (ended, ()) =
            tokio::join!(biased; timeout(HOLD * 2, call), tokio::time::advance(HOLD * 3));
        IS_NEEDED.get_or_init(|| false);
        ended.unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn a_repair_that_panics_or_hangs_lets_the_call_go_on() {
        let folder = tempfile::tempdir().unwrap();
        let hooks = hooks_in(&folder);
        let began = Instant::now();
        hooks.hold(async { panic!("a fault in the planner") }).await;
        assert_eq!(began.elapsed(), Duration::ZERO);
        timeout(HOLD * 2, hooks.hold(std::future::pending()))
            .await
            .unwrap();
    }
}
