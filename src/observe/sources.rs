//! The first part of a look: the notes, the pods' folders and the runtime's lists, and from them the pods to look at.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use prost::Message;

use super::{Look, Observer};
use crate::cri::Status;
use crate::cri::api::{Container, PodSandbox};
use crate::kernel::{Dir, if_present};
use crate::model::layout::{STORE, is_plain_name};
use crate::model::{Layout, Parked, Runtime, printable};
use crate::store::{self, notes::Note};

/// A runtime that takes longer over its lists is slow, and no call is held up for a look at the node.
const PROMPT: Duration = Duration::from_secs(1);

/// What was read before the mount table, in this order: each may only be older than the next.
pub struct Sources {
    pub notes: HashMap<String, Note>,
    pub starting: BTreeSet<String>,
    pub parked: Vec<Parked>,
    pub sandboxes: Vec<PodSandbox>,
    pub containers: Vec<Container>,
    /// The pods to look at.
    pub uids: BTreeSet<String>,
}

impl Sources {
    /// In bytes.
    pub fn largest_list(&self) -> usize {
        let sandboxes: usize = self.sandboxes.iter().map(Message::encoded_len).sum();
        sandboxes.max(self.containers.iter().map(Message::encoded_len).sum())
    }
}

impl Observer {
    pub(super) async fn sources(&self, look: &Look, layout: &Layout) -> Result<(Sources, Runtime)> {
        let notes = self.notes.all();
        let starting = self.starting.lock().iter().cloned().collect();
        let (place, is_whole) = (layout.clone(), look.is_whole());
        let on_disk = self.blocking(move |_| {
            let pods = if is_whole { if_present(Dir::trusted(&place.pods))? } else { None };
            Ok((pods.map(|pods| pods.folders()).transpose()?.unwrap_or_default(), store::parked::list(&place)?))
        });
        let (folders, parked) = on_disk.await?;
        let failed = |status: Status| {
            anyhow!("the runtime at {}: {}", self.settings.runtime_socket.display(), printable(status.message()))
        };
        let lists =
            async { Ok((self.runtime().await?, self.client.sandboxes().await?, self.client.containers().await?)) };
        let (runtime, sandboxes, containers) = self.noting_slowness(lists).await.map_err(failed)?;

        let of_task = |id: &String| {
            let container = containers.iter().find(|container| container.id == *id);
            let sandbox = sandboxes
                .iter()
                .find(|sandbox| sandbox.id == *container.map_or(id, |container| &container.pod_sandbox_id));
            sandbox.map(uid_of).or(container.map(uid_of_container)).map(str::to_owned)
        };
        let mut uids: BTreeSet<_> = look.task.iter().filter_map(of_task).chain(look.pod.clone()).collect();
        if is_whole {
            uids.extend(
                folders
                    .into_iter()
                    .filter_map(|name| name.into_string().ok())
                    .filter(|name| name != "lost+found" && name != STORE),
            );
            uids.extend(sandboxes.iter().map(uid_of).chain(containers.iter().map(uid_of_container)).map(str::to_owned));
            uids.extend(parked.iter().map(|parked| parked.uid.clone()).chain(self.cluster.deleted()));
        }
        uids.retain(|uid| is_plain_name(uid));
        Ok((Sources { notes, starting, parked, sandboxes, containers, uids }, runtime))
    }

    async fn noting_slowness<T>(&self, lists: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
        let mut lists = std::pin::pin!(lists);
        let prompt = tokio::time::timeout(PROMPT, &mut lists).await;
        self.runtime_is_slow.send_replace(prompt.is_err());
        let lists = match prompt {
            Ok(Ok(lists)) => return Ok(lists),
            Ok(failed) => failed,
            Err(_) => lists.await,
        };
        // A command has not watched the runtime, and one slow list of its own says little.
        self.memory().runtime_unhealthy_at = (!self.is_command).then(SystemTime::now);
        lists
    }

    /// Ends as soon as the runtime's lists are known to be slow.
    pub async fn until_the_runtime_is_slow(&self) {
        let _ = self.runtime_is_slow.subscribe().wait_for(|is_slow| *is_slow).await;
    }

    async fn runtime(&self) -> Result<Runtime, Status> {
        if let Some(runtime) = self.runtime.get() {
            return Ok(*runtime);
        }
        let runtime = match self.client.version().await?.runtime_name.as_str() {
            "docker" => Runtime::Docker,
            "cri-o" => Runtime::CriO,
            _ => Runtime::Containerd,
        };
        Ok(*self.runtime.get_or_init(|| runtime))
    }
}

pub fn uid_of(sandbox: &PodSandbox) -> &str {
    sandbox.metadata.as_ref().map_or("", |metadata| &metadata.uid)
}

/// Docker keeps a container whose sandbox was removed.
pub fn uid_of_container(container: &Container) -> &str {
    container.labels.get("io.kubernetes.pod.uid").map_or("", String::as_str)
}
