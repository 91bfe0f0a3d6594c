//! A reload: the running process starts its successor on the same listener, and then drains.
//!
//! The successor gets the listener as standard input, and answers on standard output with its PID or its error.
//! It is started through a go-between that exits at once. That makes it systemd's child, so that systemd sees it
//! die even while its predecessor still drains.

use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, dup2_stdin, dup2_stdout};
use sd_notify::NotifyState;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;

use super::Record;
use crate::store::files;

const ROLE: &str = "CRI_JANITOR_HANDOVER";
const REQUEST: &str = "/run/cri-janitor/reload.json";
/// Both fit in the unit's TimeoutStartSec, which also bounds a reload.
const START_LIMIT: Duration = Duration::from_secs(15);
const ANSWER_LIMIT: Duration = Duration::from_secs(18);

/// Written by the `reload` command, and answered in place by the service.
#[derive(Serialize, Deserialize)]
struct Request {
    format: u32,
    binary: PathBuf,
    outcome: Option<Result<u32, String>>,
}

/// Asks the running service to hand over to `binary`, and returns the new PID once it has.
pub fn request(binary: &Path) -> Result<u32> {
    let main_pid = std::env::var("MAINPID")
        .ok()
        .and_then(|pid| pid.parse().ok());
    let pid = main_pid
        .or_else(|| Some(Record::current()?.pid))
        .context("cri-janitor.service is not running")?;
    files::write_json(
        REQUEST,
        &Request {
            format: 1,
            binary: std::path::absolute(binary)?,
            outcome: None,
        },
    )?;
    kill(Pid::from_raw(pid.try_into()?), Signal::SIGHUP)
        .with_context(|| format!("cannot signal process {pid}"))?;
    let deadline = Instant::now() + ANSWER_LIMIT;
    while Instant::now() < deadline {
        if let Some(Request {
            outcome: Some(outcome),
            ..
        }) = files::read_json(REQUEST)?
        {
            return outcome
                .map_err(|error| anyhow!("process {pid} goes on serving, because {error}"));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    files::remove(REQUEST)?;
    bail!("process {pid} did not answer in {ANSWER_LIMIT:?}; run `systemctl restart cri-janitor`")
}

/// Starts a successor and makes it the service's main process. After an error this process still is.
pub async fn hand_over(listener: &OwnedFd) -> Result<u32> {
    let asked = files::read_json::<Request>(REQUEST)
        .ok()
        .flatten()
        .filter(|request| request.outcome.is_none());
    // After a bare SIGHUP. The file at this path may be newer than the one that runs.
    let binary = asked.map_or_else(
        || std::env::args_os().next().unwrap_or_default().into(),
        |asked| asked.binary,
    );
    let outcome = start_successor(&binary, listener).await;
    if let Ok(pid) = outcome {
        super::notify(&[NotifyState::MainPid(pid)]);
    }
    let answer = outcome
        .as_ref()
        .copied()
        .map_err(|error| format!("{error:#}"));
    if let Err(error) = files::write_json(
        REQUEST,
        &Request {
            format: 1,
            binary,
            outcome: Some(answer),
        },
    ) {
        tracing::warn!("cannot answer the reload command: {error:#}");
    }
    outcome
}

async fn start_successor(binary: &Path, listener: &OwnedFd) -> Result<u32> {
    let mut go_between = tokio::process::Command::new(binary)
        .args(std::env::args_os().skip(1))
        .env(ROLE, "go-between")
        .env_remove("WATCHDOG_PID")
        .stdin(listener.try_clone()?)
        .stdout(Stdio::piped())
        .process_group(0)
        .spawn()
        .with_context(|| format!("{} cannot be run", binary.display()))?;
    let group = Pid::from_raw(
        go_between
            .id()
            .context("the new process is gone")?
            .try_into()?,
    );
    let mut pipe = go_between
        .stdout
        .take()
        .context("the new process has no pipe")?;
    let answer = tokio::time::timeout(START_LIMIT, async {
        let mut answer = String::new();
        pipe.read_to_string(&mut answer).await?;
        let status = go_between.wait().await?;
        ensure!(
            !answer.is_empty(),
            "the new process ended before it was ready ({status})"
        );
        answer
            .trim()
            .parse()
            .map_err(|_| anyhow!("the new process could not start: {}", answer.trim()))
    });
    let answer = answer
        .await
        .unwrap_or_else(|_| Err(anyhow!("the new process was not ready in {START_LIMIT:?}")));
    // It holds the listener, and must not take calls later.
    answer.inspect_err(|_| _ = killpg(group, Signal::SIGKILL))
}

/// How this process came to run.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    First,
    GoBetween,
    Successor,
}

impl Role {
    pub fn of_this_process() -> Self {
        match std::env::var(ROLE).as_deref() {
            Ok("go-between") => Self::GoBetween,
            Ok("successor") => Self::Successor,
            _ => Self::First,
        }
    }
}

/// The go-between's whole job.
pub fn detach_successor() -> Result<()> {
    let mut successor = std::process::Command::new(std::env::current_exe()?);
    successor
        .args(std::env::args_os().skip(1))
        .env(ROLE, "successor")
        .spawn()?;
    Ok(())
}

/// Moves the listener away from standard input, where workers would inherit it.
pub fn inherited_listener() -> Result<OwnedFd> {
    let listener = std::io::stdin().as_fd().try_clone_to_owned()?;
    dup2_stdin(std::fs::File::open("/dev/null")?)?;
    Ok(listener)
}

/// Tells the predecessor that this process serves now, or why it cannot.
pub fn answer_predecessor(outcome: Result<(), &anyhow::Error>) -> Result<()> {
    let answer = outcome.map_or_else(
        |error| format!("{error:#}"),
        |()| std::process::id().to_string(),
    );
    writeln!(std::io::stdout(), "{answer}")?;
    Ok(dup2_stdout(std::io::stderr())?)
}
