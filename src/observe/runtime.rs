//! The janitor's own questions to the runtime, and what they have shown of its health. It only lists and reads statuses.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::cri::api::{Container, PodSandbox};
use crate::cri::{self, Code, Status};
use crate::kernel::process;
use crate::model::{HUNG_LASTS, Pod, Runtime, printable};

/// A runtime that takes longer over its lists is slow, and no call is held up for a pass.
const PROMPT: Duration = Duration::from_secs(1);
const SHIM_TIME: Duration = Duration::from_secs(2);

pub struct RuntimeClient {
    client: cri::Client,
    socket: PathBuf,
    kind: OnceLock<Runtime>,
    is_slow: watch::Sender<bool>,
    /// When its lists were last slow or failed.
    unhealthy_at: Mutex<Option<SystemTime>>,
    silent_shims: Mutex<HashMap<String, Instant>>,
}

impl RuntimeClient {
    pub(super) fn new(socket: &Path, client: cri::Client) -> Self {
        let (kind, is_slow, unhealthy_at, silent_shims) = Default::default();
        Self { client, socket: socket.into(), kind, is_slow, unhealthy_at, silent_shims }
    }

    pub async fn sandboxes(&self) -> Result<Vec<PodSandbox>, Status> {
        self.client.sandboxes().await
    }

    pub(super) async fn lists(&self) -> Result<(Runtime, Vec<PodSandbox>, Vec<Container>)> {
        let lists = async { Ok((self.kind().await?, self.client.sandboxes().await?, self.client.containers().await?)) };
        let mut lists = std::pin::pin!(lists);
        let prompt = tokio::time::timeout(PROMPT, &mut lists).await;
        self.is_slow.send_replace(prompt.is_err());
        let lists: Result<_, Status> = match prompt {
            Ok(Ok(lists)) => return Ok(lists),
            Ok(failed) => failed,
            Err(_) => lists.await,
        };
        *self.unhealthy_at.lock() = Some(SystemTime::now());
        lists.map_err(|status| anyhow!("the runtime at {}: {}", self.socket.display(), printable(status.message())))
    }

    async fn kind(&self) -> Result<Runtime, Status> {
        if let Some(kind) = self.kind.get() {
            return Ok(*kind);
        }
        let kind = Runtime::from_name(&self.client.version().await?.runtime_name);
        Ok(*self.kind.get_or_init(|| kind))
    }

    /// Ends as soon as its lists are known to be slow.
    pub async fn until_slow(&self) {
        let _ = self.is_slow.subscribe().wait_for(|is_slow| *is_slow).await;
    }

    pub(super) fn unhealthy_at(&self) -> Option<SystemTime> {
        *self.unhealthy_at.lock()
    }

    /// When the pod's last container ended, or `now` if that cannot be told. With none left, it was long ago.
    pub(super) async fn finished_at(&self, pod: &Pod, now: SystemTime) -> SystemTime {
        let mut last = SystemTime::UNIX_EPOCH;
        for container in pod.tasks.iter().filter(|task| !task.is_sandbox()) {
            let status = self.client.container_status(&container.id, false, Duration::from_secs(2)).await;
            let ended =
                status.ok().and_then(|reply| u64::try_from(reply.status?.finished_at).ok()).filter(|at| *at > 0);
            last = last.max(ended.map_or(now, |at| SystemTime::UNIX_EPOCH + Duration::from_nanos(at)));
        }
        last.min(now)
    }

    pub(super) fn prune(&self) {
        self.silent_shims.lock().retain(|_, found| found.elapsed() < HUNG_LASTS);
    }

    /// Safety rule 10: elsewhere, the mounts and PIDs that the janitor sees are not the runtime's.
    pub async fn shares_our_namespaces(&self) -> Result<bool> {
        self.compare_namespaces().await.with_context(|| format!("the runtime at {}", self.socket.display()))
    }

    async fn compare_namespaces(&self) -> io::Result<bool> {
        let pid = self.client.runtime_pid().await?;
        // A runtime that is dying still takes connections when its namespaces are gone.
        let is_same = |kind| {
            let theirs = process::namespace(pid, kind)?.ok_or_else(|| io::Error::other("its process has ended"))?;
            io::Result::Ok(theirs == process::own_namespace(kind)?)
        };
        Ok(pid != 0 && is_same("mnt")? && is_same("pid")?)
    }

    /// Only a verbose status asks the shim. Plain ones before and during it show that the runtime itself is not slow.
    pub async fn is_shim_silent(&self, sandbox: &str) -> bool {
        if self.silent_shims.lock().get(sandbox).is_some_and(|found| found.elapsed() < HUNG_LASTS) {
            return true;
        }
        let is_prompt = || async { self.client.sandbox_status(sandbox, false, SHIM_TIME / 4).await.is_ok() };
        let times_out = async {
            let status = self.client.sandbox_status(sandbox, true, SHIM_TIME).await;
            status.is_err_and(|status| status.code() == Code::DeadlineExceeded)
        };
        let meanwhile = async {
            tokio::time::sleep(SHIM_TIME / 2).await;
            is_prompt().await
        };
        let is_silent = is_prompt().await && {
            let mut times_out = std::pin::pin!(times_out);
            tokio::select! {
                _ = &mut times_out => false,
                is_prompt = meanwhile => is_prompt && times_out.await,
            }
        };
        if is_silent {
            self.silent_shims.lock().insert(sandbox.into(), Instant::now());
        }
        is_silent
    }
}
