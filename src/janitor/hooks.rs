//! The repairs around the calls that end a pod. None of them can fail a call.

use std::time::{Duration, SystemTime};

use tokio::time::{Instant, timeout};

use super::Janitor;
use crate::cri::{Failure, Status};
use crate::faults::plan_pod;
use crate::model::{Mode, Outcome, PodRef, RuntimeError, StopErrorKind, StopRecord, Verdict};
use crate::observe::{Look, Observer};
use crate::report::EventTarget;

/// The longest that repairs may hold up a call. They go on without it.
const HOLD: Duration = Duration::from_secs(5);
/// Within the kubelet's two minutes for a stop. Only an overloaded node needs more than a few seconds of it.
const HOLD_FOR_A_HUNG_VOLUME: Duration = Duration::from_secs(90);
const ROUNDS: usize = 20;

impl Janitor {
    /// From here on the sweeper watches the task, whether or not the caller waits for the end.
    pub fn stop_asked(&self, task: &str, grace: Duration) {
        self.observer.notes.update(task, |note| {
            if note.stop.asked.is_none() {
                (note.stop.asked, note.stop.grace) = (Some(SystemTime::now()), grace);
            }
        });
        self.alarm.ring_in(Duration::from_millis(300));
    }

    pub async fn before_sandbox_stop(&self, sandbox: &str) {
        self.stop_asked(sandbox, Duration::ZERO);
        self.mend_if(sandbox, Observer::needs_a_look_before_stop).await;
    }

    /// Notes the runtime's error and repairs what it can. Returns whether anything was repaired since `sent`.
    pub async fn call_failed(&self, task: &str, status: &Status, sent: Instant) -> bool {
        if !self.note_error(task, status) {
            return false;
        }
        self.mend_briefly(task).await;
        let repaired = self.observer.uid_of(task).and_then(|uid| self.limiter.lock().repaired.get(&uid).copied());
        repaired.is_some_and(|at| at >= sent)
    }

    /// False for an error that says nothing about the task.
    pub fn note_error(&self, task: &str, status: &Status) -> bool {
        let kind = match Failure::of(status) {
            Failure::Unavailable | Failure::RemovalInProgress | Failure::NotFound | Failure::NoSuchContainer => {
                return false;
            }
            Failure::NetnsFile => StopErrorKind::NetnsFile,
            Failure::CniCache => StopErrorKind::CniCache,
            Failure::CniDel => StopErrorKind::Cni,
            Failure::Shm | Failure::BusyMount => StopErrorKind::BusyMount,
            Failure::LostState => StopErrorKind::LostState,
            Failure::Nsenter | Failure::LostShim | Failure::StopTimeout | Failure::Other => StopErrorKind::Other,
        };
        self.observer.notes.update(task, |note| {
            note.stop.asked.get_or_insert_with(SystemTime::now);
            note.stop.error = Some(RuntimeError::new(kind, status.message()));
        });
        true
    }

    /// The call has succeeded, or the runtime does not know the task.
    pub fn call_ended(&self, task: &str) {
        self.observer
            .notes
            .update(task, |note| note.stop = StopRecord { succeeded: note.stop.succeeded, ..StopRecord::default() });
    }

    /// `released` is false for NotFound, which the kubelet takes for success though CNI DEL may not have run.
    pub async fn after_sandbox_stop(&self, sandbox: &str, released: bool) {
        self.observer
            .notes
            .update(sandbox, |note| note.stop = StopRecord { succeeded: released, ..StopRecord::default() });
        self.mend_if(sandbox, Observer::has_leftovers).await;
        self.detach_hung_volumes(sandbox).await;
        self.alarm.ring_in(Duration::from_millis(20));
    }

    pub async fn before_sandbox_removal(&self, sandbox: &str) {
        self.mend_briefly(sandbox).await;
    }

    pub fn sandbox_removed(&self) {
        self.alarm.look_for_strays_soon();
    }

    /// For a status call that failed on the netns file. The sandbox may well live on, so no trace stays.
    pub async fn repair_netns(&self, sandbox: &str) {
        let sandbox = sandbox.to_owned();
        self.hold(|janitor| async move {
            let error =
                RuntimeError { kind: StopErrorKind::NetnsFile, text: "its status fails on the netns file".into() };
            janitor.observer.notes.update(&sandbox, |note| _ = note.stop.error.get_or_insert(error.clone()));
            janitor.mend(&sandbox, false).await;
            janitor.observer.notes.update(&sandbox, |note| drop(note.stop.error.take_if(|noted| *noted == error)));
        })
        .await;
    }

