//! Worker processes. A call on a pod's path can block for ever, and only a process can be left behind safely.
//!
//! A worker reads one JSON job from its input, and writes a JSON line for each part that it finishes.

use std::collections::HashSet;
use std::io::ErrorKind::TimedOut;
use std::io::{self, Write};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::timeout;

use super::IoContext;

/// What `ps` shows, and how the search for holders tells the janitor's own.
pub const NAME: &std::ffi::CStr = c"janitor-worker";
/// For the worker to start and read its job, which no filesystem of a pod can delay.
const START: Duration = Duration::from_secs(20);
const MOST_WAITS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    Inspect,
    /// Reads what the processes around a stuck pod wait for.
    Trace,
    Probe,
    /// Tries a write on the node's own disk.
    Disk,
    /// Searches for what holds a disk that no pod has.
    #[value(name = "diskusers")]
    DiskUsers,
    Act,
    /// Acts too, but only to free the workers that are blocked.
    Rescue,
}

impl Role {
    /// Separate limits, so that hung probes leave room for the repair that frees them.
    fn limit(self) -> usize {
        match self {
            Self::Disk | Self::DiskUsers => 1,
            Self::Trace => 2,
            Self::Inspect | Self::Rescue => 4,
            Self::Act => 16,
            Self::Probe => 64,
        }
    }
}

#[derive(Clone, Default)]
pub struct Workers(Arc<Pool>);

#[derive(Default)]
struct Pool {
    taken: Mutex<HashSet<(Role, String)>>,
    blocked: AtomicUsize,
}

/// The right to run one worker. It is given up only when that process has ended.
pub struct Slot {
    pool: Arc<Pool>,
    key: (Role, String),
}

pub struct Replies<R> {
    pub finished: Vec<R>,
    /// Why there are no more: `TimedOut` if the next part blocked.
    pub error: Option<io::Error>,
}

impl Workers {
    /// None if `subject` has a worker in this role already, or the role is at its limit.
    pub fn slot(&self, role: Role, subject: &str) -> Option<Slot> {
        let mut taken = self.0.taken.lock();
        let key = (role, subject.to_owned());
        let has_room = taken.iter().filter(|(other, _)| *other == role).count() < role.limit();
        (has_room && taken.insert(key.clone())).then(|| Slot {
            pool: self.0.clone(),
            key,
        })
    }

    /// How many were killed at their deadline and have not ended.
    pub fn blocked(&self) -> usize {
        self.0.blocked.load(Relaxed)
    }
}

impl Slot {
    /// For a job with one reply, which is an error too if the worker gave none.
    pub async fn ask<R: DeserializeOwned>(
        self,
        job: &impl Serialize,
        patience: Duration,
    ) -> Result<R, String> {
        let Replies {
            mut finished,
            error,
        } = self.run(job, 1, patience).await;
        let failure = || Err(error.map(|error| error.to_string()).unwrap_or_default());
        finished.pop().unwrap_or_else(failure)
    }

    /// Each of the job's `parts` gets `patience`.
    pub async fn run<R: DeserializeOwned>(
        self,
        job: &impl Serialize,
        parts: usize,
        patience: Duration,
    ) -> Replies<R> {
        let mut finished = Vec::new();
        // Through /proc the worker is this very version, also after an upgrade has replaced the file.
        let spawned = (Command::new("/proc/self/exe").arg0(NAME.to_str().unwrap_or_default()))
            .args(["worker", self.key.0.into()])
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            // A blocked worker must not keep a caller's pipe open.
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn();
        let mut child = match spawned.doing("start", "a worker") {
            Ok(child) => child,
            Err(error) => {
                return Replies {
                    finished,
                    error: Some(error),
                };
            }
        };
        let error = converse(&mut child, job, parts, patience, &mut finished)
            .await
            .err();
        let _ = child.start_kill();
        if timeout(Duration::from_millis(200), child.wait())
            .await
            .is_err()
        {
            self.pool.blocked.fetch_add(1, Relaxed);
            tokio::spawn(async move {
                let _ = child.wait().await;
                self.pool.blocked.fetch_sub(1, Relaxed);
                drop(self);
            });
        }
        Replies { finished, error }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.pool.taken.lock().remove(&self.key);
    }
}

async fn converse<R: DeserializeOwned>(
    child: &mut Child,
    job: &impl Serialize,
    parts: usize,
    patience: Duration,
    finished: &mut Vec<R>,
) -> io::Result<()> {
    let ended = || io::Error::other("the worker ended early");
    let (mut input, output) = child
        .stdin
        .take()
        .zip(child.stdout.take())
        .ok_or_else(ended)?;
    let mut lines = BufReader::new(output).lines();
    let job = serde_json::to_vec(job)?;
    let hand_over = async {
        input.write_all(&job).await?;
        drop(input);
        lines.next_line().await?.ok_or_else(ended)
    };
    timeout(START, hand_over)
        .await
        .map_err(|_| io::Error::other("the worker did not start"))??;
    while finished.len() < parts {
        let line = unless_blocked(child, patience, lines.next_line())
            .await??
            .ok_or_else(ended)?;
        finished.push(serde_json::from_str(&line)?);
    }
    Ok(())
}

/// A worker that only waits for the processor gets more time: on a loaded node its successor would fare no better.
async fn unless_blocked<T>(
    child: &Child,
    patience: Duration,
    reply: impl Future<Output = T>,
) -> io::Result<T> {
    let mut reply = std::pin::pin!(reply);
    // One that cannot be looked at gets the time too, or a mount would be called hung for the node's load.
    let threads = |pid: u32| super::process::threads(pid.cast_signed());
    let is_runnable = |pid| {
        threads(pid).map_or(true, |threads| {
            threads.iter().any(|thread| thread.state == 'R')
        })
    };
    for _ in 0..MOST_WAITS {
        match timeout(patience, &mut reply).await {
            Ok(reply) => return Ok(reply),
            Err(_) if child.id().is_some_and(is_runnable) => {}
            Err(_) => {
                return Err(io::Error::new(
                    TimedOut,
                    format!("no answer from the kernel in {patience:?}"),
                ));
            }
        }
    }
    Err(io::Error::other("the worker is too slow"))
}

/// The worker's side.
pub fn serve<J: DeserializeOwned, R: Serialize>(
    work: impl FnOnce(J, &mut dyn FnMut(R)),
) -> io::Result<()> {
    nix::sys::prctl::set_name(NAME)?;
    nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL)?;
    let job = serde_json::from_reader(io::stdin().lock())?;
    writeln!(io::stdout())?;
    work(job, &mut |reply| {
        let sent = serde_json::to_string(&reply)
            .map_err(io::Error::from)
            .and_then(|line| writeln!(io::stdout(), "{line}"));
        // Nobody would record what it did next.
        if sent.is_err() {
            std::process::exit(1);
        }
    });
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn there_is_one_worker_for_each_pod_and_a_limit_for_each_role() {
        let workers = Workers::default();
        let slots: Vec<_> = (0..100)
            .filter_map(|pod| workers.slot(Role::Act, &pod.to_string()))
            .collect();
        assert_eq!(slots.len(), 16);
        let probe = workers.slot(Role::Probe, "0");
        assert!(probe.is_some() && workers.slot(Role::Probe, "0").is_none());
        drop(slots);
        assert!(workers.slot(Role::Act, "0").is_some());
    }
}
