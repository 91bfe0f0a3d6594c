//! The janitor's own questions to the runtime, and what they have shown of its health. It only lists and reads statuses.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::watch;

use super::shared_read::SharedRead;
use crate::cri::Verbosity;
use crate::cri::api::{Container, ImageSpec, ImageStatusRequest, ImageStatusResponse, PodSandbox};
use crate::cri::{self, Code, Failure, Status};
use crate::kernel::process;
use planner::model::{HUNG_LASTS, Pod, Runtime, printable};

/// A runtime that takes longer over its lists is slow, and no call is held up for a reconcile.
const PROMPT: Duration = Duration::from_secs(1);
const SHIM_TIME: Duration = Duration::from_secs(2);
const KUBELETS_LARGEST_REPLY: usize = 16 << 20;

pub struct Lists {
    pub runtime: Runtime,
    pub sandboxes: Vec<PodSandbox>,
    pub containers: Vec<Container>,
    /// The larger of the two, in bytes.
    pub largest: usize,
    /// The error that the kubelet gets in place of one.
    pub overflow: Option<String>,
}

impl Lists {
    fn new(
        runtime: Runtime,
        sandboxes: Vec<PodSandbox>,
        containers: Vec<Container>,
        refusal: Option<String>,
    ) -> Self {
        let largest = sandboxes.iter().map(Message::encoded_len).sum::<usize>();
        let largest = largest.max(containers.iter().map(Message::encoded_len).sum());
        // CRI-O sends more than the kubelet accepts.
        let is_refused = largest > KUBELETS_LARGEST_REPLY;
        let overflow = refusal
            .or_else(|| is_refused.then(|| "received message larger than max (16 MiB)".into()));
        Self {
            runtime,
            sandboxes,
            containers,
            largest,
            overflow,
        }
    }
}

pub struct RuntimeClient {
    client: cri::Client,
    socket: PathBuf,
    kind: OnceLock<Runtime>,
    lists: SharedRead<Result<Arc<Lists>, Status>>,
    is_slow: watch::Sender<bool>,
    /// When its lists were last slow or failed.
    unhealthy_at: Mutex<Option<SystemTime>>,
    silent_shims: Mutex<HashMap<String, Instant>>,
}

impl RuntimeClient {
    pub(in crate::observe) fn new(socket: &Path, client: cri::Client) -> Self {
        let (kind, lists, is_slow, unhealthy_at, silent_shims) = Default::default();
        Self {
            client,
            socket: socket.into(),
            kind,
            lists,
            is_slow,
            unhealthy_at,
            silent_shims,
        }
    }

    pub async fn sandboxes(&self) -> Result<Vec<PodSandbox>, Status> {
        match self.client.sandboxes().await {
            Err(status) if Failure::of(&status) == Failure::TooLarge => self
                .lists
                .get(self.read_lists())
                .await
                .map(|lists| lists.sandboxes.clone()),
            listed => listed,
        }
    }

    pub(in crate::observe) async fn lists(&self) -> Result<Arc<Lists>> {
        let lists = self.lists.get(self.read_lists()).await;
        lists.map_err(|status| {
            anyhow!(
                "the runtime at {}: {}",
                self.socket.display(),
                printable(status.message())
            )
        })
    }

    async fn read_lists(&self) -> Result<Arc<Lists>, Status> {
        let lists = async {
            let runtime = self.kind().await?;
            match async {
                Ok((
                    self.client.sandboxes().await?,
                    self.client.containers().await?,
                ))
            }
            .await
            {
                Ok((sandboxes, containers)) => Ok(Lists::new(runtime, sandboxes, containers, None)),
                Err(status) => self.despite(status).await,
            }
        };
        let mut lists = std::pin::pin!(lists);
        let prompt = tokio::time::timeout(PROMPT, &mut lists).await;
        self.is_slow.send_replace(prompt.is_err());
        let lists: Result<_, Status> = match prompt {
            Ok(Ok(lists)) if lists.overflow.is_none() => return Ok(lists.into()),
            Ok(troubled) => troubled,
            Err(_) => lists.await,
        };
        *self.unhealthy_at.lock() = Some(SystemTime::now());
        lists.map(Arc::new)
    }

    /// Gets round a list that is too large, and passes any other error on.
    async fn despite(&self, status: Status) -> Result<Lists, Status> {
        if Failure::of(&status) != Failure::TooLarge {
            return Err(status);
        }
        let runtime = self.kind().await?;
        if !runtime.streams_its_containers() {
            let advice = "The kubelet fails on that list too. Remove dead containers, as with `docker container prune`";
            return Err(Status::new(
                status.code(),
                format!("{}. {advice}", status.message()),
            ));
        }
        let (sandboxes, containers) = cri::containerd::one_by_one(&self.client).await?;
        Ok(Lists::new(
            runtime,
            sandboxes,
            containers,
            Some(printable(status.message())),
        ))
    }