    /// The kubelet begins its teardown with a stat, which on a hung mount lasts until the server is back, unmounted or
    /// not. So this is the last moment to free the pod, and it is worth a longer wait than any other repair.
    async fn detach_hung_volumes(&self, sandbox: &str) {
        let Some(uid) = self.observer.uid_of(sandbox) else { return };
        let (janitor, sandbox) = (self.clone(), sandbox.to_owned());
        let work = async move {
            let pod = || janitor.observer.cached_pod(PodRef { uid: uid.clone(), ..PodRef::default() });
            let may_repair = janitor.policy().mode != Mode::Observe && pod().is_terminating() && !pod().opted_out;
            if !may_repair || !janitor.observer.has_a_hung_network_volume(&uid).await {
                return;
            }
            // The runtime's list and the cgroups can lag behind the stop.
            for _ in 0..5 {
                janitor.mend(&sandbox, true).await;
                if pod().finished_since.is_some() {
                    break;
                }
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        };
        let _ = timeout(HOLD_FOR_A_HUNG_VOLUME, self.runtime.spawn(work)).await;
    }

    /// `is_needed` reads a few files, which spares a healthy pod a whole look.
    async fn mend_if(&self, sandbox: &str, is_needed: fn(&Observer, &str) -> bool) {
        let (observer, id) = (self.observer.clone(), sandbox.to_owned());
        let check_and_mend = async {
            if self.runtime.spawn_blocking(move || is_needed(&observer, &id)).await.unwrap_or(false) {
                self.mend_briefly(sandbox).await;
            }
        };
        let _ = timeout(HOLD, check_and_mend).await;
    }

    async fn mend_briefly(&self, task: &str) {
        let task = task.to_owned();
        self.hold(|janitor| async move { janitor.mend(&task, false).await }).await;
    }

    /// Safety rule 10: the call goes on, whether `work` ends, panics or hangs. Behind a slow runtime it does not wait
    /// at all, since every look would add that runtime's delay to a healthy pod's call.
    async fn hold<F: Future<Output = ()> + Send + 'static>(&self, work: impl FnOnce(Self) -> F) {
        let work = self.runtime.spawn(work(self.clone()));
        tokio::select! {
            _ = timeout(HOLD, work) => {}
            () = self.observer.until_the_runtime_is_slow() => {}
        }
    }

    /// Repairs the task's pod until nothing more is due. With `thorough` it is inspected before the kubelet's turn.
    async fn mend(&self, task: &str, thorough: bool) {
        if !self.in_runtime_namespaces().await {
            return;
        }
        for _ in 0..ROUNDS {
            let look = Look { task: Some(task.into()), thorough, ..Look::default() };
            let Ok(snapshot) = self.observer.look(look, self.policy()).await else { return };
            let Some(pod) = snapshot.pods.first() else { return };
            let findings = plan_pod(&snapshot, pod);
            for finding in findings.iter().filter(|finding| finding.verdict == Verdict::Observed) {
                self.reporter.unrepaired(&EventTarget::of(Some(pod)), finding);
            }
            let dispatched = self.dispatch(&snapshot, &findings).await;
            if dispatched.deferred {
                tokio::time::sleep(Duration::from_millis(100)).await;
            } else if !dispatched.attempts().await.iter().any(|attempt| attempt.outcome == Outcome::Done) {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::OnceLock;

    use super::*;
    use crate::config::{NodeArgs, Settings};
    use crate::janitor::Duty;

    fn janitor_in(folder: &tempfile::TempDir) -> Janitor {
        let inside = |name| Some(folder.path().join(name));
        let args = NodeArgs {
            runtime_endpoint: inside("runtime.sock"),
            kubeconfig: inside("kubeconfig"),
            state_dir: inside("state"),
            ..NodeArgs::default()
        };
        Janitor::new(&Settings::without_file(&args), Default::default(), Duty::Proxy)
    }

    #[tokio::test(start_paused = true)]
    async fn a_check_that_hangs_lets_the_call_go_on() {
        static IS_NEEDED: OnceLock<bool> = OnceLock::new();
        let folder = tempfile::tempdir().unwrap();
        let janitor = janitor_in(&folder);
        let call = janitor.mend_if("sandbox", |_, _| *IS_NEEDED.wait());
        // The paused clock does not move by itself while a thread blocks.
        let (ended, ()) = tokio::join!(biased; timeout(HOLD * 2, call), tokio::time::advance(HOLD * 3));
        IS_NEEDED.get_or_init(|| false);
        ended.unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn a_repair_that_panics_or_hangs_lets_the_call_go_on() {
        let folder = tempfile::tempdir().unwrap();
        let janitor = janitor_in(&folder);
        let began = Instant::now();
        janitor.hold(|_| async { panic!("a fault in the planner") }).await;
        assert_eq!(began.elapsed(), Duration::ZERO);
        timeout(HOLD * 2, janitor.hold(|_| std::future::pending())).await.unwrap();
    }
}
