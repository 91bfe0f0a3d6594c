//! The gate's process. No hold outlasts [`STALL_LIMIT`]: a decision that is late is a denial, and the kernel kills a
//! gate that does not get that far, which lets every open through.

use std::convert::Infallible;
use std::io::{self, BufRead, Write};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use super::judge::Judge;
use super::marks::Marks;
use super::{GateConfig, Message};
use crate::kernel::fanotify::{Answer, Event, Listener};
use crate::kernel::watchdog::Watchdog;
use crate::kernel::{blocking, cgroup, process};
use crate::store::ActionLog;
use crate::store::gate::{self, Ownership};
use crate::{kubelet, report};

/// What `ps` shows.
pub(super) const NAME: &std::ffi::CStr = c"janitor-gate";
const STALL_LIMIT: Duration = Duration::from_secs(10);
const DECISION_TIME: Duration = Duration::from_secs(8);
/// Threads that decide. One that blocks on the node's disk keeps its place.
const DECISIONS_AT_ONCE: usize = 16;
/// Beyond this, messages for a janitor that does not read them are dropped. The action log has each parking.
const MESSAGES_KEPT: usize = 1024;

/// How long a gate outlives its janitor if no other comes. A new version's image may take minutes to pull.
const LINGER: Duration = Duration::from_secs(10 * 60);
const MISSING_AFTER: Duration = Duration::from_secs(2 * 60);
/// A delete that this gate has let past its first open must find it there for the second.
const OVERLAP: Duration = Duration::from_secs(2);

pub async fn run() -> Result<()> {
    let outcome = guard().await;
    if let Err(error) = &outcome {
        print(&Message::Off(format!("{error:#}")));
    }
    outcome
}

async fn guard() -> Result<()> {
    nix::sys::prctl::set_name(NAME)?;
    let config = io::stdin()
        .lock()
        .lines()
        .next()
        .context("the gate has no input")??;
    let config: Arc<GateConfig> = Arc::new(serde_json::from_str(&config)?);
    let watchdog = Watchdog::start(STALL_LIMIT)?;
    let listener = Arc::new(Listener::new()?);
    leave_the_janitor()?;
    let ownership = Ownership::open(&config.run_dir)?;
    let (messages, queued) = mpsc::sync_channel(MESSAGES_KEPT);
    std::thread::Builder::new().spawn(move || queued.iter().for_each(|message| print(&message)))?;
    let judge = Arc::new(Judge {
        config: config.clone(),
        listener,
        log: ActionLog::new(&config.state_dir, &config.listen).by(config.owner.into()),
        binds: Default::default(),
        report: Box::new(move |message| _ = messages.try_send(message)),
    });
    tokio::select! {
        Err(error) = watchdog.feed_for_ever() => Err(error.into()),
        never = answer_for_ever(&judge) => match never {},
        never = mark_for_ever(&judge) => match never {},
        () = until_not_needed(&config, ownership) => Ok(()),
    }
}

fn print(message: &Message) {
    if let Ok(line) = serde_json::to_string(message) {
        let _ = writeln!(io::stdout(), "{line}");
    }
}

/// Whatever stops, starves or ends the janitor must not do the same to its gate.
fn leave_the_janitor() -> Result<()> {
    nix::unistd::setsid()?;
    // The kubelet waits for each answer. This needs CAP_SYS_NICE, and the gate works without it.
    let _ = rustix::process::setpriority_process(None, -20);
    let left = cgroup::join_those_of_init();
    let is_in_a_pod = process::cgroups(std::process::id().cast_signed())?
        .is_some_and(|own| cgroup::names_a_pod(&own));
    ensure!(
        !is_in_a_pod,
        "the gate cannot leave its pod's cgroup: {:?}",
        left.err().map(|error| error.to_string())
    );
    Ok(())
}

async fn answer_for_ever(judge: &Arc<Judge>) -> Infallible {
    let threads = Arc::new(Semaphore::new(DECISIONS_AT_ONCE));
    loop {
        let Ok(events) = judge.listener.next().await else {
            sleep(Duration::from_millis(10)).await;
            continue;
        };
        for event in events {
            if may_be_the_kubelets(&event) {
                tokio::spawn(handle(judge.clone(), threads.clone(), Arc::new(event)));
            } else if event.is_held() {
                answer(judge, &event, Answer::Allow);
            }
        }
    }
}

/// `du`, a backup and the janitor itself delete nothing. A process that cannot be looked at may be the kubelet.
fn may_be_the_kubelets(event: &Event) -> bool {
    if event.pid() == Some(std::process::id().cast_signed()) {
        return false;
    }
    let command = event
        .pid()
        .and_then(|pid| process::command(pid).ok().flatten());
    command.is_none_or(|command| kubelet::may_run_in(&command))
}

async fn handle(judge: Arc<Judge>, threads: Arc<Semaphore>, event: Arc<Event>) {
    let decision = async {
        let thread = threads.acquire_owned().await.map_err(io::Error::other)?;
        let judge = judge.clone();
        let event = event.clone();
        blocking(move || {
            let _thread = thread;
            if event.is_held() {
                judge.decide(&event)
            } else {
                judge.closed(&event).map(|()| Answer::Allow)
            }
        })
        .await
    };
    let decision = timeout(DECISION_TIME, decision)
        .await
        .ok()
        .and_then(Result::ok);
    if event.is_held() {
        answer(&judge, &event, decision.unwrap_or(Answer::Deny));
    }
}

fn answer(judge: &Judge, event: &Event, answer: Answer) {
    // Only the end of this process would release an open that cannot be answered.
    if judge.listener.answer(event, answer).is_err() {
        std::process::exit(1);
    }
}

async fn mark_for_ever(judge: &Judge) -> Infallible {
    let mut marks = Marks::new(
        judge.listener.clone(),
        judge.config.kubelet_root.join("pods"),
    );
    let mut armed = None;
    let mut last_error = None;
    loop {
        let scanned = marks.next_scan().await;
        if scanned.is_ok() && armed.is_some() {
            continue;
        }
        match scanned.and_then(|()| gate::announce_armed(&judge.config.run_dir)) {
            Ok(lock) => {
                armed = Some(lock);
                last_error = None;
                (judge.report)(Message::Armed);
            }
            Err(error) => {
                armed = None;
                if last_error.replace(error.to_string()) != last_error {
                    (judge.report)(Message::Off(error.to_string()));
                }
            }
        }
    }
}

/// The gate cannot tell an upgrade from an uninstall, so it stays until it is relieved or has waited long enough.
async fn until_not_needed(config: &GateConfig, ownership: Ownership) {
    let _ = blocking(|| io::copy(&mut io::stdin(), &mut io::sink())).await;
    let relieved = async {
        while !ownership.has_passed_on().unwrap_or(false) {
            sleep(Duration::from_millis(500)).await;
        }
        sleep(OVERLAP).await;
    };
    let given_up = async {
        let end = Instant::now() + LINGER;
        sleep(MISSING_AFTER).await;
        let warning = report::janitor_missing(
            &config.kubeconfig,
            &config.node_name,
            LINGER - MISSING_AFTER,
        );
        let _ = tokio::time::timeout_at(end, warning).await;
        tokio::time::sleep_until(end).await;
    };
    tokio::select! {
        () = relieved => {}
        () = given_up => {}
    }
}
