//! The chains that end in no process: in a disk, a registry, the API server, or a kubelet that is not there.

use super::Chain;
use crate::faults::advice::{self, Advice};
use crate::faults::diagnosis::Stage;
use crate::model::{
    ApiPresence, Cause, ContainerImage, Dead, InitProcess, Pod, Snapshot, Task, TaskState, Traced,
    Unwritable, UnwritableDisk, printable,
};

/// One failure may be followed by a good start.
const FAILURES_OF_A_LOOP: usize = 2;

fn chain(step: String, cause: Cause, advice: Advice) -> Chain<'static> {
    Chain {
        step,
        links: None,
        cause,
        advice,
    }
}

pub fn kubelet_down(snapshot: &Snapshot) -> Option<Chain<'static>> {
    let exits = &snapshot.kubelet_exits;
    let what = match exits.recent {
        FAILURES_OF_A_LOOP.. => "The kubelet fails each time that it is started",
        _ if snapshot.kubelet_running => return None,
        _ => "The kubelet is not running",
    };
    let (step, advice) = match &exits.last_error {
        Some(error) => (
            format!("{what}, so no pod can end. Its last error: {error}"),
            "Fix what that error names, then start the kubelet",
        ),
        None => (format!("{what}, so no pod can end"), "Start it"),
    };
    let advice = (advice.into(), advice::systemctl(snapshot, "start"));
    Some(chain(step, Cause::KubeletDown, advice))
}

/// A task that has ended, and that the runtime still lists as running. It is no proof that allows a repair.
pub fn unrecorded(pod: &Pod) -> Option<&Task> {
    let mut running = pod.tasks.iter().filter(|it| it.state == TaskState::Running);
    // The runtime deletes a task's bundle, and with it the PID file, before it records the exit.
    let has_no_bundle =
        |task: &Task| task.rootfs.is_none() && task.init.get() == Some(&InitProcess::Invisible);
    running.rfind(|task| Dead::check(pod, task).is_some() || has_no_bundle(task))
}

/// A disk can be full for days beside a pod that is stuck for another reason, so it takes a sign that a write failed.
pub fn unwritable_disk(traced: Traced) -> Option<Chain> {
    let pod = traced.pod;
    let of_stops = pod.tasks.iter().flat_map(|task| &task.stop.error);
    let errors: Vec<_> = (of_stops.map(|error| &error.text))
        .chain(pod.kubelet_errors.get().into_iter().flatten())
        .map(|error| error.to_lowercase())
        .collect();
    let unrecorded = unrecorded(pod);
    // With everything dead and no error, only the record of that is left to write.
    let is_unsaved = unrecorded.is_some()
        || (errors.is_empty()
            && pod.processes().is_empty()
            && Stage::of(traced.snapshot, pod) == Stage::StoppingSandbox
            && !pod.awaits_dra());
    let has_failed_a_write = |disk: &&UnwritableDisk| {
        let words = match disk.why {
            Unwritable::NoSpace | Unwritable::NoInodes => "no space left",
            Unwritable::ReadOnly => "read-only file system",
        };
        errors.iter().any(|error| error.contains(words)) || (disk.is_the_runtimes && is_unsaved)
    };
    let disk = traced.trace.unwritable.iter().find(has_failed_a_write)?;
    let who = match unrecorded.filter(|_| disk.is_the_runtimes) {
        Some(task) => format!("The runtime cannot record that {task} has ended"),
        None => "The pod's teardown needs a write".into(),
    };
    let UnwritableDisk {
        folder,
        mount_point,
        why,
        ..
    } = disk;
    let step = format!("{who}. The filesystem of {folder}, mounted at {mount_point}, {why}");
    let (cause, advice, command) = match why {
        Unwritable::NoSpace => (
            Cause::FullDisk,
            "Free some space on it. To see what takes it",
            "du -xh --max-depth=2",
        ),
        Unwritable::NoInodes => (
            Cause::FullDisk,
            "Remove files from it. To see where they are",
            "du -x --inodes --max-depth=2",
        ),
        Unwritable::ReadOnly => (
            Cause::ReadOnlyDisk,
            "See dmesg, and repair or remount that filesystem. To see its device",
            "findmnt",
        ),
    };
    let advice = (advice.into(), advice::on_path(command, mount_point));
    Some(chain(step, cause, advice))
}

/// The kubelet looks at a deletion only after the step that it is in, and a pull has no time limit.
pub fn image_pull(traced: Traced) -> Option<Chain> {
    let Traced { snapshot, pod, .. } = traced;
    let ApiPresence::Listed(api) = &pod.presence else {
        return None;
    };
    let is_seen = pod.calls.iter().any(|call| call.method == "PullImage");
    let has_no_stop = pod.has_ready_sandbox()
        && pod.tasks.iter().all(|task| task.stop == Default::default())
        && unrecorded(pod).is_none()
        && !pod.processes().iter().any(|process| process.dying);
    let is_absent = |it: &&ContainerImage| traced.own.absent_images.contains(&it.image);
    let is_uncreated =
        |it: &&ContainerImage| !pod.tasks.iter().any(|task| task.name == it.container);
    let waiting = || api.not_running.iter();
    let needs_a_pull =
        |it: &&ContainerImage| is_absent(it) || (it.is_always_pulled && is_uncreated(it));
    let first = waiting().find(needs_a_pull);
    let ContainerImage {
        container, image, ..
    } = match is_seen {
        true => first.or(waiting().next_back())?,
        false => first.filter(|_| has_no_stop)?,
    };
    let pull = format!(
        "the pull of {} for container {}",
        printable(image),
        printable(container)
    );
    let step = match is_seen {
        true => format!(
            "The kubelet stops the pod only after {pull}, and the runtime has not answered PullImage"
        ),
        false => {
            format!("The kubelet seems to wait for {pull}, or for another pull that is ahead of it")
        }
    };
    let advice = advice::restart_kubelet(
        snapshot,
        "Check the registry and the way to it. To cancel the pull, restart the kubelet",
    );
    Some(chain(step, Cause::ImagePull, advice))
}

pub fn api_refusal(snapshot: &Snapshot, pod: &Pod) -> Option<Chain<'static>> {
    let error = pod.api_refusal.as_ref()?;
    let step = format!(
        "The node is done with the pod, but the kubelet's last write to the API server fails: {error}"
    );
    let advice = "Fix the webhook, policy or permission that this names. The kubelet tries again every ten seconds";
    (Stage::of(snapshot, pod) == Stage::RemovingFromApi)
        .then(|| chain(step, Cause::ApiRefusal, (advice.into(), None)))
}
