//! The chains that consist of processes: where each begins, and what to do about its end.

use super::Chain;
use super::walk::{Following, Link, Links};
use crate::faults::advice::{self, Advice};
use crate::model::{
    Cause, Dead, Finished, NodePath, Process, Service, Traced, VolumeKind, Wait, WaitKind, Waiter,
};

/// A shim that does not run is the cause itself, whatever its children do.
pub fn halted_shim(traced: Traced) -> Option<Chain> {
    let is_stopped = |kind: &WaitKind| matches!(kind, WaitKind::Stopped | WaitKind::Traced);
    let links = shims(traced).find(|links| links.0[0].is(is_stopped))?;
    Some(chain(traced, "The runtime waits for the pod's shim", links))
}

pub fn blocked_shim(traced: Traced) -> Option<Chain> {
    let links = shims(traced).find(|links| links.0[0].wait.is_some())?;
    Some(chain(traced, "The runtime waits for the pod's shim", links))
}

fn shims(traced: Traced<'_>) -> impl Iterator<Item = Links<'_>> {
    let shims = traced.own.shims.iter();
    shims
        .filter(move |_| !is_finished(traced))
        .filter_map(move |pid| {
            Some(Links::from(
                traced.trace,
                traced.waiter(*pid)?,
                Following::Blocks,
            ))
        })
}

/// A process of the pod that was killed, and is still there.
pub fn dying(traced: Traced) -> Option<Chain> {
    let is_dying = |process: &&Process| process.is_past_a_kill();
    // A zombie that its shim is about to reap leads nowhere.
    let says_why = |links: &Links| {
        let end = links.end();
        let is_a_stranger = end.waiter.service != Some(Service::Shim)
            && end.waiter.pod.as_ref().map(|pod| &pod.uid) != Some(&traced.pod.id.uid);
        let is_blocked =
            |kind: &WaitKind| !matches!(kind, WaitKind::Unreaped | WaitKind::PidNamespace);
        (links.0.len() > 1 && is_a_stranger) || end.is(is_blocked)
    };
    let links = (traced.pod.processes().iter().filter(is_dying))
        .filter_map(|process| traced.waiter(process.pid))
        .map(|waiter| Links::from(traced.trace, waiter, Following::Blocks))
        .filter(says_why)
        .max_by_key(|links| links.0.len())?;
    let step = "The runtime waits for the pod's processes to exit";
    Some(chain(traced, step, links))
}

pub fn helper(traced: Traced) -> Option<Chain> {
    // What the runtime does for a finished pod holds nothing up.
    let mut helpers = traced.own.helpers.iter();
    let helper = helpers.find(|helper| helper.is_for_a_volume || !is_finished(traced))?;
    let links = Links::from(traced.trace, traced.waiter(helper.pid)?, Following::AnyWait);
    let step = match helper.is_for_a_volume {
        true => "A program that was run for the pod's volumes has not ended",
        false => "A program that the runtime ran for the pod has not ended",
    };
    Some(chain(traced, step, links))
}

/// containerd reports an exit only after it has passed the container's last output on.
pub fn undrained_output(traced: Traced) -> Option<Chain> {
    let Traced { snapshot, pod, .. } = traced;
    let mut tasks = pod.tasks.iter();
    let task = tasks
        .find(|task| traced.own.undrained.contains(&task.id) && Dead::check(pod, task).is_some())?;
    let links = traced
        .trace
        .services(Service::Runtime)
        .map(|runtime| Links::from(traced.trace, runtime, Following::Output))
        .find(|links| links.0[0].is(|kind| *kind == WaitKind::FullSocket))?;
    let advice = advice::restart_kubelet(
        snapshot,
        "End the client that has stopped reading, such as a kubectl attach or kubectl exec. If you cannot find it, \
         restart the kubelet",
    );
    Some(Chain {
        step: format!("The {task} is dead, but the runtime has yet to deliver its output"),
        links: Some(links),
        cause: Cause::StalledReader,
        advice,
    })
}

/// The runtime and the kubelet work for every pod, so a wait of theirs counts only if it bears on this one.
pub fn service(traced: Traced) -> Option<Chain> {
    let Traced { snapshot, pod, .. } = traced;
    let is_the_pods = |path: &NodePath| {
        let path = path.to_string();
        path.contains(&pod.id.uid) || pod.tasks.iter().any(|task| path.contains(&task.id))
    };
    let has_a_driver = (pod.volumes().iter()).any(|it| matches!(it.kind, VolumeKind::Csi(_)))
        || !pod.block_devices.is_empty();
    let bears_on_it = |waiter: &Waiter, wait: &Wait| {
        let is_the_runtime = waiter.service == Some(Service::Runtime);
        let object = wait.object.clone().unwrap_or_default();
        match wait.kind {
            _ if is_the_runtime && is_finished(traced) => false,
            // The kubelet calls drivers once the pod has ended, and until then the runtime.
            WaitKind::UnreadRequest if object.starts_with(&snapshot.layout.root) => {
                is_finished(traced) && has_a_driver
            }
            WaitKind::UnreadRequest => !is_finished(traced),
            _ => {
                let is_its_database = object.extension().is_some_and(|it| it == "db");
                wait.kind.is_a_block()
                    && (is_the_pods(&object) || (is_the_runtime && is_its_database))
            }
        }
    };
    // A server that is merely busy will read the request in a moment.
    let is_lasting = |links: &Links| match &links.0[..] {
        [first, ..] if first.is(WaitKind::is_a_block) => true,
        [_, server, ..] => {
            server.is(WaitKind::is_a_block) && server.waiter.service != Some(Service::Shim)
        }
        _ => false,
    };
    let services = traced.trace.services(Service::Runtime);
    let links = (services.chain(traced.trace.services(Service::Kubelet)))
        .flat_map(|waiter| waiter.waits.iter().map(move |wait| (waiter, wait)))
        .filter(|(waiter, wait)| bears_on_it(waiter, wait))
        .map(|(waiter, wait)| Links::through(traced.trace, waiter, wait))
        .find(is_lasting)?;
    let step = match links.0[0].waiter.service {
        Some(Service::Runtime) => "The kubelet waits for the runtime",
        _ => "The kubelet cannot go on with the pod",
    };
    Some(chain(traced, step, links))
}

pub fn halted_kubelet(traced: Traced) -> Option<Chain> {
    let links = traced
        .trace
        .services(Service::Kubelet)
        .map(|kubelet| Links::from(traced.trace, kubelet, Following::Blocks))
        .find(|links| links.0[0].wait.is_some())?;
    Some(Chain {
        step: "The kubelet does not run".into(),
        cause: Cause::KubeletDown,
        advice: next_step(traced, &links),
        links: Some(links),
    })
}

fn is_finished(traced: Traced) -> bool {
    Finished::check(traced.snapshot, traced.pod).is_some()
}

fn chain<'a>(traced: Traced<'a>, step: &str, links: Links<'a>) -> Chain<'a> {
    let cause = match links.end().is(|kind| matches!(kind, WaitKind::Kernel(_))) {
        true => Cause::BlockedTask,
        false => Cause::BlockingProcess,
    };
    Chain {
        step: step.into(),
        cause,
        advice: next_step(traced, &links),
        links: Some(links),
    }
}

fn next_step(traced: Traced, links: &Links) -> Advice {
    let end = links.end();
    let last = &end.waiter.process;
    match end.wait.map(|wait| &wait.kind) {
        Some(WaitKind::Stopped) => (
            format!("Unless someone is debugging it, resume {last}"),
            Some(format!("kill -CONT {}", last.pid)),
        ),
        Some(WaitKind::Frozen) => (
            "Unless someone has paused it on purpose, thaw that cgroup".into(),
            None,
        ),
        Some(WaitKind::Kernel(_)) => (advice::FOR_A_BLOCKED_TASK.into(), None),
        Some(WaitKind::Fuse | WaitKind::Fanotify) => {
            ("Restart the program that should answer it".into(), None)
        }
        _ => end_the_culprit(traced, links),
    }
}

/// The culprit is the last process that another one needs something from. Those after it are only its children.
fn end_the_culprit(traced: Traced, links: &Links) -> Advice {
    let is_a_need = |pair: &&[Link]| !pair[0].is(|kind| *kind == WaitKind::Child);
    let Some(
        [
            Link {
                wait: Some(wait), ..
            },
            Link {
                waiter: culprit, ..
            },
        ],
    ) = links.0.windows(2).rfind(is_a_need)
    else {
        let helper = links.end().waiter;
        let advice = format!(
            "Find out why {} takes so long. If you end it, its call fails and the kubelet tries again",
            helper.process
        );
        return (advice, kill([helper]));
    };
    let process = &culprit.process;
    match wait.kind {
        // It serves others too, so it must come back.
        WaitKind::Fanotify | WaitKind::Fuse | WaitKind::UnreadRequest | WaitKind::Connection => (
            format!("Read the log of {process}, and restart it if it hangs"),
            (culprit.pod.as_ref())
                .filter(|pod| pod.uid != traced.pod.id.uid)
                .and_then(|pod| advice::kubectl("describe", pod)),
        ),
        // A child inherits its parent's lock.
        WaitKind::Lock | WaitKind::LockedFile => (
            format!("Stop {process}, unless it will let go by itself"),
            kill(wait.on.iter().filter_map(|pid| traced.waiter(*pid))),
        ),
        _ => (
            format!("Stop or restart {process}, unless it will go on by itself"),
            kill([*culprit]),
        ),
    }
}

/// None if the node needs any of them.
fn kill<'a>(waiters: impl IntoIterator<Item = &'a Waiter>) -> Option<String> {
    let pid = |waiter: &Waiter| (waiter.service.is_none()).then(|| waiter.process.pid.to_string());
    let pids: Vec<_> = waiters.into_iter().map(pid).collect::<Option<_>>()?;
    (1..=3)
        .contains(&pids.len())
        .then(|| format!("kill {}", pids.join(" ")))
}
