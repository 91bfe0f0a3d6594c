//! The first reads of a pass: the notes, the pods' folders and the runtime's lists, and from them the pods in scope.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use prost::Message;

use super::cache::Cache;
use super::reader::Reader;
use super::runtime::RuntimeClient;
use super::scope::{Scope, Selection};
use crate::cri::api::{Container, PodSandbox};
use crate::kernel::{Dir, if_present};
use crate::model::{Layout, Parked, Runtime, STORE, is_plain_name};
use crate::store::{self, notes::Note};

/// What was read before the mount table, in this order: each may only be older than the next.
pub struct Sources {
    pub scope: Scope,
    pub notes: HashMap<String, Note>,
    pub starting: BTreeSet<String>,
    pub parked: Vec<Parked>,
    pub runtime: Runtime,
    pub sandboxes: Vec<PodSandbox>,
    pub containers: Vec<Container>,
    /// The pods in scope.
    pub uids: BTreeSet<String>,
}

impl Sources {
    pub async fn read(
        scope: &Scope,
        layout: &Layout,
        cache: &Cache,
        runtime: &RuntimeClient,
        reader: &Reader,
    ) -> Result<Self> {
        let notes = cache.notes.all();
        let starting = cache.memory().starting.iter().cloned().collect();
        let (layout, is_node) = (layout.clone(), scope.pods == Selection::Node);
        let on_disk = reader.run(move || {
            let pods = if is_node { if_present(Dir::trusted(&layout.pods))? } else { None };
            Ok((pods.map(|pods| pods.folders()).transpose()?.unwrap_or_default(), store::parked::list(&layout)?))
        });
        let (folders, parked) = on_disk.await?;
        let (runtime, sandboxes, containers) = runtime.lists().await?;

        let mut uids = BTreeSet::new();
        match &scope.pods {
            Selection::Pod(uid) => uids.extend([uid.clone()]),
            Selection::PodOfTask(id) => {
                let container = containers.iter().find(|container| container.id == *id);
                let sandbox_id = container.map_or(id, |container| &container.pod_sandbox_id);
                let sandbox = sandboxes.iter().find(|sandbox| sandbox.id == *sandbox_id);
                uids.extend(sandbox.map(PodSandbox::uid).or(container.map(Container::uid)).map(str::to_owned));
            }
            Selection::Node => {
                let folders = folders.into_iter().filter_map(|name| name.into_string().ok());
                uids.extend(folders.filter(|name| name != "lost+found" && name != STORE));
                let listed = sandboxes.iter().map(PodSandbox::uid).chain(containers.iter().map(Container::uid));
                uids.extend(listed.map(str::to_owned));
                uids.extend(parked.iter().map(|parked| parked.uid.clone()).chain(cache.cluster.deleted()));
            }
        }
        uids.retain(|uid| is_plain_name(uid));
        Ok(Self { scope: scope.clone(), notes, starting, parked, runtime, sandboxes, containers, uids })
    }

    /// In bytes.
    pub fn largest_list(&self) -> usize {
        let sandboxes: usize = self.sandboxes.iter().map(Message::encoded_len).sum();
        sandboxes.max(self.containers.iter().map(Message::encoded_len).sum())
    }
}
