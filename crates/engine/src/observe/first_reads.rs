//! The first reads of a reconcile: the notes, the pods' folders and the runtime's lists, and from them the pods in scope.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use futures_util::future::join_all;

use super::node::{host_binds, reader::Reader};
use super::runtime::bundles::netns_file;
use super::runtime::client::{Lists, RuntimeClient};
use super::scope::{Scope, Selection};
use super::state::PodStates;
use crate::cri::api::{Container, PodSandbox, PodSandboxState};
use crate::kernel::{Dir, if_present};
use crate::store::host_binds::HostBind;
use crate::store::{self, notes::Note};
use planner::model::{ApiPresence, Layout, Parked, STORE, is_plain_name};

/// What was read before the mount table, in this order: each may only be older than the next.
pub struct FirstReads {
    pub scope: Scope,
    pub notes: HashMap<String, Note>,
    pub starting: BTreeSet<String>,
    pub parked: Vec<Parked>,
    pub host_binds: Vec<HostBind>,
    pub lists: Arc<Lists>,
    /// The pods in scope.
    pub uids: BTreeSet<String>,
}

impl FirstReads {
    pub async fn read(
        scope: &Scope,
        layout: &Layout,
        run_dir: PathBuf,
        states: &PodStates,
        runtime: &RuntimeClient,
        reader: &Reader,
    ) -> Result<Self> {
        let notes = states.notes.all();
        let starting = states.starting();
        let layout = layout.clone();
        let is_node = scope.pods == Selection::Node;
        let on_disk = reader.run(move || {
            Ok((
                if is_node {
                    pod_folders(&layout)?
                } else {
                    Vec::new()
                },
                store::parked::list(&layout)?,
                store::host_binds::list(&run_dir)
                    .map_err(host_binds::warn)
                    .unwrap_or_default(),
            ))
        });
        let (folders, parked, host_binds) = on_disk.await?;
        let lists = runtime.lists().await?;
        let Lists {
            sandboxes,
            containers,
            ..
        } = &*lists;

        let mut uids = BTreeSet::new();
        match &scope.pods {
            Selection::Pod(uid) => uids.extend([uid.clone()]),
            Selection::Pods(some) => uids.extend(some.iter().cloned()),
            Selection::PodOfTask(id) => {
                let container = containers.iter().find(|container| container.id == *id);
                let sandbox_id = container.map_or(id, |container| &container.pod_sandbox_id);
                let sandbox = sandboxes.iter().find(|sandbox| sandbox.id == *sandbox_id);
                uids.extend(
                    sandbox
                        .map(PodSandbox::uid)
                        .or(container.map(Container::uid))
                        .map(str::to_owned),
                );
            }
            Selection::Node => {
                uids.extend(folders);
                uids.extend(host_binds.iter().map(|bind| bind.uid.clone()));
                let listed = sandboxes
                    .iter()
                    .map(PodSandbox::uid)
                    .chain(containers.iter().map(Container::uid));
                uids.extend(listed.map(str::to_owned));
                uids.extend(
                    parked
                        .iter()
                        .map(|parked| parked.uid.clone())
                        .chain(states.cluster.deleted()),
                );
            }
        }
        uids.retain(|uid| is_plain_name(uid));
        Ok(Self {
            scope: scope.clone(),
            notes,
            starting,
            parked,
            host_binds,
            lists,
            uids,
        })
    }

    /// For the sandboxes of pods in Terminating that had ended before they were first seen.
    pub async fn recover_netns_paths(
        &mut self,
        states: &PodStates,
        runtime: &RuntimeClient,
        reader: &Reader,
    ) {
        let is_waiting = |uid: &str| match states.cluster.presence(uid).0 {
            ApiPresence::Listed(pod) => pod.deadline.is_some() && !pod.terminal,
            _ => false,
        };
        let is_wanted = |sandbox: &&PodSandbox| {
            sandbox.state() == PodSandboxState::SandboxNotready
                && self.uids.contains(sandbox.uid())
                && states.task(&sandbox.id).is_none()
                && self
                    .notes
                    .get(&sandbox.id)
                    .is_none_or(|note| note.netns.is_none())
                && is_waiting(sandbox.uid())
        };
        let ask = |id: String| async move {
            let path = runtime.netns_of(&id).await?;
            Some((id, reader.run(move || netns_file(&path)).await.ok()?))
        };
        let asked: Vec<_> = self
            .lists
            .sandboxes
            .iter()
            .filter(is_wanted)
            .map(|sandbox| ask(sandbox.id.clone()))
            .collect();
        for (id, netns) in join_all(asked).await.into_iter().flatten() {
            self.notes.entry(id).or_default().netns = netns;
        }
    }
}

pub fn pod_folders(layout: &Layout) -> io::Result<Vec<String>> {
    let folders = if_present(Dir::trusted(&layout.pods))?
        .map(|pods| pods.folders())
        .transpose()?;
    let names = folders
        .into_iter()
        .flatten()
        .filter_map(|name| name.into_string().ok());
    Ok(names
        .filter(|name| name != "lost+found" && name != STORE)
        .collect())
}