    async fn kind(&self) -> Result<Runtime, Status> {
        if let Some(kind) = self.kind.get() {
            return Ok(*kind);
        }
        let kind = Runtime::from_name(&self.client.version().await?.runtime_name);
        Ok(*self.kind.get_or_init(|| kind))
    }

    pub(in crate::observe) fn is_slow(&self) -> bool {
        *self.is_slow.borrow()
    }

    /// Ends as soon as its lists are known to be slow.
    pub async fn until_slow(&self) {
        let _ = self.is_slow.subscribe().wait_for(|is_slow| *is_slow).await;
    }

    pub(in crate::observe) fn unhealthy_at(&self) -> Option<SystemTime> {
        *self.unhealthy_at.lock()
    }

    /// When the pod's last container ended, or `now` if that cannot be told. With none left, it was long ago.
    pub(in crate::observe) async fn finished_at(&self, pod: &Pod, now: SystemTime) -> SystemTime {
        let mut last = SystemTime::UNIX_EPOCH;
        for container in pod.tasks.iter().filter(|task| !task.is_sandbox()) {
            let status = self
                .client
                .container_status(&container.id, Verbosity::Plain, Duration::from_secs(2))
                .await;
            let ended = status
                .ok()
                .and_then(|reply| u64::try_from(reply.status?.finished_at).ok())
                .filter(|at| *at > 0);
            last =
                last.max(ended.map_or(now, |at| SystemTime::UNIX_EPOCH + Duration::from_nanos(at)));
        }
        last.min(now)
    }

    /// Only a verbose status names it once the sandbox's bundle and CNI cache are gone.
    pub(in crate::observe) async fn netns_of(&self, sandbox: &str) -> Option<PathBuf> {
        let reply = self
            .client
            .sandbox_status(sandbox, Verbosity::Verbose, SHIM_TIME)
            .await
            .ok()?;
        let info: serde_json::Value = serde_json::from_str(reply.info.get("info")?).ok()?;
        let mut namespaces = info["runtimeSpec"]["linux"]["namespaces"]
            .as_array()
            .into_iter()
            .flatten();
        let in_spec = namespaces
            .find(|namespace| namespace["type"] == "network")
            .map(|network| &network["path"]);
        Some(
            in_spec
                .unwrap_or(&info["sandboxMetadata"]["Metadata"]["NetNSPath"])
                .as_str()?
                .into(),
        )
    }

    /// False if that cannot be told.
    pub(in crate::observe) async fn lacks_image(&self, image: &str) -> bool {
        let image = Some(ImageSpec {
            image: image.into(),
        });
        let request = ImageStatusRequest { image };
        let reply = (self.client)
            .call(cri::Method::ImageStatus, request, PROMPT)
            .await;
        reply.is_ok_and(|reply: ImageStatusResponse| reply.image.is_none())
    }

    pub(in crate::observe) fn prune(&self) {
        self.silent_shims
            .lock()
            .retain(|_, found| found.elapsed() < HUNG_LASTS);
    }

    /// Safety rule 10: elsewhere, the mounts and PIDs that the janitor sees are not the runtime's.
    pub async fn shares_our_namespaces(&self) -> Result<bool> {
        self.compare_namespaces()
            .await
            .with_context(|| format!("the runtime at {}", self.socket.display()))
    }

    async fn compare_namespaces(&self) -> io::Result<bool> {
        let pid = self.client.runtime_pid().await?;
        // A runtime that is dying still takes connections when its namespaces are gone.
        let is_same = |kind| {
            let theirs = process::namespace(pid, kind)?
                .ok_or_else(|| io::Error::other("its process has ended"))?;
            io::Result::Ok(theirs == process::own_namespace(kind)?)
        };
        Ok(pid != 0 && is_same("mnt")? && is_same("pid")?)
    }

    /// Only a verbose status asks the shim. Plain ones before and during it show that the runtime itself is not slow.
    pub async fn is_shim_silent(&self, sandbox: &str) -> bool {
        if self
            .silent_shims
            .lock()
            .get(sandbox)
            .is_some_and(|found| found.elapsed() < HUNG_LASTS)
        {
            return true;
        }
        let is_prompt = || async {
            self.client
                .sandbox_status(sandbox, Verbosity::Plain, SHIM_TIME / 4)
                .await
                .is_ok()
        };
        let times_out = async {
            let status = self
                .client
                .sandbox_status(sandbox, Verbosity::Verbose, SHIM_TIME)
                .await;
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
            self.silent_shims
                .lock()
                .insert(sandbox.into(), Instant::now());
        }
        is_silent
    }
}
