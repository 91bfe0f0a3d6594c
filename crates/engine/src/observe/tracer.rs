//! Has a worker trace the waits of the pods that need it. A pod that is not stuck never does.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::node::trace::{Request, Subject, TaskFacts};
use super::runtime::client::RuntimeClient;
use super::scope::{Scope, Selection};
use super::state::PodStates;
use crate::kernel::{Role, Workers};
use planner::faults::chain::{needs_a_trace, of_the_runtime};
use planner::model::{
    ApiPresence, Finished, InitProcess, Known, Pod, Process, Snapshot, Task, TaskState, Trace,
};

const TRACE_TIME: Duration = Duration::from_secs(3);
const IMAGES_TIME: Duration = Duration::from_secs(2);
/// A pod is reconciled every second for a while, and a chain that has held for so long seldom changes.
const LASTS: Duration = Duration::from_secs(4);

#[derive(derive_new::new)]
pub struct Tracer {
    workers: Workers,
    /// Locked during a trace, so that reconciles at the same time share one.
    #[new(default)]
    last: Mutex<Option<Last>>,
}

struct Last {
    at: Instant,
    request: Request,
    trace: Result<Trace, String>,
}

impl Tracer {
    pub async fn add(
        &self,
        snapshot: &mut Snapshot,
        scope: &Scope,
        states: &PodStates,
        runtime: &RuntimeClient,
    ) {
        // `explain` shows the chain behind a named fault too.
        let is_asked_about =
            |pod: &Pod| matches!(scope.pods, Selection::Pod(_)) && pod.is_stuck(snapshot.now);
        let is_wanted =
            |pod: &&Pod| scope.covers(pod) && (is_asked_about(pod) || needs_a_trace(snapshot, pod));
        let pods: Vec<_> = snapshot.pods.iter().filter(is_wanted).collect();
        if pods.is_empty() {
            return;
        }
        let request = Request {
            subjects: pods.iter().map(|pod| subject(snapshot, pod)).collect(),
            kubelet_root: snapshot.layout.root.clone(),
        };
        snapshot.trace = self.trace(request, &pods, states, runtime).await.into();
    }

    /// For a runtime that has not answered in time. None if the kernel shows nothing that blocks it.
    pub async fn why_the_runtime_hangs(
        &self,
        states: &PodStates,
        runtime: &RuntimeClient,
    ) -> Option<String> {
        of_the_runtime(
            &self
                .trace(Request::default(), &[], states, runtime)
                .await
                .ok()?,
        )
    }

    async fn trace(
        &self,
        request: Request,
        pods: &[&Pod],
        states: &PodStates,
        runtime: &RuntimeClient,
    ) -> Result<Trace, String> {
        let mut last = self.last.lock().await;
        let still_holds = |last: &&Last| {
            let is_unchanged = |subject| last.request.subjects.contains(subject);
            last.at.elapsed() < LASTS && request.subjects.iter().all(is_unchanged)
        };
        if let Some(last) = last.as_ref().filter(still_holds) {
            return last.trace.clone();
        }
        let mut trace = self.run(&request).await;
        if let Ok(trace) = &mut trace {
            name_pods(trace, states);
            let _ = timeout(IMAGES_TIME, add_absent_images(trace, pods, runtime)).await;
        }
        let at = Instant::now();
        last.insert(Last { at, request, trace }).trace.clone()
    }

    async fn run(&self, request: &Request) -> Result<Trace, String> {
        let slot = (self
            .workers
            .slot(Role::Trace, &fastrand::u64(..).to_string()))
        .ok_or("every worker that traces waits is blocked")?;
        slot.ask(request, TRACE_TIME).await
    }
}

fn subject(snapshot: &Snapshot, pod: &Pod) -> Subject {
    let facts = |task: &Task| {
        let bundle = task.rootfs.as_ref().and_then(|rootfs| rootfs.parent());
        TaskFacts {
            id: task.id.clone(),
            init: task.pid(),
            is_running: task.state == TaskState::Running,
            bundle: (bundle.filter(|_| snapshot.runtime.has_rootfs_in_bundle())).map(Into::into),
        }
    };
    let is_dying = |process: &&Process| process.is_past_a_kill();
    let is_invisible = |task: &Task| {
        task.state == TaskState::Running && task.init == Known::Is(InitProcess::Invisible)
    };
    let dying = pod.processes().iter().filter(is_dying);
    let has_strays = !pod.has_ready_sandbox() && !pod.processes().is_empty();
    Subject {
        uid: pod.id.uid.clone(),
        tasks: pod.tasks.iter().map(facts).collect(),
        dying: dying.map(|process| process.pid).collect(),
        is_finished: Finished::check(snapshot, pod).is_some(),
        may_be_starting: pod.starting || pod.tasks.is_empty() || has_strays,
        is_in_a_vm: pod
            .tasks
            .iter()
            .any(|task| is_invisible(task) && task.shim.is_some()),
    }
}

fn name_pods(trace: &mut Trace, states: &PodStates) {
    for pod in (trace.processes.values_mut()).filter_map(|waiter| waiter.pod.as_mut()) {
        *pod = states.identify(&pod.uid).1.id;
    }
}

async fn add_absent_images(trace: &mut Trace, pods: &[&Pod], runtime: &RuntimeClient) {
    for pod in pods.iter().filter(|pod| pod.has_ready_sandbox()) {
        let (ApiPresence::Listed(api), Some(own)) =
            (&pod.presence, trace.pods.get_mut(&pod.id.uid))
        else {
            continue;
        };
        for container in &api.not_running {
            if runtime.lacks_image(&container.image).await {
                own.absent_images.push(container.image.clone());
            }
        }
    }
}
